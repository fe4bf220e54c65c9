"""From trained runs to a calibrated predictor."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..data.clusters import cluster_means
from ..distributions import Marginals
from ..gp.adaptive_kernel import AdaptiveKernel
from ..gp.prior_fitting import fit_prior
from ..likelihoods import as_observation_model
from ..models import as_method
from ..prediction.calibration import (
    MAX_SEEN,
    Calibration,
    HeldOut,
    apply_calibration,
    calibrate_on,
    held_out_from,
    solve_calibration,
)
from ..prediction.held_out import losses_in_parts
from ..variational import Remainder
from .drift import with_drift
from .linear import fit_linear
from .predictor import Predictor
from .prior_part import TablePriorPart
from .sample import Sample
from .side_by_side import Run
from .targets import light_tailed_sites_of, working_values
from .unfamiliar import Unfamiliar, Versions

_ROUGH_STEPS, _ROUGH_ROWS = 4, 500
_PRIOR_PART_ROWS, _CHUNK = 100_000, 1024
_FAR_FIELD_RATES, _FAR_FIELD_COST = (16.0, 8.0, 4.0, 2.0, 0.5), 0.005  # In units of the noise, and in nats a target.
# The share of ordinary rows that the far field spares. Unless the noise is additive, its variance moves their means.
_USUAL, _USUAL_IF_ADDITIVE = 0.95, 0.5
_NOVELTY_ROWS = 4096
_REMAINDER_ROWS, _KERNEL_ROWS, _KERNEL_STEPS = 4096, 256, 15


def finish(runs: Sequence[Run], sample: Sample, calibrate: bool) -> Predictor:
    """The last run's predictor, calibrated on the held-out rows of all runs."""
    final, scored = runs[-1], [run for run in runs if calibrate and len(run.fold.held_out)]
    if calibrate:
        fit_linear(runs, sample.y, sample.weight)
    # The prior part needs the noise, and then explains some of it. So a rough calibration comes first.
    rough = _rough_calibration(scored, sample) if scored and final.kl_weight > 0 else None
    predictor = _with_prior_part(final, sample, rough)
    folds = [
        _view(predictor if run is final else _with_prior_part(run, sample, rough), sample, run.fold.held_out)
        for run in scored
    ]
    refines = as_observation_model(predictor.likelihood).residual_fit() is not None
    seen = _view(predictor, sample, final.training_rows(MAX_SEEN)) if refines else None
    later = calibrate and sample.times is not None and bool(final.families)
    # A calm period would scale down the members' doubt about later ones.
    options: dict[str, Any] = {"least_scale": 1.0, "later": True} if later else {}
    calibration = calibrate_on(as_method(predictor.model), predictor.likelihood, folds, seen=seen, **options)
    _share(predictor, calibration)
    dependent = sample.groups is not None or sample.times is not None
    splits = [(run.encoder, *run.fold) for run in (runs if dependent else [final])]
    x = predictor.as_tensor(sample.x)
    predictor.unfamiliar = Unfamiliar(final.features.shape[1]).to(x.device)
    sizes_far_field = bool(folds and final.families) and predictor.prior_part is not None
    additive = sizes_far_field and all(f.base == "symmetric" and f.num_outputs == 1 for f in final.families)
    predictor.unfamiliar.fit(predictor.encoder, x, splits, _USUAL_IF_ADDITIVE if additive else _USUAL)
    if sizes_far_field:
        _set_far_field(predictor, scored, folds, calibration)
    if later:
        predictor.likelihood.families = with_drift(predictor.families, final, sample)
    return predictor


def held_out_of(runs: Sequence[Run], sample: Sample, most: int) -> list[HeldOut]:
    """What each run's members alone say of at most this many of its held-out rows."""
    return [_view(_predictor(run), sample, run.held_out_rows(most)) for run in runs]


@torch.no_grad()
def add_remainder(predictor: Predictor, run: Run, sample: Sample) -> None:
    """Fit it through means of the training rows. For counts and gates, the members' mean stands for the targets."""
    strategy, rows = predictor.model.variational_strategy, run.training_rows(_REMAINDER_ROWS)
    x = run.features[rows].double()
    mean, known = strategy.member_moments(x).mean, x.new_tensor(working_values(run.families, sample.y[rows]))
    known = pad(known, (0, mean.shape[1] - known.shape[1]), value=torch.nan)
    values = known.where(~known.isnan(), mean)
    # The members' own prior grows without limit away from the data, and is slower to evaluate.
    kernel, standardised = AdaptiveKernel(x.shape[1]).to(x), (values - values.mean(0)) / values.std(0, correction=0)
    fit_prior(kernel, x, standardised.nan_to_num(0, 0, 0).clamp(-6, 6), max_rows=_KERNEL_ROWS, steps=_KERNEL_STEPS)
    strategy.remainder = remainder = Remainder(kernel)
    points, weight = cluster_means(x, remainder.max_rows), x.new_tensor(sample.weight[rows])
    remainder.fit(kernel, x, mean, values, strategy.variance_scale, points=points, weight=weight)


