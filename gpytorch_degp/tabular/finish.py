"""From trained runs to a calibrated predictor."""

from collections.abc import Sequence

from ..likelihoods.families.family import Family
from .calibration import Calibration, HeldOut, calibrate_classes, calibrate_targets, with_skew
from .drift import with_drift
from .linear import fit_linear
from .predictor import Predictor
from .sample import Sample
from .side_by_side import Run


def held_out_of(runs: Sequence[Run], sample: Sample) -> HeldOut:
    parts = [(Predictor(r.encoder, r.model, r.families), r.fold.held_out) for r in runs if len(r.fold.held_out)]
    return HeldOut.of(parts, *sample[:3])


def calibration_of(held_out: HeldOut, families: Sequence[Family], steps: int = 40) -> Calibration:
    return calibrate_classes(held_out) if not families else calibrate_targets(held_out, families, steps=steps)


def finish(runs: Sequence[Run], sample: Sample, calibrate: bool) -> Predictor:
    final = runs[-1]
    predictor = Predictor(final.encoder, final.model, final.families)
    skewed = [] if not final.families else with_skew(predictor, *sample.take(final.fold.training)[:3])
    if not calibrate:
        predictor.families = skewed
        return predictor
    fit_linear(runs, sample.y, sample.weight)
    held_out = held_out_of(runs, sample)
    calibration = calibration_of(held_out, final.families)
    if skewed != final.families:
        gains = calibration.losses.sum(0) - (other := calibration_of(held_out, skewed)).losses.sum(0)
        predictor.families = [b if gain > 0 else a for a, b, gain in zip(final.families, skewed, gains, strict=True)]
        if predictor.families != final.families:
            calibration = other if predictor.families == skewed else calibration_of(held_out, predictor.families)
    if sample.times is not None and final.families:
        # A calm period would scale down the members' doubt about later ones.
        calibration = calibration._replace(variance_scale=calibration.variance_scale.clamp_min(1))
        predictor.families = with_drift(predictor.families, final, sample)
    calibration.apply(predictor)
    return predictor
