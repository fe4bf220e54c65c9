"""The time and memory of the estimators, by the number of rows, targets, categories and classes.

python -m examples.benchmarks.tables.cost
"""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import make_friedman1

from gpytorch_degp.sklearn import DEGPClassifier, DEGPRegressor

from ..common import added_memory, benchmark_parser, markdown_table, start, timed, use_one_core

ONE_PASS = {"epochs": 1, "kl_weight": 0.01, "distribution": "symmetric"}
CASES: dict[str, dict[str, Any]] = {
    "100,000 rows": {"rows": 100_000, **ONE_PASS},
    "1,000,000 rows": {"rows": 1_000_000, **ONE_PASS},
    "4 targets": {"rows": 10_000, "targets": 4, **ONE_PASS},
    "32 targets": {"rows": 10_000, "targets": 32, **ONE_PASS},
    "500 categories": {"rows": 20_000, "levels": 500, **ONE_PASS},
    "5,000 categories": {"rows": 20_000, "levels": 5000, **ONE_PASS},
}


def measure(rows: int, targets: int = 1, levels: int = 0, **options: Any) -> dict[str, float]:
    """Runs in a process of its own, so that memory freed by earlier fits hides nothing."""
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


def measure_predictions() -> dict[str, float]:
    use_one_core()
    generator, quick = np.random.default_rng(0), {"epochs": 1, "kl_weight": 0.1, "calibrate": False, "random_state": 0}
    x = generator.normal(size=(1000, 4))
    classifier = DEGPClassifier(**quick).fit(x, np.arange(1000) % 150)
    found = {"megabytes": added_memory(lambda: classifier.predict_proba(x[:256]))[1] / 1e6}
    y = generator.poisson(np.exp(5 + 0.5 * x[:, 0]))
    for name in ("count", "symmetric"):
        regressor = DEGPRegressor(distribution=name, **quick | {"epochs": 20}).fit(x[:300], y[:300])
        found[name] = timed(partial(regressor.predict_quantiles, x, np.linspace(0.1, 0.9, 9)))[1]
    return found


def in_a_new_process(function: Callable[..., dict[str, float]], **case: Any) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, **case).result()


def main(argv: list[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, "table_cost")
    parser.add_argument("--cases", nargs="*", choices=list(CASES), default=list(CASES))
    args = parser.parse_args(argv)
    results, rows = start(args), []
    for name in args.cases:
        found = results.get({"case": name}, partial(in_a_new_process, measure, **CASES[name]))
        rows.append([name, f"{found['seconds']:.1f}", f"{found['megabytes']:.0f}"])
    print(markdown_table(["Fit", "Seconds", "Added MB"], rows))
    found = results.get({"case": "predictions"}, partial(in_a_new_process, measure_predictions))
    print(f"\nProbabilities of 150 classes for 256 rows add {found['megabytes']:.0f} MB.")
    print(f"Quantiles of counts take {found['count'] / found['symmetric']:.1f} times as long as a real target's.")


if __name__ == "__main__":
    main()
