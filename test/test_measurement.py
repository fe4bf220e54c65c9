import pytest
import torch
from torch.utils.data import TensorDataset

import gpytorch_degp as degp


def test_uniform_sampler_fills_its_box():
    points = degp.UniformSampler([0, -2], [1, 2], num_points=5000)(torch.zeros(3, 2))
    torch.testing.assert_close(points.amin(0), torch.tensor([0.0, -2]), atol=0.01, rtol=0)
    torch.testing.assert_close(points.amax(0), torch.tensor([1.0, 2]), atol=0.01, rtol=0)
    assert degp.UniformSampler(0, 1, num_points=2)(torch.zeros(5, 3, 4, 4)).shape == (2, 3, 4, 4)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: TensorDataset(x, torch.zeros(len(x)))])
def test_dataset_sampler_draws_every_row(wrap):
    rows = torch.arange(8.0).view(4, 2)
    assert torch.equal(degp.DatasetSampler(wrap(rows), num_points=100)(rows).unique(dim=0), rows)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: degp.UniformSampler(1, 0, num_points=2), "low ≤ high"),
        (lambda: degp.UniformSampler(0, torch.inf, num_points=2), "finite high"),
        (lambda: degp.UniformSampler(torch.zeros(3), 1, num_points=2), "match a row"),
        (lambda: degp.DatasetSampler(torch.empty(0, 2), num_points=2), "at least one row"),
    ],
)
def test_bad_samplers(build, message):
    with pytest.raises(ValueError, match=message):
        build()(torch.zeros(4, 2))
