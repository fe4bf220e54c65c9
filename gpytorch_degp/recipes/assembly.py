"""From members and a plan to a model and its likelihood."""

from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn

from .._internal.modes import device_of
from .._internal.random import seeded
from ..data import rows as _rows
from ..ensembles import BaseEnsemble
from ..ensembles.shared import SharedEnsemble
from ..models import as_method
from . import priors, training
from .choices import Choices
from .inputs import PriorInputs
from .plan import NetworksGP, Plan
from .pretrained import PositionsGP, PretrainedGP
from .sample import Sample
from .single import Labelled, describe_shared
from .targets import build_likelihood

Pair = tuple[NetworksGP, Likelihood]
_PRIOR_ROWS = 320


def around_whole(ensemble: Any, description: str, plan: Plan, sample: Sample, noise: Tensor | None) -> Pair:
    """``noise`` is the mean squared error of networks that already fit a regression."""
    reader = _reader(ensemble, plan, sample)
    sampler = priors.build_sampler(plan.kinds, plan.padding, max(4, plan.batch_size // 8))
    prior = prior_for(plan, 2, _first_rows(reader, ensemble, plan, sample))
    model = against_the_kl(NetworksGP, ensemble, plan, prior, measurement_sampler=sampler, prior_inputs=reader)
    model.variational_strategy.row_summary = reader.row_summary
    if plan.seen and noise is not None:
        noise = torch.maximum(noise, _noise_without_the_networks(prior, sample))
    likelihood = _likelihood(plan, ensemble, sample, prior.noise if noise is None else noise)
    model.fit_defaults = training.fit_defaults(plan, model, ensemble.members[0])
    points = f"{sampler.num_points} a step, from a {type(sampler).__name__}"
    return _finished(model, likelihood, description, f"{prior.description} on {reader.describe()}", prior.scale, points)


def around_adapters(ensemble: SharedEnsemble, plan: Plan, sample: Sample, labelled: Labelled | None) -> Pair:
    first = _first_features(ensemble, plan, sample, labelled)
    prior = prior_for(plan, 1, first)
    model = against_the_kl(NetworksGP, ensemble, plan, prior, prior_inputs=ensemble.prior_inputs)
    model.variational_strategy.row_summary, noise = ensemble.row_summary, prior.noise
    if labelled is not None and (floor := _least_noise(ensemble, plan, sample)) is not None:
        noise = floor
    model.fit_defaults = training.fit_defaults(plan, model, ensemble.trunk.network)
    texts = describe_shared(ensemble, plan), f"{prior.description} on the frozen features"
    return _finished(model, _likelihood(plan, ensemble, sample, noise), *texts, prior.scale)


def around_heads(ensemble: SharedEnsemble, plan: Plan, sample: Sample, labelled: Labelled | None) -> Pair:
    by_position = plan.reads in ("tokens", "choices")
    model = (PositionsGP if by_position else PretrainedGP)(ensemble, plan)
    likelihood = _likelihood(plan, ensemble, sample, None).to(device_of(ensemble))
    model.to(device_of(ensemble))
    if by_position:
        model.variational_strategy.row_summary = ensemble.row_summary
    else:  # The posterior's own variance says all that a distance would.
        model.variational_strategy.row_summary = _no_summary
    if labelled is not None:
        model.first_rows = _first_features(ensemble, plan, sample, labelled)
        if (floor := _least_noise(ensemble, plan, sample)) is not None:
            model.closed_form.least_noise = floor.to(ensemble.centre)
        model.closed_form.fit(model, likelihood, labelled)
    model.fit_defaults = training.defaults_for_heads(plan, heads_learn=model.closed_form.heads_learn)
    count = len(model.variational_strategy.inducing_points)
    prior = f"RBFKernel on the frozen features, through {count} inducing points"
    prior += ", around the network's own outputs" * plan.fitted
    return _finished(model, likelihood, describe_shared(ensemble, plan), prior, model.covar_module.outputscale.mean())


def _no_summary(x: Any) -> None:
    return None


def prior_for(plan: Plan, depth: int, first_rows: Any) -> priors.Prior:
    if plan.task != "regression":
        return priors.logit_prior(depth, plan.num_outputs, softmax=plan.task == "classes")
    with seeded(0):
        rows, y, moments = first_rows
        return priors.regression_prior(depth, rows, y, moments, plan.output_dtype or torch.float32)


def against_the_kl(kind: Any, ensemble: BaseEnsemble, plan: Plan, prior: priors.Prior, **options: Any) -> Any:
    # λ is noise on each logit, and would count as mutual information on familiar inputs too.
    diagonal_factor = 0.01 if plan.task == "regression" else 0.002
    model = kind(ensemble, prior.kernel, mean_module=prior.mean, diagonal_factor=diagonal_factor, **options)
    for part in (model.covar_module, model.mean_module):
        part.to(plan.output_dtype or ensemble.dtype)
    if plan.task == "regression" and plan.num_outputs > 1 and not plan.released:
        ensemble.register_buffer("output_units", prior.variances.sqrt().to(plan.output_dtype or ensemble.dtype))
    model.plan = plan
    return model


def _reader(ensemble: BaseEnsemble, plan: Plan, sample: Sample) -> PriorInputs:
    return PriorInputs([ensemble.cast(x) for x in sample.batches[:8]], plan.kinds, plan.padding).to(device_of(ensemble))


def _first_rows(reader: nn.Module, ensemble: BaseEnsemble, plan: Plan, sample: Sample) -> Any:
    if plan.task != "regression":
        return None
    batches, device = [ensemble.cast(x) for x in sample.batches[:8]], device_of(ensemble)
    rows = priors.first_rows(lambda x: _rows.call(reader, _rows.move(x, device)), batches)
    return rows, sample.y, sample.moments()


def _first_features(ensemble: SharedEnsemble, plan: Plan, sample: Sample, labelled: Labelled | None) -> Any:
    if plan.task != "regression":
        return None
    features = ensemble.centre.expand(len(sample.y), -1) if labelled is None else labelled.features[:_PRIOR_ROWS]
    return ensemble.standardised(features).cpu(), sample.y[:_PRIOR_ROWS].clone(), sample.moments()


def _least_noise(ensemble: SharedEnsemble, plan: Plan, sample: Sample) -> Tensor | None:
    if not plan.seen or plan.task != "regression":
        return None
    prior = prior_for(plan, 2, _first_rows(_reader(ensemble, plan, sample), ensemble, plan, sample))
    return _noise_without_the_networks(prior, sample)


def _noise_without_the_networks(prior: priors.Prior, sample: Sample) -> Tensor:
    """Twice what a GP on the inputs leaves unexplained, as a network that has memorised the noise adds it once more."""
    assert prior.noise is not None
    return torch.minimum(2 * prior.noise, sample.moments()[1])


def _likelihood(plan: Plan, ensemble: BaseEnsemble, sample: Sample, noise: Tensor | None) -> Likelihood:
    likelihood = build_likelihood(plan.task, plan.num_outputs, sample.moments()[1], noise)
    return likelihood.to(plan.output_dtype or ensemble.dtype)


def _finished(model: Any, likelihood: Likelihood, members: str, prior: str, scale: Any, points: str = "none") -> Pair:
    plan, strategy, device = model.plan, model.variational_strategy, device_of(model.ensemble)
    as_method(model).record.trained, white = plan.seen, strategy.diagonal_factor * (not strategy.has_inducing_points)
    model.choices = Choices(
        plan.kind, plan.task, members, type(likelihood).__name__, prior, float(scale), white, points,
        model.fit_defaults,
    )  # fmt: skip
    return model.to(device).train(), likelihood.to(device)
