"""Regression problems with a known function, each on its inputs' own scales."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from botorch.test_functions import Branin, Hartmann
from torch import Tensor


class Sample(NamedTuple):
    """Training rows, and test inputs with the noiseless function there. The targets are standardised."""

    x: Tensor
    y: Tensor
    test_x: Tensor
    test_f: Tensor


@dataclass(frozen=True)
class Problem:
    """``function`` takes one argument for each column, and ``noise`` is relative to its standard deviation."""

    function: Callable[..., Tensor]
    box: list[tuple[float, float]]
    rows: int
    noise: float

    def sample(self, seed: int) -> Sample:
        generator = torch.Generator().manual_seed(seed)
        low, high = torch.tensor(self.box, dtype=torch.float64).T
        x = low.lerp(high, torch.rand(self.rows + 1000, len(self.box), generator=generator, dtype=torch.float64))
        f = self.function(*x.T)
        x, f = x.float(), ((f - f[: self.rows].mean()) / f[: self.rows].std()).float()
        y = f[: self.rows] + self.noise * torch.randn(self.rows, generator=generator)
        return Sample(x[: self.rows], y, x[self.rows :], f[self.rows :])


def _impedance(resistance: Tensor, frequency: Tensor, inductance: Tensor, capacitance: Tensor) -> Tensor:
    return torch.hypot(resistance, frequency * inductance - 1 / (frequency * capacitance))


def _friedman(a: Tensor, b: Tensor, c: Tensor, d: Tensor, e: Tensor, *unused: Tensor) -> Tensor:
    return 10 * (math.pi * a * b).sin() + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e


def _arm(*joints: Tensor) -> Tensor:
    """How far the tip of a planar arm is from its base, given three lengths and then three angles."""
    lengths, angles = torch.stack(joints[:3]), torch.stack(joints[3:]).deg2rad().cumsum(0)
    return torch.hypot((lengths * angles.cos()).sum(0), (lengths * angles.sin()).sum(0))


PROBLEMS = {
    "sine": Problem(lambda x: (6 * x).sin(), [(-1, 1)], 120, 0.3),
    "seasons": Problem(lambda year: (2 * math.pi * year).sin() + 0.3 * year, [(2015, 2020)], 150, 0.2),
    "branin": Problem(lambda *x: Branin()(torch.stack(x, -1)), [(-5, 10), (0, 15)], 150, 0.1),
    "hartmann": Problem(lambda *x: Hartmann(3)(1000 * torch.stack(x, -1)), [(0, 1e-3)] * 3, 200, 0.1),
    "circuit": Problem(_impedance, [(0, 100), (40 * math.pi, 560 * math.pi), (0, 1), (1, 11)], 150, 0.2),
    "arm": Problem(_arm, [(0.2, 0.5)] * 3 + [(0, 120)] * 3, 200, 0.15),
    "friedman": Problem(_friedman, [(0, 1)] * 10, 200, 0.2),
}
