"""Three tasks for new networks: their rows, and the networks that a user would bring."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from ..images import networks
from ..images.settings import Settings
from ..images.task import Task

TASKS = ("fashion-mnist", "cifar-scratch", "small-digits")
_KNOWN_DIGITS = 7


@dataclass(frozen=True)
class Problem:
    """Training data, test rows and unfamiliar inputs.

    Attributes:
        plain_inputs: The training inputs without augmentation, with their labels.
        factory: Builds a new network.
    """

    train: Any
    plain_inputs: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]
    unfamiliar: Tensor
    num_classes: int
    factory: Callable[[], nn.Module]


def load(name: str, data_dirs: Sequence[Path], train_size: int, test_size: int, tune: bool) -> Problem:
    """With ``tune``, Fashion-MNIST is scored on further training images and printed letters."""
    if name == "small-digits":
        return _small_digits()
    sizes = dict(train_size=train_size and train_size + tune * test_size, test_size=test_size, corruptions="none")
    if name == "fashion-mnist":
        options = dict(dataset=name, network="lenet", unfamiliar="mnist", validation_size=tune * test_size, tune=tune)
        task, factory = _task(data_dirs, **sizes, **options, augment=False), networks.lenet
        plain = task.train()
    else:
        options = dict(dataset="cifar10-subset", unfamiliar="held-out", validation_size=0)
        task, plain = (_task(data_dirs, **sizes, **options, augment=augment) for augment in (True, False))
        factory, plain = partial(networks.resnet, 20, task.num_classes), plain.train()
    return Problem(task.train(), plain, task.test(), task.unfamiliar(), task.num_classes, factory)


def _task(data_dirs: Sequence[Path], **settings: Any) -> Task:
    return Task(Settings(**settings), data_dirs, torch.device("cpu"))


def _small_network() -> nn.Module:
    convolutions = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(512, _KNOWN_DIGITS))


def _small_digits() -> Problem:
    """scikit-learn's 8×8 digits, with the last three classes held out and a third of the others for testing."""
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    x, y = torch.tensor(digits.images).float()[order, None] / 16, torch.tensor(digits.target)[order]
    known, tested = y < _KNOWN_DIGITS, torch.arange(len(y)) % 3 == 0
    train, test = ((x[rows], y[rows]) for rows in (known & ~tested, known & tested))
    return Problem(train, train, test, x[~known], _KNOWN_DIGITS, _small_network)
