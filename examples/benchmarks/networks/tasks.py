"""The four tasks: their rows, and the networks that a user would bring."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..images import networks
from ..images.settings import Settings
from ..images.task import Task
from . import text

TASKS = ("fashion-mnist", "cifar-scratch", "cifar-pretrained", "text")
_RESOLUTION = 128
_DEFINITIONS, _TEST_SHARE, _KNOWN_CATEGORIES = 500, 0.25, 9


@dataclass(frozen=True)
class Problem:
    """Training data, test rows and unfamiliar inputs.

    Attributes:
        factory: Builds a new network. For a pretrained one it is None, and the inputs are its frozen features.
        plain_inputs: The training inputs without augmentation, with their labels.
    """

    train: Any
    plain_inputs: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]
    unfamiliar: Tensor
    num_classes: int
    factory: Callable[[], nn.Module] | None


def load(name: str, data_dirs: Sequence[Path], cache: Path, train_size: int, test_size: int, tune: bool) -> Problem:
    """With ``tune``, Fashion-MNIST is scored on further training images and printed letters."""
    if name in ("text", "cifar-pretrained"):
        path = cache / f"{name}-{train_size}-{test_size}.pt"
        if not path.exists():  # The network is frozen and nothing is augmented, so one pass serves every method.
            torch.save((_text_features if name == "text" else _image_features)(data_dirs, train_size, test_size), path)
        train, test, unfamiliar = torch.load(path)
        return Problem(train, train, test, unfamiliar, int(train[1].max()) + 1, None)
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


def _image_features(data_dirs: Sequence[Path], train_size: int, test_size: int) -> Any:
    task = _task(
        data_dirs, dataset="cifar10-subset", network="frozen", resolution=_RESOLUTION, unfamiliar="held-out",
        train_size=train_size, test_size=test_size, validation_size=0, augment=False, corruptions="none",
        mixed_precision=True,
    )  # fmt: skip
    return task.train(), task.test(), task.unfamiliar()


@torch.no_grad()
def _text_features(data_dirs: Sequence[Path], train_size: int, test_size: int) -> Any:
    definitions, y = text.read_definitions(data_dirs, _DEFINITIONS)
    tokens, encoder = text.tokenize(definitions), text.SentenceEncoder().eval()
    known, tested = y < _KNOWN_CATEGORIES, torch.arange(len(y)) >= (1 - _TEST_SHARE) * len(y)

    def rows(chosen: Tensor, size: int) -> tuple[Tensor, Tensor]:
        index = chosen.nonzero()[: size or None, 0]
        with torch.autocast("cpu", torch.bfloat16):
            parts = [encoder(**{name: part[batch] for name, part in tokens.items()}) for batch in index.split(64)]
        return torch.cat(parts).float(), y[index]

    return rows(known & ~tested, train_size), rows(known & tested, test_size), rows(~known & tested, test_size)[0]
