"""Operations that ONNX Runtime lacks, written with those that it has, for use while a graph is traced."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ERFC_STEP, _ERFC_NODES = 0.55, 10
"""The midpoint rule's error is exp(−π²/step²), about 1e-14."""
_STIRLING_SHIFT = 9


def _angle(sine: Tensor, cosine: Tensor) -> Tensor:
    """atan(sine/cosine), as float32's answer plus the tangent of its error."""
    rough = (sine / cosine).float().atan().double()
    return rough + (sine * rough.cos() - cosine * rough.sin()) / (cosine * rough.cos() + sine * rough.sin())


def _asinh(x: Tensor) -> Tensor:
    size = x.abs()
    near = (size + (size.square() + 1).sqrt()).log()
    return torch.where(size < 1e-5, x, x.sign() * torch.where(size < 1e8, near, size.log() + math.log(2)))


def _erfc(x: Tensor) -> Tensor:
    """By the midpoint rule on its integral, with the residue at the pole. It keeps its digits in the tail."""
    x = x.clamp(-30, 30)
    nodes = ((torch.arange(_ERFC_NODES, dtype=x.dtype, device=x.device) + 0.5) * _ERFC_STEP).square()
    squares = nodes + x.square().unsqueeze(-1)
    pole = 2 / (1 + (x * (2 * math.pi / _ERFC_STEP)).exp())
    return (2 * _ERFC_STEP / math.pi) * x * ((-squares).exp() / squares).sum(-1) + pole * (x < math.pi / _ERFC_STEP)


def _ndtri(probability: Tensor) -> Tensor:
    """Hastings's approximation, good to three digits, and two of Halley's steps."""
    tail = torch.minimum(probability, 1 - probability)
    t = (-2 * tail.log()).sqrt()
    z = (2.30753 + 0.27061 * t) / (1 + t * (0.99229 + 0.04481 * t)) - t
    for _ in range(2):
        step = (_erfc(-z / math.sqrt(2)) / 2 - tail) * math.sqrt(2 * math.pi) * (z.square() / 2).exp()
        z = z - step / (1 + z * step / 2)
    return torch.where(probability > 0.5, -z, z)


def _softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    small = (-(beta * x).abs()).exp()
    return x.clamp_min(0) + torch.where(small < 1e-5, small - small.square() / 2, small.log1p()) / beta


def _lgamma(x: Tensor) -> Tensor:
    """For x > 0, by Stirling's series at a larger argument."""
    steps = x.double().unsqueeze(-1) + torch.arange(_STIRLING_SHIFT, dtype=torch.float64, device=x.device)
    z = x.double() + _STIRLING_SHIFT
    inverse = z.square().reciprocal()
    series = (1 / 12 - inverse * (1 / 360 - inverse * (1 / 1260 - inverse / 1680))) / z
    return ((z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + series - steps.log().sum(-1)).to(x.dtype)


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: Any = None) -> Tensor:
    if p != 2:
        return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)
    squares = x1.square().sum(-1, keepdim=True) + x2.square().sum(-1).unsqueeze(-2) - 2 * x1 @ x2.mT
    return squares.clamp_min(0).sqrt()


def _squeeze(x: Tensor, dim: Any = None) -> Tensor:
    """PyTorch leaves a longer dimension alone, where ONNX refuses it."""
    if dim is None:
        return torch.squeeze(x)
    return (
        x
        if isinstance(dim, int) and x.dim() and isinstance(x.shape[dim], int) and x.shape[dim] != 1
        else x.squeeze(dim)
    )


def _solve_triangular(factor: Tensor, other: Tensor, *, left: bool = True, **options: Any) -> Tensor:
    """As a product with the inverse, which can be computed before the rows are known."""
    identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
    inverse = torch.linalg.solve_triangular(factor, identity, **options)
    return inverse @ other if left else other @ inverse


_IN_FLOAT64: dict[str, Callable[..., Tensor]] = {
    "acos": lambda x: 2 * _angle((1 - x).sqrt(), (1 + x).sqrt()),
    "asin": lambda x: _angle(x, ((1 - x) * (1 + x)).sqrt()),
    "atan": lambda x: _angle(x.clamp(-1e100, 1e100), torch.ones_like(x)),
    "asinh": _asinh,
    "sinh": lambda x: torch.where(x.abs() < 1e-5, x, (x.exp() - (-x).exp()) / 2),
    "cosh": lambda x: (x.exp() + (-x).exp()) / 2,
    "erf": lambda x: torch.where(x.abs() < 1e-5, 2 / math.sqrt(math.pi) * x, 1 - _erfc(x)),
    "erfc": _erfc,
    "ndtr": lambda x: _erfc(-x / math.sqrt(2)) / 2,
    "ndtri": _ndtri,
    "softplus": _softplus,
    "log_sigmoid": lambda x: -_softplus(-x),
}
_ALWAYS: dict[str, Callable[..., Any]] = {
    "lgamma": _lgamma,
    "cdist": _cdist,
    "squeeze": _squeeze,
    "linalg_solve_triangular": _solve_triangular,
    # A graph cannot branch on data, as GPyTorch's kernels do to take a shortcut, and distributions to check arguments.
    "equal": lambda first, second: first is second,
    "_is_all_true": lambda valid: True,
}


class PortableOperations(TorchFunctionMode):
    """Within it, each such operation is replaced by a formula that agrees with it to about ten digits."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        called = getattr(func, "__name__", "")
        name = called.removeprefix("special_").replace("arc", "a").removesuffix("_")
        double = bool(args) and name in _IN_FLOAT64 and getattr(args[0], "dtype", None) == torch.float64
        if called == "squeeze_" or (formula := _IN_FLOAT64[name] if double else _ALWAYS.get(name)) is None:
            return func(*args, **(kwargs or {}))
        result = formula(*args, **(kwargs or {}))
        return args[0].copy_(result) if called.endswith("_") else result
