"""Four tasks to distil on. Each has classes or a region held out, inputs from elsewhere, and corruptions."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

from ..images import data as images
from . import text

TASKS = ("fashion", "digits", "nouns", "kin8nm")
_HELD_OUT_CLASSES, _TRAINING_ROWS, _VALIDATION_ROWS, _TEST_ROWS = 3, 2000, 400, 1000
_VOCABULARY = 4096

Rows = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Problem:
    """The rows of one task and seed.

    Attributes:
        corrupted: The test inputs under each corruption.
        unfamiliar: Inputs of the ``"held out"`` classes or region, and of an ``"other"`` source.
        blank: An input without content.
        factory: Builds a network, as an `nn.Sequential` that ends in a linear layer.
    """

    train: Rows
    validation: Rows
    test: Rows
    corrupted: list[Tensor]
    unfamiliar: dict[str, Tensor]
    blank: Tensor | None
    factory: Callable[[], nn.Sequential]


class Phrases(nn.Module):
    """Kim's convolution over three tokens at a time, and each filter's strongest response in a row."""

    def __init__(self, width: int, filters: int) -> None:
        super().__init__()
        self.words, self.filters = nn.Embedding(_VOCABULARY, width, padding_idx=0), nn.Conv1d(width, filters, 3, 1, 1)
        self.words.weight.data *= 0.1

    def forward(self, tokens: Tensor) -> Tensor:
        return self.filters(self.words(tokens).mT).amax(-1)


def _fashion_network() -> nn.Sequential:
    first = nn.Conv2d(1, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU()
    second = nn.Conv2d(8, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU()
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(576, 64), nn.ReLU(), nn.Linear(64, 7))


def _digits_network() -> nn.Sequential:
    convolutions = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(512, 7))


def _nouns_network() -> nn.Sequential:
    return nn.Sequential(Phrases(32, 64), nn.ReLU(), nn.Linear(64, 9))


def _kin8nm_network() -> nn.Sequential:
    return nn.Sequential(nn.Linear(8, 256), nn.SiLU(), nn.Linear(256, 256), nn.SiLU(), nn.Linear(256, 1))


NETWORKS = {"fashion": _fashion_network, "digits": _digits_network, "nouns": _nouns_network, "kin8nm": _kin8nm_network}


def load(name: str, data_dirs: Sequence[Path], seed: int, tune: bool) -> Problem:
    """With ``tune``, the test rows and the unfamiliar ones are others than those that are reported on."""
    torch.manual_seed(seed)
    return {"fashion": _fashion, "digits": _digits, "nouns": _nouns, "kin8nm": _kin8nm}[name](data_dirs, tune)


def _split(x: Tensor, y: Tensor, held_out: Tensor, tune: bool) -> tuple[Rows, Rows, Rows, Tensor]:
    """Training, validation and test rows, and held-out inputs. Tuning scores other rows than the report does."""
    scored = torch.arange(len(y)) % 6 == (0 if tune else 1)
    fitted = (torch.arange(len(y)) % 6 > 1) & ~held_out
    fitted = fitted.nonzero()[:, 0][torch.randperm(int(fitted.sum()))]
    size = min(_VALIDATION_ROWS, len(fitted) // 6)
    parts = fitted[size : size + _TRAINING_ROWS], fitted[:size], (scored & ~held_out).nonzero()[:_TEST_ROWS, 0]
    train, validation, test = ((x[rows], y[rows]) for rows in parts)
    return train, validation, test, x[scored & held_out][:_TEST_ROWS]


def _without_classes(x: Tensor, y: Tensor, tune: bool) -> tuple[Rows, Rows, Rows, Tensor]:
    y = torch.randperm(int(y.max()) + 1)[y] - _HELD_OUT_CLASSES
    return _split(x, y, y < 0, tune)


def _image_problem(x: Tensor, y: Tensor, other: Tensor, factory: Callable[[], nn.Sequential], tune: bool) -> Problem:
    train, validation, test, held_out = _without_classes(x, y, tune)
    x, (cos, sin) = test[0], (np.cos(0.35), np.sin(0.35))
    turn = torch.tensor([[cos, -sin, 0], [sin, cos, 0]]).float().expand(len(x), -1, -1)
    turned = F.grid_sample(x, F.affine_grid(turn, list(x.shape), align_corners=False), align_corners=False)
    corrupted = [(x + 0.2 * torch.randn_like(x)).clamp(0, 1), F.avg_pool2d(x, 3, 1, 1), turned]
    return Problem(train, validation, test, corrupted, {"held out": held_out, "other": other}, 0 * x[:1], factory)


def _pictures(name: str, data_dirs: Sequence[Path], train: bool, count: int) -> Rows:
    pixels, labels = images.load(name, data_dirs, train=train)
    return pixels[:count] / 255, labels[:count]


def _fashion(data_dirs: Sequence[Path], tune: bool) -> Problem:
    other = _pictures("mnist", data_dirs, False, 2 * _TEST_ROWS)[0][(not tune) :: 2]
    return _image_problem(*_pictures("fashion-mnist", data_dirs, True, 9000), other, _fashion_network, tune)


def _digits(data_dirs: Sequence[Path], tune: bool) -> Problem:
    digits = load_digits()
    other = F.adaptive_avg_pool2d(_pictures("fashion-mnist", data_dirs, True, 2 * _TEST_ROWS)[0][(not tune) :: 2], 8)
    return _image_problem(
        torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target), other, _digits_network, tune
    )


def _nouns(data_dirs: Sequence[Path], tune: bool) -> Problem:
    def tokens(texts: list[str]) -> Tensor:
        rows = [[1 + zlib.crc32(word.encode()) % (_VOCABULARY - 1) for word in line.lower().split()] for line in texts]
        return torch.tensor([(row + [0] * text.MAX_TOKENS)[: text.MAX_TOKENS] for row in rows])

    texts, y = text.read_definitions(data_dirs, 600, "noun")
    train, validation, test, held_out = _without_classes(tokens(texts), y, tune)
    x, other = test[0], tokens(text.read_definitions(data_dirs, 200, "verb")[0])[(not tune) :: 2]
    misspelt = torch.randint_like(x, 1, _VOCABULARY).where((torch.rand(x.shape) < 0.3) & (x > 0), x)
    corrupted = [misspelt, x * (torch.arange(x.shape[1]) < 3)]
    return Problem(
        train, validation, test, corrupted, {"held out": held_out, "other": other}, 0 * x[:1], _nouns_network
    )


def _kin8nm(data_dirs: Sequence[Path], tune: bool) -> Problem:
    paths = (Path(root) / folder / "kin8nm.npz" for root in data_dirs for folder in (".", "uci"))
    if (path := next((path for path in paths if path.exists()), None)) is None:
        raise FileNotFoundError("Found no kin8nm.npz. Pass --data-dir with the folder of the UCI sets.")
    x, y = (torch.tensor(np.load(path)[name]).float() for name in "xy")
    x, y = (x - x.mean(0)) / x.std(0), ((y - y.mean()) / y.std()).flatten()
    train, validation, test, held_out = _split(x, y, x[:, 2] > x[:, 2].quantile(0.8), tune)
    corrupted = [test[0] + size * torch.randn_like(test[0]) for size in (0.1, 0.2)]
    unfamiliar = {"held out": held_out, "other": 1.5 * torch.randn_like(test[0])}
    return Problem(train, validation, test, corrupted, unfamiliar, None, _kin8nm_network)
