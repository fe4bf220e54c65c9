"""Members made from one trained network: small heads on its features, and low-rank adapters inside it."""

from typing import Any

import torch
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


class SharedEnsemble(BaseEnsemble):
    """M members on the frozen weights of one network.

    A member is the network's own last layer plus a head with one hidden layer, on features that its own low-rank
    adapters may change. Members on the same features agree too readily far from the data, so each one's difference
    from their mean is multiplied by the `Remoteness` of the frozen features.

    Args:
        trunk: The network up to its last layer.
        last_layer: That layer, or any other from the features to C outputs. It is frozen.
        features: The trunk's outputs on a sample of the training rows.
        num_members: M.
        unit: The size of the heads' outputs, one for each of the C.
        labels: The sample's classes, if it has any.
        adapter_rank: The rank of the adapters on every linear and convolutional layer, or None for heads alone.
    """

    centre: Tensor
    scale: Tensor
    unit: Tensor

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
    ) -> None:
        super().__init__(num_members)
        self.trunk, self.last_layer, self.remoteness = (
            trunk,
            last_layer.requires_grad_(False),
            Remoteness(features, labels),
        )
        self.register_buffer("centre", features.mean(0))
        self.register_buffer("scale", (features - self.centre).square().mean().sqrt().clamp_min(1e-12))
        self.register_buffer("unit", unit.to(features))
        self.hidden = BatchedLinear(features.shape[1], HEAD_WIDTH, num_members).to(features)
        self.output = BatchedLinear(HEAD_WIDTH, last_layer.out_features, num_members).to(features)
        with torch.no_grad():  # The members start close to the network.
            for parameter in self.output.parameters():
                parameter.mul_(0.1)
        self.adapters = nn.ModuleList()
        if adapter_rank is not None:
            rank = check_count("adapter_rank", adapter_rank)
            last = trunk.network.get_submodule(trunk.last_layer)
            layers = [layer for layer in trunk.modules() if takes_adapter(layer) and layer is not last]
            if not layers:
                raise ValueError("Expected a linear or convolutional layer before the last one, to put adapters on.")
            self.adapters.extend(LowRankAdapter(layer, num_members, rank) for layer in layers)
        self._latest: tuple[Inputs, Tensor] | None = None

    def positional_inputs(self) -> tuple[int, int]:
        return _arguments.positional_inputs(self.trunk.network)

    def names_keyword(self, name: str) -> bool:
        return name in _arguments.signature(self.trunk.network).parameters

    def standardised(self, features: Tensor) -> Tensor:
        return (features - self.centre) / self.scale

    def prior_inputs(self, *positional: Tensor, **keywords: Tensor) -> Tensor:
        """The frozen features, standardised. Those of the batch that the members have just read are not recomputed."""
        x: Any = {**dict(enumerate(positional)), **keywords}  # type: ignore[dict-item]
        latest, self._latest = self._latest, None
        if latest and {k: id(part) for k, part in _rows.items(latest[0])} == {k: id(part) for k, part in x.items()}:
            return self.standardised(latest[1])
        return self.standardised(self.trunk(x).to(self.centre))

    def _run_in_layout(self, x: Inputs) -> Tensor:
        outputs = super()._run_in_layout(x)
        if self._latest is not None:  # The layout may have copied the inputs.
            self._latest = x, self._latest[1]
        return outputs

    def evaluate_members(self, x: Inputs) -> Tensor:
        _arguments.check_arguments(self.trunk.network, x)
        frozen = (self.trunk.cached(x) if self.training else self.trunk(x)).to(self.centre)
        self._latest = (x, frozen) if self.training else None
        features = frozen.unsqueeze(0)
        if self.adapters:
            features = torch.stack(side_by_side(lambda i: self._adapted(i, x), range(self.num_members), x))
        hidden = self.hidden(self.standardised(features).expand(self.num_members, -1, -1)).relu()
        outputs = self.last_layer(features) + self.unit * self.output(hidden)
        return torch.lerp(outputs.mean(0), outputs, self.remoteness(frozen).unsqueeze(-1).to(outputs))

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
