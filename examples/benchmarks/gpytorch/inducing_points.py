"""DE-GP with inducing points beside SVGP and the exact GP on small problems, each in the loop of a GPyTorch tutorial.

python -m examples.benchmarks.gpytorch.inducing_points --data-dir DATA
"""

import argparse
import statistics
import warnings
from collections.abc import Iterator

import gpytorch_degp as degp

from ..common import Results, benchmark_parser, markdown_table, start
from .runs import DEGP, EXACT, MEMBERS, NO_KL, SVGP, Run
from .tasks import TASKS

MAX_EXACT_ROWS, EXACT_STEPS = 800, 100


def small_run(args: argparse.Namespace, results: Results, name: str, method: str, seed: int) -> dict:
    def measure() -> dict:
        task = TASKS[name]
        data = task.data(seed, args.data_dir)
        if method == EXACT and (task.likelihood != "gaussian" or len(data.y) > MAX_EXACT_ROWS):
            return {}
        run = Run(method, task, data, 0.1 if method == EXACT else 0.05, args.points)
        if fixed:
            run.model.variational_strategy.inducing_points.requires_grad_(False)
        seconds = run.train(min(args.steps, EXACT_STEPS) if method == EXACT else args.steps)
        return {**run.scores(), "seconds": seconds, "far": run.far_share(), "correlation": run.neighbours_correlation()}

    points, fixed = None if method == EXACT else args.points, args.fixed_points and method in (DEGP, NO_KL, SVGP)
    key = {"task": name, "method": method, "seed": seed, "steps": args.steps, "points": points}
    return results.get(key | ({"fixed": True} if fixed else {}), measure)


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


PARTS = {"small": small_tables, "ablations": ablation_table}


def main(argv: list[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, "inducing_points", data=True, seeds=3)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--points", type=int, help="in place of each problem's own number")
    parser.add_argument("--fixed-points", action="store_true", help="do not learn the inducing points")
    args = parser.parse_args(argv)
    results = start(args)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", degp.TrainingWarning)  # The members alone lose the kernel's structure.
        for part in args.parts:
            for table in PARTS[part](args, results):
                print(table, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
