"""From members and a plan to a model and its likelihood."""

from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn

from .._internal.modes import device_of
from ..data import rows as _rows
from ..ensembles import BaseEnsemble
from ..ensembles.shared import SharedEnsemble
from ..likelihoods import HeteroscedasticLikelihood
from ..models import as_method
from . import members, priors, training
from .choices import Choices
from .inputs import PriorInputs
from .labelled import Labelled
from .model import NetworksGP
from .plan import Plan
from .pretrained import PositionsGP, PretrainedGP
from .remoteness import Remoteness
from .sample import Sample
from .single import describe_shared
from .targets import build_likelihood
from .units import Units

Pair = tuple[NetworksGP, Likelihood]
_PRIOR_ROWS = 320
_KL_INTERVAL = 3  # For small CNNs the KL and its points are a third of a step.


def put_in_units(ensemble: BaseEnsemble, plan: Plan, sample: Sample) -> tuple[Units, Likelihood | None]:
    """Let the members read and give the data's own units. If they give variances, returns the likelihood for those."""
    varying = None
    if plan.variance is not None:  # A learned variance is itself uncertain. Trained networks keep their own reading.
        varying = HeteroscedasticLikelihood(plan.num_outputs, heavy_tails=not plan.fitted)
        varying.adapt(sample.all_targets)
    units = Units(sample, plan, 0.0 if varying is None else varying.log_unit).to(device_of(ensemble))
    units.attach(ensemble)
    ensemble.input_dtype = plan.input_dtype
    return units, varying


