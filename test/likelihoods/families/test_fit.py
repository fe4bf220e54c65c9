"""`TargetLikelihood` under `fit`, and the units of the other likelihoods."""

import io

import gpytorch
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import gpytorch_degp as degp

OPTIONS = {"epochs": 25, "lr": 0.03, "kl_weight": 0.02, "seed": 0, "progress": False}
X = torch.randn(1400, 2, generator=torch.Generator().manual_seed(0))
F, TRAIN, NEW = 0.7 * X[:, 0].double(), slice(400), slice(400, None)


def build(outputs=1, noise_outputs=False):
    torch.manual_seed(0)
    ensemble = degp.MLPEnsemble(2, (16,), outputs * (1 + noise_outputs), num_members=4)
    return degp.DeepEnsembleGP(ensemble, degp.NNGPKernel(1), noise_outputs=noise_outputs)


def fitted(y, *arguments, noise_outputs=False, bounds=None, **options):
    likelihood = degp.TargetLikelihood(y[TRAIN], *arguments, bounds=bounds)
    model = build(likelihood.num_outputs, noise_outputs)
    degp.fit(model, likelihood, (X[TRAIN], y[TRAIN]), **OPTIONS | options)
    return model, likelihood


def noise(seed=0):
    return torch.tensor(np.random.default_rng(seed).normal(size=len(X)))


def test_censored_durations_are_predicted_at_their_real_length():
    real, end = 1e7 * (F + 0.4 * noise()).exp(), 1e7 * noise(1).exp()
    pair = fitted(degp.pack_targets(real.minimum(end), censored=end < real), validation=0.25)
    prediction = degp.predict(*pair, X[NEW])
    assert (prediction.quantile(0.5) / 1e7).log().sub(F[NEW]).abs().mean() < 0.1
    assert degp.metrics.coverage(prediction, real[NEW], 0.8) == pytest.approx(0.8, abs=0.07)


def test_values_known_only_by_their_bracket_give_the_real_spread():
    real = 3 * F + noise()
    low = (real / 3).floor() * 3
    prediction = degp.predict(*fitted(degp.pack_targets(low, upper=low + 3), "symmetric"), X[NEW])
    assert degp.metrics.rmse(prediction, real[NEW]) < 1.1
    assert prediction.stddev.mean() == pytest.approx(1, abs=0.2)


def test_exposure_gives_rates_and_has_to_come_again():
    exposure = 1e4 * (2 * noise()).exp()
    y = torch.poisson(exposure * 1e-4 * F.exp(), torch.Generator().manual_seed(0))
    model, likelihood = fitted(degp.pack_targets(y, exposure=exposure))
    assert likelihood.names == ["count"]
    assert (1e4 * degp.predict(model, likelihood, X[NEW], exposure=1).mean).log().sub(F[NEW]).abs().mean() < 0.1
    mean = degp.export(model, likelihood, X[:3]).module()(X[:9], exposure[:9].float())[0]
    torch.testing.assert_close(mean, degp.predict(model, likelihood, X[:9], exposure=exposure[:9]).mean)
    with pytest.raises(ValueError, match="Expected exposure="):
        degp.predict(model, likelihood, X)
    with pytest.raises(ValueError, match="Expected an exposure"):
        degp.fit(model, likelihood, (X, y), **OPTIONS)


def test_two_modes_leave_their_gap_empty_and_survive_a_state_dict():
    high = noise() < 2 * F
    y = torch.where(high, 2 + X[:, 1] / 2, -2) + 0.2 * noise(1)
    model, likelihood = fitted(y, "multimodal", noise_outputs=True)
    prediction = degp.predict(model, likelihood, X[NEW])
    assert (prediction.cdf(0 * y[NEW] + 0.3) - prediction.cdf(0 * y[NEW] - 1)).mean() < 0.03
    assert (1 - prediction.cdf(0 * y[NEW]) - torch.special.ndtr(2 * F[NEW])).abs().mean() < 0.07
    file, fresh = io.BytesIO(), degp.TargetLikelihood(7 * y[NEW], "multimodal").eval()
    torch.save(likelihood.state_dict(), file)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(degp.predict(model, fresh, X[NEW]).mean, prediction.mean)


