"""Updating a fitted predictor with a few more rows, in closed form.

Gradient steps would spoil it. Its members are an average that was stopped early and then calibrated, and even a few
steps shrink their noise or shake their mean.
"""

from copy import deepcopy

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from .._internal.random import seeded
from ..data.sampling import sample_rows
from ..likelihoods.packed import Observed, is_exposed
from .conditioning import refresh
from .distribution import TargetDistribution
from .features import Encoder
from .model import run_members
from .predictor import Predictor
from .sample import Sample
from .targets import signal_of

_ROWS = 2000  # Enough to tell how well the last layer is known.
_RIDGE = 1e-3  # Of its mean information. Directions that the rows hardly tell about stay as they are.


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


def update(predictor: Predictor, sample: Sample, new: Sample, remainder: bool, seed: int) -> Predictor:
    """A copy that knows the ``new`` rows, which are among those of ``sample``. The calibration stays as it was."""
    model, before = deepcopy(predictor.model), predictor.encoder.arrays()
    model.variational_strategy.remainder = None
    signal = signal_of(sample.y, 0 if model.regression else model.num_outputs)
    encoder, features = Encoder(before).learn(sample.x, signal, sample.weight, sample.units())
    encoder = Encoder(encoder.arrays() | {name: before[name] for name in ("seen", "stand_ins")})
    updated = Predictor(encoder, model, predictor.families)
    updated.likelihood.load_state_dict(predictor.likelihood.state_dict())
    with seeded(seed), torch.no_grad():
        members, linear = _newton_steps(predictor, sample, new)
        weight, bias = (part[:, : model.num_outputs] for part in model.ensemble.columns()[-2:])
        weight += members[..., :-1]
        bias += members[..., -1:]
        model.ensemble.linear[:, : model.num_outputs] += linear[0].T
        refresh(updated, predictor, sample)
        if remainder:
            updated.add_remainder(features.to(weight.device), sample.y)
    return updated


def _newton_steps(predictor: Predictor, sample: Sample, new: Sample) -> tuple[Tensor, Tensor]:
    """The changes of the members' last layers and of the linear model: the new rows' gradient over all rows'
    information, as in a Kalman filter. All members get the ensemble's residuals, and so stay as far apart as they were.
    """
    some = sample.take(sample_rows(len(sample.x), _ROWS).numpy())
    (hidden, features), _, information = _linearized(predictor, some)
    information, gradients = information * len(sample.x) / len(some.x), [hidden.new_zeros(())] * 2
    for rows in torch.arange(len(new.x)).split(_ROWS):
        inputs, score, _ = _linearized(predictor, new.take(rows.numpy()))
        gradients = [total + own @ score for total, own in zip(gradients, inputs, strict=True)]
    members = _solve(hidden, information, gradients[0], _RIDGE)
    if not predictor.model.ensemble.linear_share.any():
        return members, torch.zeros_like(gradients[1].mT)
    # A ridge of one row for each feature keeps a wide table's linear model from chasing the new rows.
    return members, _solve(features, information, gradients[1], features.shape[1] / len(sample.x))


def _solve(inputs: Tensor, information: Tensor, gradients: Tensor, ridge: float) -> Tensor:
    """For M linear layers with inputs M×h×n and gradients M×h×O, their steps, M×O×h."""
    steps = []
    for shares, gradient in zip(information.T, gradients.unbind(-1), strict=True):
        matrix = (inputs * shares) @ inputs.mT
        diagonal = matrix.diagonal(dim1=1, dim2=2)
        diagonal += ridge * diagonal.mean(1, keepdim=True) + 1  # One row's worth, for an output that none informs.
        steps.append(torch.linalg.solve(matrix, gradient))
    return torch.stack(steps, 1)


def _linearized(predictor: Predictor, rows: Sample) -> tuple[list[Tensor], Tensor, Tensor]:
    """The inputs of the last layers and of the linear model, each with a 1, and weighted scores and information."""
    ensemble, features = predictor.model.ensemble, predictor.encoder(predictor.as_tensor(rows.x))
    *body, last, _ = ensemble.columns()
    identity = torch.eye(last.shape[-1]).to(last).expand(len(last), -1, -1)
    hidden = run_members([*body, identity, 0 * identity[..., :1]], features.T.expand(len(last), -1, -1))
    loc, *log_noise = ensemble.evaluate_members(features).mean(0).split(predictor.model.num_outputs, -1)
    if predictor.families:
        score, information = predictor.likelihood.linearized(rows.y, loc, *log_noise)
    else:
        temperature, classes = predictor.likelihood.temperature, loc.shape[-1]
        chances = (loc / temperature).softmax(1)
        score = (one_hot(predictor.as_tensor(rows.y).long(), classes) - chances) / temperature
        information = chances * (1 - chances) * classes / (classes - 1) / temperature**2
    weight = loc.new_tensor(rows.weight).unsqueeze(1)
    return (
        [pad(inputs, (0, 0, 0, 1), value=1) for inputs in (hidden, features.T[None])],
        weight * score,
        weight * information,
    )
