import torch
from torch import nn

import gpytorch_degp as degp


def build(*args, **options):
    return degp.from_networks(*args, **{"verbose": False, **options})


def fitted(networks, data, epochs=None, fit=None, **options):
    pair = build(networks, data, **options)
    degp.fit(*pair, data, epochs=epochs, progress=False, seed=0, **fit or {})
    return pair


def mlp(outputs=3, inputs=4, width=24):
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


def train(network, x, y, loss=nn.functional.cross_entropy, steps=40):
    optimizer = torch.optim.Adam(network.parameters(), 0.03)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(network(x), y).backward()
        optimizer.step()
    return network


def clusters(labels, separation=0.5, width=64):
    """Features that imitate a frozen encoder's."""
    centres = torch.randn(10, width, generator=torch.Generator().manual_seed(1))
    return (separation * centres[labels] + torch.randn(len(labels), width)).relu()
