"""The conformal p-value of a row's unusualness."""

import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpytorch_degp.prediction.familiarity import Familiarity

SCORES = st.lists(st.integers(-20, 20), max_size=30)


@given(SCORES, SCORES)
def test_one_score_gives_the_textbook_p_value(ordinary, new):
    expected = [(1 + sum(score >= value for score in ordinary)) / (1 + len(ordinary)) for value in new]
    assert Familiarity().fit(torch.tensor(ordinary))(torch.tensor(new)).tolist() == pytest.approx(expected)


def test_joined_scores_flag_one_ordinary_row_in_twenty_and_a_row_that_is_odd_in_any_one():
    shared, *own = torch.randn(3, 9000, generator=torch.Generator().manual_seed(0))
    scores = torch.stack([shared + own[0], (shared + own[1]).exp(), torch.zeros(9000)], 1)
    familiarity = Familiarity().fit(scores[:3000])
    assert (familiarity(scores[3000:]) < 0.05).double().mean() == pytest.approx(0.05, abs=0.012)
    assert (familiarity(torch.tensor([[50, 1, 0], [0, torch.nan, 0], [0, 1, 1]])) < 0.05).all()


def test_it_is_stored_cast_and_exported():
    scores = torch.rand(50, 2, dtype=torch.float64)
    fitted, loaded, file = Familiarity().fit(scores[:40]), Familiarity(), io.BytesIO()
    torch.save(fitted.state_dict(), file)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    program = torch.export.export(loaded.half(), (scores[:5],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert torch.equal(program.module()(scores), fitted(scores))
    loaded.load_state_dict({})
    assert not loaded.is_fitted


def test_misuse_is_named():
    with pytest.raises(RuntimeError, match="Call fit first"):
        Familiarity()(torch.ones(3))
    with pytest.raises(ValueError, match="without NaN"):
        Familiarity().fit(torch.tensor([torch.nan]))
    with pytest.raises(ValueError, match="Expected 2 score"):
        Familiarity().fit(torch.ones(3, 2))(torch.ones(3))
