"""Every sampler and stream against plain tensors, and what travels with the rows."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data as td

import gpytorch_degp as degp
from gpytorch_degp.data.sources import as_rows
from gpytorch_degp.data.splits import make_folds
from test.helpers import regression_data, small_model

CPU = torch.device("cpu")
X, Y = regression_data(40)


class Stream(td.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def loaders(dataset, some, size):
    """Each kind of loader, and the rows that it trains on."""
    count, items = len(dataset), list(zip(*dataset.tensors, strict=True))
    every, weights = list(range(count)), torch.zeros(count).index_fill(0, torch.tensor(some), 1)
    sequential = td.BatchSampler(td.SequentialSampler(dataset), size, drop_last=True)
    return {
        "shuffled": (td.DataLoader(dataset, size, shuffle=True, drop_last=True), every),
        "replacement": (td.DataLoader(dataset, size, sampler=td.RandomSampler(dataset, True, 7)), every),
        "subset": (td.DataLoader(dataset, size, sampler=td.SubsetRandomSampler(some)), some),
        "list": (td.DataLoader(dataset, size, sampler=some + some), some),
        "iterator": (td.DataLoader(dataset, size, sampler=iter(some)), some),
        "weighted": (td.DataLoader(dataset, size, sampler=td.WeightedRandomSampler(weights, 50)), some),
        "dropping": (td.DataLoader(dataset, batch_sampler=sequential), every[: count // size * size]),
        "batches": (td.DataLoader(dataset, batch_sampler=[some[:1], some[1:]]), some),
        "unbatched": (td.DataLoader(dataset, None, sampler=[some[:1], some[1:]]), some),
        "shard": (td.DataLoader(dataset, size, sampler=td.DistributedSampler(dataset, 2, 0, False)), every[::2]),
        "stream": (td.DataLoader(Stream(items), size), every),
        "one-pass stream": (td.DataLoader(Stream(iter(items)), size), every),
    }


@given(st.sets(st.integers(0, 19), min_size=2), st.integers(1, 20))
def test_any_loader_counts_and_gives_exactly_the_rows_that_it_trains_on(some, size):
    dataset = td.TensorDataset(X[:20], torch.arange(20))
    for name, (loader, expected) in loaders(dataset, sorted(some), size).items():
        rows = as_rows(loader, None, CPU)
        assert rows.num_rows == len(expected), name
        assert sorted(torch.cat([batch.y for batch in rows]).tolist()) == expected, name
        for number in range(2):
            batches = list(rows.epoch(0, number))
            assert len(batches) == rows.steps, name
            assert all(torch.equal(b.x, X[b.y]) and set(b.y.tolist()) <= set(expected) for b in batches), name


@given(st.sets(st.integers(0, 19), min_size=4), st.integers(1, 20))
def test_rows_can_be_held_out_under_any_sampler_and_know_their_positions(some, size):
    for name, (loader, expected) in loaders(td.TensorDataset(X[:20], torch.arange(20)), sorted(some), size).items():
        if (rows := as_rows(loader, None, CPU)).splittable:
            part = rows.subset(torch.arange(1, rows.num_rows))
            batches = list(part.epoch(0, 0))
            assert len(batches) <= part.steps, name
            assert all(torch.equal(b.index, b.y) and set(b.y.tolist()) <= set(expected[1:]) for b in batches), name


@pytest.mark.parametrize("sampler", [td.WeightedRandomSampler([1, 0, 3, 2], 9), [0, 2, 2, 2, 3, 3]])
def test_a_pass_over_the_rows_weighs_each_by_how_often_it_is_drawn(sampler):
    rows = as_rows(td.DataLoader(td.TensorDataset(X[:4], Y[:4]), 2, sampler=sampler), None, CPU)
    assert torch.cat([batch.weight for batch in rows]).tolist() == [0.5, 1.5, 1.0]
    assert all(batch.weight is None for batch in rows.epoch(0, 0))


def test_a_default_fit_calibrates_under_a_custom_sampler():
    loader = td.DataLoader(td.TensorDataset(X, Y), 20, sampler=td.WeightedRandomSampler(Y.abs(), 40))
    history = degp.fit(model := small_model(), GaussianLikelihood(), loader, epochs=1, progress=False)
    assert history.trials and model.variational_strategy.variance_scale != 1


def one_step(data, likelihood=None, **options):
    """With α = 0 and λ = 0 the loss is a weighted mean over rows, however they come."""
    torch.manual_seed(0)
    model, likelihood = small_model(extra=0, diagonal_factor=0.0), likelihood or GaussianLikelihood()
    options = {"epochs": 1, "kl_weight": 0, "optimizer": lambda p: torch.optim.SGD(p, 0.01), **options}
    history = degp.fit(model, likelihood, data, progress=False, seed=0, **options)
    return dict(model.named_parameters()), history


def forms(**columns):
    items = [
        (x, y, {name: values[row] for name, values in columns.items()})
        for row, (x, y) in enumerate(zip(X, Y, strict=True))
    ]
    return [(X, Y, columns), td.Subset(items, range(40)), td.DataLoader(items, 40, shuffle=True), Stream(items)]


def test_whole_weights_equal_repeated_rows_in_every_form():
    weights = torch.arange(40) % 4
    expected, _ = one_step((X.repeat_interleave(weights, 0), Y.repeat_interleave(weights)))
    for data in forms(sample_weight=weights):
        torch.testing.assert_close(one_step(data)[0], expected)
    for data in ((X, Y), td.DataLoader(td.TensorDataset(X, Y), 40, shuffle=True)):
        torch.testing.assert_close(one_step(data, sample_weight=1e6 * weights.numpy())[0], expected)


def test_known_noise_follows_its_rows_in_every_form():
    noise = torch.linspace(0.2, 3, 40)
    expected, _ = one_step((X, Y), FixedNoiseGaussianLikelihood(noise))
    loader = td.DataLoader(td.TensorDataset(X, Y), 40, shuffle=True)
    torch.testing.assert_close(one_step(loader, FixedNoiseGaussianLikelihood(noise))[0], expected)
    for data in forms(noise=noise):
        torch.testing.assert_close(one_step(data, FixedNoiseGaussianLikelihood(torch.ones(1)))[0], expected)


def test_validation_rows_are_scored_with_their_own_noise_and_weights():
    torch.manual_seed(0)
    model, likelihood = small_model(), FixedNoiseGaussianLikelihood(torch.full((40,), 0.01))
    (x, y), noise, weights = regression_data(30, seed=1), torch.linspace(1, 9, 30), torch.arange(30.0)
    validation = td.DataLoader(td.StackDataset(x, y, td.StackDataset(noise=noise, sample_weight=weights)), 7, True)
    history = degp.fit(model, likelihood, (X, Y), epochs=1, kl_weight=0.1, validation=validation, calibrate=False)
    expected = -(degp.predict(model, likelihood, x, noise=noise).log_prob(y) * weights).sum() / weights.sum()
    assert history.validation_loss[0] == pytest.approx(expected.item(), rel=1e-5)


def test_accumulated_batches_make_the_step_of_their_union():
    loader = td.DataLoader(td.TensorDataset(X, Y), 15)
    for accumulate in (3, 5):
        torch.testing.assert_close(one_step(loader, accumulate=accumulate)[0], one_step((X, Y))[0])


def held_out_rows(rows, seed=0):
    folds, _ = make_folds(rows, seed)
    return [tuple(torch.cat([batch.y for batch in part]) for part in fold) for fold in folds]


@given(st.integers(2, 60), st.integers(0, 100), st.booleans())
def test_a_group_is_never_on_both_sides(count, seed, as_loader):
    groups = np.array([f"patient {g}" for g in np.random.default_rng(seed).integers(count, size=90)])
    dataset = td.TensorDataset(torch.randn(90, 1), torch.arange(90))
    rows = as_rows(td.DataLoader(dataset, 16) if as_loader else dataset, None, CPU, {"groups": groups})
    for training, held_out in held_out_rows(rows, seed):
        assert len(training) + len(held_out) == 90 and len(held_out) and len(training)
        assert not set(groups[training.tolist()]) & set(groups[held_out.tolist()])


@given(st.integers(2, 200), st.integers(0, 100))
def test_the_latest_rows_are_held_out(count, seed):
    times = np.datetime64("2020-01-01") + np.random.default_rng(seed).integers(count, size=90)
    ((training, held_out),) = held_out_rows(as_rows((torch.randn(90), torch.arange(90)), None, CPU, {"times": times}))
    assert times[training.tolist()].max() < times[held_out.tolist()].min()


def test_groups_make_intervals_hold_for_new_groups():
    def patients(count):
        groups = torch.arange(count).repeat_interleave(4)
        x = torch.randn(count, 30)[groups] + 0.01 * torch.randn(len(groups), 30)
        return x, torch.randn(count)[groups] + 0.05 * torch.randn(len(groups)), groups

    (x, y, groups), (new_x, new_y, _), coverages = patients(80), patients(500), []
    for options in ({}, {"groups": groups}):
        pair = small_model(features=30, width=16, extra=0), GaussianLikelihood()
        degp.fit(*pair, (x, y), epochs=12, kl_weight=1e-3, calibrate=True, lr=0.05, progress=False, seed=0, **options)
        coverages.append(degp.metrics.coverage(degp.predict(*pair, new_x), new_y, 0.9))
    assert coverages[0] < 0.7 and coverages[1] > 0.8


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((X, Y), {"sample_weight": -torch.ones(40)}, "negative"),
        ((X, Y), {"sample_weight": torch.zeros(40)}, "all are zero"),
        ((X, Y), {"sample_weight": torch.ones(39)}, "each of 40 rows"),
        ((X, Y), {"groups": ["a"] * 40}, "single"),
        ((X, Y), {"groups": [1.0, float("nan")] * 20}, "missing"),
        ((X, Y), {"times": [f"{day}/1/2020" for day in range(40)]}, "Parse"),
        ((X, Y, {"weights": Y}), {}, "weights"),
        ((X, Y, {"noise": Y.abs()}), {}, "FixedNoise"),
        ((X, Y, {"sample_weight": Y.abs()}), {"sample_weight": Y.abs()}, "both"),
        (Stream(list(zip(X, Y, strict=True))), {"sample_weight": Y.abs()}, "stream"),
        ((X.to_sparse(), Y), {}, "to_dense"),
        ((X, Y), {"optimizer": torch.optim.LBFGS}, "closure"),
        ((X, Y), {"accumulate": 0}, "accumulate"),
    ],
)
def test_bad_columns_and_options_are_refused_and_change_nothing(data, options, message):
    model = small_model()
    before = deepcopy(model.state_dict())
    with pytest.raises((TypeError, ValueError), match=message):
        degp.fit(model, GaussianLikelihood(), data, progress=False, **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_groups_that_decide_nothing_are_reported():
    with pytest.warns(UserWarning, match="holds none out"):
        one_step((X, Y), groups=torch.arange(40) // 2, calibrate=False)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fit_trains_where_gradients_are_off(mode):
    pair, options = (small_model(), GaussianLikelihood()), {"epochs": 2, "progress": False, "seed": 0}
    expected = degp.fit(*deepcopy(pair), (X, Y), **options)
    with mode():
        assert degp.fit(*pair, (X, Y), **options) == expected


class OpenedInWorkers(td.TensorDataset):
    def __getitem__(self, row):
        assert td.get_worker_info() is not None
        return super().__getitem__(row)


def test_a_loaders_items_are_read_only_by_its_workers(tmp_path):
    loader = td.DataLoader(OpenedInWorkers(X, Y), 40, num_workers=1)
    torch.testing.assert_close(one_step(loader, checkpoint=tmp_path / "run.pt")[0], one_step((X, Y))[0])
