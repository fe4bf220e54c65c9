"""Keeping a result for as long as the tensors that it came from have the same values."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


class Memo(Generic[Result]):
    """It compares values, because a write through ``.data`` leaves no other trace. A copy of it starts empty."""

    def __init__(self) -> None:
        self._kept: tuple[list[Tensor], Result] | None = None

    def __call__(self, compute: Callable[[], Result], sources: Sequence[Tensor]) -> Result:
        """``compute()``, which is not kept if it needs a gradient. An exported graph gets it as a constant."""
        kept = self._kept
        if torch.compiler.is_exporting():
            return compute() if kept is None else kept[1]
        if torch.jit.is_tracing() or (torch.is_grad_enabled() and any(source.requires_grad for source in sources)):
            return compute()
        if kept is None or len(kept[0]) != len(sources) or not all(map(_same, kept[0], sources)):
            with torch.inference_mode(False), torch.no_grad():
                self._kept = kept = [source.clone() for source in sources], compute()
        return kept[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


def _same(first: Tensor, second: Tensor) -> bool:
    return (first.dtype, first.device) == (second.dtype, second.device) and torch.equal(first, second)
