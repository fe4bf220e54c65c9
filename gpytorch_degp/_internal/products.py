"""Batched matrix products on a CPU, where `torch.bmm` is slow for some shapes and processors.

It takes several times as long as it need over a vector. And it calls MKL, which uses AVX-512 on Intel's processors
only. PyTorch's other library, oneDNN, uses it on AMD's too, and is then about twice as fast on large matrices.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

_LARGE = 2**18
"""From this many entries in an operand, the time that a product saves exceeds that of choosing it in Python."""
_LEAST_SIDE, _LEAST_WORK = 64, 2**21
"""Below this side, or this many multiplications for each matrix and thread, oneDNN's call for each does not pay."""


def batched_product(first: Tensor, second: Tensor) -> Tensor:
    """`torch.bmm` of M×n×k and M×k×m."""
    is_eager = not (torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"))
    if is_eager and first.is_cpu and first.numel() >= _LARGE and first.dtype == second.dtype == torch.float32:
        return _LargeProduct.apply(first, second)
    if second.shape[-1] == 1:
        return (first * second.mT).sum(-1, keepdim=True)
    return torch.bmm(first, second)


def _large_product(first: Tensor, second: Tensor) -> Tensor:
    (count, rows, inner), columns = first.shape, second.shape[-1]
    if inner == 1:
        return first * second
    if columns == 1:
        return torch.bmm(second.mT, first.mT).mT.clone()
    pays = min(rows, inner, columns) >= _LEAST_SIDE and rows * inner * columns >= _LEAST_WORK * torch.get_num_threads()
    if not (pays and torch.backends.mkldnn.enabled and _onednn_is_faster()):
        return torch.bmm(first, second)
    second = second if second.mT.is_contiguous() else second.contiguous()  # oneDNN has no fast code for other strides.
    result = first.new_empty(count, rows, columns)
    for out, left, right in zip(result, first, second, strict=True):
        out.copy_(torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], ""))  # As torch.compile calls it.
    return result


@cache
def _onednn_is_faster() -> bool:
    features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # Older releases of torch lack it.
    is_amd = "AMD" in features.get("cpu_name", "")
    return is_amd and features.get("avx512_f", False) and hasattr(torch.ops.mkldnn, "_linear_pointwise")


class _LargeProduct(torch.autograd.Function):
    """Its derivatives are products too, and each is taken in the way that suits its own shape."""

    forward = staticmethod(_large_product)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:  # type: ignore[override]
        (first, second), needed = ctx.saved_tensors, ctx.needs_input_grad
        by_first = _LargeProduct.apply(gradient, second.mT) if needed[0] else None
        return by_first, _LargeProduct.apply(first.mT, gradient) if needed[1] else None

    @staticmethod
    def jvp(ctx: Any, along_first: Tensor, along_second: Tensor) -> Tensor:  # type: ignore[override]
        first, second = ctx.saved_tensors
        return along_first @ second + first @ along_second

    @staticmethod
    def vmap(info: Any, in_dims: Any, first: Tensor, second: Tensor) -> tuple[Tensor, int]:  # type: ignore[override]
        return torch.vmap(torch.bmm, in_dims)(first, second), 0
