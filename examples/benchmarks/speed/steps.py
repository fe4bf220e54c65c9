"""A training step beside a looped plain ensemble's, and the cost of its parts.

Both sides have a fused Adam, and images in the channels-last layout. On a GPU the captured step is timed too.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import gpytorch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gpytorch_degp as degp

from ..images import networks
from .problems import Loop, count_of, mlp
from .timing import Bench, Job

_CLASSES, _EXTRA_POINTS = 10, 32
_WARM_UP = 4
"""A captured step replays from its fourth call at the latest."""
Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Work:
    """M members and a batch. Images have ten classes, and get the model of `from_networks`."""

    title: str
    members: int
    batch_shape: tuple[int, ...]
    network: Callable[[], nn.Module] | None = None
    width: int = 0
    classes: int = _CLASSES

    def batch(self, device: torch.device) -> tuple[Tensor, Tensor]:
        x = torch.randn(self.batch_shape)
        y = torch.arange(len(x)) % self.classes if self.classes else x.sum(-1).sin()
        return x.to(device, memory_format=self._layout), y.to(device)

    def ours(self, x: Tensor, y: Tensor) -> tuple[nn.Module, Loss]:
        if self.network is not None:
            data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x.cpu(), y.cpu()), len(x))
            model, likelihood = degp.from_networks(self.network, data, num_members=self.members, verbose=False)
        else:
            members = degp.MLPEnsemble(x.shape[1], [self.width] * 2, self.classes or 1, num_members=self.members)
            sampler = degp.UniformSampler(-3.0, 3.0, num_points=_EXTRA_POINTS)
            model = degp.DeepEnsembleGP(members, degp.NNGPKernel(2), measurement_sampler=sampler)
            gaussian = gpytorch.likelihoods.GaussianLikelihood()
            likelihood = degp.TemperedSoftmaxLikelihood(self.classes) if self.classes else gaussian
        elbo = degp.FunctionalELBO(likelihood, model, kl_weight=0.1).to(x.device, memory_format=self._layout)
        return elbo, lambda x, y: -elbo(model(x), y)

    def looped(self, x: Tensor, y: Tensor) -> tuple[nn.Module, Loss]:
        build = self.network or partial(mlp, x.shape[1], self.width, self.width, self.classes or 1)
        members = Loop(build() for _ in range(self.members)).to(x.device, memory_format=self._layout)
        loss = F.cross_entropy if self.classes else F.mse_loss
        return members, lambda x, y: sum(loss(member(x).squeeze(-1), y) for member in members)

    @property
    def _layout(self) -> torch.memory_format:
        return torch.channels_last if self.network else torch.preserve_format


SMALL = [
    Work("50 MLPs of 2×64", 50, (20, 1), width=64, classes=0),
    Work("10 MLPs of 2×64, 10 classes", 10, (128, 16), width=64),
]
LARGE = [
    Work("10 MLPs of 2×256", 10, (256, 8), width=256, classes=0),
    Work("10 MLPs of 2×64, 1,000 classes", 10, (128, 16), width=64, classes=1000),
    Work("10 LeNets", 10, (64, 1, 28, 28), networks.lenet),
]
ON_A_GPU = [Work("10 ResNet-20s", 10, (128, 3, 32, 32), partial(networks.resnet, 20, _CLASSES))]


def _adam(parameters: Iterable[nn.Parameter]) -> torch.optim.Adam:
    return torch.optim.Adam([p for p in parameters if p.requires_grad], lr=1e-3, fused=True)


def descend(parameters: Iterable[nn.Parameter], loss: Callable[[], Tensor]) -> Job:
    """One gradient step on ``loss`` at each call."""
    optimizer = _adam(parameters)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def eager(build: Callable[..., tuple[nn.Module, Loss]], *batch: Tensor) -> Job:
    module, loss = build(*batch)
    return descend(module.parameters(), partial(loss, *batch))


def captured(build: Callable[..., tuple[nn.Module, Loss]], *batch: Tensor) -> Job:
    module, loss = build(*batch)
    step = degp.CapturedStep(loss, module, _adam(module.parameters()))
    for _ in range(_WARM_UP):
        step(*batch)
    if not step.replays:
        raise RuntimeError("The step was not captured, so its time would mislead. See the warning above.")
    return partial(step, *batch)


def _kernels(bench: Bench) -> None:
    x = torch.randn(bench.size(128, 1024), 16, dtype=torch.float64, device=bench.device)

    @torch.no_grad()
    def matrix(kernel: Any) -> Tensor:
        return kernel(x).to_dense()

    matern = partial(matrix, gpytorch.kernels.MaternKernel().to(x))
    for kernel in degp.NNGPKernel(2), degp.NeuralTangentKernel(2):
        ours = partial(matrix, kernel.to(x))
        bench.compare(f"`{type(kernel).__name__}(2)`", count_of(len(x)), "`MaternKernel`", ours, matern)


def measure(bench: Bench) -> None:
    on_gpu = bench.device.type == "cuda"
    for work in bench.size(SMALL, LARGE + ON_A_GPU * on_gpu):
        if not bench.wants(call := f"A step of {work.title}"):
            continue
        batch, given = work.batch(bench.device), count_of(work.batch_shape[0], "image" if work.network else "row")
        loop = eager(work.looped, *batch)
        bench.compare(call, given, "A loop", eager(work.ours, *batch), loop)
        if on_gpu:
            bench.compare(f"{call}, captured", given, "A loop", captured(work.ours, *batch), loop)
    _kernels(bench)
