"""The estimators with nothing set on raw real tables, beside boosters, logistic regression and the plain ensemble.

    python -m examples.benchmarks.tables.real

It resumes where it stopped. With --development it leaves out the tables set aside, and touches no test row.
"""

import argparse
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from gpytorch_degp.sklearn import DEGPClassifier, DEGPRegressor

from ..common import Results, benchmark_parser, markdown_table, mean_and_error, start, timed
from .real_data import NUM_SPLITS, TASKS, Split, load, split
from .real_peers import LEVELS, CatBoost, HistogramBoosting, Logistic, crps

METHODS = ("DE-GP", "Plain ensemble", "CatBoost", "Histogram boosting", "Logistic")


def build(method: str, classes: bool, seed: int, smoke: bool) -> Any:
    if method == "Logistic":
        return Logistic()
    if method in ("CatBoost", "Histogram boosting"):
        return (CatBoost if method == "CatBoost" else HistogramBoosting)(seed, classes, 3 if smoke else 1500)
    options = {"kl_weight": "auto" if method == "DE-GP" else 0.0, "epochs": 1 if smoke else None}
    return (DEGPClassifier if classes else DEGPRegressor)(random_state=seed, **options)


def score(estimator: Any, rows: Split, classes: bool) -> dict[str, Any]:
    _, seconds = timed(lambda: estimator.fit(rows.x, rows.y, **rows.options))
    y = rows.y_test
    if classes:
        chances = estimator.predict_proba(rows.x_test)[np.arange(len(y)), np.searchsorted(np.unique(rows.y), y)]
        losses = -np.log(chances)
        return {"loss": losses.mean(), "row_losses": losses.round(4).tolist(), "seconds": seconds}
    quantiles = estimator.predict_quantiles(rows.x_test, LEVELS)
    coverage = 100 * np.mean((quantiles[:, 0] <= y) & (y <= quantiles[:, -1]))
    scores = {"loss": crps(quantiles, y), "coverage": coverage, "seconds": seconds}
    if isinstance(estimator, DEGPRegressor):
        errors = estimator.predict(rows.x_test) - y
        scores |= {"family": estimator.distribution_, "bias": errors.mean(), "rmse": np.sqrt(np.mean(errors**2))}
        scores |= {"target": y.mean(), "target_error": y.std() / np.sqrt(len(y))}
    return scores


def measure(name: str, index: int, method: str, args: argparse.Namespace) -> dict[str, Any]:
    task = TASKS[name]
    rows = split(task, load(task), index, development=args.development)
    return score(build(method, task.classes, index, args.smoke), rows, task.classes)


def run(results: Results, args: argparse.Namespace) -> None:
    for index, name, method in product(range(args.splits), args.tables, args.methods):
        if (TASKS[name].set_aside and args.development) or (method == "Logistic" and not TASKS[name].classes):
            continue
        key = {"table": name, "split": index, "method": method, "development": args.development, "smoke": args.smoke}
        values = results.get(key, partial(measure, name, index, method, args))
        print(f"{name} {index} {method}: {values['loss']:.5g} in {values['seconds']:.0f} s", flush=True)


def report(results: Results, args: argparse.Namespace) -> str:
    """A table's figures are means over the splits that all of its methods have finished."""
    losses, details, classes, seconds = [], [], [], []
    for name, task in TASKS.items():
        where = {"table": name, "development": args.development, "smoke": args.smoke}
        found = {m: {r["split"]: r for r in results.select(method=m, **where)} for m in METHODS[: 4 + task.classes]}
        if not (splits := sorted(set.intersection(*map(set, found.values())))):
            continue
        runs = {method: [by_split[index] for index in splits] for method, by_split in found.items()}
        label, loss = name + " †" * task.set_aside, {method: _mean(own, "loss") for method, own in runs.items()}
        cells, ours = [label, len(splits), *map(_digits, loss.values())], runs["DE-GP"]
        seconds.append([label, *(f"{_mean(runs[method], 'seconds'):.0f}" for method in METHODS[:4])])
        if task.classes:
            mine, theirs = (np.concatenate([r["row_losses"] for r in runs[m]]) for m in ("DE-GP", "Logistic"))
            above = "{:+.4f} ± {:.4f}".format(*mean_and_error((mine - theirs).tolist()))
            classes.append([*cells, f"{loss['DE-GP'] / loss['CatBoost'] - 1:+.1%}", above])
            continue
        losses.append([*cells, f"{loss['DE-GP'] / min(loss[method] for method in METHODS[2:4]) - 1:+.1%}"])
        families, bias = ", ".join(sorted({r["family"] for r in ours})), _mean(ours, "bias")
        # Splits by time or by category test on the same rows each time, so their errors do not average out.
        error = _mean(ours, "target_error") / np.sqrt(1 if task.times or task.unseen else len(splits))
        off = f"{bias / _mean(ours, 'target'):+.1%} ± {error / _mean(ours, 'target'):.1%}"
        coverages = [f"{_mean(own, 'coverage'):.1f}" for own in runs.values()]
        details.append([label, families, off, _digits(_mean(ours, "rmse")), *coverages])
    covered = [f"Coverage, {method}" for method in METHODS[:4]]
    tables = [
        markdown_table(["CRPS", "Splits", *METHODS[:4], "Above the better booster"], losses),
        markdown_table(["Table", "Family", "Error of the mean", "RMSE", *covered], details),
        markdown_table(["Log loss", "Splits", *METHODS, "Above CatBoost", "Above logistic"], classes),
        markdown_table(["Fit (s)", *METHODS[:4]], seconds),
    ]
    return "\n\n".join(tables)


def _mean(records: list[dict[str, Any]], field: str) -> float:
    return float(np.mean([record[field] for record in records]))


def _digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:#.4g}"


def main(argv: list[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, "tables", methods=METHODS, smoke=True)
    parser.add_argument("--tables", nargs="*", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--splits", type=int, choices=range(1, NUM_SPLITS + 1), default=NUM_SPLITS)
    parser.add_argument("--development", action="store_true", help="score on rows that are never test rows")
    args = parser.parse_args(argv)
    results = start(args)
    run(results, args)
    print(report(results, args))


if __name__ == "__main__":
    main()
