import math
import random
from copy import deepcopy

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import gpytorch_degp as degp
from gpytorch_degp.training.loop import snapshot
from test.helpers import assert_same_state, regression_data, small_model

X, Y = regression_data()
PAIRS = TensorDataset(X, Y)


def fit(model, data=(X, Y), likelihood=None, **options):
    options = {"epochs": 3, "kl_weight": 0.1, "progress": False, "seed": 0, **options}
    return degp.fit(model, likelihood or GaussianLikelihood(), data, **options)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


@pytest.mark.parametrize(
    "data",
    [(X, Y), (X.double().numpy(), Y[:, None]), Subset(PAIRS, range(40)), DataLoader(PAIRS, 39, shuffle=True), Stream()],
    ids=["tensors", "arrays", "dataset", "loader", "stream"],
)
def test_learns_from_any_data(data):
    model, likelihood = small_model(), GaussianLikelihood()
    history = fit(model, data, likelihood, epochs=100, kl_weight=0.01)
    assert len(history) == 100 and not model.training and not likelihood.training
    assert history.loss[-1] == pytest.approx(-history.terms["log likelihood"][-1] - history.terms["KL"][-1])
    assert (degp.predict(model, likelihood, X).mean - Y).square().mean().sqrt() < 0.35 * Y.std()


def test_is_the_plain_gpytorch_loop():
    model, likelihood = small_model(extra=0).double(), GaussianLikelihood().double()
    mll = degp.FunctionalELBO(deepcopy(likelihood), deepcopy(model), kl_weight=0.1)
    optimizer = torch.optim.SGD([*model.parameters(), *likelihood.parameters()], 1e-4, momentum=0.9)
    fit(model, (X, Y), likelihood, optimizer=optimizer, scheduler=ExponentialLR(optimizer, 0.5), familiarity=False)
    optimizer = torch.optim.SGD(mll.parameters(), 1e-4, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        (-mll(mll.model(X), Y)).backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] /= 2
    state = model.state_dict()
    del state["variational_strategy.record.seen_rows"]  # Only fit knows them.
    torch.testing.assert_close(state, mll.model.state_dict())
    torch.testing.assert_close(likelihood.noise, mll.likelihood.noise)


@pytest.mark.parametrize(("interval", "count"), [("step", 12), ("epoch", 3)])
def test_scheduler_intervals(interval, count):
    model = small_model()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def scheduler(optimizer, intervals):
        assert intervals == count
        return ExponentialLR(optimizer, 0.5)

    fit(model, batch_size=10, optimizer=optimizer, scheduler=scheduler, scheduler_interval=interval)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.01 * 0.5**count)


def test_plateau_scheduler_follows_the_validation_loss():
    model = small_model()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    plateau = ReduceLROnPlateau(optimizer)
    history = fit(model, optimizer=optimizer, scheduler=plateau, validation=0.25)
    assert plateau.best == pytest.approx(min(history.validation_loss), rel=1e-3)


def test_early_stopping_keeps_the_best_epoch():
    model, likelihood = small_model(), GaussianLikelihood()
    history = fit(model, (X, Y), likelihood, epochs=200, validation=(X, -Y), patience=3, calibrate=False)
    assert len(history) == history.best_epoch + 4 < 200
    loss = -degp.predict(model, likelihood, X).log_prob(-Y).mean()
    assert loss.item() == pytest.approx(min(history.validation_loss), rel=1e-5)


def test_patience_uses_the_validation_rows_that_the_model_asks_for():
    model = small_model()
    model.fit_defaults = degp.FitDefaults(validation=0.25)
    assert fit(model, patience=1, calibrate=False).best_epoch is not None


def test_a_rate_for_a_likelihood_that_the_optimiser_has_is_refused():
    optimizer = torch.optim.Adam((likelihood := GaussianLikelihood()).parameters())
    with pytest.raises(ValueError, match="likelihood_lr"):
        fit(small_model(), likelihood=likelihood, optimizer=optimizer, likelihood_lr=0.1)


def test_frozen_networks_are_not_copied():
    model = small_model()
    model.add_module("frozen", nn.Linear(2, 2).requires_grad_(False))
    shared = [key for key, value in snapshot(model).items() if value.data_ptr() == model.frozen.weight.data_ptr()]
    assert shared == ["frozen.weight"]


def test_callback_can_stop():
    assert len(fit(small_model(), epochs=10, callback=lambda history: len(history) == 2)) == 2


