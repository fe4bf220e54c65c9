"""Generated inputs, and plain PyTorch for the peers."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


def smooth(x: Tensor) -> Tensor:
    """Of rows in the unit cube, with a spread near 1. Each column matters less than the one before."""
    weights = 1 / torch.arange(1, x.shape[-1] + 1).to(x)
    return (5 * x + 2 * x.roll(1, -1)).sin() @ weights


def regression(rows: int, columns: int, noise: float = 0.1) -> tuple[Tensor, Tensor]:
    x = torch.rand(rows, columns)
    return x, smooth(x) + noise * torch.randn(rows)


def images(rows: int, side: int = 16, classes: int = 4) -> tuple[Tensor, Tensor]:
    """Noisy stripes, whose direction is the class."""
    y, grid = torch.arange(rows) % classes, torch.arange(side)
    angle = (torch.pi * (y + 0.25 * torch.randn(rows)) / classes).view(-1, 1, 1, 1)
    phase = angle.cos() * grid + angle.sin() * grid[:, None] + 7 * torch.rand(rows, 1, 1, 1)
    return phase.sin() + torch.randn(rows, 1, side, side), y


def rmse(mean: Tensor, x: Tensor) -> float:
    return (mean.flatten() - smooth(x)).square().mean().sqrt().item()


def count_of(rows: int, name: str = "row") -> str:
    return f"{rows:,} {name}{'s' * (rows != 1)}"


def mlp(*widths: int) -> nn.Sequential:
    layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Loop(nn.ModuleList):
    """A plain ensemble as it is usually written."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([member(x) for member in self])


@torch.no_grad()
def outputs(network: nn.Module, x: Tensor, batch_size: int = 1024) -> Tensor:
    """Of one network or a `Loop`, in the batches that `predict` uses."""
    return torch.cat([network(part) for part in x.split(batch_size)], -2)


def train(
    parameters: Iterable[nn.Parameter],
    loss: Callable[..., Tensor],
    data: Sequence[Tensor],
    epochs: int,
    batch_size: int,
    lr: float,
) -> None:
    """The least that a training loop does: shuffled batches, a fused Adam and a cosine decay."""
    optimizer = torch.optim.Adam(parameters, lr=lr, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for rows in torch.randperm(len(data[0])).split(batch_size):
            optimizer.zero_grad()
            loss(*(part[rows] for part in data)).backward()
            optimizer.step()
        schedule.step()


def exported(network: nn.Module, x: Tensor) -> torch.export.ExportedProgram:
    return torch.export.export(network, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
