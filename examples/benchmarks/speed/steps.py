"""The workloads of the speed benchmark, and one training step of DE-GP and of a plain ensemble on each."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import gpytorch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gpytorch_degp as degp

from ..images import networks

NUM_CLASSES = 10
Step = Callable[[], None]


@dataclass(frozen=True)
class Work:
    """M members and a batch. Rows of numbers are a regression, and images have ten classes.

    Attributes:
        network: Builds one whole member with the given number of outputs.
        ensemble: Builds DE-GP's M members.
        prior: Builds DE-GP's kernel.
        tuned: Whether every contender gets a fused optimiser, and images in the channels-last layout.
            Otherwise they get PyTorch's defaults.
    """

    title: str
    members: int
    batch_shape: tuple[int, ...]
    network: Callable[[int], nn.Module]
    ensemble: Callable[[int], degp.BaseEnsemble]
    prior: Callable[..., gpytorch.kernels.Kernel]
    extra_points: int = 0
    tuned: bool = False

    @property
    def images(self) -> bool:
        return len(self.batch_shape) == 4

    @property
    def outputs(self) -> int:
        return NUM_CLASSES if self.images else 1

    @property
    def layout(self) -> torch.memory_format:
        return torch.channels_last if self.tuned and self.images else torch.preserve_format

    def member(self, outputs: int, device: torch.device) -> nn.Module:
        return self.network(outputs).to(device, memory_format=self.layout)

    def batch(self, device: torch.device) -> tuple[Tensor, Tensor]:
        x = torch.randn(self.batch_shape, device=device).to(memory_format=self.layout)
        return x, torch.randint(NUM_CLASSES, (len(x),), device=device) if self.images else x.sum(-1).sin()

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(outputs, y) if self.images else F.mse_loss(outputs.squeeze(-1), y)

    def optimizer(self) -> tuple[str, dict[str, float | bool]]:
        """The name and options of every contender's optimiser."""
        options = {"lr": 1e-3, "fused": True} if self.tuned else {"lr": 1e-3}
        return ("SGD", options | {"momentum": 0.9}) if self.images else ("Adam", options)


def _mlp_work(title: str, members: int, width: int, rows: int, features: int) -> Work:
    def network(outputs: int) -> nn.Module:
        hidden = [nn.Linear(features, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
        return nn.Sequential(*hidden, nn.Linear(width, outputs))

    def ensemble(count: int) -> degp.BaseEnsemble:
        return degp.MLPEnsemble(features, (width, width), 1, num_members=count)

    return Work(title, members, (rows, features), network, ensemble, partial(degp.NNGPKernel, 2))


_WIDE = _mlp_work("10 members of 2×256, batch 256", 10, 256, 256, 8)
WORKS = {
    "small": replace(_mlp_work("50 members of 2×64, 20 points, 32 extra", 50, 64, 20, 1), extra_points=32),
    "wide": _WIDE,
    "wide-extra": replace(_WIDE, title="10 members of 2×256, batch 256, 32 extra", extra_points=32),
    "lenet": Work(
        "10 Fashion-MNIST CNNs, batch 64",
        10,
        (64, 1, 28, 28),
        networks.lenet,
        partial(degp.Ensemble, networks.lenet),
        partial(degp.MonteCarloNNGPKernel, networks.light_lenet_trunk, input_shape=(1, 28, 28)),
    ),
    "heads": Work(
        "ResNet-20 with 10 heads against 10 networks, batch 128",
        10,
        (128, 3, 32, 32),
        partial(networks.resnet, 20),
        lambda count: degp.MultiHeadEnsemble(
            networks.resnet_trunk(20), partial(nn.Linear, networks.RESNET_FEATURES, NUM_CLASSES), count
        ),
        partial(degp.MonteCarloNNGPKernel, networks.light_resnet_trunk, input_shape=(3, 32, 32)),
    ),
}


def descend(work: Work, parameters: Iterable[nn.Parameter], loss: Callable[[], Tensor]) -> Step:
    """One gradient step on ``loss`` at each call."""
    name, options = work.optimizer()
    optimizer = getattr(torch.optim, name)([p for p in parameters if p.requires_grad], **options)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def looped_step(work: Work, x: Tensor, y: Tensor) -> Step:
    """A plain ensemble as it is usually written."""
    members = nn.ModuleList(work.member(work.outputs, x.device) for _ in range(work.members))
    return descend(work, members.parameters(), lambda: sum(work.loss(member(x), y) for member in members))


def degp_step(work: Work, x: Tensor, y: Tensor, kl_weight: float = 0.1) -> Step:
    """At ``kl_weight=0`` this is the floor: the same members and rows, with no prior and no KL."""
    sampler = degp.UniformSampler(-3.0, 3.0, num_points=work.extra_points) if work.extra_points else None
    model = degp.DeepEnsembleGP(work.ensemble(work.members), work.prior(), measurement_sampler=sampler)
    likelihood = (
        degp.TemperedSoftmaxLikelihood(NUM_CLASSES) if work.images else gpytorch.likelihoods.GaussianLikelihood()
    )
    elbo = degp.FunctionalELBO(likelihood, model, kl_weight=kl_weight).to(x.device, memory_format=work.layout)
    return descend(work, elbo.parameters(), lambda: -elbo(model(x), y))
