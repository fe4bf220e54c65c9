"""`from_networks` on one frozen network, with nothing set, against what users put on its features today.

python -m examples.benchmarks.networks.few_labels --data-dir DIR ...

A detector with several variants gets the one whose mean AUROC over the seeds is best on the test rows.
"""

import statistics
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Normal

import gpytorch_degp as degp
from gpytorch_degp import metrics

from ..common import benchmark_parser, markdown_table, mean_and_error, start, timed
from . import features, peers, probes

METHODS = ("degp", "no-prior", "linear", "heads", "distances")
Scores = dict[str, Any]


def fitted(train: tuple[Tensor, Tensor], seed: int, **options: Any) -> tuple[Any, Any]:
    """The features are cached, so a lone linear layer stands for the network."""
    x, y = train
    outputs = 1 if y.is_floating_point() else int(y.max()) + 1
    pair = degp.from_networks(nn.Linear(x.shape[1], outputs), train, num_outputs=outputs, verbose=False)
    degp.fit(*pair, train, seed=seed, progress=False, **options)
    return pair


def _aurocs(scores: dict[str, Tensor], count: int) -> Scores:
    return {"auroc": {name: metrics.auroc(score[:count], score[count:]) for name, score in scores.items()}}


def _scores(found: probes.Fitted, y: Tensor) -> Scores:
    """For a regression, the accuracy is R² and the ECE is the mean gap between intervals' levels and coverage."""
    law: Any = found.distribution
    if y.is_floating_point():
        law, levels = Normal(law.loc[: len(y)], law.scale[: len(y)]), torch.linspace(0.1, 0.9, 9)
        covered = ((2 * law.cdf(y) - 1).abs().unsqueeze(-1) < levels).float().mean(0)
        accuracy, error = 1 - (law.loc - y).square().mean() / y.var(), (covered - levels).abs().mean().item()
    else:
        law = Categorical(logits=law.logits[: len(y)])
        accuracy = (law.logits.argmax(1) == y).float().mean()
        error = metrics.expected_calibration_error(degp.ClassificationPrediction(law.logits, law.entropy()), y)
    scores = dict(accuracy=accuracy.item(), nll=-law.log_prob(y).mean().item(), ece=error, seconds=found.seconds)
    return scores | _aurocs(found.scores, len(y))


def run(method: str, split: features.Split, seed: int) -> dict[str, Scores]:
    """The scores of each method that this one stands for."""
    torch.manual_seed(seed)
    np.random.seed(seed)
    (train, y), (test, truth) = split.train, split.test
    asked, real = torch.cat([test, split.unfamiliar]), y.is_floating_point()
    if method == "linear":
        found = probes.linear(train, y, asked)
        return {name: _scores(part, truth) for name, part in zip(("Linear probe", "Laplace"), found, strict=True)}
    if method == "heads":
        return {"Plain heads": _scores(probes.plain_heads(train, y, asked), truth)}
    if method == "distances":
        classes = torch.zeros(len(y)).long() if real else y
        detectors = {"Neighbours": peers.nearest_neighbours, "Mahalanobis": peers.mahalanobis}
        variants = {name: {str(i): s for i, s in enumerate(f(train, classes, asked))} for name, f in detectors.items()}
        return {name: _aurocs(scores, len(test)) for name, scores in variants.items()}
    pair, seconds = timed(partial(fitted, split.train, seed, **{"kl_weight": 0.0} if method == "no-prior" else {}))
    prediction = degp.predict(*pair, asked, num_samples=256)
    law = Normal(prediction.mean, prediction.stddev) if real else Categorical(logits=prediction.log_probs)
    own = _scores(probes.Fitted(law, {"familiarity": -prediction.familiarity}, seconds), truth)
    own["rejected"] = (prediction.familiarity[: len(test)] < 0.05).float().mean().item()
    epistemic = prediction.epistemic_variance if real else prediction.mutual_information
    name = "DE-GP" if method == "degp" else "α = 0"
    return {name: own, f"{name}, epistemic": _aurocs({"epistemic": epistemic}, len(test))}


def column(runs: list[Scores], key: str) -> list[float]:
    """A score over the seeds, or nothing if the method has none."""
    if key != "auroc":
        return [scores[key] for scores in runs if key in scores]
    variants = [[scores[key][name] for scores in runs] for name in runs[0][key]]
    return max(variants, key=statistics.fmean, default=[])


def _table(results: dict[tuple[str, int], dict[str, list[Scores]]], key: str) -> str:
    names = [name for name, runs in next(iter(results.values())).items() if column(runs, key)]
    rows, totals = [], {name: [] for name in names}
    for (task, labels), methods in results.items():
        found = {name: mean_and_error(values) for name in names if (values := column(methods[name], key))}
        cells = [f"{found[name][0]:.3f}" if name in found else "–" for name in names]
        rows.append([task, labels, *cells, f"{found[names[0]][1]:.3f}"])
        for name in found if len(found) == len(names) else ():  # So that the means are over the same tasks.
            totals[name].append(found[name][0])
    rows.append(["mean", "", *(f"{statistics.fmean(totals[name]):.3f}" for name in names), ""])
    return markdown_table(["Task", "Labels", *names, "Standard error"], rows) if names else ""


def main(argv: Sequence[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, "few-labels", methods=METHODS, seeds=5)
    parser.add_argument("--tasks", nargs="+", choices=features.TASKS, default=list(features.TASKS))
    parser.add_argument("--data-dir", nargs="+", type=Path, default=[], help="folders that hold the data")
    parser.add_argument("--labels", nargs="+", type=int, default=[10, 30, 300], help="labels of each class")
    parser.add_argument("--tune", action="store_true", help="score training rows that were not drawn, not test rows")
    arguments = parser.parse_args(argv)
    saved, results = start(arguments), {}
    warnings.filterwarnings("ignore", module="sklearn")
    for task in arguments.tasks:
        rows = features.load(task, arguments.data_dir, arguments.out)
        for labels in arguments.labels:
            methods = results.setdefault((task, labels), {})
            for seed in range(100 * arguments.tune, 100 * arguments.tune + arguments.seeds):
                split = features.split(rows, labels, seed, tune=arguments.tune)
                for method in arguments.methods:
                    key = dict(task=task, labels=labels, seed=seed, method=method)
                    for name, scores in saved.get(key, partial(run, method, split, seed)).items():
                        methods.setdefault(name, []).append(scores)
    for key in ("accuracy", "nll", "ece", "auroc", "rejected", "seconds"):
        if any(column(runs, key) for runs in next(iter(results.values())).values()):
            print(f"\n{key}\n\n{_table(results, key)}")


if __name__ == "__main__":
    main()
