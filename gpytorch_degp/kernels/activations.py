"""Gaussian expectations of activation functions, the step from one layer's kernel to the next."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Expectation = Callable[[Tensor, Tensor, Tensor], Tensor]
"""E[φ(u)φ(v)] for zero-mean normal u and v, from cov(u, v), var u and var v."""


class _ArcCosine(torch.autograd.Function):
    """(sin θ + (π − θ) cos θ) / 2π as a function of cos θ.

    Its two terms have infinite slopes at cos θ = ±1 that cancel. Autograd would return NaN there,
    which is at every duplicate input, so the derivative (π − θ) / 2π is given by hand.
    """

    @staticmethod
    def forward(ctx: Any, cosine: Tensor) -> Tensor:
        ctx.save_for_backward(cosine)
        cosine = cosine.clamp(-1, 1)
        sine = (1 - cosine).mul_(1 + cosine).sqrt_()
        return sine.addcmul_(cosine.neg().acos_(), cosine).div_(2 * math.pi)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        (cosine,) = ctx.saved_tensors
        return gradient * cosine.clamp(-1, 1).neg().acos() / (2 * math.pi)


def relu(covariance: Tensor, variance1: Tensor, variance2: Tensor) -> Tensor:
    floor = torch.finfo(covariance.dtype).tiny ** 0.5  # A zero input with no bias has zero variance.
    scale = variance1.clamp_min(floor).sqrt() * variance2.clamp_min(floor).sqrt()
    return scale * _ArcCosine.apply(covariance / scale)


EXPECTATIONS: dict[str, Expectation] = {"relu": relu}
