"""Two optimisers that PyTorch lacks. Neither reads a value back from the device."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_MOMENTUM = 0.95
_NEWTON_SCHULZ, _ROUNDS = (3.4445, -4.775, 2.0315), 3
"""Muon's quintic. Three rounds take singular values from 0.02 to about 1. Five fitted no better, and cost more."""
_STEP_SIZE = 0.45
"""The size of an entry of a step, over the learning rate. It is a little more than Adam's usually is."""


class BatchedMuon(torch.optim.Optimizer):
    """Muon for M×a×b stacks of matrices: each steps along its momentum, with all singular values set to about 1.

    Weak directions of the gradient then move as fast as strong ones, which a fit to a small error needs.
    """

    def __init__(self, params: Iterable[nn.Parameter], lr: float) -> None:
        super().__init__(params, {"lr": lr, "capturable": True})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if "momentum" not in (state := self.state[parameter]):
                    state["momentum"] = torch.zeros_like(parameter)
                direction = parameter.grad.lerp(state["momentum"].lerp_(parameter.grad, 1 - _MOMENTUM), _MOMENTUM)
                size = group["lr"] * _STEP_SIZE * max(parameter.shape[1:]) ** 0.5
                parameter.sub_(orthogonalized(direction) * size)


def orthogonalized(matrices: Tensor) -> Tensor:
    """About UVᵀ, for each USVᵀ of a stack."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalized(matrices.mT).mT
    first, second, third = _NEWTON_SCHULZ
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp_min(1e-30)
    for _ in range(_ROUNDS):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=second, alpha=third), x, beta=first)
    return x


class AdamInUnits(torch.optim.Adam):
    """Adam for one parameter, as if that were divided by ``units``, which broadcast to it."""

    def __init__(self, params: list[nn.Parameter], lr: float, units: Tensor) -> None:
        super().__init__(params, lr, fused=params[0].is_cpu or params[0].is_cuda)
        (self._parameter,), self._units = params, units

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        if self._parameter.grad is None:
            return
        # Adam's step does not depend on the values. Taken from 0, it is not rounded to their precision.
        before = self._parameter.clone()
        self._parameter.zero_()
        self._parameter.grad.mul_(self._units)
        super().step()
        self._parameter.mul_(self._units).add_(before)
