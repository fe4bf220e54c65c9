"""Frozen features of six tasks with about ten classes each, computed once and cached."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..images import data, networks
from . import text

PER_CLASS, TESTED_PER_CLASS, HELD_OUT_CLASSES = 500, 120, 3
_MEAN, _STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
_MOST_DEGREES = 60


class Features(NamedTuple):
    """Each row's features, its class, and its target, which is the class unless the task is a regression."""

    x: Tensor
    classes: Tensor
    y: Tensor


class Split(NamedTuple):
    """Labelled rows, the rows that they were drawn from, rows to score, and rows of the held-out classes."""

    train: tuple[Tensor, Tensor]
    pool: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]
    unfamiliar: Tensor


def _balanced(images: data.Images) -> data.Images:
    return images.rows(torch.cat([(images.y == label).nonzero()[:PER_CLASS, 0] for label in images.y.unique()]))


def _encoded(encoder: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
    with torch.autocast("cpu", torch.bfloat16):
        parts = [encoder((part.expand(-1, 3, -1, -1) / 255 - _MEAN) / _STD) for part in pixels.split(50)]
    return torch.cat(parts).float()


def _resnet(side: int) -> Callable[[Tensor], Tensor]:
    return networks.pretrained_trunk(side).eval().to(memory_format=torch.channels_last)


def _dino(side: int) -> Callable[[Tensor], Tensor]:
    from transformers import AutoModel

    network = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    return lambda x: network(F.interpolate(x, side, mode="bilinear")).pooler_output


def _images(name: str, train: bool, encoder: Callable[[Tensor], Tensor], folders: Sequence[Path]) -> Features:
    x, y = _balanced(data.load(name, folders, train=train))
    return Features(_encoded(encoder, x), y, y)


def _rotations(folders: Sequence[Path]) -> Features:
    x, classes = _balanced(data.load("mnist", folders, train=False))
    degrees = _MOST_DEGREES * (2 * torch.rand(len(x), generator=torch.Generator().manual_seed(0)) - 1)
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    turn = torch.stack([cos, -sin, 0 * cos, sin, cos, 0 * cos], 1).view(-1, 2, 3)
    turned = F.grid_sample(x.float(), F.affine_grid(turn, list(x.shape), align_corners=False), align_corners=False)
    return Features(_encoded(_resnet(64), turned), classes, degrees)


def _definitions(part_of_speech: str, encoder_name: str, folders: Sequence[Path]) -> Features:
    definitions, y = text.read_definitions(folders, PER_CLASS, part_of_speech)
    order = torch.tensor([len(definition) for definition in definitions]).argsort()  # So that little is padding.
    encoder = text.SentenceEncoder(encoder_name).eval()
    with torch.autocast("cpu", torch.bfloat16):
        parts = [encoder(**text.tokenize([definitions[i] for i in rows], encoder_name)) for rows in order.split(100)]
    return Features(torch.cat(parts).float()[order.argsort()], y, y)


TASKS: dict[str, Callable[[Sequence[Path]], Features]] = {
    "cifar": lambda folders: _images("cifar10-subset", True, _resnet(112), folders),
    "digits": lambda folders: _images("mnist", False, _resnet(64), folders),
    "nouns": lambda folders: _definitions("noun", "sentence-transformers/all-MiniLM-L6-v2", folders),
    "angles": _rotations,
    "clothes": lambda folders: _images("fashion-mnist", False, _dino(70), folders),
    "verbs": lambda folders: _definitions("verb", "intfloat/e5-small-v2", folders),
}
"""The last two were set aside: no choice in the package was made on them."""


@torch.no_grad()
def load(name: str, folders: Sequence[Path], cache: Path) -> Features:
    if not (path := cache / f"{name}-features.pt").exists():
        torch.save(tuple(TASKS[name](folders)), path)
    return Features(*torch.load(path))


def split(features: Features, labels: int, seed: int, *, tune: bool = False) -> Split:
    """The seed picks the held-out classes and ``labels`` rows of each other class.

    The last rows of each class are for testing. With ``tune``, rows that were not drawn take their place.
    """
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(int(features.classes.max()) + 1, generator=generator)
    rows = torch.stack([(features.classes == label).nonzero()[:, 0] for label in order])
    count = rows.shape[1] * TESTED_PER_CLASS // PER_CLASS
    pool, tested = rows[:, :-count], rows[:, -count:]
    pool = pool.gather(1, torch.rand(pool.shape, generator=generator).argsort(1))
    if tune:
        pool, tested = pool[:, : -2 * count // 3], pool[:, -2 * count // 3 :]
    known = len(order) - HELD_OUT_CLASSES
    y = features.y if features.y.is_floating_point() else order.argsort()[features.y]

    def taken(index: Tensor) -> tuple[Tensor, Tensor]:
        return features.x[index[:known].T.flatten()], y[index[:known].T.flatten()]

    return Split(taken(pool[:, :labels]), taken(pool), taken(tested), features.x[tested[known:].flatten()])
