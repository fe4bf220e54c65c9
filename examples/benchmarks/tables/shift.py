"""`DEGPRegressor` on rows unlike its training rows: a gap, a tail or a cluster of each table is held out.

    python -m examples.benchmarks.tables.shift --data-dir DATA/uci

uci_data.py gives the layout of the folder. One fit gives three rows: the default estimator, the same with
``remainder=True``, and the same without its prior part, which leaves what the KL alone has done to the members.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product
from statistics import fmean

import numpy as np
from sklearn.cluster import KMeans
from sklearn.preprocessing import StandardScaler

from gpytorch_degp.sklearn import DEGPRegressor

from ..common import Results, benchmark_parser, markdown_table, start, summarize, timed
from .uci_data import LARGE, SMALL, load, split_rows
from .uci_peers import GaussianProcess, NGBoost

KINDS = ("gap", "tail", "cluster", "random")
METHODS = ("DE-GP", "Plain ensemble", "Exact GP", "NGBoost")
WITH_REMAINDER, KL_ALONE = "DE-GP with the remainder", "DE-GP without its prior part"


def held_out(x: np.ndarray, kind: str, seed: int) -> np.ndarray:
    """About a quarter of the rows: the middle or an end along a random column, a k-means cluster, or any."""
    random, count = np.random.default_rng([seed, KINDS.index(kind)]), len(x) // 4
    order = random.permutation(len(x))  # Breaks ties at random.
    if kind == "random":
        return order[:count]
    if kind == "cluster":
        labels = KMeans(4, n_init=1, random_state=seed).fit_predict(StandardScaler().fit_transform(x))
        return np.flatnonzero(labels == np.abs(np.bincount(labels) - count).argmin())
    column = random.choice([c for c in range(x.shape[1]) if len(np.unique(x[:, c])) > 3])
    order = order[x[order, column].argsort(kind="stable")][:: random.choice([1, -1])]
    return order[:count] if kind == "tail" else order[(len(x) - count) // 2 :][:count]


def scores(estimator, x: np.ndarray, y: np.ndarray) -> dict[str, float]:
    lower, upper = estimator.predict_interval(x, 0.9).T
    return {
        "nll": float(-estimator.log_predictive_density(x, y).mean()),
        "coverage": float(100 * ((lower <= y) & (y <= upper)).mean()),
    }


def measure(method: str, rows: tuple[np.ndarray, ...], seed: int, smoke: bool) -> dict[str, dict[str, float]]:
    if method in ("Exact GP", "NGBoost"):
        estimator = (GaussianProcess if method == "Exact GP" else NGBoost)(seed, effort=0.0 if smoke else 1.0)
    else:  # All get a density: an automatic choice could give some splits probabilities of whole numbers.
        options = {"kl_weight": "auto" if method == "DE-GP" else 0.0, "epochs": 1 if smoke else None}
        estimator = DEGPRegressor(distribution="symmetric", remainder=method == "DE-GP", random_state=seed, **options)
    seconds = timed(lambda: estimator.fit(*rows[:2]))[1]
    found = {}
    if method == "DE-GP":
        found[WITH_REMAINDER] = scores(estimator, *rows[2:])
        estimator.model_.variational_strategy.remainder = None
    found[method] = {**scores(estimator, *rows[2:]), "seconds": seconds}
    if method == "DE-GP":
        estimator._predictor.prior_part = None
        found[KL_ALONE] = scores(estimator, *rows[2:])
    return found


def report(runs: dict[tuple, dict[str, dict[str, float]]]) -> Iterator[str]:
    for title, shifted in (("Shifted splits", True), ("Random splits", False)):
        splits = [methods for (_, kind, _), methods in runs.items() if (kind != "random") == shifted]
        if not splits:
            continue
        rows = []
        for method in splits[0]:
            coverages = [split[method]["coverage"] for split in splits]
            gains = [s["Plain ensemble"]["nll"] - s[method]["nll"] for s in splits if "Plain ensemble" in s]
            gain = [summarize(gains, ".3f"), f"{np.median(gains):.3f}" if gains else "–"]
            low = f"{sum(coverage < 75 for coverage in coverages)} of {len(splits)}"
            rows.append([method, *gain, f"{fmean(coverages):.1f}%", f"{min(coverages):.0f}%", low])
        header = [title, "NLL gain over the plain ensemble", "Its median", "90% coverage", "Lowest", "Under 75%"]
        yield markdown_table(header, rows)


def run(results: Results, args) -> dict[tuple, dict[str, dict[str, float]]]:
    runs = {}
    for seed, kind, name in product(range(args.seeds), args.kinds, args.sets):
        x, y, _ = load(args.data_dir, name)
        kept = np.random.default_rng(seed).permutation(len(x))[: args.rows]
        x, y = x[kept], y[kept]
        rows = split_rows(x, y, held_out(x, kind, seed))
        key = {"set": name, "kind": kind, "seed": seed, "rows": args.rows, "smoke": args.smoke}
        runs[name, kind, seed] = found = {}
        for method in args.methods:
            found |= results.get({**key, "method": method}, partial(measure, method, rows, seed, args.smoke))
    return runs


def main(argv: list[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, "shift", data=True, methods=METHODS, seeds=3, smoke=True)
    parser.add_argument("--sets", nargs="+", choices=SMALL + LARGE, default=list(SMALL + LARGE))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--rows", type=int, default=1200, help="the most rows of a table")
    args = parser.parse_args(argv)
    results = start(args)
    print("\n\n".join(report(run(results, args))))


if __name__ == "__main__":
    main()
