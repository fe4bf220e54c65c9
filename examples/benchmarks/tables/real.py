"""The estimators with nothing set on raw real tables, beside their plain ensemble, CatBoost and other peers.

    python -m examples.benchmarks.tables.real

It resumes where it stopped. With --development it leaves out the tables set aside, and touches no test row. With
--release DIR it also runs the estimators of another copy of the package.
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from typing import Any

from ..common import Results, benchmark_parser, start, use_one_core
from .real_data import TASKS, load, split
from .real_report import report
from .real_scores import OURS, measure, measure_cluster

METHODS = (*OURS, "CatBoost", "Logistic", "Detectors", "Release")
CLUSTERED = ("sacramento", "check times", "recurrence", "card spending", "medicaid", "credit", "attrition")


def measure_split(table: str, seed: int, method: str, cluster: bool, development: bool, smoke: bool) -> dict[str, Any]:
    task = TASKS[table]
    rows = split(task, load(task), seed, development=development)
    return (measure_cluster if cluster else measure)(method, task, rows, seed, smoke)


def use_release(folder: str) -> None:
    sys.path.insert(0, folder)
    use_one_core()


def run(results: Results, args: argparse.Namespace) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), use_release, (args.release,)) as other:
        for seed, cluster, name, method in product(range(args.splits), (False, True), args.tables, args.methods):
            task = TASKS[name]
            applies = {"Logistic": task.classes, "Release": args.release}.get(method, True)
            applies = name in CLUSTERED and method in (*OURS, "Detectors") if cluster else applies
            if not applies or (task.set_aside and args.development):
                continue
            key = {"table": name, "seed": seed, "method": method, "cluster": cluster}
            key |= {"development": args.development, "smoke": args.smoke}
            here = partial(measure_split, **key)
            results.get(key, (lambda job=here: other.submit(job).result()) if method == "Release" else here)
            print(f"Done: {name}{', without a cluster' * cluster}, split {seed}, {method}", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, "tables", methods=METHODS, smoke=True)
    parser.add_argument("--tables", nargs="*", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--splits", type=int, default=1, help="samples of the rows, each with its own seed")
    parser.add_argument("--development", action="store_true", help="score on rows that are never test rows")
    parser.add_argument("--release", help="a folder that holds another gpytorch_degp")
    args = parser.parse_args(argv)
    results = start(args)
    run(results, args)
    records = results.select(development=args.development, smoke=args.smoke)
    print(report([record for record in records if record["table"] in args.tables]))


if __name__ == "__main__":
    main()
