"""An experiment's images: split, normalised and augmented as its settings say."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import v2

from .data import Images, find_cifar_c, load, read_cifar_c
from .networks import pretrained_trunk
from .settings import Settings
from .shifts import corrupt, letters

IMAGENET_MEAN, IMAGENET_STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
HELD_OUT_SHARE = 0.2
"""With ``unfamiliar="held-out"``, the share of classes left out of training: CIFAR-10's ship and truck."""

Pairs = tuple[Tensor, Tensor]


class _Augmented(Dataset):
    def __init__(self, images: Images, task: "Task") -> None:
        self.images, self.task = images, task
        self.transform = v2.Compose([v2.RandomCrop(images.x.shape[-1], padding=4), v2.RandomHorizontalFlip()])

    def __len__(self) -> int:
        return len(self.images.y)

    def __getitem__(self, index: int) -> Pairs:
        return self.task.normalise(self.transform(self.images.x[index])), self.images.y[index]


class Task:
    """Reads every file at once, so that a missing one stops the command before any training."""

    def __init__(self, settings: Settings, data_dirs: Sequence[Path], device: torch.device) -> None:
        self.settings, self.device = settings, device
        self.num_classes = 100 if settings.dataset == "cifar100" else 10
        if settings.unfamiliar == "held-out":
            self.num_classes = round(self.num_classes * (1 - HELD_OUT_SHARE))

        everything = load(settings.dataset, data_dirs, train=True)
        known = _sample(self._known(everything), settings.train_size)
        if (count := len(known.y) - settings.validation_size) < 1:
            raise ValueError(f"Expected fewer validation images than {len(known.y)}, got {settings.validation_size}.")
        self._train, self._validation = known.rows(slice(count)), known.rows(slice(count, None))

        scored = everything if settings.tune else load(settings.dataset, data_dirs, train=False)
        self._test = self._validation if settings.tune else _sample(self._known(scored), settings.test_size)
        if settings.unfamiliar == "held-out":
            unfamiliar = _sample(scored.rows(scored.y >= self.num_classes), settings.test_size).x
        elif settings.tune:
            unfamiliar = letters(len(self._test.y), everything.x.shape[-1]).expand(-1, everything.x.shape[1], -1, -1)
        else:
            unfamiliar = _sample(load(settings.unfamiliar, data_dirs, train=False), settings.test_size).x
        self._unfamiliar = unfamiliar
        published = settings.corruptions == "cifar-c" and not settings.tune
        self._cifar_c = find_cifar_c(settings.dataset, data_dirs) if published else None

        self.input_shape = tuple(known.x.shape[1:])
        self._mean, self._std = IMAGENET_MEAN, IMAGENET_STD
        if settings.network not in ("frozen", "fine-tuned"):
            self._std, self._mean = torch.std_mean(self._train.x[:10_000] / 255, (0, 2, 3))
        self.num_train, self.black = count, -self._mean / self._std
        self._features: dict[tuple[str, int], Tensor] = {}

    def _known(self, images: Images) -> Images:
        return images.rows(images.y < self.num_classes)

    def normalise(self, x: Tensor) -> Tensor:
        return (x / 255 - self._mean.view(-1, 1, 1)) / self._std.view(-1, 1, 1)

    @cached_property
    def _backbone(self) -> torch.nn.Module:
        return pretrained_trunk(self.settings.resolution, self.settings.weights).eval().to(self.device)

    @torch.no_grad()
    def _inputs(self, x: Tensor, name: str, severity: int = 0) -> Tensor:
        """What the members read: pixels, or a frozen network's features, which all methods share."""
        if self.settings.network != "frozen":
            return self.normalise(x)
        if (name, severity) not in self._features:
            batches = (self.normalise(b).to(self.device, memory_format=torch.channels_last) for b in x.split(32))
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.settings.mixed_precision):
                self._features[name, severity] = torch.cat([self._backbone(batch).float().cpu() for batch in batches])
        return self._features[name, severity]

    def train(self) -> Pairs | Dataset:
        if self.settings.augment:
            return _Augmented(self._train, self)
        return self._inputs(self._train.x, "train"), self._train.y

    def validation(self) -> Pairs:
        return self._inputs(self._validation.x, "validation"), self._validation.y

    def test(self) -> Pairs:
        return self._inputs(self._test.x, "test"), self._test.y

    def unfamiliar(self) -> Tensor:
        return self._inputs(self._unfamiliar, "unfamiliar")

    def corrupted(self) -> Iterator[tuple[str, int, Pairs]]:
        """Each kind of corruption, its severity, and the test images with it."""
        if self.settings.corruptions == "none":
            return
        for kind, severity, images in read_cifar_c(self._cifar_c) if self._cifar_c else corrupt(self._test):
            x, y = _sample(self._known(images), self.settings.corrupted_size)
            yield kind, severity, (self._inputs(x, kind, severity), y)


def _sample(images: Images, size: int) -> Images:
    """``size`` of the images, or all for 0, in an order that is random but always the same."""
    return images.rows(torch.randperm(len(images.y), generator=torch.Generator().manual_seed(0))[: size or None])
