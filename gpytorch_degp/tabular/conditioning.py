"""Giving a trained predictor the prior's own part, conditioned on its training rows."""

from collections.abc import Sequence
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ..data.sampling import sample_rows
from ..distributions import Marginals
from .evidence import Linearized
from .features import Encoder
from .own_part import OwnPart
from .predictor import Predictor
from .sample import Sample
from .targets import working_values
from .unfamiliar import Unfamiliar

_MAX_ROWS, _CHUNK = 100_000, 512


@torch.no_grad()
def own_part_of(predictor: Predictor, sample: Sample, rows: np.ndarray) -> OwnPart:
    """The predictor's noise should be calibrated, at least roughly: training rows flatter the members."""
    sample = sample.take(rows[sample_rows(len(rows), _MAX_ROWS).numpy()])
    ensemble = deepcopy(predictor.model.ensemble).float()  # Twice as quick, and exact enough for residuals.

    def members_at(x: Tensor) -> Marginals:
        parts = [ensemble.evaluate_members(predictor.encoder(chunk).float()).mean(0) for chunk in x.split(_CHUNK)]
        loc, *log_noise = torch.cat(parts).double().unsqueeze(0).split(predictor.model.num_outputs, -1)
        return Marginals(loc, log_noise=next(iter(log_noise), None))

    members = members_at(x := predictor.as_tensor(sample.x))
    linearized = (_of_targets if predictor.families else _of_classes)(predictor, members, sample.y)
    weight = x.new_tensor(sample.weight / sample.weight.mean()).unsqueeze(1)

    def weighted(shift: Tensor) -> tuple[Tensor, Tensor]:
        score, information = linearized(shift)
        return weight * score, weight * information

    return OwnPart.of(
        predictor.encoder, x, members.loc[0], lambda x: members_at(x).loc[0], weighted, linear=bool(predictor.families)
    )


def _of_targets(predictor: Predictor, members: Marginals, y: np.ndarray) -> Linearized:
    known = members.loc.new_tensor(working_values(predictor.families, y))
    assert members.log_noise is not None
    log_noise, count = members.log_noise[0], known.shape[1]

    def linearized(shift: Tensor) -> tuple[Tensor, Tensor]:
        score, information = predictor.likelihood.linearized(y, loc := members.loc[0] + shift, log_noise)
        # Heavy tails would take the one row of a rare level for an outlier, so real targets pull as under a normal.
        normal = (known - loc[:, :count]) * information[:, :count]
        score[:, :count] = normal.where(known == known, score[:, :count])
        return score, information

    return linearized


def _of_classes(predictor: Predictor, members: Marginals, y: np.ndarray) -> Linearized:
    temperature, count = predictor.likelihood.temperature, members.loc.shape[-1]
    labels = one_hot(predictor.as_tensor(y).long(), count)

    def linearized(shift: Tensor) -> tuple[Tensor, Tensor]:
        chances = ((members.loc[0] + shift) / temperature).softmax(1)
        # All logits move at once, and each then also moves the others' chances.
        return (labels - chances) / temperature, chances * (1 - chances) * count / (count - 1) / temperature**2

    return linearized


@torch.no_grad()
def unfamiliar_of(
    predictor: Predictor, sample: Sample, splits: Sequence[tuple[Encoder, np.ndarray, np.ndarray]], keep_rows: bool
) -> Unfamiliar:
    """See `Unfamiliar.fit` for the splits."""
    x = predictor.as_tensor(sample.x)
    unfamiliar = Unfamiliar(predictor.model.architecture[0], keep_rows).to(x.device)
    unfamiliar.fit(predictor.encoder, x, splits)
    return unfamiliar


def refresh(updated: Predictor, before: Predictor, sample: Sample) -> None:
    """After further training on these rows, give ``updated`` whichever of these parts it had before."""
    rows = np.arange(len(sample.x))
    if before.own_part is not None:
        updated.own_part = own_part_of(updated, sample, rows)
    if before.unfamiliar is not None:
        updated.unfamiliar = unfamiliar_of(updated, sample, [(updated.encoder, rows, rows[:0])], keep_rows=True)
        if sample.groups is not None or sample.times is not None:  # Only held-out rows show what is ordinary there.
            updated.unfamiliar.ranks, updated.unfamiliar.usual = before.unfamiliar.ranks, before.unfamiliar.usual
