"""Adding rows to a fitted predictor in closed form, as an extended Kalman filter does. It needs no earlier row.

Gradient steps would spoil the predictor. Its members are an average that was stopped early and then calibrated, and
even a few steps shrink their noise or shake their mean.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.sampling import sample_rows
from ..gp.sites import Sites
from ..gp.solver import WeightSolver
from ..models import as_method
from ..prediction.calibration import Calibration, apply_calibration
from .effects import MAX_STEP, NEWTON_STEPS
from .predictor import Predictor
from .sample import Sample
from .targets import light_tailed_sites_of, sites_of
from .unfamiliar import Versions

MAX_ROWS = 2000
"""The most rows to `learn` at once. They are also enough to tell how well the last layer is known."""
_RIDGE = 1e-3  # Of the mean information. Directions that the rows hardly tell about stay as they are.


class Information(NamedTuple):
    """The precision that the rows so far give to weights on each member's last hidden layer: ``total[o] * gram[m]``.

    Attributes:
        gram: The mean outer product of that layer and a 1, weighted by the sites' precisions, M×k×k.
        total: The sum of those precisions for each output, O.
    """

    gram: np.ndarray
    total: np.ndarray

    @classmethod
    @torch.no_grad()
    def of(cls, predictor: Predictor, sample: Sample) -> "Information":
        """Of the rows that a predictor was trained on."""
        some = sample.take(sample_rows(len(sample.x), MAX_ROWS).numpy())
        ensemble, features = predictor.model.ensemble, predictor.features(predictor.as_tensor(some.x))
        loc, *log_noise = ensemble.evaluate_members(features).mean(0).split(predictor.model.num_outputs, -1)
        precision = _lasting_precision(predictor, sites_of(predictor.likelihood, some.y, some.weight, *log_noise)(loc))
        return cls.from_sites(ensemble.last_hidden(features), precision * len(sample.x) / len(some.x))

    @classmethod
    def from_sites(cls, hidden: Tensor, precision: Tensor) -> "Information":
        total = precision.sum(0)
        shares = (precision / total.clamp_min(1e-12)).sum(1)
        gram = (hidden * shares / shares.sum().clamp_min(1e-12)) @ hidden.mT
        return cls(gram.cpu().numpy(), total.cpu().numpy())

    def plus(self, other: "Information") -> "Information":
        total = self.total + other.total
        share = np.mean(other.total[total > 0] / total[total > 0])
        return Information(self.gram + share * (other.gram - self.gram), total)


@torch.no_grad()
def learn(predictor: Predictor, known: Information, rows: Sample) -> Information:
    """Move the predictor's mean and its levels' effects towards these rows, in place. The members stay as they are."""
    x, ensemble, part = predictor.as_tensor(rows.x), predictor.model.ensemble, predictor.prior_part
    q, versions = predictor.marginals(x), Versions.of(predictor.encoder, x)
    hidden = versions.mean(ensemble.last_hidden(versions.features).movedim(-1, 0)).movedim(0, -1)
    about = predictor.likelihood, rows.y, rows.weight, None if q.log_noise is None else q.log_noise[0]
    sites_at, level_sites_at = sites_of(*about), light_tailed_sites_of(*about)
    levels = [] if part is None else list(part.levels)
    for effects in levels:
        effects.make_room(x)

    # Each term in turn takes a Newton step, with the others held fixed. Its prior is its posterior before these rows.
    loc, weights = q.loc[0], hidden.new_zeros(*hidden.shape[:2], q.loc.shape[-1])
    slots, shifts = [effects.slots(x) for effects in levels], [torch.zeros_like(effects.mean) for effects in levels]
    for _ in range(NEWTON_STEPS):
        for effects, own, shift in zip(levels, slots, shifts, strict=True):
            sites = level_sites_at(loc)
            gradient, precision = effects.totals(own, sites.gradient), effects.totals(own, sites.precision)
            step = ((effects.variance * gradient - shift) / (1 + effects.variance * precision)).clamp(
                -MAX_STEP, MAX_STEP
            )
            shift += step
            loc = loc + step[own]
        step = _last_layer_step(hidden, sites_at(loc), weights, known)
        loc, weights = loc + (hidden.mT @ step).mean(0), weights + step

    precision = (sites := sites_at(loc)).precision
    ensemble.correction[..., : loc.shape[1]] += weights
    for effects, own, shift in zip(levels, slots, shifts, strict=True):
        effects.mean += shift
        effects.variance /= 1 + effects.variance * effects.totals(own, precision)
    if part is not None:
        features = part.linear_features(versions.mean(versions.features))
        gram = (features.mT * precision.T.unsqueeze(1)) @ features
        part.root = part.root @ WeightSolver(gram, gram[..., :0]).root
    return known.plus(Information.from_sites(hidden, _lasting_precision(predictor, sites)))


def _lasting_precision(predictor: Predictor, sites: Sites) -> Tensor:
    """How firmly these rows are to hold f in later updates.

    A row whose class is clear has almost no precision, although a long step would make it wrong. For classes, the
    curvature p(1 − p) is therefore replaced by that of Jaakkola and Jordan's bound, which holds for any step.
    """
    if predictor.families:
        return sites.precision
    probs = (sites.mean / predictor.likelihood.temperature).softmax(-1)
    logits = probs.logit(1e-12).abs().clamp_min(1e-6)
    return sites.precision * logits.sinh() / logits


def _last_layer_step(hidden: Tensor, sites: Sites, weights: Tensor, known: Information) -> Tensor:
    """A Newton step for ``weights``, M×k×O, on each member's ``hidden`` layer at the new rows, M×k×n."""
    damped = sites.precision.maximum(sites.gradient.abs() / MAX_STEP)  # It shortens the steps, and moves no optimum.
    own = hidden.mT @ weights
    gradients = hidden @ (sites.gradient + sites.precision * (own.mean(0) - own))
    steps, gram = [], hidden.new_tensor(known.gram)
    size = gram.diagonal(dim1=1, dim2=2).mean(1).view(-1, 1, 1)
    for o, total in enumerate(known.total.tolist()):
        ridge = _RIDGE * total * size + 1  # One row's worth, for an output that no row informs.
        curvature, start = total * gram + (hidden * damped[:, o]) @ hidden.mT, weights[..., [o]]
        gradient = gradients[..., [o]] - total * gram @ start - ridge * start
        steps.append(WeightSolver(curvature / ridge, gradient / ridge).mean)
    return torch.cat(steps, -1)


def scale_variance(predictor: Predictor, factor: float) -> None:
    """Multiply a regressor's noise and its members' variance by ``factor``, in place."""
    method, shift = as_method(predictor.model), torch.tensor(math.log(factor))
    scale = factor * float(method.record.variance_scale)
    calibration = Calibration(variance_scale=scale, shifts={"log_scale": shift, "log_offset": shift})
    apply_calibration(method, predictor.likelihood, calibration)
