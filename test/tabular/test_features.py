import numpy as np
import pytest
import scipy.sparse

from gpytorch_degp.tabular import sparse, text
from gpytorch_degp.tabular.columns import Column
from gpytorch_degp.tabular.features import Encoder
from gpytorch_degp.tabular.frames import Table


@pytest.mark.parametrize("kind", ["number", "date"])
@pytest.mark.parametrize("pile", [253_402_214_400, -2_208_988_800])
def test_a_far_pile_is_a_gap_with_its_own_indicator(kind, pile):
    days = 1.6e9 + 86_400 * np.random.default_rng(0).integers(1500, size=(200, 1))
    piled, gaps = (np.where(np.arange(200)[:, None] < 80, value, days) for value in (pile, np.nan))
    features = [Encoder.of(x, [Column(kind=kind)]).in_chunks(x) for x in (piled, gaps)]
    np.testing.assert_array_equal(*features)
    assert Encoder.of(piled, [Column(kind=kind)]).in_chunks(1000 * piled[:1])[0, 0].abs() > 5


@pytest.mark.parametrize("most", [10**6, 3000])
def test_a_row_s_text_score_does_not_hold_its_own_target(monkeypatch, most):
    monkeypatch.setattr(text, "_MAX_CHARACTERS", most)
    random = np.random.default_rng(0)
    words = ["".join(random.choice(list("abcdefghijklmnop"), 12)) for _ in range(300)]
    noise, good = random.normal(size=300).repeat(2), np.arange(300).repeat(2) % 2 - 0.5
    texts, codes = [word + ("满意", "糟糕")[row % 2] for row, word in enumerate(words)], np.arange(300).repeat(2)
    model, own = text.learn_text(texts, codes, np.c_[noise, good], np.ones(600), codes)
    assert abs(np.corrcoef(own[:, 0], noise)[0, 1]) < 0.15 and np.corrcoef(own[:, 1], good)[0, 1] > 0.9
    assert np.corrcoef(text.read_text(model, texts)[codes, 0], noise)[0, 1] > 0.3


def test_sparse_rows_are_scored_out_of_fold_in_any_units():
    random = np.random.default_rng(0)
    x = scipy.sparse.random(1500, 300, 0.02, "csr", random_state=0, data_rvs=np.ones)
    signal, rows = np.c_[random.normal(size=1500), x @ random.normal(size=300)], np.arange(1200)
    signal[:, 0] *= signal[:, 1].std()
    full = random.normal(2000, 1, (1500, 1))
    packed = sparse.packed_rows(Table(scipy.sparse.hstack([x.multiply(10 ** random.uniform(-4, 4, 300)), full])))
    models, own = sparse.learn_sparse(packed[:1200], rows, signal[rows], np.ones(1200), rows)
    new = sparse.read_sparse(models, packed[1200:])
    assert abs(np.corrcoef(own[:, 0], signal[rows, 0])[0, 1]) < 0.1
    assert np.corrcoef(new[:, 1], signal[1200:, 1])[0, 1] > 0.95
    assert abs(new[:, 1].mean() - own[:, 1].mean()) < 0.2 * own[:, 1].std()
    np.testing.assert_allclose(new[:, -1], full[1200:, 0])
    assert not sparse.read_sparse(models, [b""]).any()


def test_the_values_that_stand_in_for_a_gap_are_no_row_s_own():
    x = np.random.default_rng(0).normal(size=(200, 1))
    stand_ins = Encoder.of(x, [Column(kind="number")]).arrays()["stand_ins"]
    assert not np.isin(stand_ins, x).any()
    np.testing.assert_allclose(np.sort(stand_ins[:, 0]), np.quantile(x, (np.arange(8) + 0.5) / 8), atol=0.25)
