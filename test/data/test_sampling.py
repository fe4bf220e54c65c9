import pytest
import torch

from gpytorch_degp.data.sampling import sample_rows


def test_rows_are_drawn_in_proportion_to_their_weights():
    weights = torch.tensor([0.0, 1.0, 3.0]).repeat(20_000)
    shares = (sample_rows(len(weights), 2000, weights) % 3).bincount() / 2000
    assert shares.tolist() == pytest.approx([0, 0.25, 0.75], abs=0.03)
    assert sample_rows(3, 5, weights[:3]).tolist() == [1, 2]
