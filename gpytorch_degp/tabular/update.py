"""Training a fitted predictor briefly on more rows."""

import math
from copy import deepcopy

import numpy as np
import torch

from .._internal.random import seeded
from ..data.folds import Fold
from ..likelihoods.packed import Observed, is_exposed
from ..training import History
from ..training.loop import Plan
from .conditioning import refresh
from .distribution import TargetDistribution
from .features import Encoder
from .predictor import Predictor
from .sample import Sample
from .search import Outcome, Settings
from .side_by_side import Pace, Run, train
from .targets import signal_of

_MIN_STEPS = 3


@torch.no_grad()
def ranks_of(predictor: Predictor, rows: Sample) -> tuple[np.ndarray, np.ndarray]:
    """The predicted chance of a target below each of these, and of one up to it. Classes rank by their probability."""
    if not predictor.families:
        probs = torch.cat([predictor.classes(part).probs for part in predictor.in_chunks(rows.x)]).cpu().numpy()
        own = probs[np.arange(len(probs)), rows.y, None]
        return (probs * (probs < own)).sum(1), (probs * (probs <= own)).sum(1)
    low, high, exposure = (part.numpy() for part in Observed.of(rows.y))
    distribution = TargetDistribution.of(predictor, rows.x, exposure if is_exposed(rows.y) else None)
    below, up_to = (distribution.cdf(y).cpu().numpy() for y in (np.nextafter(low, -np.inf), low))
    return below, np.where(high.reshape(below.shape) == np.inf, 1, up_to)


def update(
    predictor: Predictor, sample: Sample, settings: Settings, history: History, share: float, seed: int
) -> Outcome:
    """A copy with further trained members. The prior, the families and the calibration stay as they were.

    The new rows are ``share`` of all, and so get that share of the training in ``history``. However many calls bring
    them, the members are then not trained far past the point at which they were calibrated.
    """
    kl_weight = history.kl_weight
    model, rows = deepcopy(predictor.model).float().to(settings.device), np.arange(len(sample.x))
    model.variational_strategy.remainder = None
    signal = signal_of(sample.y, 0 if model.regression else model.num_outputs)
    before = predictor.encoder.arrays()
    encoder, features = Encoder(before).learn(sample.x, signal, sample.weight, sample.units())
    encoder = Encoder(encoder.arrays() | {name: before[name] for name in ("seen", "stand_ins")})
    run = Run(model, encoder, features.to(settings.device), Fold(rows, rows[:0]), predictor.families, kl_weight)
    batch_size = settings.batch_size or 128
    per_epoch = math.ceil(len(rows) / batch_size)
    steps = max(_MIN_STEPS, math.ceil(share * len(history) * per_epoch))
    with seeded(seed):
        pace = Pace(batch_size, steps, settings.lr / 3, "updating" if settings.progress else None)
        train([run], sample.y, sample.weight, Plan(kl_weight, 1), pace)
    updated = Predictor(encoder, model, predictor.families)
    updated.likelihood.load_state_dict(predictor.likelihood.state_dict())
    refresh(updated, predictor, sample)
    if settings.remainder and kl_weight > 0:
        updated.add_remainder(run.features, sample.y)
    return Outcome(updated, history)
