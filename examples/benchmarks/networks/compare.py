"""`from_networks` on new networks, against a plain ensemble, nearest neighbours, Mahalanobis distance and Laplace.

python -m examples.benchmarks.networks.compare fashion-mnist --data-dir DIR --members 5
python -m examples.benchmarks.networks.compare small-digits --members 5 --seeds 3

Every method has the members, batches, learning rate, epochs and validation rows that `from_networks` chose. A peer
with several variants gets its best AUROC on the test rows.
"""

import argparse
from collections.abc import Sequence
from copy import deepcopy
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import gpytorch_degp as degp
from gpytorch_degp import metrics
from gpytorch_degp.baselines import DeepEnsemble, Laplace

from ..common import benchmark_parser, markdown_table, start, summarize, timed
from . import peers, tasks

METHODS = {
    "degp": "DE-GP",
    "plain": "Plain ensemble",
    "neighbours": "Nearest neighbours",
    "mahalanobis": "Mahalanobis distance",
    "laplace": "Last-layer Laplace",
    "from-trained": "DE-GP from the plain ensemble's networks",
}
Scores = dict[str, Any]


class Trial:
    """One seed of one task. Trained models are kept in checkpoints, so the peers can be run later."""

    def __init__(self, problem: tasks.Problem, seed: int, folder: Path, arguments: argparse.Namespace) -> None:
        self.problem, self.seed, self.folder, self.arguments = problem, seed, folder, arguments
        self.plain = cache(self._plain)

    def _recipe(self) -> tuple[Any, Any]:
        torch.manual_seed(self.seed)
        problem, members = self.problem, self.arguments.members
        model, likelihood = degp.from_networks(problem.factory, problem.train, num_members=members, verbose=False)
        model.fit_defaults["epochs"] = self.arguments.epochs or model.fit_defaults["epochs"]
        return model, likelihood

    def _fit(self, name: str, model: nn.Module, likelihood: Any, **options: Any) -> Scores:
        path, arguments = self.folder / f"{name}.pt", self.arguments
        options |= dict(device=arguments.device, mixed_precision=arguments.mixed_precision, capture=arguments.capture)
        resumed, train = path.exists(), partial(degp.fit, model, likelihood, self.problem.train, **options)
        history, seconds = timed(partial(train, checkpoint=path, seed=self.seed, progress=False))
        return {"seconds": None if resumed else seconds, "epochs": len(history)}

    def _plain(self) -> tuple[Any, Any, Scores]:
        recipe, likelihood = self._recipe()
        model = DeepEnsemble(recipe.ensemble)
        options = {key: value for key, value in recipe.fit_defaults.items() if key not in ("kl_weight", "spread")}
        return model, likelihood, self._fit("plain", model, likelihood, **options)

    def _scores(self, model: Any, likelihood: Any, *, or_entropy: bool, rows: Sequence[Tensor] = ()) -> Scores:
        x, y = self.problem.test
        predict = partial(degp.predict, model, likelihood, batch_size=128)
        test, unfamiliar = map(predict, rows or (x, self.problem.unfamiliar))
        aurocs = [metrics.auroc(test.mutual_information, unfamiliar.mutual_information)]
        aurocs += [metrics.auroc(test.entropy, unfamiliar.entropy)] * or_entropy
        scores = {"accuracy": metrics.accuracy(test, y), "nll": metrics.nll(test, y), "auroc": max(aurocs)}
        if not or_entropy:
            scores["familiarity"] = metrics.auroc(-test.familiarity, -unfamiliar.familiarity)
            scores["rejected"] = (test.familiarity < 0.05).float().mean().item()
        return scores

    @cache  # noqa: B019
    @torch.no_grad()
    def _features(self) -> list[Tensor]:
        """Of the training, test and unfamiliar rows, in the first plain member."""
        inputs = [self.problem.plain_inputs[0], self.problem.test[0], self.problem.unfamiliar]
        trunk, device = self.plain()[0].ensemble.members[0][:-1].eval(), self.arguments.device
        batches = ([part.to(device, memory_format=torch.channels_last) for part in x.split(128)] for x in inputs)
        return [torch.cat([trunk(part).cpu() for part in parts]) for parts in batches]

    def run(self, method: str) -> Scores:
        if method == "degp":
            model, likelihood = self._recipe()
            return self._fit(method, model, likelihood) | self._scores(model, likelihood, or_entropy=False)
        if method == "plain":
            model, likelihood, cost = self.plain()
            return cost | self._scores(model, likelihood, or_entropy=True)
        if method == "from-trained":
            torch.manual_seed(self.seed)
            model, likelihood = degp.from_networks(self.plain()[0].ensemble.members, self.problem.train, verbose=False)
            cost = self._fit(method, model, likelihood, calibrate=False)
            return cost | self._scores(model, likelihood, or_entropy=False)
        (train, *rows), y = self._features(), self.problem.plain_inputs[1]
        if method == "laplace":
            return self._laplace(train, y, rows)
        detector = peers.nearest_neighbours if method == "neighbours" else peers.mahalanobis
        scores = (score.split([len(part) for part in rows]) for score in detector(train, y, torch.cat(rows)))
        return {"auroc": max(metrics.auroc(*pair) for pair in scores)}

    def _laplace(self, train: Tensor, y: Tensor, rows: list[Tensor]) -> Scores:
        """On the first plain member's last layer."""
        torch.manual_seed(self.seed)
        model = Laplace(deepcopy(self.plain()[0].ensemble.members[0][-1]).cpu(), curvature="kron", pretrained=True)
        likelihood = degp.TemperedSoftmaxLikelihood(self.problem.num_classes).requires_grad_(False)
        degp.fit(model, likelihood, (train, y), kl_weight=1.0, epochs=1, seed=self.seed, progress=False)
        return self._scores(model, likelihood, or_entropy=True, rows=rows)


