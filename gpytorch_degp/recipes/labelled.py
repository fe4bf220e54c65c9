"""Labelled rows as a frozen network's features."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._internal.modes import device_of, reads_integers
from ..data import rows as _rows
from ..data.rows import Batch, Inputs
from ..ensembles._arguments import check_arguments
from ..ensembles.last_layer import Trunk
from .plan import Plan
from .targets import IGNORED

SAMPLE_ROWS = 4096


@dataclass(frozen=True)
class Labelled:
    """Frozen features with their targets. Each token or choice is a row, and tokens without a label are left out.

    Attributes:
        y: Classes as numbers (n) or shares (n×C), or any other targets (n×C). A choice's is 1 if it is the right one.
        groups: The same number for rows that come from one input.
    """

    features: Tensor
    y: Tensor
    weight: Tensor
    groups: Tensor

    @classmethod
    def of(cls, trunk: Trunk, batch: Batch, first_group: int = 0) -> "Labelled":
        x = cast_for(trunk, batch.x)
        check_arguments(trunk.network, x)
        features = trunk.cached(x)
        if not features.isfinite().all():
            raise ValueError("Expected the network to give finite features on the data. Check its weights and inputs.")
        y, count, each = batch.y.to(features.device), len(features), features[0, ..., 0].numel()
        if trunk.reads == "choices" and y.numel() == count:
            y = (y.view(-1, 1) == torch.arange(each, device=y.device)).where(y.view(-1, 1) != IGNORED, IGNORED)
        weight = torch.ones(count, device=y.device) if batch.weight is None else batch.weight.to(y.device)
        columns = (
            part.repeat_interleave(each) for part in (weight, first_group + torch.arange(count, device=y.device))
        )
        rows = cls(features.flatten(0, -2), y.reshape(count * each, -1).squeeze(-1), *columns)
        return rows.take((rows.y != IGNORED).reshape(len(rows.y), -1).any(1) | y.is_floating_point())

    @classmethod
    def in_blocks(cls, trunk: Trunk, batches: Iterable[Batch]) -> Iterator["Labelled"]:
        """Whole batches, joined until there are `SAMPLE_ROWS` rows."""
        parts, inputs, count = [], 0, 0
        for batch in batches:
            parts.append(cls.of(trunk, batch, inputs))
            inputs, count = inputs + len(batch.y), count + len(parts[-1].y)
            if count >= SAMPLE_ROWS:
                yield cls._joined(parts)
                parts, count = [], 0
        if count:
            yield cls._joined(parts)

    @classmethod
    def _joined(cls, parts: list["Labelled"]) -> "Labelled":
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))

    def take(self, rows: Tensor) -> "Labelled":
        return Labelled(*(part[rows] for part in vars(self).values()))

    def targets(self, plan: Plan) -> Tensor:
        """n×C in float64, with classes as shares."""
        if plan.task == "classes" and plan.reads != "choices" and self.y.dim() == 1:
            return F.one_hot(self.y.long(), plan.num_outputs).double()
        return self.y.reshape(len(self.y), -1).double()

    def weighted_by_class(self, plan: Plan, class_weight: Tensor) -> "Labelled":
        factor = self.targets(plan).view(-1, plan.num_outputs) @ class_weight.double()
        weight = self.weight * factor.repeat_interleave(len(self.y) // len(factor)).to(self.weight)
        return Labelled(self.features, self.y, weight, self.groups).take(weight > 0)


def feature_dtype(network: nn.Module) -> torch.dtype:
    own = next((p.dtype for p in network.parameters() if p.is_floating_point()), torch.get_default_dtype())
    return torch.promote_types(own, torch.float32)


def cast_for(trunk: Trunk, x: Inputs) -> Inputs:
    """As the ensemble will, so that it finds the same rows in the cache."""
    dtype, x = feature_dtype(trunk), _rows.move(x, device_of(trunk))
    if isinstance(x, Tensor) and not reads_integers(trunk):
        return x.to(dtype)
    return _rows.apply(lambda part: part.to(dtype) if part.is_floating_point() else part, x)
