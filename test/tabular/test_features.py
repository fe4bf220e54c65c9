import numpy as np
import pytest

from gpytorch_degp.tabular import text
from gpytorch_degp.tabular.columns import Column
from gpytorch_degp.tabular.features import Encoder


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
