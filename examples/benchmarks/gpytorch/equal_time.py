"""The swap beside SVGP, VNNGP, the exact GP and a plain ensemble, in equal processor time.

python -m examples.benchmarks.gpytorch.equal_time --data-dir DATA
"""

import argparse
import math
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import gpytorch
import torch
from gpytorch.likelihoods import GaussianLikelihood
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

import gpytorch_degp as degp

from ..common import Results, benchmark_parser, markdown_table, start
from . import large_runs as runs
from .large_data import FIELDS, TABLES, load
from .large_runs import Loop, gaussian, svgp, swap

POINTS, BATCH, SVGP_BATCH = 128, 256, 1024
MAX_EXACT_ROWS = 20_000
NATURAL, ADAM, VNNGP, EXACT, PLAIN = "SVGP, natural", "SVGP, Adam", "VNNGP", "Exact GP", "Plain ensemble"
STOCK, FIT, NO_KL, CONSTANT = "Stock loop", "fit", "α = 0", "Constant rate"
VARYING, PREDICTIVE = "Varying noise", "SVGP, predictive"
ON_ALL_SPLITS = (NATURAL, VNNGP, STOCK, FIT)
METHODS = (*ON_ALL_SPLITS, ADAM, CONSTANT, NO_KL, PLAIN, VARYING, PREDICTIVE, EXACT)
SIZES = {NATURAL: (128, 256, 512), VNNGP: (16, 32)}
"""Points or neighbours, of which validation rows choose one. All SVGPs have the same number."""
PLOTTED = "kin40k", "pol", "bike"
STYLES = {
    NATURAL: ("SVGP", "C1o-"),
    EXACT: ("Exact GP", "ks"),
    STOCK: ("DE-GP, in the same loop", "C0o-"),
    FIT: ("DE-GP, under fit", "C0*"),
}


def measure(method: str, data: runs.Data, seconds: float, size: int | None) -> dict:
    loop, x = partial(Loop, data, seconds), data.x
    if method in (NATURAL, ADAM):
        return loop(SVGP_BATCH).train(svgp(x, size, method == NATURAL), gaussian())
    if method == PREDICTIVE:
        return loop(SVGP_BATCH).train(svgp(x, size), gaussian(), gpytorch.mlls.PredictiveLogLikelihood)
    if method == VNNGP:
        return runs.vnngp(loop(BATCH), size)
    if method == EXACT:
        return runs.exact_gp(data) if len(x) <= MAX_EXACT_ROWS else {}
    if method == PLAIN:
        return runs.plain_ensemble(loop(BATCH))
    if method == FIT:
        return runs.fitted(data, seconds, POINTS)
    if method == VARYING:
        return loop(BATCH).train(swap(x, POINTS, varying=True), degp.HeteroscedasticLikelihood())
    objective = runs.without_kl if method == NO_KL else gpytorch.mlls.VariationalELBO
    return loop(BATCH, constant=method == CONSTANT).train(swap(x, POINTS), GaussianLikelihood(), objective)


