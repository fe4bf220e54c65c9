"""A student's objective: to predict as its teacher does, on a batch and on measurement points."""

from copy import copy
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn

from .._internal.modes import batch_norm_layers, copy_module, device_of, in_eval_mode
from ..data import rows as _rows
from ..data.padding import mask_key
from ..data.rows import Batch, Inputs
from ..distributions import Marginals
from ..ensembles.shared import FEATURES, SharedEnsemble
from ..likelihoods import as_observation_model
from ..measurement.blending import ShuffleSampler
from ..models import Method
from ..prediction.classification import integrate_classes
from ..prediction.grid import Grid
from ..prediction.predict import by_position
from .inputs import content, padding_index
from .priors import build_sampler
from .student import Student

_TEACHER_POINTS = 64
_ROW_WEIGHT = 0.5  # Beside a measurement point's 1. At its own training rows, the teacher is surer than at new ones.
_REACH = 1.2  # A sixth of the measurement points stay as the sampler made them.
_LEAST_INFORMATION = 1e-4  # Rounding hides less, and its logarithm is taken.


def mean_and_variance(q: Marginals) -> tuple[Tensor, Tensor]:
    return q.loc.mean(0), q.variance.clamp_min(torch.finfo(q.loc.dtype).tiny ** 0.5)


class Imitation:
    """For classes it matches the probabilities and the mutual information, and otherwise the moments of f.

    Args:
        teacher: In evaluation mode.
        student: The one that learns.
        likelihood: The teacher's.
        x: Some rows, which show what kind of measurement points suit them.
        num_points: The measurement points of a step.
        trained: Whether the student's network starts from trained weights, whose batch norm then keeps its statistics.
    """

    def __init__(
        self, teacher: Method, student: Student, likelihood: Likelihood, x: Inputs, num_points: int, trained: bool
    ) -> None:
        self._teacher, self._student, ensemble = teacher, student, student.ensemble
        self._observations = as_observation_model(copy_module(likelihood).requires_grad_(False))
        # The teacher's answers are exact and never run out, so dropout would only blur them.
        dropout = (layer for layer in ensemble.modules() if isinstance(layer, nn.modules.dropout._DropoutNd))
        self._fixed_layers = [*dropout, *(batch_norm_layers(ensemble) if trained else [])]
        # A frozen network runs once for both, and its features are cheaper to vary than its inputs.
        self.on_features = isinstance(ensemble, SharedEnsemble) and not any(
            parameter.requires_grad for parameter in ensemble.trunk.parameters()
        )
        samplers = (getattr(module, "measurement_sampler", None) for module in teacher.modules())
        self._sampler: Any = copy(next((sampler for sampler in samplers if sampler is not None), None))
        if self.on_features:
            self._sampler = ShuffleSampler(num_points, stretch=1.5)
        elif self._sampler is None:
            self._sampler = build_sampler(content(x, ensemble), padding_index(ensemble), num_points)
        elif hasattr(self._sampler, "num_points"):
            self._sampler.num_points = num_points

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        ensemble: Any = self._student.ensemble
        x = ensemble.cast(batch.x)
        x = {FEATURES: ensemble.frozen(x)} if self.on_features else x
        extra, device = self._measurement_points(x), _rows.first(x).device
        parts = [_rows.join([x, extra])] if _rows.row_shapes(x) == _rows.row_shapes(extra) else [x, extra]
        with torch.no_grad():
            answers = [self._teacher.scaled_marginals(_rows.move(part, device_of(self._teacher))) for part in parts]
        wanted = Marginals.concatenate(answers).map_rows(lambda values, _: values.to(device))
        with in_eval_mode(self._fixed_layers):
            found = self._student.marginals(x, extra)
        found, wanted = (by_position(self._observations, q, Grid()) for q in (found, wanted))
        losses = self._of_classes(found, wanted) if self._student.form.classes else self._of_values(found, wanted)
        weight = torch.ones(_rows.count(x) + _rows.count(extra), device=device)
        weight[: _rows.count(x)] = _ROW_WEIGHT * (1 if batch.weight is None else batch.weight)
        return {name: -(weight * loss.reshape(len(weight), -1).mean(1)).mean() for name, loss in losses.items()}

    def _measurement_points(self, x: Inputs) -> Inputs:
        """Real values are moved a random part of the way to a row, so that the student learns what lies between."""
        points = self._student.ensemble.cast(self._sampler(x))
        count, device = _rows.count(points), _rows.first(x).device
        rows = dict(_rows.items(_rows.take(x, torch.randint(_rows.count(x), (count,), device=device))))
        share, parts = (_REACH * torch.rand(count, device=device)).clamp_max(1), dict(_rows.items(points))
        for key, part in parts.items():
            if part.is_floating_point() and key != mask_key(x) and part.shape == rows[key].shape:
                parts[key] = torch.lerp(rows[key].to(part), part, share.to(part).view(-1, *[1] * (part.dim() - 1)))
        return parts[0] if isinstance(x, Tensor) else parts if isinstance(x, dict) else tuple(parts.values())

    def _of_classes(self, found: Marginals, wanted: Marginals) -> dict[str, Tensor]:
        (log_probs, information), (target, target_information) = map(self._classes, (found, wanted))
        # Poisson's deviance, whose optimum is the mean. Squared roots would halve the student's mutual information.
        deviance = target_information * (target_information / information).log() - target_information + information
        return {
            "probabilities": (target.exp() * (target - log_probs)).nan_to_num().sum(-1),
            "mutual information": deviance,
        }

    def _classes(self, q: Marginals) -> tuple[Tensor, Tensor]:
        log_probs, expected_entropy = integrate_classes(self._observations, q, _TEACHER_POINTS)
        entropy = -(log_probs.exp() * log_probs.clamp_min(-1e30)).sum(-1)
        return log_probs, (entropy - expected_entropy).clamp_min(0) + _LEAST_INFORMATION

    def _of_values(self, found: Marginals, wanted: Marginals) -> dict[str, Tensor]:
        """The student's variance also covers its own distance from the teacher's mean. Large errors count less."""
        (mean, variance), (target, target_variance) = mean_and_variance(found), mean_and_variance(wanted)
        squares, noise = (mean - target).square(), self._observations.gaussian_noise(wanted.log_noise)
        unit = target_variance + (target_variance.median(0).values if noise is None else noise[0].to(mean).mean(0))
        ratio = (target_variance + squares.detach()) / variance
        losses = {"mean": (squares / unit).log1p(), "variance": (ratio - ratio.log() - 1).log1p() / 2}
        if found.log_noise is not None and wanted.log_noise is not None:
            losses["noise"] = (found.log_noise[0] - wanted.log_noise.mean(0)).square() / 2
        return losses
