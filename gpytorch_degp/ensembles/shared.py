"""Members made from one trained network: small heads on its features, and low-rank adapters inside it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._internal.streams import side_by_side
from ..data import rows as _rows
from ..data.rows import Inputs
from . import _arguments
from .adapters import LowRankAdapter, adapted, takes_adapter
from .base import BaseEnsemble
from .last_layer import Trunk
from .mlp import BatchedLinear

HEAD_WIDTH = 128
FEWEST_ANGULAR = 32
"""From this many features on, their direction says more about a row than their size does."""
FEATURES = "frozen features"
"""Inputs with this one key hold the trunk's outputs, and go around it."""


class LastLayer(nn.Module):
    """A frozen linear layer, which unlike the trunk's own may be replaced or gain outputs."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = (nn.Parameter(part.detach().clone(), requires_grad=False) for part in (weight, bias))

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


class SharedEnsemble(BaseEnsemble):
    """M members on the frozen weights of one network.

    A member is the network's own last layer plus a head with one hidden layer, on features that its own low-rank
    adapters may change.

    Args:
        trunk: The network up to its last layer.
        last_layer: That layer, or any other from the features to C outputs.
        features: The trunk's outputs on a sample of the training rows, tokens or choices, n×d.
        num_members: M.
        unit: The size of the heads' outputs, one for each of the C.
        adapter_rank: The rank of the adapters on every linear and convolutional layer, or None for heads alone.

    Attributes:
        remoteness: If set, maps the frozen features to a factor on each member's difference from their mean.
    """

    centre: Tensor
    scale: Tensor
    unit: Tensor
    remoteness: nn.Module | None

    def __init__(
        self,
        trunk: Trunk,
        last_layer: LastLayer,
        features: Tensor,
        num_members: int,
        *,
        unit: Tensor,
        adapter_rank: int | None = None,
    ) -> None:
        super().__init__(num_members)
        self.trunk, self.last_layer = trunk, last_layer
        self.register_module("remoteness", None)
        self.register_buffer("centre", features.mean(0))
        spread = (features - self.centre).double().square().mean().sqrt().to(features)
        self.register_buffer("scale", spread.where(spread > 0, 1))
        self.register_buffer("unit", unit.to(features))
        self.hidden = BatchedLinear(features.shape[1], HEAD_WIDTH, num_members).to(features)
        self.output = self._output_layer(len(last_layer.bias))
        adapters = {} if adapter_rank is None else _adapters(trunk, num_members, adapter_rank)
        self.adapters = nn.ModuleList(adapters.values())
        # Not submodules, or the state dict would hold the trunk's weights once for each member.
        self._adapted = tuple(adapted(trunk, adapters, member) for member in range(num_members)) if adapters else ()
        self.channels_last = False  # The trunk sees to that, for the rows that it does not know yet.
        self._latest: tuple[Inputs, Tensor] | None = None

    @torch.no_grad()
    def _output_layer(self, outputs: int) -> BatchedLinear:
        layer = BatchedLinear(HEAD_WIDTH, outputs, self.num_members).to(self.centre)
        for parameter in layer.parameters():
            parameter.mul_(0.1)  # The members start close to the network.
        return layer

    @torch.no_grad()
    def add_outputs(self, count: int) -> None:
        """In the last layer each is the mean of the others. The heads' output layers start afresh."""
        layer = self.last_layer
        for parameter in (layer.weight, layer.bias):
            parameter.data = with_more(parameter, count)
        self.unit, self.output = with_more(self.unit, count), self._output_layer(len(layer.bias))

    @property
    def dtype(self) -> torch.dtype:
        """The heads'. The trunk may have a lower precision."""
        return self.centre.dtype

    def positional_inputs(self) -> tuple[int, int]:
        return _arguments.positional_inputs(self.trunk.network)

    def names_keyword(self, name: str) -> bool:
        return name in _arguments.signature(self.trunk.network).parameters

    def standardised(self, features: Tensor) -> Tensor:
        return (features - self.centre) / self.scale

    def frozen(self, x: Any, *, keep: bool = False) -> Tensor:
        """The trunk's features. With ``keep``, the next call on the same tensors finds them, on any device."""
        latest, self._latest = self._latest, None
        if isinstance(x, dict) and FEATURES in x:
            return x[FEATURES]
        if latest and not keep and _identities(latest[0]) == _identities(x):
            return latest[1]
        _arguments.check_arguments(self.trunk.network, x)
        features = self.trunk.cached(x, for_training=self.training).to(self.centre)
        self._latest = (x, features) if keep else None
        return features

    def prior_inputs(self, *positional: Tensor, **keywords: Tensor) -> Tensor:
        """The frozen features, standardised, and averaged over any tokens or choices."""
        features = self.frozen(from_arguments(positional, keywords))
        return self.standardised(features if features.dim() == 2 else _mean_of_real(features))

    def row_summary(self, x: Inputs) -> Tensor:
        """The direction of each row's features, by which its familiarity is judged."""
        features = self.frozen(self.cast(x))
        features = features if features.dim() == 2 else _mean_of_real(features)
        return F.normalize(features, eps=1e-30) if features.shape[1] >= FEWEST_ANGULAR else features

    def heads(self, features: Tensor) -> Tensor:
        """What the heads add to the last layer, M×n×C, from features n×d or M×n×d."""
        hidden = self.hidden(self.standardised(features).expand(self.num_members, -1, -1)).relu()
        return self.unit * self.output(hidden)

    def evaluate_members(self, x: Inputs) -> Tensor:
        frozen = self.frozen(x, keep=self.training)
        features = frozen.unsqueeze(0)
        if self.adapters:
            features = torch.stack(side_by_side(lambda trunk: trunk(x), self._adapted, _rows.tensors(x)))
        features = features.flatten(1, -2)
        outputs = self.last_layer(features) + self.heads(features)
        if self.remoteness is not None:
            factor = self.remoteness(frozen.flatten(0, -2))
            outputs = torch.lerp(outputs.mean(0), outputs, factor.unsqueeze(-1).to(outputs))
        outputs = outputs.unflatten(1, frozen.shape[:-1])
        return outputs.squeeze(-1) if self.trunk.reads == "choices" else outputs

    def parameters_with_fan_in(self) -> Any:
        for name, parameter in self.named_parameters():
            if name.startswith("adapters."):
                yield parameter, parameter[0, 0].numel()
            elif name.startswith(("hidden.", "output.")):
                yield parameter, parameter.shape[1] if name.endswith("weight") else None
            else:
                yield parameter, parameter[0].numel() if parameter.dim() > 1 else None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_latest": None}


