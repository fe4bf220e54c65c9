"""Every gradient that is not the loss's own. Each function here leaves the loss's value as it is.

| Function | Gives | Instead of |
| --- | --- | --- |
| `scale_gradient` | a multiple of a term's gradient | the gradient itself |
| `with_gradient_of` | the gradient of a surrogate loss | that of the value |
| `with_site_gradients` | gradients that depend on what the likelihood says about f | none, or the KL's |

One more is plain detaching: λ, the diagonal of q, is a constant of each training step.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

SiteRule = Callable[..., Sequence[Tensor | None]]
"""From the loss's gradient in each watched tensor, or None, to a gradient for each trained one."""


def scale_gradient(values: Tensor, factor: Tensor | float) -> Tensor:
    """``values``, with their gradient multiplied by ``factor``."""
    if isinstance(factor, int | float) and factor == 1:
        return values
    constant = values.detach()
    return constant + factor * (values - constant)


def with_gradient_of(value: Tensor, surrogate: Tensor) -> Tensor:
    """``value``, with the gradient of ``surrogate``."""
    return (value - surrogate).detach() + surrogate


def with_site_gradients(rule: SiteRule, watched: Sequence[Tensor], trained: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Copies of ``watched``, whose backward pass also sends ``trained`` the gradients that ``rule`` gives.

    A strategy never sees the targets. But the gradients that return to q's mean and variance amount to one Gaussian
    observation of each value of f, its site, and a surrogate loss can be built on those.
    """
    return _SiteGradients.apply(rule, len(watched), *watched, *trained)


class _SiteGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rule: SiteRule, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.rule = rule
        return tuple(tensor.clone() for tensor in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        constants = (gradient if gradient is None else gradient.detach() for gradient in gradients)
        return None, None, *gradients, *ctx.rule(*constants)


def when_trained(values: Tensor, parameter: Tensor, callback: Callable[[], None]) -> Tensor:
    """``values``, whose backward pass ends in ``callback`` if that pass is one that gives ``parameter`` a gradient.

    So it is not called when only an input's gradient is asked for. It adds nothing to any gradient.
    """
    return values + _Notice.apply(parameter, callback, values.dtype)


class _Notice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, callback: Callable[[], None], dtype: torch.dtype) -> Tensor:
        ctx.callback = callback
        return parameter.new_zeros((), dtype=dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:  # type: ignore[override]
        ctx.callback()
        return None, None, None