class Benchmark:
    def __init__(self, args: argparse.Namespace, results: Results) -> None:
        self.args, self.results = args, results

    def one(self, name: str, method: str, split: int, size: int | None, validation: bool = False) -> dict:
        def run() -> dict:
            data = load(name, split, self.args.data_dir, validation=validation)
            torch.manual_seed(split)
            return measure(method, data, self.args.seconds, size)

        key = {"task": name, "method": method, "split": split, "size": size, "validation": validation}
        return self.results.get({**key, "budget": self.args.seconds}, run)

    def size(self, name: str, method: str) -> int | None:
        tuned = NATURAL if method in (ADAM, PREDICTIVE) else method
        if tuned not in SIZES:
            return None
        return min(SIZES[tuned], key=lambda size: self.one(name, tuned, 0, size, validation=True)["rmse"])

    def runs(self, name: str, method: str) -> list[dict]:
        skipped = (ADAM, CONSTANT, VARYING, PREDICTIVE, EXACT) if name in FIELDS else (VNNGP,)
        if method in skipped or method not in self.args.methods:
            return []
        splits = self.args.seeds if method in ON_ALL_SPLITS and (name, method) not in _ONCE else 1
        return [run for split in range(splits) if (run := self.one(name, method, split, self.size(name, method)))]

    def mean(self, name: str, method: str, score: str, splits: int | None = None) -> float:
        values = [run[score] for run in self.runs(name, method)[:splits] if score in run]
        return statistics.fmean(values) if values else math.nan

    def table(self, score: str, methods: tuple[str, ...], spec: str, splits: int | None = None) -> str:
        cells = ([self.mean(name, method, score, splits) for method in methods] for name in self.args.tasks)
        rows = (
            [name, *(_cell(value, spec) for value in row)] for name, row in zip(self.args.tasks, cells, strict=True)
        )
        return markdown_table([score, *methods], rows)

    def time_to_reach(self, name: str) -> float:
        """The share of the time after which the stock loop has SVGP's final NLL, from a trace with five steps."""
        pairs, shares = zip(self.runs(name, STOCK), self.runs(name, NATURAL), strict=False), []
        for ours, peer in pairs:
            reached = [point["seconds"] for point in (*ours["trace"], ours) if point["nll"] <= peer["nll"]]
            shares.append(min(reached, default=math.inf) / peer["seconds"])
        return statistics.median(shares) if shares else math.nan

    def ratios(self) -> str:
        rows = []
        for name in self.args.tasks:
            # Adam has one split. If it is the better there, the other splits' SVGP is credited with the same lead.
            lead = self.mean(name, ADAM, "rmse") / self.mean(name, NATURAL, "rmse", 1)
            best = self.mean(name, VNNGP if name in FIELDS else NATURAL, "rmse") * (lead if lead < 1 else 1)
            rows.append([name, *(self.mean(name, m, "rmse") / best for m in (STOCK, FIT)), self.time_to_reach(name)])
        if tables := [row for row in rows if row[0] in TABLES and all(value > 0 for value in row[1:3])]:
            means = (statistics.geometric_mean(row[column] for row in tables) for column in (1, 2))
            rows.append(["Geometric mean of the tables", *means, math.nan])
        header = ["RMSE over the best peer's", STOCK, FIT, "Time to SVGP's NLL"]
        return markdown_table(header, ([row[0], *(_cell(value, ".3f") for value in row[1:])] for row in rows))

    def plot(self, path: Path) -> None:
        """Error against time on the first split of a few tables."""
        names = [name for name in self.args.tasks if name in PLOTTED]
        figure = Figure((3.2 * len(names), 2.9), layout="constrained")
        for name, ax in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
            for method, (label, style) in STYLES.items():
                for run in self.runs(name, method)[:1]:
                    points = [(point["seconds"], point["rmse"]) for point in (*run.get("trace", ()), run)]
                    ax.loglog(*zip(*points, strict=True), style, label=label, markersize=4 if len(points) > 1 else 8)
            ax.set(title=name, xlabel="seconds on one core", ylabel="test RMSE" * (name == names[0]))
            ax.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter="")
            ax.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter="")
        figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
        figure.savefig(path, dpi=110)

    def report(self) -> Iterator[str]:
        for name in self.args.tasks:  # A task's methods take turns, so that they meet the same load on the machine.
            for method in self.args.methods:
                self.runs(name, method)
        yield self.ratios()
        for score in ("rmse", "nll"):
            yield self.table(score, ON_ALL_SPLITS, ".4f" if score == "rmse" else ".2f")
            yield self.table(score, METHODS, ".4f" if score == "rmse" else ".2f", splits=1)
        for score in ("ratio", "cover80", "kurtosis"):
            yield self.table(score, (NATURAL, STOCK, FIT, NO_KL), ".2f")
        yield self.table("seconds", (STOCK, FIT, EXACT), ".1f")
        yield self.table("steps", (NATURAL, VNNGP, STOCK, PLAIN), ".0f")


_ONCE = {(name, NATURAL) for name in FIELDS}


def _cell(value: float, spec: str) -> str:
    return "–" if math.isnan(value) else "never" if math.isinf(value) else format(value, spec)


def main(argv: list[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, "equal_time", data=True, methods=METHODS, seeds=3)
    parser.add_argument("--tasks", nargs="+", choices=[*TABLES, *FIELDS], default=[*TABLES, *FIELDS])
    parser.add_argument("--seconds", type=float, default=15.0, help="of processor time, for each run")
    args = parser.parse_args(argv)
    benchmark = Benchmark(args, start(args))
    for table in benchmark.report():
        print(table, end="\n\n", flush=True)
    if set(args.tasks) & set(PLOTTED):
        benchmark.plot(args.out / "equal_time.png")


if __name__ == "__main__":
    main()
