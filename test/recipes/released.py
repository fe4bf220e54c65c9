"""The small problems on which release 84db487 wrote ``fixtures/networks_v2.pt``."""

import torch
from torch import nn

import gpytorch_degp as degp

CASES = ("factory", "factory in odd units", "single", "single regression")
OPTIONS = dict(epochs=3, seed=0, progress=False)


def network():
    return nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 2))


def build(name):
    torch.manual_seed(0)
    x = torch.randn(24, 3)
    y = torch.arange(24) % 2 if name in ("factory", "single") else 30 + 10 * x[:, :2].sin()
    x = 50 + 30 * x if "odd" in name else x
    return degp.from_networks(network() if "single" in name else network, (x, y), num_members=2, verbose=False), (x, y)


def summary(pair, data):
    prediction = degp.predict(*pair, 1.5 * data[0][:5])
    names = ("mean", "variance") if data[1].is_floating_point() else ("probs", "mutual_information")
    return [getattr(prediction, name) for name in names]
