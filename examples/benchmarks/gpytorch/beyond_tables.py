"""The swap's costs beside SVGP's, on seven classes beside one MLP, and in holes cut out of the terrain.

python -m examples.benchmarks.gpytorch.beyond_tables --data-dir DATA
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial

import gpytorch
import numpy as np
import torch
from torch import Tensor, nn

import gpytorch_degp as degp

from ..common import Results, added_memory, benchmark_parser, markdown_table, start, summarize, timed
from . import large_runs as runs
from .equal_time import BATCH, NATURAL, NO_KL, POINTS, STOCK, measure
from .large_data import load, terrain

HOLES, HOLE_SIDE = 40, 16


def stepper(model: runs.Model, likelihood, x: Tensor, y: Tensor, size: int, rate: float = runs.RATE) -> Callable:
    mll = gpytorch.mlls.VariationalELBO(likelihood, model.train(), len(y))
    return _stepper(mll, lambda rows: -mll(model(x[rows]), y[rows]), len(y), size, rate)


def _stepper(module: nn.Module, loss: Callable, count: int, size: int, rate: float) -> Callable:
    optimizer = torch.optim.Adam(module.parameters(), rate)

    def steps(number: int, factor: float = 1.0) -> None:
        optimizer.param_groups[0]["lr"] = rate * factor
        for rows in torch.randint(count, (number, size)):
            optimizer.zero_grad()
            loss(rows).backward()
            optimizer.step()

    return steps


def in_turn(first: Callable, second: Callable, rounds: int = 7) -> dict:
    """The median seconds of each, after a round to warm up."""
    times = [[timed(job)[1] for job in (first, second)] for _ in range(1 + rounds)][1:]
    return dict(zip(("ours", "theirs"), map(statistics.median, zip(*times, strict=True)), strict=True))


def costs(args: argparse.Namespace, results: Results) -> str:
    x, y = load("kin40k", 0, args.data_dir)[:2]
    pairs = (runs.swap(x, POINTS), runs.gaussian()), (runs.svgp(x, POINTS), runs.gaussian())
    for pair in pairs:
        stepper(*pair, x, y, BATCH)(100)

    def prediction(count: int, calls: int) -> list[Callable]:
        rows = x[torch.randint(len(x), (count,))]
        predictors = [runs.predictor(*(part.eval() for part in pair)) for pair in pairs]
        return [lambda predict=predict: [predict(rows) for _ in range(calls)] for predict in predictors]

    def million() -> dict:
        many = torch.randint(len(x), (1_000_000,))
        large = x[many] + 0.01 * torch.randn(len(many), x.shape[1]), y[many]
        jobs = [partial(stepper(runs.swap(a, POINTS), runs.gaussian(), a, b, BATCH), 8) for a, b in (large, (x, y))]
        memory = [added_memory(lambda job=job: [job() for _ in range(8)])[1] / 1e6 for job in jobs]
        return in_turn(*jobs) | {"megabytes": memory}

    cases: dict[str, Callable[[], dict]] = {
        f"8 steps on {size:,} rows": lambda size=size: in_turn(*(partial(stepper(*p, x, y, size), 8) for p in pairs))
        for size in (256, 1024, 4096)
    }
    cases["20 predictions of one row"] = lambda: in_turn(*prediction(1, 20))
    cases["A prediction of 100,000 rows"] = lambda: (
        {"megabytes": [added_memory(job)[1] / 1e6 for job in prediction(100_000, 1)]}
        | in_turn(*prediction(100_000, 1), rounds=3)
    )
    cases["8 steps on a table of 1,000,000 rows, beside the swap's on 36,000"] = million
    rows = []
    for name, job in cases.items():
        found = results.get({"cost": name}, job)
        memory = ", ".join(f"{size:.0f}" for size in found.get("megabytes", ())) or "–"
        ours, theirs = found["ours"], found["theirs"]
        rows.append([name, f"{1000 * ours:.0f}", f"{1000 * theirs:.0f}", f"{ours / theirs:.2f}", memory])
    return markdown_table(["Job", "DE-GP (ms)", "SVGP (ms)", "Ratio", "Added memory (MB)"], rows)


def covertype(args: argparse.Namespace, results: Results) -> str:
    with np.load(args.data_dir / "bandits/covertype.npz") as file:
        x, y = torch.tensor(file["x"]).float(), torch.tensor(file["y"]).long()
    test, train = torch.randperm(len(y), generator=torch.Generator().manual_seed(0)).tensor_split([len(y) // 10])
    x = (x - x[train].mean(0)) / x[train].std(0).clamp_min(1e-6)
    (x, y), (test_x, test_y) = (x[train], y[train]), (x[test], y[test])

    def in_time(steps: Callable, seconds: float) -> None:
        began = time.process_time()
        while (done := (time.process_time() - began) / seconds) < 1:
            steps(2, min(1, (1 - done) / 0.4))

    def mlp(seconds: float) -> Tensor:
        sizes = itertools.pairwise([x.shape[1], 256, 256])
        network = nn.Sequential(*(part for pair in sizes for part in (nn.Linear(*pair), nn.ReLU())), nn.Linear(256, 7))

        def loss(rows: Tensor) -> Tensor:
            return nn.functional.cross_entropy(network(x[rows]), y[rows])

        in_time(_stepper(network, loss, len(y), BATCH, 3e-3), seconds)
        return network(test_x).softmax(-1)

    def swap(seconds: float) -> Tensor:
        model, likelihood = runs.swap(x, POINTS // 2, 7), degp.TemperedSoftmaxLikelihood(7)
        in_time(stepper(model, likelihood, x, y, BATCH), seconds)
        return degp.predict(model.eval(), likelihood.eval(), test_x).probs

    def score(method: Callable, seconds: float) -> dict:
        torch.manual_seed(0)
        probs = method(seconds).detach()
        accuracy = (probs.argmax(-1) == test_y).float().mean().item()
        return {"nll": nn.functional.nll_loss(probs.clamp_min(1e-12).log(), test_y).item(), "accuracy": accuracy}

    rows = []
    for name, method, shares in (("One MLP", mlp, (0.3, 0.6, 1, 2)), (STOCK, swap, (1, 2, 3))):
        for seconds in (share * args.seconds for share in shares):
            found = results.get({"covertype": name, "budget": seconds}, partial(score, method, seconds))
            rows.append([name, f"{seconds:g}", f"{found['nll']:.3f}", f"{found['accuracy']:.3f}"])
    return markdown_table(["Covertype", "Seconds", "NLL", "Accuracy"], rows)


def with_holes(seed: int) -> runs.Data:
    """30,000 training cells from outside some random squares. The test cells are those inside."""
    torch.manual_seed(seed)
    x, y = terrain()
    corners = torch.rand(HOLES, 2) * (x.amax(0) - HOLE_SIDE)
    inside = torch.cdist(x, corners.double() + HOLE_SIDE / 2, p=torch.inf).amin(-1) < HOLE_SIDE / 2
    x, y = ((x - x.mean(0)) / x.std(0)).float(), ((y - y.mean()) / y.std()).float()
    train = (~inside).nonzero()[:, 0]
    train = train[torch.randperm(len(train))[:30_000]]
    return runs.Data(x[train], y[train], x[inside], y[inside], 0.0)


def holes(args: argparse.Namespace, results: Results) -> str:
    def run(method: str, seed: int) -> dict:
        key = {"holes": method, "seed": seed, "budget": args.seconds}
        return results.get(key, lambda: measure(method, with_holes(seed), args.seconds, 256))

    found = {method: [run(method, seed) for seed in range(args.seeds)] for method in (STOCK, NO_KL, NATURAL)}
    rows = []
    for method, each in found.items():
        scores = [summarize((one[score] for one in each), ".3f") for score in ("rmse", "nll", "cover90")]
        gaps = (one["nll"] - ours["nll"] for one, ours in zip(each, found[STOCK], strict=True))
        rows.append([method, *scores, f"{min(one['cover90'] for one in each):.3f}", summarize(gaps, ".3f")])
    return markdown_table(["In the holes", "RMSE", "NLL", "90% bands cover", "At worst", "NLL over DE-GP's"], rows)


PARTS = {"costs": costs, "covertype": covertype, "holes": holes}


def main(argv: list[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, "beyond_tables", data=True, seeds=3)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seconds", type=float, default=10.0, help="of processor time, for each run")
    args = parser.parse_args(argv)
    results = start(args)
    for part in args.parts:
        print(PARTS[part](args, results), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
