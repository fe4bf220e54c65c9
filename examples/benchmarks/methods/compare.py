"""Every method on the paper's two toy problems and on three UCI sets, in one table.

    python -m examples.benchmarks.methods.compare --data-dir DIR

It resumes where it stopped. folds.py describes how the UCI sets are split and each method is tuned.
"""

import warnings
from dataclasses import asdict, replace
from statistics import fmean

import torch

import gpytorch_degp as degp

from ..common import Results, benchmark_parser, markdown_table, start, summarize, timed
from ..tables.uci_data import LARGE, SMALL, load
from ..toys import Toy, cubic, sinusoid
from .folds import NUM_FOLDS, cross_validate
from .setups import METHODS, Setup, diagnostics, train

TOY_SETUP = Setup(hidden=(64, 64), members=50, epochs=500, lr=0.01, learn_prior=False, chain=(40, 80, 7))
UCI_SETUP = Setup(
    hidden=(50,), members=10, epochs=500, max_steps=500, lr=0.03, batch_size=128, bias_variance=0.5, chain=(25, 50, 6)
)
SMOKE = {"hidden": (4,), "members": 2, "epochs": 1, "max_steps": 1, "chain": (10, 4, 1)}


def distance(prediction: degp.RegressionPrediction, mean: torch.Tensor, stddev: torch.Tensor) -> float:
    """The 2-Wasserstein distance between normals with each row's moments of f, over ``stddev``, averaged over rows."""
    return (torch.hypot(prediction.mean - mean, prediction.epistemic_variance.sqrt() - stddev) / stddev).mean().item()


def warm_up(method: str, toy: Toy) -> None:
    """A first fit spends seconds on imports, which are no part of a method's time."""
    with warnings.catch_warnings(action="ignore"):
        train(method, replace(TOY_SETUP, **SMOKE), toy.x, toy.y)


def score_toy(results: Results, method: str, setup: Setup, toy: Toy) -> dict[str, float]:
    setup = replace(setup, limit=toy.limit)

    def measure() -> dict[str, float]:
        warm_up(method, toy)
        (model, likelihood), seconds = timed(lambda: train(method, setup, toy.x, toy.y, toy.likelihood()))
        prediction = degp.predict(model, likelihood, toy.grid())
        exact = toy.exact_posterior(setup.kernel(), toy.grid())
        return {"distance": distance(prediction, *exact), "seconds": seconds, **diagnostics(model)}

    return results.get({"toy": toy.name, "method": method, "setup": asdict(setup)}, measure)


def main(argv: list[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, "methods", data=True, methods=METHODS, smoke=True)
    parser.add_argument("--sets", nargs="*", choices=(*SMALL, *LARGE), default=("boston", "concrete", "yacht"))
    parser.add_argument("--folds", type=int, choices=range(1, NUM_FOLDS + 1), default=NUM_FOLDS)
    args = parser.parse_args(argv)
    results, toys = start(args), (cubic(), sinusoid())
    tables = {name: load(args.data_dir, name)[:2] for name in args.sets}
    toy_setup, uci_setup = (replace(setup, **SMOKE) if args.smoke else setup for setup in (TOY_SETUP, UCI_SETUP))

    rows, chains = [], []
    for method in args.methods:
        on_toys = {toy.name: [score_toy(results, method, toy_setup, toy)] for toy in toys}
        on_sets = {
            name: cross_validate(results, method, uci_setup, name, *table, args.folds)[1]
            for name, table in tables.items()
        }
        cells = [f"{run['distance']:.2f}" for (run,) in on_toys.values()]
        for runs in on_sets.values():
            cells.append(f"{summarize(run['nll'] for run in runs)} / {fmean(run['rmse'] for run in runs):.2f}")
        seconds = [run["seconds"] for runs in on_sets.values() for run in runs]
        rows.append([method, *cells, f"{fmean(seconds):.1f}" if seconds else "–"])
        if method == "HMC":
            chains = [f"{name} {max(run['r_hat'] for run in runs):.2f}" for name, runs in (on_toys | on_sets).items()]
    print(markdown_table(["Method", *(toy.name for toy in toys), *tables, "Fit (s)"], rows))
    print("\nToys: distance from the exact NN-GP posterior. Sets: test NLL ± standard error / RMSE.")
    if chains:
        print(f"HMC's largest R̂: {', '.join(chains)}.")


if __name__ == "__main__":
    main()
