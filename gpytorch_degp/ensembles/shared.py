"""Members made from one trained network: small heads on its features, and low-rank adapters inside it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._internal.checks import check_count
from .._internal.streams import side_by_side
from ..data import rows as _rows
from ..data.rows import Inputs
from . import _arguments
from .adapters import LowRankAdapter, as_member, takes_adapter
from .base import BaseEnsemble
from .last_layer import Trunk
from .mlp import BatchedLinear
from .remoteness import Remoteness

HEAD_WIDTH = 128
FEWEST_ANGULAR = 32
"""From this many features on, their direction says more about a row than their size does."""
FEATURES = "frozen features"
"""Inputs with this one key hold the trunk's outputs, and go around it."""


class SharedEnsemble(BaseEnsemble):
    """M members on the frozen weights of one network.

    A member is the network's own last layer plus a head with one hidden layer, on features that its own low-rank
    adapters may change. Members on the same features agree too readily far from the data, so each one's difference
    from their mean is multiplied by the `Remoteness` of the frozen features, unless a prior's own part sees to that.

    Args:
        trunk: The network up to its last layer.
        last_layer: That layer, or any other from the features to C outputs. It is frozen.
        features: The trunk's outputs on a sample of the training rows, tokens or choices, n×d.
        num_members: M.
        unit: The size of the heads' outputs, one for each of the C.
        labels: The sample's classes, if it has any.
        adapter_rank: The rank of the adapters on every linear and convolutional layer, or None for heads alone.
        remote: Whether to apply the remoteness factor.
    """

    centre: Tensor
    scale: Tensor
    unit: Tensor
    remoteness: Remoteness | None

    def __init__(
        self,
        trunk: Trunk,
        last_layer: nn.Linear,
        features: Tensor,
        num_members: int,
        *,
        unit: Tensor,
        labels: Tensor | None = None,
        adapter_rank: int | None = None,
        remote: bool = True,
    ) -> None:
        super().__init__(num_members)
        self.trunk, self.last_layer = trunk, last_layer.requires_grad_(False)
        self.register_module("remoteness", Remoteness(features, labels) if remote else None)
        self.register_buffer("centre", features.mean(0))
        spread = (features - self.centre).double().square().mean().sqrt().to(features)
        self.register_buffer("scale", spread.where(spread > 0, 1))
        self.register_buffer("unit", unit.to(features))
        self.hidden = BatchedLinear(features.shape[1], HEAD_WIDTH, num_members).to(features)
        self.output = BatchedLinear(HEAD_WIDTH, last_layer.out_features, num_members).to(features)
        with torch.no_grad():  # The members start close to the network.
            for parameter in self.output.parameters():
                parameter.mul_(0.1)
        self.adapters = nn.ModuleList()
        if adapter_rank is not None:
            rank = check_count("adapter_rank", adapter_rank)
            last = () if trunk.last_layer is None else set(trunk.network.get_submodule(trunk.last_layer).modules())
            layers = [layer for layer in trunk.modules() if takes_adapter(layer) and layer not in last]
            if not layers:
                raise ValueError("Expected a linear or convolutional layer before the last one, to put adapters on.")
            self.adapters.extend(LowRankAdapter(layer, num_members, rank) for layer in layers)
        self.channels_last = False  # The trunk sees to that, for the rows that it does not know yet.
        self._latest: tuple[Inputs, Tensor] | None = None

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
            features = torch.stack(side_by_side(lambda i: self._adapted(i, x), range(self.num_members), x))
        features = features.flatten(1, -2)
        outputs = self.last_layer(features) + self.heads(features)
        if self.remoteness is not None:
            factor = self.remoteness(frozen.flatten(0, -2))
            outputs = torch.lerp(outputs.mean(0), outputs, factor.unsqueeze(-1).to(outputs))
        outputs = outputs.unflatten(1, frozen.shape[:-1])
        return outputs.squeeze(-1) if self.trunk.reads == "choices" else outputs

    def _adapted(self, member: int, x: Inputs) -> Tensor:
        with as_member(member):
            return self.trunk(x)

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


def _identities(x: Inputs) -> dict[Any, int]:
    return {key: id(part) for key, part in _rows.items(x)}


def _mean_of_real(features: Tensor) -> Tensor:
    """Over the positions whose features are not all zero, as those of padding are."""
    return features.sum(1) / (features != 0).any(-1).sum(1, keepdim=True).clamp_min(1)


def from_arguments(positional: tuple[Tensor, ...], keywords: dict[str, Tensor]) -> Inputs:
    """The inputs that a network was called with."""
    return positional[0] if len(positional) == 1 and not keywords else {**dict(enumerate(positional)), **keywords}