def test_fit_finds_the_shape_of_the_noise():
    y = F + torch.where(noise() > 0.5, 1.0, -0.5) + 0.1 * noise(1)
    model, likelihood = fitted(y, "skewed", calibrate=True, validation=0.2)
    best = -np.log(0.1 * np.sqrt(2 * np.pi * np.e)) + 0.31 * np.log(0.31) + 0.69 * np.log(0.69)
    assert degp.metrics.nll(degp.predict(model, likelihood, X[NEW]), y[NEW]) < -best + 0.5


def test_a_few_small_counts_do_not_inflate_every_row_s_standard_deviation():
    y = (25 * F.exp() + 6 * noise()).round().clamp_min(1)
    likelihood, model = degp.TargetLikelihood(y[:120], "positive"), build(noise_outputs=True)
    degp.fit(
        model, likelihood, (X[:120], y[:120]), validation=(X[120:400], y[120:400]), **OPTIONS | {"calibrate": True}
    )
    prediction = degp.predict(model, likelihood, X[NEW])
    assert prediction.stddev.median() < 1.3 * degp.metrics.rmse(prediction, y[NEW])
    likelihood.raw_deg_free.data.fill_(-3)
    assert (degp.predict(model, likelihood, X[NEW]).stddev / prediction.stddev).median() < 1.3


def test_a_unit_a_shift_and_rows_of_weight_zero_leave_the_answer():
    def interval(unit, shift, extra=0):
        y, weight = unit * (F + noise())[: 100 + extra] + shift, 1.0 * (torch.arange(100 + extra) < 100)
        y[100:] = -9999
        model, likelihood = build(), degp.TargetLikelihood(y, "symmetric", sample_weight=weight)
        options = OPTIONS | {"epochs": 3, "calibrate": True, "validation": (X[NEW], unit * F[NEW] + shift)}
        degp.fit(model.double(), likelihood, (X[: len(y)], y), sample_weight=weight, **options)
        return (torch.stack(degp.predict(model, likelihood, X[:9]).interval()) - shift) / unit

    plain = interval(1, 0)
    for change in ((1e-9, 0), (1e9, 0), (1, 1e9), (1, 0, 20)):
        torch.testing.assert_close(interval(*change), plain, atol=1e-3, rtol=0)


def test_a_stock_loop_and_a_baseline_take_it():
    y = (5 + 3 * F + noise()).clamp(max=6)
    likelihood = degp.TargetLikelihood(y[TRAIN])
    assert likelihood.bounds == [(None, 6)]
    model = build()
    mll = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=400, beta=0.1)
    optimizer = torch.optim.Adam(mll.parameters(), 0.05)
    for _ in range(60):
        optimizer.zero_grad()
        (-mll(model(X[:100]), y[:100])).backward()
        optimizer.step()
    outcome = likelihood.eval()(model.eval()(X[:50]))
    assert outcome.sample().max() == 6 and (outcome.mean.mean(0) - y[:50]).abs().mean() < 0.8
    plain = degp.baselines.DeepEnsemble(degp.MLPEnsemble(2, (16,), 1, num_members=3))
    degp.fit(plain, likelihood, (X[TRAIN], y[TRAIN]), epochs=15, lr=0.03, progress=False)
    assert degp.metrics.rmse(degp.predict(plain, likelihood, X[NEW]), y[NEW]) < 0.9


@pytest.mark.parametrize("kind", ["gaussian", "counts", "family"])
def test_draws_share_one_function(kind):
    """At one input repeated, the variance of a total is n² times the epistemic one, plus n times the noise's."""
    likelihood = {
        "gaussian": gpytorch.likelihoods.GaussianLikelihood,
        "counts": degp.CountLikelihood,
        "family": lambda: degp.TargetLikelihood(F, "symmetric"),
    }[kind]()
    prediction = degp.predict(build(), likelihood, 8 * torch.ones(50, 2))
    expected = 50**2 * prediction.epistemic_variance[0] + 50 * prediction.aleatoric_variance[0]
    assert expected > 2 * prediction.variance.sum()
    assert prediction.sample(4000, seed=0).sum(1).var() == pytest.approx(expected.item(), rel=0.15)


