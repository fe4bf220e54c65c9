"""Ensembles of arbitrary torch modules."""

import warnings
from collections.abc import Callable, Iterable
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .._internal.modes import in_eval_mode
from .._internal.streams import side_by_side
from ..data import rows as _rows
from ..data.rows import Inputs
from . import _arguments
from .base import BaseEnsemble


class Ensemble(BaseEnsemble):
    """M independent networks of any kind.

    The members run in a loop. On a CPU that is faster than `torch.vmap` for convolutions, and it
    works with batch norm, dropout and recurrent layers.

    Args:
        factory: Builds one freshly initialised network, from n inputs to n×C (or n) outputs, or to dense ones
            such as n×C×H×W. A dict of inputs reaches it as keyword arguments, and a tuple by position.
        num_members: M.

    Attributes:
        joins_pairs: Whether a member may return two tensors, such as means and variances, to be put side by side.

    Example:
        >>> ensemble = Ensemble(lambda: nn.Linear(4, 3), num_members=5)
        >>> ensemble(torch.randn(8, 4)).shape
        torch.Size([5, 8, 3])
    """

    joins_pairs = False

    def __init__(self, factory: Callable[[], nn.Module], num_members: int) -> None:
        super().__init__(num_members)
        if isinstance(factory, nn.Module) or not callable(factory):
            raise TypeError(
                f"Expected a function that builds a network, got a {type(factory).__name__}. Pass "
                "`lambda: MyNetwork()`, or use Ensemble.from_modules for networks that exist."
            )
        members = [factory() for _ in range(self.num_members)]
        for member in members:
            if not isinstance(member, nn.Module):
                raise TypeError(f"Expected each member to be a torch.nn.Module, got {type(member).__name__}.")
        self.members = nn.ModuleList(members)
        _warn_about_copies(members)

    @classmethod
    def from_modules(cls, modules: Iterable[nn.Module]) -> "Ensemble":
        """Wrap existing networks, trained or not, without copying them.

        `fit` cannot know which rows trained networks have seen. Pass it ``validation`` rows that they have not.
        """
        members = list(modules)
        return cls(iter(members).__next__, len(members))

    @property
    def feature_layer(self) -> nn.Module | None:
        """The first member's last linear layer, which reads the features that it has learned."""
        layers = [layer for layer in self.members[0].modules() if isinstance(layer, nn.Linear)]
        return layers[-1] if layers else None

    def positional_inputs(self) -> tuple[int, int]:
        return _arguments.positional_inputs(self.members[0])

    def names_keyword(self, name: str) -> bool:
        return name in _arguments.signature(self.members[0]).parameters

    def evaluate_members(self, x: Inputs) -> Tensor:
        _arguments.check_arguments(self.members[0], x)
        return self._stacked(lambda member: _rows.call(member, x), x)

    def _each(self, run: Callable[[nn.Module], Any], x: Inputs) -> list[Any]:
        return side_by_side(run, self.members, _rows.tensors(x))

    def _stacked(self, run: Callable[[nn.Module], Any], x: Inputs) -> Tensor:
        outputs = [self._columns(_main_output(output), _rows.first(x)) for output in self._each(run, x)]
        if any(output.shape != outputs[0].shape for output in outputs):
            shapes = [tuple(output.shape) for output in outputs]
            raise ValueError(f"Expected all members to have the same output size, got shapes {shapes}.")
        return torch.stack(outputs) if len(outputs) > 1 else outputs[0].unsqueeze(0)

    def _columns(self, output: Any, x: Tensor) -> Tensor:
        if self.joins_pairs and isinstance(output, tuple | list) and len(output) == 2:
            return torch.cat([_as_columns(part, x) for part in output], -1)
        return _as_columns(output, x)


class MultiHeadEnsemble(BaseEnsemble):
    """M heads on one shared trunk, which runs once for all of them.

    Args:
        trunk: Maps n inputs to their features. Freeze a pretrained one with ``requires_grad_(False)``:
            it then stays in evaluation mode, so that its batch norm keeps its statistics too.
        head_factory: Builds one freshly initialised head, from features to n×C outputs.
        num_members: M.

    Example:
        >>> trunk = nn.Sequential(nn.Linear(4, 16), nn.ReLU())
        >>> MultiHeadEnsemble(trunk, lambda: nn.Linear(16, 3), 5)(torch.randn(8, 4)).shape
        torch.Size([5, 8, 3])
    """

    def __init__(self, trunk: nn.Module, head_factory: Callable[[], nn.Module], num_members: int) -> None:
        super().__init__(num_members)
        if not isinstance(trunk, nn.Module):
            raise TypeError(f"Expected the trunk to be a torch.nn.Module, got {type(trunk).__name__}.")
        self.trunk = trunk
        self.heads = Ensemble(head_factory, num_members)

    @property
    def feature_layer(self) -> nn.Module | None:
        return self.heads.feature_layer

    def positional_inputs(self) -> tuple[int, int]:
        return _arguments.positional_inputs(self.trunk)

    def names_keyword(self, name: str) -> bool:
        return name in _arguments.signature(self.trunk).parameters

    def evaluate_members(self, x: Inputs) -> Tensor:
        _arguments.check_arguments(self.trunk, x)
        features = _main_output(_rows.call(self.trunk, x))
        return self.heads._stacked(lambda head: head(features), _with(x, features))

    def forward(self, x: Inputs, extra: Inputs | None = None) -> Tensor:
        trainable = [parameter.requires_grad for parameter in self.trunk.parameters()]
        with in_eval_mode(self.trunk.modules() if trainable and not any(trainable) else ()):
            return super().forward(x, extra)


def _with(x: Inputs, features: Any) -> Inputs:
    """The rows, followed by the tensors that the heads read."""
    return (_rows.first(x), *(part for part in tree_leaves(features) if isinstance(part, Tensor)))


def _main_output(output: Any) -> Any:
    """The ``logits`` of a named result, such as torchvision's GoogLeNet and Inception give in training."""
    return output.get("logits", output) if isinstance(output, dict) else getattr(output, "logits", output)


def _as_columns(output: object, x: Tensor) -> Tensor:
    if not isinstance(output, Tensor):
        raise TypeError(
            f"Expected each member to return one tensor, got {type(output).__name__}. Wrap the network in a "
            "module that picks the output."
        )
    columns = output.unsqueeze(-1) if output.dim() < 2 else output
    if output.dim() == 0 and x.shape[0] == 1:  # A member that ends in squeeze(), on one row.
        columns = output.view(1, 1)
    if columns.dim() < 2 or columns.shape[0] != x.shape[0]:
        raise ValueError(
            f"Expected each member to return n×C outputs for n rows, got {tuple(output.shape)} for inputs of "
            f"shape {tuple(x.shape)}."
        )
    return columns


def _warn_about_copies(members: list[nn.Module]) -> None:
    weights = [[p for p in member.parameters() if not nn.parameter.is_lazy(p)] for member in members]
    for (i, first), (j, second) in combinations(enumerate(weights), 2):
        if first and len(first) == len(second) and all(map(torch.equal, first, second)):
            warnings.warn(
                f"Members {i} and {j} are identical copies, so they add no uncertainty and will not drift "
                "apart. Initialise each member, or at least its last layer, afresh.",
                stacklevel=3,
            )
            return
