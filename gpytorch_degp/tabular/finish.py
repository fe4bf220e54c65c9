"""From trained runs to a calibrated predictor."""

from collections.abc import Sequence

import numpy as np
import torch

from ..distributions import Marginals
from ..likelihoods import as_observation_model
from ..models import as_method
from ..prediction.calibration import MAX_SEEN, HeldOut, calibrate_on, held_out_from
from .drift import with_drift
from .linear import fit_linear
from .predictor import Predictor
from .sample import Sample
from .side_by_side import Run


@torch.no_grad()
def view_of(predictor: Predictor, sample: Sample, rows: np.ndarray) -> HeldOut:
    """What an uncalibrated predictor, and its linear model, say of these rows."""
    marginals = Marginals.concatenate(list(predictor.in_chunks(sample.x[rows])))
    like = marginals.loc
    linear = predictor.linear_outputs(like.new_tensor(sample.x[rows]))[:, : like.shape[-1]]
    y = torch.tensor(sample.y[rows], device=like.device)
    return held_out_from(predictor.likelihood, marginals, y, like.new_tensor(sample.weight[rows]), linear)


def held_out_of(runs: Sequence[Run], sample: Sample) -> list[HeldOut]:
    scored = (run for run in runs if len(run.fold.held_out))
    return [view_of(Predictor(run.encoder, run.model, run.families), sample, run.fold.held_out) for run in scored]


def finish(runs: Sequence[Run], sample: Sample, calibrate: bool) -> Predictor:
    final = runs[-1]
    predictor = Predictor(final.encoder, final.model, final.families)
    if calibrate:
        fit_linear(runs, sample.y, sample.weight)
    folds, refines = held_out_of(runs, sample) if calibrate else [], as_observation_model(predictor.likelihood).refines
    seen = view_of(predictor, sample, final.sample_rows(MAX_SEEN)) if refines else None
    later = calibrate and sample.times is not None and bool(final.families)
    # A calm period would scale down the members' doubt about later ones.
    options = {"least_scale": 1.0} if later else {}
    calibration = calibrate_on(as_method(predictor.model), predictor.likelihood, folds, seen=seen, **options)
    if "share" in calibration:
        predictor.model.ensemble.linear_share[: len(calibration["share"])] = calibration["share"]
    if later:
        predictor.likelihood.families = with_drift(predictor.families, final, sample)
    return predictor
