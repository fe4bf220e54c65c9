"""An ensemble of multilayer perceptrons, evaluated in batched matrix products."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from .._internal.checks import check_count
from .._internal.products import batched_product
from .base import BaseEnsemble


class BatchedLinear(nn.Module):
    """M linear layers, from M×n×in to M×n×out, initialised as `torch.nn.Linear` is."""

    def __init__(self, in_features: int, out_features: int, num_members: int) -> None:
        super().__init__()
        bound = in_features**-0.5
        self.weight = nn.Parameter(torch.empty(num_members, in_features, out_features).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(num_members, 1, out_features).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return batched_product(x, self.weight).add_(self.bias)

    def extra_repr(self) -> str:
        return "×".join(map(str, self.weight.shape))


class MLPEnsemble(BaseEnsemble):
    """M multilayer perceptrons of one shape. For small networks it is several times faster than a loop.

    Args:
        in_features: d. Inputs are …×n×d.
        hidden_features: The width of each hidden layer. Empty gives linear members.
        out_features: C.
        num_members: M.
        activation: Builds the elementwise activation, such as `torch.nn.SiLU`.

    Example:
        >>> MLPEnsemble(4, (64, 64), 3, num_members=5)(torch.randn(8, 4)).shape
        torch.Size([5, 8, 3])
    """

    _checked_settings = ("_activation_name",)
    _reads_one_tensor = True

    def __init__(
        self,
        in_features: int,
        hidden_features: Sequence[int],
        out_features: int,
        *,
        num_members: int,
        activation: Callable[[], nn.Module] = nn.ReLU,
    ) -> None:
        super().__init__(num_members)
        if not isinstance(hidden_features, Sequence):
            raise TypeError(f"Expected hidden_features to be widths such as (64, 64), got {hidden_features!r}.")
        if isinstance(activation, nn.Module) or not callable(activation):
            raise TypeError(f"Expected activation to be a class such as torch.nn.SiLU, got {activation!r}.")
        self.in_features = check_count("in_features", in_features)
        self.out_features = check_count("out_features", out_features)
        widths = [
            in_features,
            *(check_count("a hidden width", width) for width in hidden_features),
            out_features,
        ]
        self.layers = nn.ModuleList(BatchedLinear(*sizes, num_members) for sizes in pairwise(widths))
        self.activation = nn.ReLU(inplace=True) if activation is nn.ReLU else activation()

    @property
    def _activation_name(self) -> str:
        options = (part for part in self.activation.extra_repr().split(", ") if not part.startswith("inplace"))
        return f"{type(self.activation).__name__}({', '.join(options)})"

    def row_dim(self, x: Tensor) -> int:
        return x.dim() - 2

    def embed(self, x: Tensor) -> Tensor:
        """Map n×d inputs to what each member's first layer reads, M×n×d."""
        return x.expand(self.num_members, -1, -1)

    def evaluate_members(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features:
            raise ValueError(
                f"Expected inputs with {self.in_features} features in the last dimension, got shape "
                f"{tuple(x.shape)}. Flatten images, and give a single row the shape 1×{self.in_features}."
            )
        first, *others = self.layers
        hidden = first(self.embed(x.flatten(0, -2)))
        for layer in others:
            hidden = layer(self.activation(hidden))
        return hidden if x.dim() == 2 else hidden.unflatten(1, x.shape[:-1])

    def parameters_with_fan_in(self) -> Iterator[tuple[nn.Parameter, int | None]]:
        for name, parameter in self.named_parameters():
            is_weight = name.startswith("layers.") and name.endswith(".weight")
            yield parameter, parameter.shape[1] if is_weight else None
