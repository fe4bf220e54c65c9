"""Image data sets, read from their published files or downloaded by torchvision.

Fashion-MNIST is by Xiao, Rasul and Vollgraf; MNIST by LeCun, Cortes and Burges; CIFAR by Krizhevsky,
Nair and Hinton; SVHN by Netzer et al.; and CIFAR-C by Hendrycks and Dietterich.
"""

import gzip
import pickle
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.io
import torch
from torch import Tensor

DOWNLOADS = Path("data")


class Images(NamedTuple):
    """Pixels as uint8, n×channels×height×width, and their labels."""

    x: Tensor
    y: Tensor

    def rows(self, index: Tensor | slice) -> "Images":
        return Images(self.x[index], self.y[index])


def _images(pixels: np.ndarray, labels: Sequence[int] | np.ndarray) -> Images:
    if pixels.dtype != np.uint8 or len(pixels) != len(labels):
        raise ValueError(f"Expected uint8 images and a label each, got {len(pixels)} {pixels.dtype} and {len(labels)}.")
    return Images(torch.from_numpy(np.array(pixels, order="C")), torch.from_numpy(np.array(labels)).long())


def _read_idx(path: Path) -> np.ndarray:
    data = path.read_bytes() if path.exists() else gzip.decompress(path.with_name(path.name + ".gz").read_bytes())
    shape = np.frombuffer(data, ">i4", count=data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)


def _read_mnist(folder: Path, train: bool) -> Images:
    prefix = "train" if train else "t10k"
    pixels = _read_idx(folder / f"{prefix}-images-idx3-ubyte")
    return _images(pixels[:, None], _read_idx(folder / f"{prefix}-labels-idx1-ubyte"))


def _read_batches(paths: Sequence[Path], label_key: str) -> Images:
    batches = [pickle.loads(path.read_bytes(), encoding="latin1") for path in paths]
    pixels = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32)
    return _images(pixels, [label for batch in batches for label in batch[label_key]])


def _read_cifar10(folder: Path, train: bool) -> Images:
    names = [f"data_batch_{number}" for number in range(1, 6)] if train else ["test_batch"]
    return _read_batches([folder / name for name in names], "labels")


def _read_cifar100(folder: Path, train: bool) -> Images:
    return _read_batches([folder / ("train" if train else "test")], "fine_labels")


def _read_subset(folder: Path, train: bool) -> Images:
    part = "train" if train else "test"
    with np.load(folder / "cifar10_subset.npz") as arrays:
        return _images(arrays[f"x_{part}"].transpose(0, 3, 1, 2), arrays[f"y_{part}"])


def _read_svhn(folder: Path, train: bool) -> Images:
    with (folder / f"{'train' if train else 'test'}_32x32.mat").open("rb") as file:
        arrays = scipy.io.loadmat(file)
    return _images(arrays["X"].transpose(3, 2, 0, 1), arrays["y"].ravel() % 10)  # The digit 0 is stored as 10.


class _Source(NamedTuple):
    read: Callable[[Path, bool], Images]
    folders: tuple[str, ...]
    torchvision_name: str | None


# The two MNISTs have the same file names, so only their folders tell them apart.
SOURCES = {
    "fashion-mnist": _Source(_read_mnist, ("FashionMNIST/raw", "fashion-mnist"), "FashionMNIST"),
    "mnist": _Source(_read_mnist, ("MNIST/raw", "mnist"), "MNIST"),
    "cifar10": _Source(_read_cifar10, ("cifar-10-batches-py",), "CIFAR10"),
    "cifar100": _Source(_read_cifar100, ("cifar-100-python",), "CIFAR100"),
    "cifar10-subset": _Source(_read_subset, ("cifar10", "."), None),
    "svhn": _Source(_read_svhn, (".", "svhn"), "SVHN"),
}


def load(name: str, data_dirs: Sequence[Path], *, train: bool) -> Images:
    """Read a data set from the first of ``data_dirs`` that has it, or else download it to ``data/``."""
    source = SOURCES[name]
    folders = [Path(root) / folder for root in (*data_dirs, DOWNLOADS) for folder in source.folders]
    for folder in folders:
        try:
            return source.read(folder, train)
        except FileNotFoundError:
            continue
    missing = f"Found no {name} in any of {', '.join(map(str, folders))}. Pass --data-dir with the folder above it."
    if source.torchvision_name is None:
        raise FileNotFoundError(missing)
    from torchvision import datasets

    split = {"split": "train" if train else "test"} if name == "svhn" else {"train": train}
    try:
        getattr(datasets, source.torchvision_name)(DOWNLOADS, download=True, **split)
    except (OSError, RuntimeError) as error:
        raise FileNotFoundError(f"{missing} The download failed too: {error}") from error
    return source.read(DOWNLOADS / source.folders[0], train)


def find_cifar_c(name: str, data_dirs: Sequence[Path]) -> Path:
    """The folder of CIFAR-10-C or CIFAR-100-C, which torchvision cannot download."""
    folder_name = "CIFAR-100-C" if name == "cifar100" else "CIFAR-10-C"
    for root in (*data_dirs, DOWNLOADS):
        if (Path(root) / folder_name / "labels.npy").exists():
            return Path(root) / folder_name
    raise FileNotFoundError(
        f"Found no {folder_name}/labels.npy. Unpack Hendrycks and Dietterich's {folder_name}.tar into a "
        "--data-dir, or pass --corruptions generated."
    )


def read_cifar_c(folder: Path) -> Iterator[tuple[str, int, Images]]:
    """Each kind of corruption at severities 1 to 5, which its file holds one after the other."""
    labels = np.split(np.load(folder / "labels.npy"), 5)
    for path in sorted(folder.glob("*.npy")):
        if path.stem != "labels":
            for level, pixels in enumerate(np.split(np.load(path, mmap_mode="r"), 5)):
                yield path.stem, level + 1, _images(pixels.transpose(0, 3, 1, 2), labels[level])
