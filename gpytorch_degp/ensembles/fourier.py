"""Members for a few continuous inputs, which train as an SVGP's parameters do."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .._internal.checks import check_count, check_rows
from .._internal.scaling import Scaling
from .base import BaseEnsemble

_MAX_FREQUENCY = 200.0  # In radians a standard deviation.
_MARGIN = 0.1
_FLOAT32_REACH = 1e4


class FourierEnsemble(BaseEnsemble):
    """M small networks over sines of the inputs. They take the place of an SVGP's inducing points.

    With z the standardised input, member i is gᵢ(z) = s·vᵢᵀ sin(Wᵢ[a ∘ φ(z)] + bᵢ)/√H. The features φ are z
    itself, and sin(ωz)/ω and cos(ωz)/ω of each column at fixed, log-spaced frequencies ω. The weights are of unit
    size, so Adam trains them at any rate from 0.01 to 0.1. All members share the gains a and s, which are learned
    as logarithms: they turn off what the data do not need, and follow the scale of the targets.

    Args:
        train_x: The training inputs, n or …×n×d. They set only the scaling of each column and the highest
            frequency, and are not kept. A few hundred rows serve as well as all. If float32 could not tell
            them apart, the members are built in float64.
        out_features: C.
        num_members: M.
        width: H, the hidden units of each member.

    Attributes:
        bounds: 2×d, the corners of a box slightly larger than the data. Unless it is given a sampler,
            `EnsembleVariationalStrategy` draws its extra measurement points there.

    Example:
        >>> train_x = 1000 * torch.rand(50, 2)
        >>> FourierEnsemble(train_x, 3)(train_x[:8]).shape
        torch.Size([10, 8, 3])
    """

    learning_rate = 0.05
    follows_the_kernel = True
    """On a few hundred rows these members reach a smooth kernel's posterior under the plain ELBO."""
    _reads_one_tensor = True
    center: Tensor
    scale: Tensor
    bounds: Tensor
    frequencies: Tensor

    def __init__(self, train_x: Tensor, out_features: int = 1, *, num_members: int = 10, width: int = 64) -> None:
        super().__init__(num_members)
        if isinstance(train_x, int):
            raise TypeError(f"Expected the training inputs as the first argument, got the number {train_x}.")
        train_x = check_rows("train_x", train_x).detach()
        rows = train_x.unsqueeze(-1) if train_x.dim() == 1 else train_x.flatten(0, -2)
        self.in_features = rows.shape[1]
        self.out_features = check_count("out_features", out_features)
        self.width = check_count("width", width)

        values = rows.double().cpu()
        center, scale = map(torch.from_numpy, Scaling.of(values.numpy()))
        low, high = values.amin(0).maximum(center - 5 * scale), values.amax(0).minimum(center + 5 * scale)
        bounds = torch.stack([low.lerp(high, -_MARGIN), low.lerp(high, 1 + _MARGIN)])
        # A grid of n rows has n^(1/d) values a column, and the highest frequency has about seven of them a cycle.
        highest = min(max(3.0, len(values) ** (1 / self.in_features) / 4), _MAX_FREQUENCY)
        # The count does not depend on n, so a state dict loads into members that were built from other rows.
        frequencies = torch.logspace(0, math.log10(highest), max(4, 12 // self.in_features))
        # Float32 would round inputs that are far from 0 for their spread, such as an hour of Unix seconds.
        coarse = rows.dtype != torch.float32 and (center.abs() > _FLOAT32_REACH * scale).any()
        dtype = torch.float64 if coarse else torch.get_default_dtype()
        for name, value in dict(center=center, scale=scale, bounds=bounds, frequencies=frequencies).items():
            self.register_buffer(name, value.to(dtype))

        features = self.in_features * (1 + 2 * len(frequencies))
        self.log_feature_gain = nn.Parameter(torch.zeros(features))
        self.hidden_weight = nn.Parameter(torch.randn(num_members, features, width))
        self.hidden_bias = nn.Parameter(torch.randn(num_members, 1, width))
        self.output_weight = nn.Parameter(0.3 * torch.randn(num_members, width, out_features))
        self.output_bias = nn.Parameter(torch.zeros(num_members, 1, out_features))
        self.log_output_gain = nn.Parameter(torch.zeros(out_features))
        self.to(train_x.device, dtype)

    @property
    def measurement_box(self) -> Tensor:
        """Where a strategy with no sampler draws its extra measurement points."""
        return self.bounds

    def row_dim(self, x: Tensor) -> int:
        return x.dim() - 2

    def _features(self, x: Tensor) -> Tensor:
        z = (x - self.center) / self.scale
        phases = (z.unsqueeze(-1) * self.frequencies).flatten(-2)
        amplitudes = (1 / (self.frequencies * math.sqrt(len(self.frequencies)))).repeat(self.in_features)
        bias = torch.full_like(z[..., :1], 0.5)
        return torch.cat([z, phases.sin() * amplitudes, phases.cos() * amplitudes, bias], -1)

    def _hidden_weights(self) -> Tensor:
        """M×H×F. With the gains in the weights, the features need no gradient."""
        gains = (self.log_feature_gain.exp() / math.sqrt(self.in_features)).unsqueeze(-1)
        return torch.cat([gains * self.hidden_weight, self.hidden_bias], 1).mT

    def _scaled(self, sums: Tensor) -> Tensor:
        return (sums / math.sqrt(self.width) + 0.1 * self.output_bias) * (0.3 * self.log_output_gain.exp())

    def evaluate_members(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features:
            raise ValueError(
                f"Expected inputs with {self.in_features} features in the last dimension, as train_x had, got shape "
                f"{tuple(x.shape)}."
            )
        hidden = (self._hidden_weights().flatten(0, 1) @ self._features(x.flatten(0, -2)).T).sin()
        # BLAS is several times faster with the few outputs as rows than as columns.
        outputs = self._scaled((self.output_weight.mT @ hidden.unflatten(0, (self.num_members, self.width))).mT)
        return outputs if x.dim() == 2 else outputs.unflatten(1, x.shape[:-1])

    @torch.no_grad()
    def evaluate_where(self, x: Tensor, mask: Tensor) -> Tensor:
        """M×n×C outputs at n×d inputs, of which only those in the M×n ``mask`` are computed."""
        if type(self).evaluate_members is not FourierEnsemble.evaluate_members:  # A subclass has its own members.
            return self(x)
        features, sums = self._features(x), self.output_bias.new_zeros(*mask.shape, self.out_features)
        for member, weights in enumerate(self._hidden_weights()):
            rows = mask[member].nonzero().squeeze(-1)
            hidden = (weights @ features.index_select(0, rows).T).sin_()
            sums[member].index_copy_(0, rows, (self.output_weight[member].T @ hidden).T.to(sums.dtype))
        return self._scaled(sums)

    def parameters_with_fan_in(self) -> Iterator[tuple[nn.Parameter, int | None]]:
        return ((parameter, None) for parameter in self.parameters())  # Each is of unit size, as a bias is.

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, width={self.width}"
