import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from hypothesis import given
from hypothesis import strategies as st

import gpytorch_degp as degp
from gpytorch_degp.training.data import as_rows
from gpytorch_degp.tuning.search import MIN_ROWS, _Trial, default_kl_weight, make_folds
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
def test_rows_with_the_same_input_stay_on_one_side_but_at_the_cuts(count, copies, seed, dtype):
    labels = torch.arange(count).repeat(copies)
    x = torch.stack([labels // 20, labels % 20]).T.to(dtype)
    folds, _ = make_folds(as_rows((x, labels), None, torch.device("cpu")), seed)
    for training, held_out in folds:
        assert len(set(contents(training)) & set(contents(held_out))) <= 2
        assert held_out.num_rows == count * copies // 5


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


@pytest.mark.parametrize(
    ("kl_weight", "gain", "error", "wins"),
    [(0.1, 0.15, 0.1, False), (0.1, 0.25, 0.1, True), (0.1, 0.005, 1e-4, False), (1.0, 0.15, 0.1, True)],
)
def test_a_weaker_prior_needs_a_clear_gain_that_matters(kl_weight, gain, error, wins):
    challenger = _Trial(kl_weight, 1, {}, -torch.tensor([gain - error, gain + error]))
    assert challenger.clearly_beats(_Trial(1.0, 4, {}, torch.zeros(2))) == wins


def test_fourier_members_on_few_rows_get_one_run_of_the_plain_elbo():
    def history(rows, **options):
        torch.manual_seed(0)
        x, y = regression_data(rows)
        model = degp.DeepEnsembleGP(degp.FourierEnsemble(x), RBFKernel().requires_grad_(False))
        return degp.fit(model, GaussianLikelihood(), (x, y), epochs=2, progress=False, seed=0, **options)

    assert history(100) == history(100, kl_weight=1.0, batch_size=256)
    assert history(100, batch_size=64).trials and history(100, groups=torch.arange(100)).trials and history(513).trials
