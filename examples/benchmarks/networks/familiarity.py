"""How well `prediction.familiarity` tells rows from elsewhere from new ordinary ones, for each kind of model."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gpytorch.likelihoods import GaussianLikelihood
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from torch import Tensor, nn

import gpytorch_degp as degp

from ..common import benchmark_parser, markdown_table, start, summarize

TABLES = ("boston", "concrete", "energy", "kin8nm", "power", "wine")
_MOST_ROWS, _HELD_OUT_CLASSES = 1500, 3
_SCORES = ("AUROC, held out", "AUROC, shuffled", "Rejected")


def table_model(rows: tuple[Tensor, Tensor], validation: float | None) -> Any:
    members = degp.MLPEnsemble(rows[0].shape[1], (32,), 1, num_members=5)
    pair = degp.DeepEnsembleGP(members, degp.NNGPKernel(1)), GaussianLikelihood()
    degp.fit(*pair, rows, epochs=8, kl_weight=0.05, validation=validation, progress=False)
    return pair


def image_model(rows: tuple[Tensor, Tensor], frozen: bool) -> Any:
    def network() -> nn.Module:
        convolution = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten()
        return nn.Sequential(*convolution, nn.Linear(288, 64), nn.ReLU(), nn.Linear(64, 7))

    given, options = (network(), dict(num_outputs=7)) if frozen else (network, dict(num_members=3))
    pair = degp.from_networks(given, rows, verbose=False, **options)
    degp.fit(*pair, rows, epochs=None if frozen else 15, progress=False)
    return pair


MODELS = {
    "Tables, all rows trained on": (TABLES, partial(table_model, validation=None)),
    "Tables, a third held out": (TABLES, partial(table_model, validation=1 / 3)),
    "Digits, new networks": (("digits",), partial(image_model, frozen=False)),
    "Digits, one frozen random network": (("digits",), partial(image_model, frozen=True)),
}


def load(name: str, data_dir: Path, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs and targets in a random order, and which are in the held-out classes or cluster."""
    if name == "digits":
        digits = load_digits()
        order, y = torch.randperm(len(digits.target)), torch.randperm(10)[digits.target] - _HELD_OUT_CLASSES
        return torch.tensor(digits.images).float()[order, None] / 16, y[order], y[order] < 0
    x, y = (torch.tensor(np.load(data_dir / f"{name}.npz")[part]).float() for part in "xy")
    order = torch.randperm(len(y))[:_MOST_ROWS]
    x, y = (F.batch_norm(part.view(len(y), -1)[order], None, None, training=True) for part in (x, y))
    return x, y[:, 0], torch.from_numpy(KMeans(8, n_init=1, random_state=seed).fit_predict(x) == 0)


def measure(model: str, name: str, data_dir: Path, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    x, y, held_out = load(name, data_dir, seed)
    is_test = torch.arange(len(y)) % 4 == 0
    test = x[is_test & ~held_out]
    shuffled = test.gather(0, torch.rand(test.shape).argsort(0))
    pair = MODELS[model][1]((x[~is_test & ~held_out], y[~is_test & ~held_out]))
    usual, *others = (degp.predict(*pair, rows, num_samples=8).familiarity for rows in (test, x[held_out], shuffled))
    scores = [degp.metrics.auroc(-usual, -other) for other in others] + [(usual < 0.05).double().mean().item()]
    return dict(zip(_SCORES, scores, strict=True))


def main(command: Sequence[str] | None = None) -> None:
    arguments = benchmark_parser(__doc__, "familiarity", data=True, seeds=15).parse_args(command)
    results, table = start(arguments), []
    for model, (names, _) in MODELS.items():
        keys = [dict(model=model, name=name, seed=seed) for name in names for seed in range(arguments.seeds)]
        runs = [results.get(key, partial(measure, data_dir=arguments.data_dir, **key)) for key in keys]
        table.append([model, *(summarize([run[score] for run in runs], ".3f") for score in _SCORES)])
    print(markdown_table(["Model", *_SCORES], table))


if __name__ == "__main__":
    main()