def _table(runs: dict[str, list[Scores]]) -> str:
    columns = {"Accuracy": ("accuracy", ".2%"), "NLL": ("nll", ".3f"), "AUROC": ("auroc", ".3f")}
    columns |= {"Familiarity's AUROC": ("familiarity", ".3f"), "Rejected": ("rejected", ".1%")}
    columns |= {"Epochs": ("epochs", ".0f"), "Seconds": ("seconds", ".0f")}
    rows = [
        [METHODS[method], *(summarize((r[k] for r in own if r.get(k) is not None), f) for k, f in columns.values())]
        for method, own in runs.items()
    ]
    return markdown_table(["Method", *columns], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, "networks", methods=METHODS, seeds=1, device=True)
    parser.add_argument("tasks", nargs="+", choices=tasks.TASKS)
    parser.add_argument("--data-dir", nargs="+", type=Path, default=[], help="folders that hold the data")
    parser.add_argument("--members", type=int, default=10, help="M")
    parser.add_argument("--epochs", type=int, default=0, help="passes over the data; 0 leaves them to from_networks")
    parser.add_argument("--train-size", type=int, default=0, help="training rows to use; 0 is all")
    parser.add_argument("--test-size", type=int, default=0, help="test and unfamiliar rows to use; 0 is all")
    parser.add_argument("--mixed-precision", action="store_true", help="train the members in bfloat16")
    parser.add_argument("--capture", action="store_true", help="replay each step from a CUDA graph")
    parser.add_argument("--tune", action="store_true", help="score Fashion-MNIST on validation images and letters")
    arguments = parser.parse_args(argv)
    if arguments.tune and (arguments.tasks != ["fashion-mnist"] or not arguments.test_size):
        parser.error("--tune is for fashion-mnist alone, and needs --test-size")
    results = start(arguments)
    names = ("members", "epochs", "train_size", "test_size", "mixed_precision", "tune")
    settings = {name: getattr(arguments, name) for name in names}
    for name in arguments.tasks:
        sizes = arguments.train_size, arguments.test_size
        problem = tasks.load(name, arguments.data_dir, *sizes, arguments.tune)
        runs: dict[str, list[Scores]] = {method: [] for method in arguments.methods}
        torch.optim.Adam(problem.factory().parameters())  # The first one imports much, which is not a fit's time.
        for seed in range(arguments.seeds):
            folder = arguments.out / "checkpoints" / "-".join(map(str, (name, *settings.values(), seed)))
            trial = Trial(problem, seed, folder, arguments)
            for method, own in runs.items():
                own.append(
                    results.get(dict(task=name, method=method, seed=seed, **settings), partial(trial.run, method))
                )
        print(f"\n{name}\n\n{_table(runs)}")


if __name__ == "__main__":
    main()
