"""The time and memory of `DEGPRegressor.fit`, by the number of rows, targets and categories.

    python -m examples.benchmarks.tables.cost

With --other DIR it also times the default fit of another copy of the package, such as an earlier release.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import make_friedman1

from ..common import added_memory, benchmark_parser, markdown_table, start, timed, use_one_core

ONE_PASS = {"epochs": 1, "kl_weight": 0.01, "distribution": "symmetric"}
CASES: dict[str, dict[str, Any]] = {
    "default, 1,000 rows": {"rows": 1000},
    "100,000 rows": {"rows": 100_000, **ONE_PASS},
    "1,000,000 rows": {"rows": 1_000_000, **ONE_PASS},
    "4 targets": {"rows": 10_000, "targets": 4, **ONE_PASS},
    "32 targets": {"rows": 10_000, "targets": 32, **ONE_PASS},
    "500 categories": {"rows": 20_000, "levels": 500, **ONE_PASS},
    "5,000 categories": {"rows": 20_000, "levels": 5000, **ONE_PASS},
}


def measure(package: str | None, rows: int, targets: int = 1, levels: int = 0, **options: Any) -> dict[str, float]:
    """Runs in a process of its own, so that memory freed by earlier fits hides nothing."""
    sys.path[:0] = [package] if package else []
    from gpytorch_degp.sklearn import DEGPRegressor

    use_one_core()
    x, y = make_friedman1(rows, noise=1.0, random_state=0)
    generator = np.random.default_rng(0)
    if targets > 1:
        y = y[:, None] + generator.normal(size=(rows, targets))
    if levels:
        x = pd.DataFrame(x).add_prefix("x").assign(shop=[f"shop{i}" for i in generator.integers(levels, size=rows)])
    DEGPRegressor(epochs=1).fit(*make_friedman1(50, random_state=0))  # What is loaded on first use is not counted.
    (_, seconds), memory = added_memory(lambda: timed(lambda: DEGPRegressor(random_state=0, **options).fit(x, y)))
    return {"seconds": seconds, "megabytes": memory / 1e6}


def in_a_new_process(package: str | None, case: dict[str, Any]) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, package, **case).result()


def main(argv: list[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, "table_cost")
    parser.add_argument("--other", help="a folder that holds another gpytorch_degp")
    parser.add_argument("--cases", nargs="*", choices=list(CASES), default=list(CASES))
    args = parser.parse_args(argv)
    results, rows = start(args), []
    runs = [(next(iter(CASES)), args.other)] * bool(args.other) + [(name, None) for name in args.cases]
    for name, package in runs:
        found = results.get({"case": name, "package": package}, partial(in_a_new_process, package, CASES[name]))
        rows.append([name + ", other copy" * bool(package), f"{found['seconds']:.1f}", f"{found['megabytes']:.0f}"])
    print(markdown_table(["Fit", "Seconds", "Added MB"], rows))


if __name__ == "__main__":
    main()
