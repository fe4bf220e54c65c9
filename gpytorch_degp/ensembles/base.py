"""What all ensembles share: dtypes, mixed precision and batch norm."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .._checks import check_count
from .._layout import ChannelsLast
from .._modes import batch_norm_layers, in_eval_mode


class BaseEnsemble(nn.Module):
    """M networks called as one. A subclass implements `evaluate_members`.

    Attributes:
        num_members: M.
        autocast_dtype: If set, the members run under `torch.autocast` with this dtype. Their
            outputs come back in the parameters' dtype.
        channels_last: Whether float32 images on a CPU enter the members in the channels-last layout,
            which gives the same values faster. Members that cannot take it get the images as they came.
    """

    def __init__(self, num_members: int) -> None:
        super().__init__()
        self.num_members = check_count("num_members", num_members)
        self.autocast_dtype: torch.dtype | None = None
        self.channels_last = True
        self._layout = ChannelsLast()

    def evaluate_members(self, x: Tensor) -> Tensor:
        """Map n inputs to M×n×C outputs."""
        raise NotImplementedError

    @property
    def dtype(self) -> torch.dtype:
        floats = (parameter.dtype for parameter in self.parameters() if parameter.is_floating_point())
        return next(floats, torch.get_default_dtype())

    def row_dim(self, x: Tensor) -> int:
        """The dimension of ``x`` that counts its rows. Those before it are GPyTorch's batch dimensions."""
        return 0

    def cast(self, x: Tensor) -> Tensor:
        """Give ``x`` the members' dtype, and a 1-D ``x`` a column. Integers stay so for an embedding layer."""
        if x.dim() == 1:
            x = x.unsqueeze(-1)
        if not x.is_floating_point() and any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in self.modules()):
            return x
        return x.to(self.dtype)

    def forward(self, x: Tensor, extra: Tensor | None = None) -> Tensor:
        """The members' outputs on the rows of ``x`` followed by those of ``extra``, M×n×C.

        Batch norm learns nothing from ``extra``, nor from a batch of one row. Both are
        normalised with the running statistics.
        """
        x = self.cast(x)
        matters = self.training and (extra is not None or x.shape[0] == 1)
        norms = [layer for layer in batch_norm_layers(self) if layer.training] if matters else []
        if extra is not None and not norms:
            return self._run(torch.cat([x, self.cast(extra)]))
        with in_eval_mode(norms if norms and len(x) == 1 else ()):
            outputs = self._run(x)
        if extra is None:
            return outputs
        with in_eval_mode(norms):
            return torch.cat([outputs, self._run(self.cast(extra))], 1)

    def _run(self, x: Tensor) -> Tensor:
        dtype = x.dtype if x.is_floating_point() else self.dtype
        if self.autocast_dtype is None:
            return self._run_in_layout(x).to(dtype)
        with torch.autocast(x.device.type, dtype=self.autocast_dtype):
            return self._run_in_layout(x).to(dtype)

    def _run_in_layout(self, x: Tensor) -> Tensor:
        return self._layout(self.evaluate_members, x, self) if self.channels_last else self.evaluate_members(x)

    def parameters_with_fan_in(self) -> Iterator[tuple[nn.Parameter, int | None]]:
        """Each parameter with the number of inputs to its unit, or None if it is not a weight matrix."""
        for parameter in self.parameters():
            yield parameter, parameter[0].numel() if parameter.dim() > 1 else None
