import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset

import gpytorch_degp as degp
from gpytorch_degp.data.folds import MIN_ROWS
from gpytorch_degp.data.sources import as_rows
from gpytorch_degp.data.splits import make_folds
from gpytorch_degp.training.search import default_kl_weight
from gpytorch_degp.training.stopping import Watch, clearly_lower
from test.helpers import regression_data, small_model


def numbered(count, batch_size=None):
    return as_rows((torch.arange(count), torch.arange(count)), batch_size, torch.device("cpu"))


def contents(batches):
    return [row for batch in batches for row in batch.y.tolist()]


@given(st.integers(MIN_ROWS, 7000), st.integers(0, 100))
def test_no_row_is_held_out_twice_or_trained_on_while_held_out(count, seed):
    folds, _ = make_folds(numbered(count), seed)
    for training, held_out in folds:
        assert sorted(contents(training) + contents(held_out)) == list(range(count))
    held_out = [row for _, rows in folds for row in contents(rows)]
    assert len(held_out) == len(set(held_out))


@given(
    st.integers(MIN_ROWS, 300), st.integers(2, 10), st.integers(0, 100), st.sampled_from([torch.bfloat16, torch.long])
)
def test_rows_with_the_same_input_stay_on_one_side(count, copies, seed, dtype):
    labels = torch.arange(count).repeat(copies)
    x = torch.stack([labels // 20, labels % 20]).T.to(dtype)
    folds, _ = make_folds(as_rows((x, labels), None, torch.device("cpu")), seed)
    for training, held_out in folds:
        assert not set(contents(training)) & set(contents(held_out))
        assert abs(held_out.num_rows - count * copies // 5) < copies


def test_a_common_input_is_on_both_sides():
    x = torch.arange(200) % 4
    for training, held_out in make_folds(as_rows((x, x), None, torch.device("cpu")), 0)[0]:
        assert set(contents(training)) == set(contents(held_out)) == {0, 1, 2, 3}


@given(st.integers(1, 300), st.integers(1, 70))
def test_an_epoch_gives_each_row_once_in_even_batches(count, batch_size):
    batches = list(numbered(count, batch_size).epoch(0, 0))
    sizes = [len(batch.x) for batch in batches]
    assert sorted(contents(batches)) == list(range(count))
    assert max(sizes) <= min(batch_size, min(sizes) + 1)


def test_a_prior_that_the_data_contradict_is_weakened():
    kernel = ScaleKernel(RBFKernel()).requires_grad_(False)
    kernel.outputscale = 1e-3
    model, likelihood, (x, y) = small_model(kernel=kernel), GaussianLikelihood(), regression_data(200)
    history = degp.fit(model, likelihood, (x, y), epochs=20, progress=False, seed=0)
    assert history.kl_weight < history.trials[0]["kl_weight"] / 50
    assert (degp.predict(model, likelihood, x).mean - y).std() < 0.5 * y.std()


def test_a_prior_that_does_no_harm_is_kept_and_the_result_is_calibrated():
    model, likelihood, (x, y) = small_model(), GaussianLikelihood(), regression_data(2400, noise=0.7)
    history = degp.fit(model, likelihood, (x[:400], y[:400]), epochs=25, progress=False, seed=0)
    assert history.kl_weight == default_kl_weight(numbered(400), searching=True)
    assert degp.metrics.coverage(degp.predict(model, likelihood, x[400:]), y[400:], 0.9) == pytest.approx(0.9, abs=0.04)


def test_too_few_rows_to_hold_out_give_one_run():
    history = degp.fit(small_model(), GaussianLikelihood(), regression_data(5), epochs=2, progress=False)
    assert history.trials == [] and history.kl_weight == 1


@pytest.mark.parametrize(("gain", "error", "clear"), [(0.15, 0.1, False), (0.25, 0.1, True), (0.005, 1e-4, False)])
def test_a_gain_is_clear_if_it_is_significant_and_matters(gain, error, clear):
    assert clearly_lower(-torch.tensor([gain - error, gain + error]), torch.zeros(2)) == clear


@pytest.mark.parametrize("as_loader", [False, True])
@given(st.integers(5, 12), st.integers(0, 100))
def test_each_fold_has_its_share_of_a_rare_class(as_loader, rare, seed):
    data = TensorDataset(torch.randn(100, 2), (torch.randperm(100) < rare).long())
    folds, _ = make_folds(as_rows(DataLoader(data, 50) if as_loader else data, None, torch.device("cpu")), seed)
    assert len(folds) == 3 and all(abs(sum(contents(held_out)) - rare / 5) < 1.5 for _, held_out in folds)
    assert all(sum(contents(held_out)) for _, held_out in folds)


def test_members_that_memorise_are_stopped_early_and_the_final_run_is_as_long():
    x, y = regression_data(1100, features=8, noise=1.0)

    def error(**options):
        torch.manual_seed(0)
        model, likelihood = small_model(features=8, width=64, extra=0), GaussianLikelihood()
        history = degp.fit(model, likelihood, (x[:100], y[:100]), kl_weight=0, progress=False, seed=0, **options)
        return (degp.predict(model, likelihood, x[100:]).mean - x[100:, 0].sin()).square().mean(), len(history)

    (stopped, epochs), (whole, all_epochs) = error(calibrate=True), error()
    assert epochs < all_epochs / 4 and stopped < whole / 2


@pytest.mark.parametrize(("gain", "stops_at"), [(0.0, 8), (0.001, 8), (0.01, None)])
def test_the_watch_ends_a_long_run_that_gains_little(gain, stops_at):
    watch = Watch(iter(torch.randn(1, 50) - gain * torch.arange(20.0)[:, None]).__next__)
    assert next((epoch for epoch in range(1, 20) if watch.should_stop(epoch, 100, dict)), None) == stops_at


def test_the_watch_keeps_the_last_epoch_unless_an_earlier_one_is_clearly_better():
    noise = 0.1 * torch.randn(3, 400)
    noise -= noise.mean(1, keepdim=True)
    for rise, prefers_last, kept in [(0.005, True, 3), (0.005, False, 2), (0.1, True, 2)]:
        watch = Watch(iter(noise + torch.tensor([[1], [0], [rise]])).__next__, prefers_last)
        assert not any(watch.should_stop(epoch, 100, dict) for epoch in (1, 2))
        assert watch.finish(3, dict)[1] == kept - 1
