"""Simple corruptions for when CIFAR-C is not at hand, and stand-ins for unfamiliar images."""

import string
from collections.abc import Callable, Iterator
from pathlib import Path

import matplotlib
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from .data import Images


def _add_noise(x: Tensor, deviation: float) -> Tensor:
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    return (x + 255 * deviation * noise).round().clamp(0, 255).byte()


# Each kind with its strength at severities 1, 3 and 5. They resemble CIFAR-C's, but are not the same.
_CORRUPTIONS: dict[str, tuple[Callable[[Tensor, float], Tensor], tuple[float, ...]]] = {
    "noise": (_add_noise, (0.04, 0.08, 0.12)),
    "blur": (lambda x, sigma: transforms.gaussian_blur(x, [7, 7], [sigma, sigma]), (0.5, 0.8, 1.2)),
    "contrast": (transforms.adjust_contrast, (0.7, 0.4, 0.2)),
    "jpeg": (transforms.jpeg, (60, 30, 12)),
}


def corrupt(images: Images) -> Iterator[tuple[str, int, Images]]:
    """Each kind of corruption, its severity, and the images with it."""
    for kind, (apply, strengths) in _CORRUPTIONS.items():
        for severity, strength in zip((1, 3, 5), strengths, strict=True):
            yield kind, severity, Images(apply(images.x, strength), images.y)


def letters(count: int, side: int = 28) -> Tensor:
    """Printed letters as grey images: unfamiliar data to tune on, so that MNIST and SVHN stay unseen."""
    random = np.random.default_rng(0)
    fonts = sorted(Path(matplotlib.get_data_path(), "fonts", "ttf").glob("DejaVuS*.ttf"))
    fonts = [str(path) for path in fonts if "Display" not in path.name]
    images = []
    for _ in range(count):
        image, letter = Image.new("L", (side, side)), random.choice(list(string.ascii_letters))
        font = ImageFont.truetype(random.choice(fonts), int(random.integers(20, 28)))
        ImageDraw.Draw(image).text((side / 2, side / 2), letter, fill=255, font=font, anchor="mm")
        images.append(np.array(image.rotate(random.uniform(-20, 20), Image.Resampling.BILINEAR)))
    return torch.from_numpy(np.stack(images)).unsqueeze(1)
