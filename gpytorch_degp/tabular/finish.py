"""From trained runs to a calibrated predictor."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..data.sampling import sample_rows
from ..distributions import Marginals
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
from .conditioning import own_part_of, unfamiliar_of
from .drift import with_drift
from .linear import fit_linear
from .predictor import Predictor
from .sample import Sample
from .side_by_side import Run

_ROUGH_STEPS, _ROUGH_ROWS = 4, 500


@torch.no_grad()
def view_of(predictor: Predictor, sample: Sample, rows: np.ndarray) -> HeldOut:
    """What an uncalibrated predictor, and its linear model, say of these rows."""
    x = predictor.as_tensor(sample.x[rows])
    members, shifts, variances = zip(*(predictor.terms(chunk) for chunk in x.split(1024)), strict=True)
    marginals, shift = Marginals.concatenate(members), torch.cat(shifts)
    marginals, linear = replace(marginals, loc=marginals.loc + shift), predictor.linear_outputs(x)[:, : shift.shape[1]]
    y, weight = predictor.as_tensor(sample.y[rows]), x.new_tensor(sample.weight[rows])
    view = held_out_from(predictor.likelihood, marginals, y, weight, linear + shift * linear.any(0))
    view["added"] = torch.cat(variances)
    return view


def held_out_of(runs: Sequence[Run], sample: Sample) -> list[HeldOut]:
    return [view_of(_predictor(run), sample, run.fold.held_out) for run in runs if len(run.fold.held_out)]


def finish(runs: Sequence[Run], sample: Sample, calibrate: bool, keep_rows: bool) -> Predictor:
    final, scored = runs[-1], [run for run in runs if calibrate and len(run.fold.held_out)]
    if calibrate:
        fit_linear(runs, sample.y, sample.weight)
    # The own part needs the noise, and then explains some of it. So a rough calibration comes first.
    rough = _rough_calibration(scored, sample) if scored and final.kl_weight > 0 else None
    predictor = _with_own_part(final, sample, rough)
    folds = [
        view_of(predictor if run is final else _with_own_part(run, sample, rough), sample, run.fold.held_out)
        for run in scored
    ]
    refines = as_observation_model(predictor.likelihood).residual_fit() is not None
    seen = view_of(predictor, sample, final.sample_rows(MAX_SEEN)) if refines else None
    later = calibrate and sample.times is not None and bool(final.families)
    # A calm period would scale down the members' doubt about later ones.
    options: dict[str, Any] = {"least_scale": 1.0} if later else {}
    _share(predictor, calibrate_on(as_method(predictor.model), predictor.likelihood, folds, seen=seen, **options))
    if later:
        predictor.likelihood.families = with_drift(predictor.families, final, sample)
    dependent = sample.groups is not None or sample.times is not None
    splits = [(run.encoder, *run.fold) for run in (runs if dependent else [final])]
    predictor.unfamiliar = unfamiliar_of(predictor, sample, splits, keep_rows)
    return predictor


def _predictor(run: Run) -> Predictor:
    return Predictor(run.encoder, run.model, run.families)


def _share(predictor: Predictor, calibration: Calibration) -> None:
    if "share" in calibration:
        predictor.model.ensemble.linear_share[: len(calibration["share"])] = calibration["share"]


def _rough_calibration(runs: Sequence[Run], sample: Sample) -> Calibration:
    few = (run.fold.held_out[sample_rows(len(run.fold.held_out), _ROUGH_ROWS).numpy()] for run in runs)
    folds = [view_of(_predictor(run), sample, rows) for run, rows in zip(runs, few, strict=True)]
    return solve_calibration(_predictor(runs[0]).likelihood, folds, steps=_ROUGH_STEPS)[0]


def _with_own_part(run: Run, sample: Sample, calibration: Calibration | None) -> Predictor:
    """It is still uncalibrated: only its own part has seen ``calibration``. A plain ensemble has no such part."""
    predictor = _predictor(run)
    if run.kl_weight > 0:
        calibrated = deepcopy(predictor)
        if calibration is not None:
            apply_calibration(as_method(calibrated.model), calibrated.likelihood, calibration)
            _share(calibrated, calibration)
        predictor.own_part = own_part_of(calibrated, sample, run.fold.training)
    return predictor