@torch.no_grad()
def _set_far_field(predictor: Predictor, runs: Sequence[Run], folds: list[HeldOut], calibration: Calibration) -> None:
    """Give it the highest rate that costs the held-out rows next to nothing.

    They lie near the training rows, so they can rule out a rate, but cannot show that one is high enough.
    """
    part, unfamiliar = predictor.prior_part, predictor.unfamiliar
    assert part is not None and unfamiliar is not None
    observations, noise = as_observation_model(predictor.likelihood), part.rate
    log_scale = noise.new_tensor(calibration["variance_scale"]).log()
    excess = [
        unfamiliar.excess_in_fold(run.features[run.training_rows(_NOVELTY_ROWS)], run.features[run.fold.held_out])
        for run in runs
    ]

    def loss_at(factor: float) -> Tensor:
        part.rate = factor * noise
        losses: list[Tensor] = []
        for fold, own in zip(folds, excess, strict=True):
            widened = fold.copy()
            widened["added"] = fold["added"] + part.far_field(own)
            losses += losses_in_parts(observations, widened, log_scale, calibration.get("share"))
        return torch.cat(losses).mean()

    most = loss_at(0) + _FAR_FIELD_COST
    for factor in _FAR_FIELD_RATES:
        if loss_at(factor) <= most:
            return


def _predictor(run: Run) -> Predictor:
    return Predictor(run.encoder, run.model, run.families)


@torch.no_grad()
def _view(predictor: Predictor, sample: Sample, rows: np.ndarray) -> HeldOut:
    """What an uncalibrated predictor, and its linear model, say of these rows."""
    x, terms, linear = predictor.as_tensor(sample.x[rows]), [], []
    for chunk in x.split(_CHUNK):
        terms.append(predictor.terms(chunk, versions := Versions.of(predictor.encoder, chunk)))
        linear.append(predictor.model.ensemble.linear_outputs(versions.mean(versions.features)))
    members = Marginals.concatenate([part.members for part in terms])
    novel, shift, effects, _ = map(torch.cat, zip(*(part[1:] for part in terms), strict=True))
    assert members.diag is not None
    marginals = replace(members, loc=members.loc + shift, diag=members.diag + novel)
    fallback = torch.cat(linear)[:, : shift.shape[1]]
    y, weight = predictor.as_tensor(sample.y[rows]), x.new_tensor(sample.weight[rows])
    view = held_out_from(predictor.likelihood, marginals, y, weight, fallback + shift * fallback.any(0))
    view["added"] = effects
    return view


def _share(predictor: Predictor, calibration: Calibration) -> None:
    if "share" in calibration:
        predictor.model.ensemble.linear_share[: len(calibration["share"])] = calibration["share"]


def _rough_calibration(runs: Sequence[Run], sample: Sample) -> Calibration:
    folds = held_out_of(runs, sample, _ROUGH_ROWS)
    return solve_calibration(_predictor(runs[0]).likelihood, folds, steps=_ROUGH_STEPS)[0]


@torch.no_grad()
def _with_prior_part(run: Run, sample: Sample, calibration: Calibration | None) -> Predictor:
    """It is still uncalibrated: only its prior part has seen ``calibration``. A plain ensemble has no such part."""
    predictor = _predictor(run)
    if run.kl_weight == 0:
        return predictor
    calibrated = deepcopy(predictor)
    if calibration is not None:
        apply_calibration(as_method(calibrated.model), calibrated.likelihood, calibration)
        _share(calibrated, calibration)
    ensemble, outputs = calibrated.model.ensemble.float(), run.model.num_outputs  # Exact enough for residuals.

    def members_at(x: Tensor) -> Tensor:
        parts = [ensemble.evaluate_members(predictor.encoder(chunk).float()).mean(0) for chunk in x.split(_CHUNK)]
        return torch.cat(parts).double()

    rows = sample.take(run.training_rows(_PRIOR_PART_ROWS))
    loc, *log_noise = members_at(x := predictor.as_tensor(rows.x)).split(outputs, -1)
    sites_at = light_tailed_sites_of(calibrated.likelihood, rows.y, rows.weight / rows.weight.mean(), *log_noise)
    predictor.prior_part = TablePriorPart.fit(
        predictor.encoder, x, lambda x: members_at(x)[:, :outputs], loc, sites_at, slopes=run.model.regression
    )
    return predictor
