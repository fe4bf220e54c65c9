"""Choosing the rows to label with `select_batch`, against random rows and the most uncertain ones.

python -m examples.benchmarks.networks.active --data-dir DIR ...

Each run starts from two labels of each class and adds a batch in each round. For a regression the accuracy is R².
"""

import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import gpytorch_degp as degp
from gpytorch_degp import metrics

from ..common import benchmark_parser, markdown_table, mean_and_error, start
from . import features
from .few_labels import fitted

METHODS = ("select_batch", "random", "most uncertain")
_FIRST_LABELS, _POOL = 2, 1400


def run(method: str, split: features.Split, seed: int, rounds: int, size: int) -> dict[str, Any]:
    torch.manual_seed(seed)
    (x, y), (test, truth) = (part[:_POOL] for part in split.pool), split.test
    labelled, curve = torch.arange(len(split.train[1])), []
    for number in range(rounds + 1):
        pair = fitted((x[labelled], y[labelled]), seed)
        prediction, real = degp.predict(*pair, test, num_samples=32), y.is_floating_point()
        accuracy = (
            1 - metrics.rmse(prediction, truth) ** 2 / truth.var() if real else metrics.accuracy(prediction, truth)
        )
        curve.append((len(labelled), float(accuracy)))
        if number == rounds:
            break
        rest = torch.isin(torch.arange(len(y)), labelled, invert=True).nonzero()[:, 0]
        if method == "select_batch":
            chosen = degp.select_batch(*pair, x[rest], size)
        elif method == "random":
            chosen = torch.randperm(len(rest))[:size]
        else:
            prediction = degp.predict(*pair, x[rest], num_samples=32)
            chosen = (prediction.epistemic_variance if real else prediction.mutual_information).topk(size).indices
        labelled = torch.cat([labelled, rest[chosen]])
    return {"curve": curve}


def _row(curves: dict[str, np.ndarray]) -> list[str]:
    """Of curves that are seeds×rounds×(labels, accuracy)."""
    own, random = curves["select_batch"][..., 1], curves["random"][..., 1]
    labels, wanted = curves["random"][0, :, 0], random[:, -1].mean()
    leads = [mean_and_error(lead) for lead in (own - random).T[1:]]
    needed = np.interp(wanted, np.maximum.accumulate(own.mean(0)), labels, right=np.nan) / labels[-1]
    finals = (f"{statistics.fmean(curve[:, -1, 1]):.3f}" for curve in curves.values())
    return [
        f"{labels[-1]:.0f}",
        *finals,
        "{:+.3f} ± {:.3f}".format(*min(leads)),
        "more" if np.isnan(needed) else f"{needed:.0%}",
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, "few-labels", seeds=5)
    parser.add_argument("--tasks", nargs="+", choices=features.TASKS, default=list(features.TASKS))
    parser.add_argument("--data-dir", nargs="+", type=Path, default=[], help="folders that hold the data")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--size", type=int, default=45, help="labels in each round")
    parser.add_argument("--tune", action="store_true", help="score training rows that were not drawn, not test rows")
    arguments = parser.parse_args(argv)
    saved, rows, settings = start(arguments), [], dict(rounds=arguments.rounds, size=arguments.size)
    for task in arguments.tasks:
        found, curves = features.load(task, arguments.data_dir, arguments.out), {method: [] for method in METHODS}
        for seed in range(100 * arguments.tune, 100 * arguments.tune + arguments.seeds):
            split = features.split(found, _FIRST_LABELS, seed, tune=arguments.tune)
            for method, own in curves.items():
                key = dict(task=task, seed=seed, method=method, **settings)
                own.append(saved.get(key, partial(run, method, split, seed, **settings))["curve"])
        rows.append([task, *_row({method: np.array(own) for method, own in curves.items()})])
    print(markdown_table(["Task", "Labels", *METHODS, "Least lead over random", "Share of labels needed"], rows))


if __name__ == "__main__":
    main()