def test_the_progress_bar_is_drawn_only_on_a_terminal(capsys, monkeypatch):
    fit(small_model(), progress=True)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    fit(small_model())
    assert capsys.readouterr() == ("", "")
    fit(small_model(), progress=True)
    assert "3/3" in capsys.readouterr().err


def test_seed_repeats_a_run_and_leaves_global_state_alone():
    def states():
        return random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()

    first = small_model()
    second, other, before = deepcopy(first), deepcopy(first), states()
    for model, seed in ((first, 1), (second, 1), (other, 2)):
        fit(model, DataLoader(PAIRS, 16, shuffle=True), seed=seed)
    assert states() == before
    assert_same_state(first, second)
    assert not torch.equal(first.ensemble.layers[0].weight, other.ensemble.layers[0].weight)


def test_mixed_precision_covers_only_training_of_the_members():
    model, dtypes = small_model(), []
    model.ensemble.layers[0].register_forward_hook(lambda module, inputs, output: dtypes.append(output.dtype))
    expected = fit(deepcopy(model)).loss
    dtypes.clear()
    assert fit(model, mixed_precision=True).loss == pytest.approx(expected, rel=0.1)
    model(X)
    assert dtypes == [torch.bfloat16] * 3 + [torch.float32]


def test_last_batch_of_one_row_with_batch_norm():
    ensemble = degp.Ensemble(lambda: nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)), 3)
    history = fit(degp.DeepEnsembleGP(ensemble, degp.NNGPKernel(1)), DataLoader(PAIRS, 39))
    assert all(map(math.isfinite, history.loss))
    assert ensemble.members[0][1].num_batches_tracked == 3


def test_fixed_noise_follows_its_rows():
    y, noise = Y + 5 * (torch.arange(40) % 2), torch.tensor([0.01, 1e4]).repeat(20)
    model, likelihood = small_model(), gpytorch.likelihoods.FixedNoiseGaussianLikelihood(noise)
    fit(model, (X, y), likelihood, epochs=30, batch_size=16)
    assert (model(X).mean - Y).abs().mean() < 0.3


@pytest.mark.parametrize(
    ("poison", "cause"),
    [(lambda weight: weight * math.inf, "penalty"), (lambda weight: (weight * 0).sqrt(), "gradient")],
)
def test_divergence_names_its_cause_and_keeps_the_last_good_state(poison, cause):
    model, good = small_model(), []

    def penalty(model, batch_size):
        weight = model.ensemble.layers[0].weight.square().sum()
        return poison(weight) if len(good) == 2 else 0 * weight

    with pytest.raises(degp.NonFiniteLossError, match=f"step 1 of epoch 3: the {cause}"):
        fit(model, epochs=5, batch_size=10, regularizers=[penalty], callback=lambda _: good.append(deepcopy(model)))
    assert_same_state(model, good[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": (X, Y[:5])}, "one target for each input"),
        ({"data": (X[:0], Y[:0])}, "at least one row"),
        ({"data": (X, Y / 0)}, "finite targets"),
        ({"data": X}, r"data as \(x, y\)"),
        ({"data": DataLoader(X)}, "pairs"),
        ({"data": DataLoader(PAIRS, 8), "batch_size": 4}, "has its own"),
        ({"data": (X[:5], Y[:5]), "calibrate": True}, "Cannot hold rows out"),
        ({"likelihood": degp.TemperedSoftmaxLikelihood(2)}, "whole numbers"),
        ({"epochs": 0}, "epochs"),
        ({"kl_weight": "best"}, "kl_weight"),
        ({"patience": 2}, "needs validation"),
        ({"validation": 1.5}, "between 0 and 1"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "none of them"),
        ({"optimizer": torch.optim.Adam, "lr": 0.1}, "both lr and an optimizer"),
    ],
)
def test_bad_arguments_change_nothing(options, message):
    model = small_model()
    before = deepcopy(model)
    with pytest.raises((ValueError, TypeError), match=message):
        fit(model, **options)
    assert_same_state(model, before)


def test_members_may_have_complex_weights():
    class Spectral(nn.Linear):
        def forward(self, x):
            return super().forward(x.to(torch.cfloat)).real

    members = degp.Ensemble(lambda: Spectral(X.shape[1], 1, dtype=torch.cfloat), 3)
    history = fit(degp.DeepEnsembleGP(members, degp.NNGPKernel(1)), epochs=20)
    assert history.loss[-1] < history.loss[0]
