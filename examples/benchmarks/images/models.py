"""From an experiment's settings to its model and optimiser."""

from collections.abc import Callable
from functools import partial

import gpytorch
import torch
from torch import nn
from torch.optim import SGD, Adam, Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler, MultiStepLR

import gpytorch_degp as degp
from gpytorch_degp.baselines import AnchoredEnsemble, DeepEnsemble

from . import networks
from .settings import Settings
from .task import Task

HEAD_WIDTH = 128
"""Of the hidden layer in each head on a pretrained network."""


def build_ensemble(settings: Settings, num_classes: int) -> degp.BaseEnsemble:
    if settings.network == "frozen":
        return degp.MLPEnsemble(networks.PRETRAINED_FEATURES, (HEAD_WIDTH,), num_classes, num_members=settings.members)
    trunk, head = _trunk_and_head(settings, num_classes)
    if settings.shared:
        return degp.MultiHeadEnsemble(trunk(), head, settings.members)
    return degp.Ensemble(lambda: nn.Sequential(trunk(), head()), settings.members)


def _trunk_and_head(settings: Settings, num_classes: int) -> tuple[Callable[[], nn.Module], Callable[[], nn.Module]]:
    def mlp(features: int, width: int) -> nn.Module:
        return nn.Sequential(nn.Linear(features, width), nn.ReLU(inplace=True), nn.Linear(width, num_classes))

    if settings.network == "lenet":
        return networks.lenet_convolutions, partial(mlp, networks.LENET_MAPS, networks.LENET_WIDTH)
    if settings.network == "fine-tuned":
        trunk = partial(networks.pretrained_trunk, settings.resolution, settings.weights)
        return trunk, partial(mlp, networks.PRETRAINED_FEATURES, HEAD_WIDTH)
    trunk = partial(networks.resnet_trunk, int(settings.network.removeprefix("resnet")))
    return trunk, partial(nn.Linear, networks.RESNET_FEATURES, num_classes)


def build_prior(settings: Settings, task: Task) -> gpytorch.kernels.Kernel:
    """The kernel between images, for one logit."""
    if settings.network == "frozen":
        return degp.NNGPKernel(depth=1)
    if settings.network == "fine-tuned":
        if settings.prior_on == "pixels":
            return degp.NNGPKernel(depth=2)
        backbone = networks.pretrained_trunk(settings.resolution, settings.weights)
        return degp.FeatureKernel(degp.NNGPKernel(depth=1), backbone, input_shape=task.input_shape)
    lenet = settings.network == "lenet"
    return degp.MonteCarloNNGPKernel(
        networks.light_lenet_trunk if lenet else partial(networks.light_resnet_trunk, settings.prior_depth),
        num_samples=settings.prior_samples,
        input_shape=task.input_shape,
        autocast_dtype=torch.bfloat16 if settings.mixed_precision else None,
    )


def build_model(method: str, settings: Settings, task: Task) -> nn.Module:
    """Every method starts from the same members, but for the anchored ensemble, which starts at its anchors."""
    ensemble = build_ensemble(settings, task.num_classes)
    if method == "anchored":
        return AnchoredEnsemble(ensemble)
    if method != "degp":
        return DeepEnsemble(ensemble)
    prior = build_prior(settings, task)
    if (settings.prior_scale, settings.shift_variance) != (1, 1):
        prior = degp.LogitKernel(
            prior, task.num_classes, scale=settings.prior_scale, shift_variance=settings.shift_variance
        )
    sampler = degp.BlendSampler(settings.extra_points, task.black) if settings.extra_points else None
    return degp.DeepEnsembleGP(
        ensemble,
        prior,
        measurement_sampler=sampler,
        diagonal_factor=settings.diagonal_factor,
        prior_jitter=settings.prior_jitter,
    )


def build_optimizer(settings: Settings, ensemble: degp.BaseEnsemble) -> Optimizer:
    if settings.optimizer == "adam":
        return Adam(ensemble.parameters(), settings.lr, fused=True)
    # The loss is a mean over members. M times the rate gives each the step it would take alone.
    shared = isinstance(ensemble, degp.MultiHeadEnsemble)
    groups = [{"params": (ensemble.heads if shared else ensemble).parameters(), "lr": settings.lr * settings.members}]
    if shared:
        groups.append({"params": ensemble.trunk.parameters()})
    return SGD(groups, settings.lr, momentum=0.9, fused=True)


def build_schedule(settings: Settings, optimizer: Optimizer, steps: int) -> LRScheduler:
    if settings.schedule == "cosine":
        return CosineAnnealingLR(optimizer, steps)
    return MultiStepLR(optimizer, [steps // 2, 3 * steps // 4], 0.1)
