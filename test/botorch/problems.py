"""A small problem whose inputs and outcomes are far from unit scale."""

import torch

from gpytorch_degp._internal.random import seeded
from gpytorch_degp.botorch import DEGPModel, fit_degp_model

BOUNDS = torch.tensor([[-5.0, 100.0], [5.0, 300.0]], dtype=torch.float64)


def points(*shape):
    return torch.lerp(*BOUNDS, torch.rand(*shape, 2, dtype=torch.float64))


def unit(X):
    return (X - BOUNDS[0]) / (BOUNDS[1] - BOUNDS[0])


def objectives(X):
    """The first peaks at 1000, at (0.3, 0.6) of the box. The second pulls towards the upper corner."""
    u = unit(X)
    return torch.stack([1000 - 50 * (u - u.new_tensor([0.3, 0.6])).square().sum(-1), 0.01 * u.sum(-1)], -1)


def observations(n=16, outputs=1):
    X = torch.lerp(*BOUNDS, torch.quasirandom.SobolEngine(2, scramble=True, seed=0).draw(n).double())
    return X, objectives(X)[:, :outputs]


def fitted(*data, steps=150, **options):
    with seeded(0):
        return fit_degp_model(DEGPModel(*data, **{"bounds": BOUNDS, "num_members": 8, **options}), steps=steps)
