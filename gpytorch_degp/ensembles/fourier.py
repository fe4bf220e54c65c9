"""The default members beside inducing points: small networks that size themselves from the data."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._internal.checks import check_count, check_number, check_rows
from .._internal.scaling import Scaling
from .._internal.state import adopt_shapes
from ..data import rows as _rows
from ..data.rows import Inputs
from ..data.sampling import sample_rows
from ..formats.state_dict import upgrade_fourier_ensemble
from .base import BaseEnsemble
from .grids import MAX_COLUMNS, Grids

_MANY_ROWS = 1500
"""With fewer rows, a deep network or a grid would only memorise them."""
_MEMORIZED_ROWS = 20_000
"""With fewer rows, the features' gains are learned on held-out ones. With more, that does not repay its second pass."""
_FEW_VALUES = 32
_SAMPLE_ROWS = 2**16
_MAX_FREQUENCY = 200.0  # In radians a standard deviation.
_SOFT_LIMIT = 4.0
_DEEP_GAIN = 1.5
"""Keeps the size of the activations from one SiLU layer to the next."""
_MARGIN = 0.1
_FLOAT32_REACH = 1e4


class FourierEnsemble(BaseEnsemble):
    """M small networks over sines of the inputs, which size themselves from the training inputs.

    Each reads the standardised columns z, and sin(ωz)/ω and cos(ωz)/ω of each at log-spaced frequencies ω. A layer of
    sines comes first, and any further layers are SiLU. The weights are of unit size, so Adam trains them at any rate
    from 0.01 to 0.1. Shared gains on the features and the outputs turn off what the data do not need.

    | ``train_x`` | Members | Depth | Grids |
    | --- | --- | --- | --- |
    | Under 1,500 rows | 10 | 1 | No |
    | More, with one to three columns of over 32 distinct values | 5 | 2 | Yes |
    | More, otherwise | 5 | 3 | No |

    Each argument overrides one choice. A state dict loads with the shape that it was saved in.

    Args:
        train_x: The training inputs, n or …×n×d. They are not kept. If float32 could not tell them apart, the members
            are built in float64.
        out_features: C.
        num_members: M.
        width: The units of each hidden layer.
        depth: The number of hidden layers.
        num_frequencies: The sines of each column.
        max_frequency: The highest ω, in radians a standard deviation. By default each column has its own, from the
            number of its distinct values and of the rows.
        grids: Whether each member adds splines on grids of learned values, from coarse to about one cell a row, for
            fine detail in time or space. They span the columns of over 32 distinct values, with a grid for each
            combination of the others, such as each station.

    Attributes:
        bounds: 2×d, the corners of a box slightly larger than the data. Without inducing points or a sampler,
            `EnsembleVariationalStrategy` draws its extra measurement points there.

    Example:
        >>> train_x = 1000 * torch.rand(50, 2)
        >>> FourierEnsemble(train_x, 3)(train_x[:8]).shape
        torch.Size([10, 8, 3])
    """

    learning_rate = 0.05
    follows_the_kernel = True
    _reads_one_tensor = True
    in_features: int
    out_features: int
    center: Tensor
    scale: Tensor
    bounds: Tensor
    frequencies: Tensor
    wave_columns: Tensor
    softness: Tensor
    grids: Grids | None

    def __init__(
        self,
        train_x: Tensor,
        out_features: int = 1,
        *,
        num_members: int | None = None,
        width: int = 64,
        depth: int | None = None,
        num_frequencies: int | None = None,
        max_frequency: float | None = None,
        grids: bool | None = None,
    ) -> None:
        if isinstance(train_x, int):
            raise TypeError(f"Expected the training inputs as the first argument, got the number {train_x}.")
        train_x = check_rows("train_x", train_x).detach()
        rows = train_x.unsqueeze(-1) if train_x.dim() == 1 else train_x.flatten(0, -2)
        num_rows, many = len(rows), len(rows) >= _MANY_ROWS
        super().__init__((5 if many else 10) if num_members is None else num_members)
        self.in_features, self.out_features = rows.shape[1], check_count("out_features", out_features)
        self._can_memorize = num_rows < _MEMORIZED_ROWS

        values = (rows if num_rows <= _SAMPLE_ROWS else rows[sample_rows(num_rows, _SAMPLE_ROWS)]).double().cpu()
        center, scale = Scaling.of(values).tensors(values)
        low, high = values.amin(0).maximum(center - 5 * scale), values.amax(0).minimum(center + 5 * scale)
        bounds = torch.stack([low.lerp(high, -_MARGIN), low.lerp(high, 1 + _MARGIN)])
        distinct = (values.T.sort().values.diff() != 0).sum(-1) + 1
        fine = (distinct > _FEW_VALUES).nonzero()[:, 0]
        suits_grids = 0 < len(fine) <= MAX_COLUMNS
        if grids and not suits_grids:
            raise ValueError(
                f"Grids span 1 to {MAX_COLUMNS} columns with over {_FEW_VALUES} distinct values, and train_x has "
                f"{len(fine)}. Leave grids out."
            )
        grids = (many and suits_grids) if grids is None else grids
        depth = check_count("depth", (2 if grids else 3 if many else 1) if depth is None else depth)
        width = check_count("width", width)
        if num_frequencies is None:
            num_frequencies = max(2 if depth > 1 else 4, 12 // self.in_features)
        # A grid of n rows has n^(1/d) values a column, and the highest frequency has about seven of them a cycle.
        highest = (distinct.clamp_max(num_rows ** (1 / max(1, len(fine)))) / 4).clamp(3.0, _MAX_FREQUENCY)
        # Sines add nothing to a column with two values, and a wide table has many of those.
        waves = (distinct > 2 * many).nonzero()[:, 0]
        highest = highest[waves]
        if max_frequency is not None:
            highest.fill_(check_number("max_frequency", max_frequency, allow_zero=False))
        powers = torch.linspace(0, 1, check_count("num_frequencies", num_frequencies), device="cpu")
        frequencies = highest.unsqueeze(-1) ** powers
        softness = torch.tensor(1 / _SOFT_LIMIT if depth > 1 else 0.0)
        # Float32 would round inputs that are far from 0 for their spread, such as an hour of Unix seconds.
        coarse = rows.dtype != torch.float32 and (center.abs() > _FLOAT32_REACH * scale).any()
        dtype = torch.float64 if coarse else torch.get_default_dtype()
        buffers = dict(center=center, scale=scale, bounds=bounds, frequencies=frequencies, softness=softness)
        for name, value in buffers.items():
            self.register_buffer(name, value.to(dtype))
        self.register_buffer("wave_columns", waves)

        members, features = self.num_members, self.in_features + 2 * frequencies.numel()
        self.log_feature_gain = nn.Parameter(torch.zeros(features))
        self.hidden_weight = nn.Parameter(torch.randn(members, features, width) / _first_gain(depth))
        self.hidden_bias = nn.Parameter(torch.randn(members, 1, width))
        self.output_weight = nn.Parameter(0.3 * torch.randn(members, width, out_features))
        self.output_bias = nn.Parameter(torch.zeros(members, 1, out_features))
        self.log_output_gain = nn.Parameter(torch.zeros(out_features))
        self.deep_weights = nn.ParameterList(torch.randn(members, width, width) for _ in range(depth - 1))
        box = (torch.stack([low, high]) - center) / scale
        z = (values - center) / scale
        self.grids = Grids.of(z, num_rows, distinct, fine, box, (members, out_features)) if grids else None
        self.to(train_x.device, dtype)

    @property
    def width(self) -> int:
        return self.hidden_weight.shape[-1]

    @property
    def depth(self) -> int:
        return 1 + len(self.deep_weights)

    @property
    def measurement_box(self) -> Tensor:
        return self.bounds

    def row_dim(self, x: Tensor) -> int:
        return x.dim() - 2

    def _standardized(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features:
            raise ValueError(
                f"Expected inputs with {self.in_features} features in the last dimension, as train_x had, got shape "
                f"{tuple(x.shape)}."
            )
        return ((x.flatten(0, -2) - self.center) / self.scale).clamp(-1e15, 1e15)

    def _features(self, z: Tensor) -> Tensor:
        """n×F."""
        z = z * (1 + (z * self.softness).square()).rsqrt()
        phases = (z.index_select(-1, self.wave_columns).unsqueeze(-1) * self.frequencies).flatten(-2)
        return torch.cat([z, phases.sin(), phases.cos()], -1)

    def _networks(self, features: Tensor, log_gain: Tensor, read: Callable[[Tensor], Tensor] = lambda p: p) -> Tensor:
        """M×n×C. Every parameter but the features' ``log_gain`` goes through ``read``."""
        amplitudes = (self.frequencies.flatten() * math.sqrt(self.frequencies.shape[-1])).reciprocal()
        # With the gains in the weights, the features need no gradient.
        gains = log_gain.exp() * torch.cat([torch.ones_like(self.scale), amplitudes, amplitudes])
        weights = read(self.hidden_weight).mT * (gains * (_first_gain(self.depth) / math.sqrt(self.in_features)))
        hidden = torch.addmm(read(self.hidden_bias).view(-1, 1), weights.flatten(0, 1), features.T, beta=0.5)
        hidden = hidden.sin().unflatten(0, (self.num_members, -1))
        for weight in self.deep_weights:
            hidden = F.silu(torch.bmm(read(weight) * (_DEEP_GAIN / math.sqrt(self.width)), hidden))
        # BLAS is several times faster with the few outputs as rows than as columns.
        bias, weight = read(self.output_bias).mT, read(self.output_weight).mT
        sums = torch.baddbmm(bias, weight, hidden, beta=0.1, alpha=self.width**-0.5)
        return sums.mT * (0.3 * read(self.log_output_gain).exp())

    def evaluate_members(self, x: Tensor) -> Tensor:
        outputs = self._networks(self._features(z := self._standardized(x)), self.log_feature_gain)
        if self.grids is not None:
            outputs = outputs + (self.grids.levels(z) * self.grids.gain).sum(1).transpose(0, 1)
        return outputs if x.dim() == 2 else outputs.unflatten(1, x.shape[:-1])

    def cross_fitted(self, x: Inputs, extra: Inputs | None = None) -> Tensor:
        """Gains are learned on held-out rows, so a feature or a grid that would only fit noise is turned down."""
        for_features = self._can_memorize
        subclassed = type(self).evaluate_members is not FourierEnsemble.evaluate_members
        if subclassed or not (for_features or self.grids is not None):
            return self(x, extra)
        rows = _rows.join([self.cast(part) for part in (x, extra) if part is not None])
        features, gain = self._features(z := self._standardized(rows)), self.log_feature_gain
        usual = self._networks(features, gain.detach() if for_features else gain)
        second_pass = for_features and torch.is_grad_enabled()
        again = self._networks(features, gain, Tensor.detach) if second_pass else usual.detach()
        if self.grids is not None:
            levels, level_gain = self.grids.levels(z), self.grids.gain
            usual = usual + (levels * level_gain.detach()).sum(1).transpose(0, 1)
            again = again + (levels.detach() * level_gain).sum(1).transpose(0, 1)
        return torch.cat([usual, again]).unflatten(1, rows.shape[:-1])

    def note_rows(self, x: Tensor) -> None:
        if self.grids is not None and x.shape[-1] == self.in_features:
            self.grids.note(self._standardized(x.to(self.center)))

    def gap(self, x: Tensor, num_points: int) -> Tensor | None:
        if self.grids is None or x.shape[-1] != self.in_features:
            return None
        return self.grids.gap(self._standardized(x.to(self.center)), num_points).view(*x.shape[:-1], 1)

    def deep_matrices(self) -> list[nn.Parameter]:
        return [self.hidden_weight, *self.deep_weights] if self.depth > 1 else []

    def parameters_with_fan_in(self) -> Iterator[tuple[nn.Parameter, int | None]]:
        return ((parameter, None) for parameter in self.parameters())  # Each is of unit size, as a bias is.

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Take the stored shape, which may have come from other rows."""
        upgrade_fourier_ensemble(state_dict, prefix)
        center, output = (state_dict.get(prefix + name) for name in ("center", "output_weight"))
        if center is not None and output is not None and (len(center), output.shape[-1]) == self._sizes:
            adopt_shapes(self, state_dict, prefix)
            self.num_members, like = len(output), self.hidden_weight
            shapes = [value.shape for key, value in state_dict.items() if key.startswith(f"{prefix}deep_weights.")]
            if shapes != [weight.shape for weight in self.deep_weights]:
                self.deep_weights = nn.ParameterList(map(like.new_zeros, shapes)).requires_grad_(like.requires_grad)
            has_grids = f"{prefix}grids.values" in state_dict
            self.grids = (self.grids or Grids().to(like).requires_grad_(like.requires_grad)) if has_grids else None
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    @property
    def _sizes(self) -> tuple[int, int]:
        return self.in_features, self.out_features

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, num_members={self.num_members}"
        return f"{sizes}, width={self.width}, depth={self.depth}, num_frequencies={self.frequencies.shape[-1]}"


def _first_gain(depth: int) -> float:
    """A deep network learns best if its first layer has smaller weights, and so takes larger steps for their size."""
    return 2.0 if depth > 1 else 1.0
