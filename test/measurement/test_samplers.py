import pytest
import torch
from torch.utils.data import TensorDataset

import gpytorch_degp as degp
from gpytorch_degp.measurement.samplers import NearDataSampler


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


def test_near_data_sampler_redraws_a_uniform_share_of_the_features():
    points = NearDataSampler(1.0, 2.0, num_points=4000)(torch.zeros(3, 50))
    assert ((points == 0) | ((points >= 1) & (points <= 2))).all()
    shares = (points > 0).double().mean(1)
    assert (shares.mean(), shares.var()) == pytest.approx((1 / 2, 1 / 12), abs=0.015)


def test_near_data_sampler_moves_rows_along_a_line():
    points = NearDataSampler(1.0, 1.0, num_points=4000, move="line")(torch.zeros(3, 2, 2)).flatten(1)
    assert (points == points[:, :1]).all()
    assert ((points == 1).double().mean(), points[points < 1].mean()) == pytest.approx((0.3, 0.5), abs=0.03)
    with pytest.raises(ValueError, match="'features' or 'line'"):
        NearDataSampler(0.0, 1.0, num_points=1, move="far")


@pytest.mark.parametrize("kind", [degp.UniformSampler, NearDataSampler])
@pytest.mark.parametrize("structure", [dict, lambda parts: tuple(parts.values())])
def test_a_box_sampler_draws_the_real_input_and_copies_the_others(kind, structure):
    batch = structure({"ids": torch.arange(5), "x": torch.zeros(5, 3)})
    points = kind(0.0, 1.0, num_points=50)(batch)
    ids, x = points.values() if isinstance(points, dict) else points
    assert type(points) is type(batch) and x.shape == (50, 3) and 0 <= x.min() < x.max() <= 1
    assert ids.dtype == torch.long and set(ids.tolist()) == set(range(5))


def test_of_several_real_inputs_the_box_needs_a_key():
    batch = {"x": torch.zeros(5, 3), "mask": torch.full((5, 3), 7.0)}
    with pytest.raises(ValueError, match="key="):
        degp.UniformSampler(0.0, 1.0, num_points=4)(batch)
    assert (degp.UniformSampler(0.0, 1.0, num_points=4, key="x")(batch)["mask"] == 7).all()


def test_a_dataset_sampler_keeps_the_tensors_of_a_row_together():
    a, b, labels = torch.arange(9.0), -torch.arange(9), torch.zeros(9)

    class Records(torch.utils.data.Dataset):
        def __len__(self):
            return 9

        def __getitem__(self, row):
            return {"a": a[row], "b": b[row], "labels": labels[row]}

    named, table = {"a": a, "b": b}, TensorDataset(a, b, labels)
    for source, batch in ((named, named), (Records(), named), ((a, b), (a, b)), (table, (a, b))):
        points = degp.DatasetSampler(source, num_points=6)(batch)
        first, second = points.values() if isinstance(points, dict) else points
        assert type(points) is type(batch) and first.shape == (6,) and torch.equal(first, -second.float())
    with pytest.raises(ValueError, match=r"got no \['c'\]"):
        degp.DatasetSampler(Records(), num_points=2)({"a": a, "c": b})
