"""Standard inputs for new networks, and their outputs in the targets' unit."""

from typing import Any

import torch
from torch import Tensor, nn

from ..data import rows as _rows
from ..data.padding import Key
from ..data.rows import Inputs
from ..ensembles import BaseEnsemble
from .inputs import Standardise
from .plan import Plan
from .sample import Sample

_SPREAD = 6**0.5
"""On inputs of this size, a layer with PyTorch's default weights starts as He et al.'s does on standard ones."""


def real_keys(plan: Plan) -> list[Key]:
    """The inputs that hold measurements. In a dict or tuple, integers are indices and lengths."""
    parts = dict(_rows.items(plan.example))
    return [k for k, kind in plan.kinds.items() if kind != "text" and (parts[k].is_floating_point() or len(parts) == 1)]


class _Units(nn.Module):
    """Makes training the same in any units.

    Images that are near standard stay as they are, since a pretrained part may expect their normalisation. So do the
    targets of networks with a bounded output.

    Attributes:
        parts: Whether it standardises the inputs, the targets or both.
    """

    centre: Tensor
    scale: Tensor

    def __init__(self, sample: Sample, plan: Plan) -> None:
        super().__init__()
        columns = [dict(_rows.items(x)) for x in sample.batches]
        self.keys = [key for key in real_keys(plan) if plan.kinds[key] != "images" or key in plan.odd_inputs]
        self.readers = nn.ModuleList(Standardise([x[key] for x in columns]) for key in self.keys)
        for reader in self.readers:
            reader.get_buffer("scale").div_(_SPREAD)
        scaled = plan.task == "regression" and plan.ending == "none"
        mean, variance = sample.moments() if scaled else (torch.zeros(()), torch.ones(()))
        self.register_buffer("centre", mean.to(plan.output_dtype or torch.float32))
        self.register_buffer("scale", variance.sqrt().to(self.centre))
        self.parts = ["inputs"] * bool(self.keys) + ["targets"] * scaled

    def attach(self, ensemble: BaseEnsemble) -> None:
        ensemble.units = self
        ensemble.register_forward_pre_hook(self._before)
        ensemble.register_forward_hook(self._after)

    def _before(self, ensemble: BaseEnsemble, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(None if x is None else self._standardised(ensemble.cast(x)) for x in arguments)

    def _standardised(self, x: Inputs) -> Inputs:
        parts = dict(_rows.items(x))
        for key, reader in zip(self.keys, self.readers, strict=True):
            if key not in parts:
                raise ValueError(
                    f"Expected inputs named as those given to from_networks, with {key!r}, got {list(parts)}."
                )
            parts[key] = reader(parts[key])
        return parts[0] if isinstance(x, Tensor) else parts if isinstance(x, dict) else tuple(parts.values())

    def _after(self, ensemble: BaseEnsemble, arguments: Any, outputs: Tensor) -> Tensor:
        outputs = outputs.to(torch.promote_types(outputs.dtype, self.centre.dtype))
        return self.centre.to(outputs) + self.scale.to(outputs) * outputs
