"""Between the data's units and the networks': standard inputs, and outputs as the likelihood takes them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._internal.settings import StoresSettings
from .._internal.state import Resizable
from ..data import rows as _rows
from ..data.rows import Inputs
from ..ensembles import BaseEnsemble
from .inputs import Standardise
from .plan import Plan
from .sample import Sample

_SPREAD = 6**0.5
"""On inputs of this size, a layer with PyTorch's default weights starts as He et al.'s does on standard ones."""


def _log(values: Tensor) -> Tensor:
    return values.clamp_min(torch.finfo(values.dtype).tiny ** 0.5).log()


LOG_VARIANCE: dict[str, Callable[[Tensor], Tensor]] = {
    "log variance": lambda values: values,
    "variance": _log,
    "log standard deviation": lambda values: 2 * values,
    "variance before a softplus": lambda values: _log(F.softplus(values)),
    "standard deviation": lambda values: 2 * _log(values),
    "standard deviation before a softplus": lambda values: 2 * _log(F.softplus(values)),
}
"""From each way in which a network may give a variance to its logarithm. State dicts hold positions in this order."""


def as_logits(probabilities: Tensor) -> Tensor:
    """The likelihood applies a sigmoid or a softmax of its own."""
    inside = probabilities.clamp_max(1 - torch.finfo(probabilities.dtype).eps)
    return _log(inside) - (-inside).log1p()


class Units(StoresSettings, Resizable):
    """Wraps the members of an ensemble. With it, new networks train alike in any units.

    The targets of trained networks, and of networks with a bounded output, stay as they are.

    Args:
        sample: The rows to standardise by.
        plan: What to standardise, and how the networks end.
        log_unit: The logarithm of the unit in which the likelihood takes the noise's standard deviation.

    Attributes:
        parts: Whether it standardises the inputs, the targets or both.
        variance_form: The position in `LOG_VARIANCE` of the networks' own, or −1 if they give only means.
    """

    _adopted_settings = ("undoes_sigmoid", "variance_form")
    centre: Tensor
    scale: Tensor

    def __init__(self, sample: Sample, plan: Plan, log_unit: float = 0.0) -> None:
        super().__init__()
        columns, self.keys = [dict(_rows.items(x)) for x in sample.batches], plan.standardised_inputs
        self.readers = nn.ModuleList(Standardise([x[key] for x in columns]) for key in self.keys)
        for reader in self.readers:
            reader.get_buffer("scale").div_(_SPREAD)
        self.undoes_sigmoid = plan.ending == "sigmoid" and plan.task != "regression"
        self.variance_form = -1 if plan.variance is None else list(LOG_VARIANCE).index(plan.variance)
        scaled = plan.route == "factory" and plan.task == "regression" and plan.ending == "none"
        centre, variance = sample.moments() if scaled else (torch.zeros(()), torch.ones(()))
        scale = variance.sqrt()
        if plan.variance is not None:
            centre, scale = centre.expand(plan.num_outputs), scale.expand(plan.num_outputs)
            centre, scale = (
                torch.cat([centre, 2 * (scale.log() - log_unit)]),
                torch.cat([scale, torch.ones_like(scale)]),
            )
        self.register_buffer("centre", centre.to(plan.output_dtype or torch.float32))
        self.register_buffer("scale", scale.to(self.centre))
        self.parts = ["inputs"] * bool(self.keys) + ["targets"] * scaled

    def attach(self, ensemble: BaseEnsemble) -> None:
        ensemble.units = self
        if self.keys:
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
        if self.undoes_sigmoid:
            outputs = as_logits(outputs)
        if self.variance_form >= 0:
            mean, spread = outputs.chunk(2, -1)
            outputs = torch.cat([mean, list(LOG_VARIANCE.values())[self.variance_form](spread)], -1)
        outputs = outputs.to(torch.promote_types(outputs.dtype, self.centre.dtype))
        if self.variance_form < 0 and "targets" not in self.parts:
            return outputs
        return torch.addcmul(self.centre.to(outputs), self.scale.to(outputs), outputs)
