"""The regressor beside Poisson models, survival models and its own ablations."""

from functools import partial

import numpy as np

from examples.benchmarks.common import benchmark_parser, markdown_table, start, timed
from examples.benchmarks.outcomes import peers
from examples.benchmarks.outcomes.data import TASKS, Rows, load, split
from gpytorch_degp.sklearn import DEGPRegressor

OURS = {"DE-GP": {}, "α = 0": {"kl_weight": 0}}
PEERS = {
    "exposure": {"Poisson GLM": peers.poisson_glm, "Poisson boosting": peers.poisson_boosting},
    "censoring": {
        name: partial(peers.accelerated_failure_time, name) for name in ("Weibull", "LogNormal", "LogLogistic")
    },
    "shape": {},
}
LOSSES = {"exposure": "Poisson deviance", "censoring": "Negative log likelihood", "shape": "CRPS"}
_LEVELS = np.linspace(0.05, 0.95, 10)


def ours(kind: str, training: Rows, test: Rows, **options) -> dict:
    model, seconds = timed(lambda: DEGPRegressor(**options).fit(training.x, training.y, **training.about))
    found = {"seconds": seconds, "family": model.distribution_}
    if kind == "exposure":
        return found | {"losses": peers.deviance(test.y, model.predict(test.x, **test.about)).tolist()}
    if kind == "censoring":
        return found | {"losses": (-model.log_predictive_density(test.x, test.y, **test.about)).tolist()}
    found |= _shape(model, training, test)
    likelihood = model.likelihood_
    likelihood.families = [family._replace(stretch=1.0, max_log_variance=np.inf) for family in likelihood.families]
    return found | {"free tail": _shape(model, training, test) | {"losses": None}}


def _shape(model: DEGPRegressor, training: Rows, test: Rows) -> dict:
    errors = test.y[:, None] - model.predict_quantiles(test.x, _LEVELS)
    squares = [np.mean((mean - test.y) ** 2) for mean in (model.predict(test.x), training.y.mean())]
    return {
        "losses": (2 * np.maximum(_LEVELS * errors, (_LEVELS - 1) * errors).mean(1)).tolist(),
        "rmse": float(np.sqrt(squares[0] / squares[1])),
        "bias": float(model.predict(training.x).mean() / training.y.mean() - 1),
    }


def theirs(peer, training: Rows, test: Rows) -> dict:
    losses, seconds = timed(lambda: peer(training, test))
    return {"losses": losses.tolist(), "seconds": seconds}


def report(kind: str, found: dict[str, dict[str, list[dict]]]) -> str:
    """The last columns are the paired difference from the best peer, or what the mean does (with a free tail)."""
    rows = []
    for table, runs in found.items():
        losses = {name: np.concatenate([run["losses"] for run in own]) for name, own in runs.items()}
        families = ", ".join(sorted({run["family"] for run in runs["DE-GP"]}))
        row = [table + " †" * TASKS[table].set_aside, families, *(f"{own.mean():.4g}" for own in losses.values())]
        if PEERS[kind]:
            gaps = losses["DE-GP"] - min((losses[name] for name in PEERS[kind]), key=np.mean)
            error = gaps.std() / np.sqrt(len(runs["DE-GP"][0]["losses"]))
            rows.append([*row, f"{gaps.mean():+.3f} ± {error:.3f}"])
        else:
            own, free = runs["DE-GP"], [run["free tail"] for run in runs["DE-GP"]]
            rmse, bias = ([np.mean([run[name] for run in each]) for each in (own, free)] for name in ("rmse", "bias"))
            rows.append([*row, "{:.2f} ({:.2f})".format(*rmse), "{:+.1%} ({:+.1%})".format(*bias)])
    last = ["Above the best peer"] if PEERS[kind] else ["RMSE over a constant's", "Error of the training rows' mean"]
    return markdown_table([LOSSES[kind], "Family", *OURS, *PEERS[kind], *last], rows)


def main() -> None:
    parser = benchmark_parser(__doc__, "outcomes", seeds=1, smoke=True)
    parser.add_argument("--tables", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--development", action="store_true", help="touch no test row, and no table that is set aside")
    arguments = parser.parse_args()
    results, found = start(arguments), {kind: {} for kind in PEERS}
    brief = {"epochs": 1, "calibrate": False} if arguments.smoke else {}
    for table in arguments.tables:
        if (task := TASKS[table]).set_aside and arguments.development:
            continue
        rows, runs = load(task), found[task.kind].setdefault(table, {})
        for seed in range(arguments.seeds):
            sides = split(rows, seed, development=arguments.development)
            key = {"table": table, "seed": seed, "development": arguments.development, "smoke": arguments.smoke}
            methods = {n: partial(ours, task.kind, **o, **brief, random_state=seed) for n, o in OURS.items()}
            for name, method in (methods | {n: partial(theirs, peer) for n, peer in PEERS[task.kind].items()}).items():
                runs.setdefault(name, []).append(results.get(key | {"method": name}, partial(method, *sides)))
    print("\n\n".join(report(kind, tables) for kind, tables in found.items() if tables))


if __name__ == "__main__":
    main()
