"""What all ensembles share: inputs, dtypes, mixed precision and batch norm."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._internal.checks import check_count
from .._internal.layout import ChannelsLast
from .._internal.modes import batch_norm_layers, in_eval_mode, reads_integers
from .._internal.settings import PREFIX, StoresSettings
from ..data import rows as _rows
from ..data.rows import Inputs

_KEY_ORDER = PREFIX + "key_order"


class BaseEnsemble(StoresSettings):
    """M networks called as one. A subclass implements `evaluate_members`.

    Attributes:
        num_members: M.
        autocast_dtype: If set, the members run under `torch.autocast` with this dtype. Their
            outputs come back in the parameters' dtype, and never in less than float32.
        channels_last: Whether float32 images on a CPU enter the members in the channels-last layout,
            which gives the same values faster. Members that cannot take it get the images as they came.
        in_features: d, if the members read n×d inputs and know it.
        out_features: C, if they know it.
        learning_rate: If set, the default of `fit` for these members.
        output_units: If set, each output's typical size, for outputs that are in different units.
        input_dtype: If set, real inputs keep this dtype until the members read them, as times need float64 until
            they have been standardised.

    Example:
        >>> class Scaled(BaseEnsemble):
        ...     def __init__(self, num_members):
        ...         super().__init__(num_members)
        ...         self.slopes = nn.Parameter(torch.randn(num_members, 1, 1))
        ...
        ...     def evaluate_members(self, x):
        ...         return self.slopes * x
        >>> Scaled(5)(torch.randn(8, 1)).shape
        torch.Size([5, 8, 1])
    """

    in_features: int | None = None
    out_features: int | None = None
    follows_the_kernel = False
    """Whether, on a few hundred rows, these members reach a smooth kernel's posterior under the plain ELBO."""
    learning_rate: float | None = None
    output_units: Tensor | None
    input_dtype: torch.dtype | None = None
    _key_order: tuple[int, ...] | None = None
    """The order of the first dict of inputs, as positions among its sorted keys. A prior reads their columns so."""
    inputs_in_training = 0
    """How many positional tensors the members were trained on, if it was several."""
    _reads_one_tensor = False

    def __init__(self, num_members: int) -> None:
        super().__init__()
        self.num_members = check_count("num_members", num_members)
        self.autocast_dtype: torch.dtype | None = None
        self.channels_last = True
        self.register_buffer("output_units", None)
        self._layout = ChannelsLast()

    def evaluate_members(self, x: Any) -> Tensor:
        """Map n inputs to M×n×C outputs, or to M×n×… for dense ones. ``x`` is a tensor, or a dict or tuple of them."""
        raise NotImplementedError

    @property
    def dtype(self) -> torch.dtype:
        return _float_dtype(self) or torch.get_default_dtype()

    @property
    def feature_layer(self) -> nn.Module | None:
        """The layer whose input is a member's learned features, if there is one."""
        return None

    @property
    def measurement_box(self) -> Tensor | None:
        """2×d, the corners of the box in which a strategy with no sampler draws extra measurement points."""
        return None

    def row_dim(self, x: Tensor) -> int:
        """The dimension of ``x`` that counts its rows. Those before it are GPyTorch's batch dimensions."""
        return 0

    def positional_inputs(self) -> tuple[int, int]:
        """The fewest and the most tensors that a member takes by position."""
        return 1, 1

    def names_keyword(self, name: str) -> bool:
        """Whether a member has an argument of this name."""
        return False

    def cast(self, x: Any) -> Any:
        """Give ``x`` the members' dtype, and a 1-D ``x`` a column.

        Integers stay so for an embedding layer, and in a dict or tuple, where they are masks, indices and lengths.
        """
        return self._cast(x, self.input_dtype or self.dtype)

    def _cast(self, x: Any, dtype: torch.dtype) -> Any:
        if not isinstance(x, Tensor):
            if not self._reads_one_tensor:
                x = self._ordered(x) if isinstance(x, dict) and len(x) > 1 else x
                return _rows.apply(lambda part: part.to(dtype) if part.is_floating_point() else part, x)
            if len(x) != 1:
                raise TypeError(
                    f"Expected one tensor of inputs for this {type(self).__name__}, got {len(x)}: "
                    f"{[key for key, _ in _rows.items(x)]}. Join them with torch.cat, or use an Ensemble of networks "
                    f"that take several. {_rows.COLUMNS_ADVICE}"
                )
            x = _rows.first(x)
        if x.dim() == 1:
            x = x.unsqueeze(-1)
        return x if not x.is_floating_point() and reads_integers(self) else x.to(dtype)

    def _ordered(self, x: dict[Any, Tensor]) -> dict[Any, Tensor]:
        keys = sorted(x, key=str)
        if self._key_order is None:
            self._key_order = tuple(map(keys.index, x))
        order = self._key_order if len(self._key_order) == len(keys) else range(len(keys))
        return {keys[position]: x[keys[position]] for position in order}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._key_order is not None and not keep_vars:
            destination[prefix + _KEY_ORDER] = torch.tensor(self._key_order, dtype=torch.float64, device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if (order := state_dict.pop(prefix + _KEY_ORDER, None)) is not None:
            self._key_order = tuple(order.round().long().tolist())
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def forward(self, x: Inputs, extra: Inputs | None = None) -> Tensor:
        """The members' outputs on the rows of ``x`` followed by those of ``extra``, M×n×C.

        Batch norm learns nothing from ``extra``, nor from a batch of one row. Both are
        normalised with the running statistics.
        """
        dtype = self.dtype
        x, extra = self._cast(x, dtype), None if extra is None else self._cast(extra, dtype)
        if self.training and isinstance(x, tuple):
            self.inputs_in_training = len(x)
        matters = self.training and (extra is not None or _rows.count(x) == 1)
        norms = [layer for layer in batch_norm_layers(self) if layer.training] if matters else []
        if extra is not None and not norms and _rows.row_shapes(x) == _rows.row_shapes(extra):
            return self._run(_rows.join([x, extra]))
        with in_eval_mode(norms if norms and _rows.count(x) == 1 else ()):
            outputs = self._run(x)
        if extra is None:
            return outputs
        with in_eval_mode(norms):
            more = self._run(extra)
        if more.shape[2:] != outputs.shape[2:]:
            raise ValueError(
                f"Expected the extra measurement points to give outputs shaped as the batch's, "
                f"{tuple(outputs.shape[2:])}, got {tuple(more.shape[2:])}. Pad or crop them to the batch's size."
            )
        return torch.cat([outputs, more], 1)

    def cross_fitted(self, x: Inputs, extra: Inputs | None = None) -> Tensor:
        """The outputs for a training step in which each row is held out from some members.

        An ensemble with parameters that should be learned from the held-out rows alone returns 2M outputs: the M usual
        ones, with no gradient for those parameters, and then the same values with a gradient for nothing else.
        """
        return self(x, extra)

    def _run(self, x: Inputs) -> Tensor:
        first = _rows.first(x)
        # Half precision would round away the members' differences.
        dtype = torch.promote_types(first.dtype if first.is_floating_point() else self.dtype, torch.float32)
        if self.autocast_dtype is None:
            return self._run_in_layout(x).to(dtype)
        with torch.autocast(first.device.type, dtype=self.autocast_dtype):
            return self._run_in_layout(x).to(dtype)

    def _run_in_layout(self, x: Inputs) -> Tensor:
        return self._layout(self.evaluate_members, x, self) if self.channels_last else self.evaluate_members(x)

    def row_ids(self, x: Inputs) -> Tensor | None:
        """A whole number for each row, if what the prior reads of one row can differ from one batch to the next."""
        return None

    def note_rows(self, x: Tensor) -> None:
        """Take in that the members have been trained on these …×n×d rows, which may fill a `gap`."""

    def gap(self, x: Tensor, num_points: int) -> Tensor | None:
        """How wide a gap in the training rows each of …×n×d rows lies in, …×n×1, or None if the members cannot tell.

        It is about 0 among those rows, and 1 in a gap as wide as the spacing of so many inducing points.
        """
        return None

    def deep_matrices(self) -> list[nn.Parameter]:
        """M×a×b weights of unit size, for which `fit` takes orthogonalised steps beside inducing points."""
        return []

    def parameters_with_fan_in(self) -> Iterator[tuple[nn.Parameter, int | None]]:
        """Each parameter with the number of inputs to its unit, or None if it is not a weight matrix."""
        for parameter in self.parameters():
            yield parameter, parameter[0].numel() if parameter.dim() > 1 else None


def _float_dtype(module: Any) -> torch.dtype | None:
    """That of the first floating-point parameter. Each step asks several times, and ``parameters()`` is slow."""
    for parameter in module._parameters.values():
        if parameter is not None and parameter.is_floating_point():
            return parameter.dtype
    return next(filter(None, (_float_dtype(child) for child in module._modules.values() if child is not None)), None)