def around_whole(ensemble: BaseEnsemble, plan: Plan, sample: Sample, error: Tensor | None = None) -> Pair:
    """``error`` is the mean squared error of networks that already fit a regression."""
    units, varying = put_in_units(ensemble, plan, sample)
    reader = _reader(ensemble, plan, sample)
    sampler = priors.build_sampler(plan.kinds, plan.padding, max(4, plan.batch_size // 8))
    prior = priors.prior_for(plan, 2, _first_rows(reader, ensemble, plan, sample))
    options: Any = dict(measurement_sampler=sampler, prior_inputs=reader, noise_outputs=varying is not None)
    model = _against_the_kl(ensemble, plan, prior, **options)
    model.variational_strategy.row_summary = reader.row_summary
    noise = prior.noise if error is None else _error_on_new_rows(error, prior, sample) if plan.seen else error
    if varying is not None and error is not None and plan.seen:
        log_noise = torch.cat([members.outputs_on(ensemble, x) for x in sample.batches[:4]], 1).chunk(2, -1)[1]
        varying.log_scale.data.copy_((noise / varying.noise(log_noise.mean(0)).mean(0)).log().clamp_min(0))
    likelihood = varying or _likelihood(plan, sample, noise)
    model.fit_defaults = training.fit_defaults(plan, model, members.first_network(ensemble))
    texts = members.describe(plan, units.parts), f"{prior.description} on {reader.describe()}"
    if plan.route == "factory" and plan.kind == "images" and plan.task != "regression":
        model.kl_interval = _KL_INTERVAL
    when = "a step" if model.kl_interval == 1 else f"at one step in {model.kl_interval}, with the KL"
    points = f"{sampler.num_points} {when}, from a {type(sampler).__name__}"
    return _finished(model, likelihood, *texts, prior.scale, points)


def around_adapters(ensemble: SharedEnsemble, plan: Plan, sample: Sample, labelled: Labelled | None) -> Pair:
    """Without ``labelled`` rows, its numbers are left to a state dict."""
    first_rows = None
    if labelled is None:
        ensemble.remoteness = Remoteness.blank(ensemble.centre)
    else:
        ensemble.remoteness = Remoteness.of(labelled.features, labelled.targets(plan))
        first_rows = ensemble.standardised(labelled.features[:_PRIOR_ROWS]).cpu(), sample
    prior = priors.prior_for(plan, 1, first_rows)
    model = _against_the_kl(ensemble, plan, prior, prior_inputs=ensemble.prior_inputs)
    model.variational_strategy.row_summary, noise = ensemble.row_summary, prior.noise
    if labelled is not None and (floor := _least_noise(ensemble, plan, sample, labelled)) is not None:
        noise = floor
    model.fit_defaults = training.fit_defaults(plan, model, ensemble.trunk.network)
    texts = describe_shared(ensemble, plan), f"{prior.description} on the frozen features"
    return _finished(model, _likelihood(plan, sample, noise), *texts, prior.scale)


def around_heads(ensemble: SharedEnsemble, plan: Plan, sample: Sample, labelled: Labelled | None) -> Pair:
    """Without ``labelled`` rows, its numbers are left to a state dict."""
    model: Any = (PositionsGP if plan.by_position else PretrainedGP)(ensemble, plan).to(device_of(ensemble))
    noise = None
    if labelled is not None:
        if (floor := _least_noise(ensemble, plan, sample, labelled)) is not None:
            model.closed_form.assign(least_noise=floor)
        model.closed_form.fit(model, labelled)
        noise = model.closed_form.noise_variance.cpu()
    model.fit_defaults = training.defaults_for_closed_form(plan)
    count = len(model.variational_strategy.inducing_points)
    prior = f"RBFKernel on the frozen features, through {count} inducing points"
    prior += ", around the network's own outputs" * plan.fitted
    texts = describe_shared(ensemble, plan), prior
    return _finished(model, _likelihood(plan, sample, noise), *texts, model.covar_module.outputscale.mean())


def _against_the_kl(ensemble: BaseEnsemble, plan: Plan, prior: priors.Prior, **options: Any) -> NetworksGP:
    # λ is noise on each logit, and would count as mutual information on familiar inputs too.
    diagonal_factor = 0.01 if plan.task == "regression" else 0.002
    model = NetworksGP(ensemble, prior.kernel, mean_module=prior.mean, diagonal_factor=diagonal_factor, **options)
    for part in (model.covar_module, model.mean_module):
        part.to(plan.output_dtype or ensemble.dtype)
    if plan.task == "regression" and plan.num_outputs > 1:
        ensemble.register_buffer("output_units", prior.variances.sqrt().to(plan.output_dtype or ensemble.dtype))
    model.plan = plan
    return model


def _reader(ensemble: BaseEnsemble, plan: Plan, sample: Sample) -> PriorInputs:
    return PriorInputs([ensemble.cast(x) for x in sample.batches[:8]], plan.kinds, plan.padding).to(device_of(ensemble))


def _first_rows(reader: nn.Module, ensemble: BaseEnsemble, plan: Plan, sample: Sample) -> tuple[Tensor, Sample] | None:
    if plan.task != "regression":
        return None
    batches, device = [ensemble.cast(x) for x in sample.batches[:8]], device_of(ensemble)
    return priors.first_rows(lambda x: _rows.call(reader, _rows.move(x, device)), batches), sample


def _least_noise(ensemble: SharedEnsemble, plan: Plan, sample: Sample, labelled: Labelled) -> Tensor | None:
    if not plan.seen or plan.task != "regression":
        return None
    prior = priors.prior_for(plan, 2, _first_rows(_reader(ensemble, plan, sample), ensemble, plan, sample))
    error = (ensemble.last_layer(labelled.features) - labelled.targets(plan)).square().nanmean(0).cpu()
    return _error_on_new_rows(error, prior, sample)


def _error_on_new_rows(error: Tensor, prior: priors.Prior, sample: Sample) -> Tensor:
    """From the networks' mean squared ``error`` on their training rows, by Mallows' Cp.

    The noise is taken to be what a GP on the inputs leaves unexplained. Whatever the networks have memorised of it is
    missing from their error here, and counts twice on a new row.
    """
    assert prior.noise is not None
    return (2 * prior.noise - error).minimum(sample.moments()[1]).maximum(error)


def _likelihood(plan: Plan, sample: Sample, noise: Tensor | None) -> Likelihood:
    return build_likelihood(
        plan.task, plan.num_outputs, sample.moments()[1] if plan.task == "regression" else None, noise
    )


def _finished(model: Any, likelihood: Likelihood, members: str, prior: str, scale: Any, points: str = "none") -> Pair:
    plan, strategy, device = model.plan, model.variational_strategy, device_of(model.ensemble)
    as_method(model).record.trained, white = plan.seen, strategy.diagonal_factor * (not strategy.has_inducing_points)
    model.choices = Choices(
        plan.kind, plan.task, members, type(likelihood).__name__, prior, float(scale), white, points,
        model.fit_defaults,
    )  # fmt: skip
    return model.to(device).train(), likelihood.to(device, plan.output_dtype or model.ensemble.dtype)