def test_draws_share_the_prior_s_own_part_too():
    ensemble, kernel = degp.MLPEnsemble(2, (4,), 1, num_members=3), gpytorch.kernels.RBFKernel()
    model, likelihood = (
        degp.DeepEnsembleGP(ensemble, kernel, inducing_points=X[:8]),
        gpytorch.likelihoods.GaussianLikelihood(),
    )
    model.variational_strategy.variance_scale.fill_(2)
    prediction = degp.predict(model, likelihood, 8 * torch.ones(20, 2), batch_size=7)
    expected = 20**2 * prediction.epistemic_variance[0] + 20 * prediction.aleatoric_variance[0]
    assert prediction.sample(3000, seed=0).sum(1).var() == pytest.approx(expected.item(), rel=0.15)
    model.variational_strategy.variance_scale.fill_(1)
    with pytest.raises(RuntimeError, match="has changed"):
        prediction.sample()


@pytest.mark.parametrize("loader", [False, True])
@pytest.mark.parametrize("kind", [degp.GammaLikelihood, degp.LogNormalLikelihood, degp.ZeroInflatedLikelihood])
def test_the_unit_of_an_amount_changes_the_answer_by_that_unit(kind, loader):
    def mean(unit):
        y, likelihood = unit * (F + 0.3 * noise()).exp()[:64].float(), kind()
        model = build(getattr(likelihood, "num_outputs", 1))
        data = DataLoader(TensorDataset(X[:64], y), 64, collate_fn=lambda rows: torch.utils.data.default_collate(rows))
        degp.fit(model, likelihood, data if loader else (X[:64], y), **OPTIONS | {"epochs": 4})
        return degp.predict(model, likelihood, X[:9]).mean / unit

    for unit in (1e-9, 1e9):
        torch.testing.assert_close(mean(unit), mean(1), rtol=1e-2, atol=0)


@pytest.mark.parametrize("typical", [0.02, 30.0, 400.0])
def test_f_is_the_logarithm_itself_for_targets_of_an_ordinary_size(typical):
    likelihood = degp.GammaLikelihood()
    likelihood.adapt(torch.tensor([typical]))
    assert likelihood(torch.tensor([typical]).log()).mean.item() == pytest.approx(typical)


def test_a_state_without_a_unit_has_none():
    likelihood, old = degp.CountLikelihood(), {"log_dispersion": torch.zeros(1)}
    likelihood.adapt(torch.tensor([0, 2e5]))
    assert likelihood(torch.zeros(1)).mean.item() == pytest.approx(1e5)
    likelihood.load_state_dict(old)
    assert likelihood(torch.zeros(1)).mean.item() == pytest.approx(1)


def test_no_floor_on_the_noise_binds_in_silence():
    y, likelihood = 1e-6 * F.float(), degp.HeteroscedasticLikelihood()
    degp.fit(build(noise_outputs=True), likelihood, (X[:64], y[:64]), **OPTIONS | {"epochs": 1})
    assert likelihood.noise(torch.zeros(1)).sqrt().item() == pytest.approx(1e-6, rel=1e-3)
    data, options = (X[:64], y[:64]), OPTIONS | {"epochs": 1}
    degp.fit(build(), likelihood := gpytorch.likelihoods.GaussianLikelihood(), data, **options)
    assert likelihood.noise.item() < 2 * y[:64].var()
    with pytest.raises(ValueError, match="noise cannot fall below"):
        plain = degp.baselines.DeepEnsemble(build().ensemble)
        degp.fit(plain, gpytorch.likelihoods.GaussianLikelihood(), data, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exposure": [1, -1, 1]}, "not negative, got -1 at position 1"),
        ({"exposure": [1, 1, np.nan]}, "neither missing nor infinite, got nan at position 2"),
        ({"exposure": [0, 0, 1]}, "target of 0 where the exposure is 0, got 2 at position 1"),
        ({"exposure": [1, 1]}, "each of 3 rows"),
        ({"censored": [0, 2, 1]}, "true or false, got 2"),
        ({"censored": True}, "Every value of y is censored"),
        ({"upper": [1, 1, 5]}, "at least y"),
    ],
)
def test_bad_targets_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        degp.TargetLikelihood(degp.pack_targets([0, 2, 3], **options))