def with_more(values: Tensor, count: int) -> Tensor:
    """``values`` followed by ``count`` copies of their mean along the first dimension."""
    return torch.cat([values, values.mean(0).expand(count, *values.shape[1:])])


def _adapters(trunk: Trunk, num_members: int, rank: int) -> dict[str, LowRankAdapter]:
    """For each linear and convolutional layer but the last, by its name in the trunk."""
    last = () if trunk.last_layer is None else set(trunk.network.get_submodule(trunk.last_layer).modules())
    layers = {name: layer for name, layer in trunk.named_modules() if takes_adapter(layer) and layer not in last}
    if not layers:
        raise ValueError("Expected a linear or convolutional layer before the last one, to put adapters on.")
    return {name: LowRankAdapter(layer, num_members, rank) for name, layer in layers.items()}


def _identities(x: Inputs) -> dict[Any, int]:
    return {key: id(part) for key, part in _rows.items(x)}


def _mean_of_real(features: Tensor) -> Tensor:
    """Over the positions whose features are not all zero, as those of padding are."""
    return features.sum(1) / (features != 0).any(-1).sum(1, keepdim=True).clamp_min(1)


def from_arguments(positional: tuple[Tensor, ...], keywords: dict[str, Tensor]) -> Inputs:
    """The inputs that a network was called with."""
    return positional[0] if len(positional) == 1 and not keywords else {**dict(enumerate(positional)), **keywords}
