"""Gaussian expectations of activation functions, the step from one layer's kernel to the next."""

import math
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Expectation = Callable[[Tensor, Tensor, Tensor], Tensor]
"""An expectation over zero-mean normal u and v, from cov(u, v), var u and var v."""


class Activation(NamedTuple):
    """What the kernels need to know of φ.

    Attributes:
        values: E[φ(u)φ(v)].
        slopes: E[φ′(u)φ′(v)], for the NTK.
        square: E[φ(u)²], from var u.
    """

    values: Expectation
    slopes: Expectation
    square: Callable[[Tensor], Tensor]


def _apply_(name: str, values: Tensor) -> Tensor:
    """A function of that name, in place. On one thread NumPy's are several times as fast as torch's."""
    plain = values.is_cpu and values.dtype == torch.float64 and not values.requires_grad
    if not plain or torch.compiler.is_compiling() or torch.get_num_threads() > 1:
        return getattr(values, f"{name}_")()
    getattr(np, name)(values.numpy(), out=values.numpy())
    return values


def _arc_cosine_(cosine: Tensor) -> Tensor:
    """sin θ + (π − θ) cos θ. It overwrites its argument and records no gradient."""
    cosine = cosine.clamp_(-1, 1)
    angle = cosine.neg()
    sine = torch.addcmul(cosine.new_ones(()), angle, cosine)
    return _apply_("sqrt", sine).addcmul_(_apply_("arccos", angle), cosine)


class _ArcCosine(torch.autograd.Function):
    """sin θ + (π − θ) cos θ as a function of cos θ.

    Its two terms have infinite slopes at cos θ = ±1 that cancel. Autograd would return NaN there,
    which is at every duplicate input, so the derivative π − θ is given by hand.
    """

    @staticmethod
    def forward(ctx: Any, cosine: Tensor) -> Tensor:
        ctx.save_for_backward(cosine)
        return _arc_cosine_(cosine.detach().clone())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        (cosine,) = ctx.saved_tensors
        return gradient * cosine.clamp(-1, 1).neg().acos()


def _stddev(variance: Tensor) -> Tensor:
    # A zero input with no bias has zero variance.
    return variance.clamp_min(torch.finfo(variance.dtype).tiny ** 0.5).sqrt()


def _relu_values(covariance: Tensor, variance1: Tensor, variance2: Tensor) -> Tensor:
    stddev1, stddev2 = _stddev(variance1), _stddev(variance2)
    cosine = (covariance * stddev1.reciprocal()).mul_(stddev2.reciprocal())
    if cosine.requires_grad:
        return _ArcCosine.apply(cosine) * (stddev1 / (2 * math.pi)) * stddev2
    return _arc_cosine_(cosine).mul_(stddev1 / (2 * math.pi)).mul_(stddev2)


def _relu_slopes(covariance: Tensor, variance1: Tensor, variance2: Tensor) -> Tensor:
    """(π − θ) / 2π. It has a cusp at parallel inputs, where it is given the exact value and no slope."""
    opposite = covariance * (-_stddev(variance1).reciprocal()) * _stddev(variance2).reciprocal()
    parallel = opposite.abs() > 1 - 64 * torch.finfo(opposite.dtype).eps
    return _apply_("arccos", torch.where(parallel, opposite.detach().sign(), opposite)) / (2 * math.pi)


def _erf_determinant(covariance: Tensor, variance1: Tensor, variance2: Tensor) -> Tensor:
    """(1 + 2 var u)(1 + 2 var v) − 4 cov², in a form that rounding cannot make negative."""
    return 1 + 2 * (variance1 + variance2) + 4 * (variance1 * variance2 - covariance.square()).clamp_min(0)


def _erf_values(covariance: Tensor, variance1: Tensor, variance2: Tensor) -> Tensor:
    return 2 / math.pi * (2 * covariance * _erf_determinant(covariance, variance1, variance2).rsqrt()).atan()


def _erf_slopes(covariance: Tensor, variance1: Tensor, variance2: Tensor) -> Tensor:
    return 4 / math.pi * _erf_determinant(covariance, variance1, variance2).rsqrt()


# tanh has no closed form. Σ w·erf(a·x) over these (w, a), a least-squares fit, is within 4e-5 of it in
# value and slope. Being the kernel of a real activation, the result stays positive semi-definite.
_TANH_AS_ERFS = (
    (0.083007213, 0.472057031),
    (0.411294903, 0.702201516),
    (0.422053391, 1.027512195),
    (0.083644493, 1.488827908),
)


def _tanh(of_erf: Expectation, order: int, covariance: Tensor, variance1: Tensor, variance2: Tensor) -> Tensor:
    """Expand the product of two sums of erfs, or of their derivatives of this order."""
    first, *others = (
        w * v * (a * b) ** order * of_erf(a * b * covariance, a * a * variance1, b * b * variance2)
        for (w, a), (v, b) in product(_TANH_AS_ERFS, repeat=2)
    )
    return sum(others, first)


def _tanh_values(covariance: Tensor, variance1: Tensor, variance2: Tensor) -> Tensor:
    return _tanh(_erf_values, 0, covariance, variance1, variance2)


def _tanh_slopes(covariance: Tensor, variance1: Tensor, variance2: Tensor) -> Tensor:
    return _tanh(_erf_slopes, 1, covariance, variance1, variance2)


def _cos(sign: int, covariance: Tensor, variance1: Tensor, variance2: Tensor) -> Tensor:
    """½·E[cos(u − v) ± cos(u + v)]."""
    mean_variance = (variance1 + variance2) / 2
    return ((covariance - mean_variance).exp() + sign * (-covariance - mean_variance).exp()) / 2


ACTIVATIONS = {
    "relu": Activation(_relu_values, _relu_slopes, lambda v: v / 2),
    "erf": Activation(_erf_values, _erf_slopes, lambda v: _erf_values(v, v, v)),
    "tanh": Activation(_tanh_values, _tanh_slopes, lambda v: _tanh_values(v, v, v)),
    "cos": Activation(lambda *k: _cos(1, *k), lambda *k: _cos(-1, *k), lambda v: _cos(1, v, v, v)),
}


def check_activation(name: str) -> str:
    if not isinstance(name, str) or name not in ACTIVATIONS:
        raise ValueError(
            f"Expected activation to be one of {sorted(ACTIVATIONS)}, got {name!r}. For any other, use "
            "MonteCarloNNGPKernel."
        )
    return name
