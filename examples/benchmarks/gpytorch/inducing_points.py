"""DE-GP with inducing points beside SVGP and the exact GP, each in the loop of a GPyTorch tutorial.

python -m examples.benchmarks.gpytorch.inducing_points --data-dir DATA
"""

import argparse
import statistics
import warnings
from collections.abc import Iterator

import gpytorch_degp as degp

from ..common import Results, benchmark_parser, markdown_table, start, summarize
from .runs import DEGP, EXACT, MEMBERS, NO_KL, SVGP, Run
from .tasks import LARGE_TASKS, TASKS

MAX_EXACT_ROWS, EXACT_STEPS = 800, 100
SVGP_POINTS = (128, 256, 512)
LARGE = {"lr": 0.03, "batch_size": 256}


def small_run(args: argparse.Namespace, results: Results, name: str, method: str, seed: int) -> dict:
    def measure() -> dict:
        task = TASKS[name]
        data = task.data(seed, args.data_dir)
        if method == EXACT and (task.likelihood != "gaussian" or len(data.y) > MAX_EXACT_ROWS):
            return {}
        run = Run(method, task, data, 0.1 if method == EXACT else 0.05)
        run.train(steps=min(args.steps, EXACT_STEPS) if method == EXACT else args.steps)
        return {**run.scores(), "far": run.far_share(), "correlation": run.neighbours_correlation()}

    return results.get({"task": name, "method": method, "seed": seed, "steps": args.steps}, measure)


def large_run(args: argparse.Namespace, results: Results, name: str, method: str, seed: int, **options: int) -> dict:
    def measure() -> dict:
        data = LARGE_TASKS[name].data(seed, args.data_dir, validation=bool(options.get("validation")))
        run = Run(method, LARGE_TASKS[name], data, LARGE["lr"], options.get("points"))
        run.train(seconds=args.seconds, batch_size=LARGE["batch_size"])
        return {**run.scores(), "far": run.far_share()}

    return results.get({"task": name, "method": method, "seed": seed, "seconds": args.seconds, **options}, measure)


def mean(runs: list[dict], score: str, spec: str = ".2f") -> str:
    values = [run[score] for run in runs if run.get(score) is not None]
    return format(statistics.fmean(values), spec) if values else "–"


def small_tables(args: argparse.Namespace, results: Results) -> Iterator[str]:
    errors, bands = [], []
    for name in (name for name in TASKS if name in args.tasks):
        runs = [[small_run(args, results, name, m, seed) for seed in range(args.seeds)] for m in (DEGP, SVGP, EXACT)]
        pairs = list(zip(*runs[:2], strict=True))
        worst_ratio = max(ours["rmse"] / svgp["rmse"] for ours, svgp in pairs)
        worst_gap = max(ours["nll"] - svgp["nll"] for ours, svgp in pairs)
        rmse, nll = [mean(each, "rmse", ".3f") for each in runs], [mean(each, "nll") for each in runs]
        errors.append([name, *rmse, f"{worst_ratio:.2f}", *nll, f"{worst_gap:+.2f}", mean(runs[0], "weight")])
        bands.append([name, *(mean(each, score) for score in ("coverage", "far", "correlation") for each in runs)])
    yield markdown_table(
        ["Problem", "RMSE", "SVGP", "Exact", "Worst ratio", "NLL", "SVGP", "Exact", "Worst gap", "w"], errors
    )
    columns = [column for score in ("Coverage", "Far", "Correlation") for column in (score, "SVGP", "Exact")]
    yield markdown_table(["Problem", *columns], bands)


def ablation_table(args: argparse.Namespace, results: Results) -> Iterator[str]:
    rows, methods = [], (DEGP, NO_KL, MEMBERS)
    for name in (name for name in TASKS if name in args.tasks):
        runs = [small_run(args, results, name, method, 0) for method in methods]
        rows.append([name, *(f"{run['rmse']:.3f}, {run['nll']:.2f}" for run in runs)])
    yield markdown_table(["Problem", *methods], rows)


def large_table(args: argparse.Namespace, results: Results) -> Iterator[str]:
    rows = []
    for name in (name for name in LARGE_TASKS if name in args.tasks):
        best = min(SVGP_POINTS, key=lambda m: large_run(args, results, name, SVGP, 0, points=m, validation=1)["rmse"])
        for method, label, seeds, options in (
            (DEGP, DEGP, args.seeds, {}),
            (SVGP, f"SVGP, {best} points", args.seeds, {"points": best}),
            (MEMBERS, MEMBERS, args.seeds, {}),
            (NO_KL, NO_KL, 1, {}),
        ):
            runs = [large_run(args, results, name, method, seed, **options) for seed in range(seeds)]
            scores = [summarize((run[score] for run in runs), ".3f") for score in ("rmse", "nll")]
            rows.append([name, label, *scores, mean(runs, "coverage"), mean(runs, "far"), mean(runs, "steps", ".0f")])
    yield markdown_table(["Table", "Method", "RMSE", "NLL", "Coverage", "Far", "Steps"], rows)


def step_table(args: argparse.Namespace, results: Results) -> Iterator[str]:
    def measure(points: int, size: int) -> dict:
        task = LARGE_TASKS["kin8nm"]
        runs = [Run(method, task, task.data(0, args.data_dir), LARGE["lr"], points) for method in (DEGP, SVGP)]
        rounds = [[run.train(steps=5, batch_size=size) / 5 for run in runs] for _ in range(5)]  # In turn.
        return dict(zip((DEGP, SVGP), map(statistics.median, zip(*rounds, strict=True)), strict=True))

    rows = []
    for points, size in ((points, size) for points in (64, 128) for size in (256, 1024, 4096)):
        step = results.get({"points": points, "batch": size}, lambda: measure(points, size))  # noqa: B023
        rows.append([points, size, *(f"{1000 * step[m]:.0f}" for m in (DEGP, SVGP)), f"{step[DEGP] / step[SVGP]:.1f}"])
    yield markdown_table(["Points", "Batch", "DE-GP (ms)", "SVGP (ms)", "Ratio"], rows)


PARTS = {"small": small_tables, "large": large_table, "steps": step_table, "ablations": ablation_table}


def main(argv: list[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, "inducing_points", data=True, seeds=3)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tasks", nargs="+", choices=[*TASKS, *LARGE_TASKS], default=[*TASKS, *LARGE_TASKS])
    parser.add_argument("--steps", type=int, default=200, help="on the small problems")
    parser.add_argument("--seconds", type=float, default=10.0, help="of processor time, on the large tables")
    args = parser.parse_args(argv)
    results = start(args)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", degp.TrainingWarning)  # The members alone lose the kernel's structure.
        for part in args.parts:
            for table in PARTS[part](args, results):
                print(table, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
