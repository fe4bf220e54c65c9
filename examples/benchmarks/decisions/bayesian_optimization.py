"""Bayesian optimisation with DE-GP, an exact GP, a plain ensemble and a Bayesian last layer, beside random search.

    python -m examples.benchmarks.decisions.bayesian_optimization

All surrogates start from the same points. All but the last layer propose batches with `qLogExpectedImprovement`.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np
import torch
from botorch.acquisition.logei import qLogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.test_functions import Ackley, Branin, Hartmann, Levy, SixHumpCamel, SyntheticTestFunction
from gpytorch.mlls import ExactMarginalLogLikelihood

from gpytorch_degp.botorch import DEGPModel, fit_degp_model

from ..common import benchmark_parser, markdown_table, start, summarize, timed
from .last_layer import LastLayer
from .plots import plot_curves


class Cliff(SyntheticTestFunction):
    """A bowl whose lowest point lies on an oblique edge, beyond which the value jumps, as where a process fails."""

    _optimal_value = 0.0

    def __init__(self, dim: int, negate: bool = False) -> None:
        self.dim, self.continuous_inds, self._bounds = dim, list(range(dim)), [(0.0, 1.0)] * dim
        super().__init__(negate=negate)

    def _evaluate_true(self, X: torch.Tensor) -> torch.Tensor:
        offset = X - torch.linspace(0.35, 0.7, self.dim).to(X)
        return offset.square().sum(-1) + (offset.sum(-1) > 0)


@dataclass(frozen=True)
class Problem:
    function: Callable[..., SyntheticTestFunction]
    initial: int
    batch: int
    batches: int


PROBLEMS = {
    "Branin": Problem(Branin, initial=6, batch=2, batches=14),
    "Hartmann-6": Problem(partial(Hartmann, 6), initial=12, batch=4, batches=16),
    # Off centre, so that a model cannot win by liking the middle of the box.
    "Ackley-20": Problem(partial(Ackley, 20, bounds=[(-5.0, 10.0)] * 20), initial=40, batch=5, batches=16),
    "Cliff-5": Problem(partial(Cliff, 5), initial=20, batch=4, batches=12),
}
TUNING_PROBLEMS = {
    "Camel": Problem(SixHumpCamel, initial=6, batch=2, batches=10),
    "Hartmann-3": Problem(partial(Hartmann, 3), initial=6, batch=2, batches=10),
    "Levy-16": Problem(partial(Levy, 16, bounds=[(-5.0, 10.0)] * 16), initial=32, batch=5, batches=10),
    "Cliff-3": Problem(partial(Cliff, 3), initial=12, batch=3, batches=10),
}


def fit_ensemble(X, Y, bounds, previous, **options):
    return fit_degp_model(DEGPModel(X, Y, bounds=bounds), warm_start=previous, **options)


def fit_exact_gp(X, Y, bounds, previous):
    model = SingleTaskGP(X, Y, input_transform=Normalize(X.shape[-1], bounds=bounds))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


METHODS = {
    "DE-GP": fit_ensemble,
    "Plain ensemble": partial(fit_ensemble, kl_weight=0.0),
    "SingleTaskGP": fit_exact_gp,
    "Random search": None,
}
PEERS = {"VBLL": LastLayer}
"""Run only when named with --methods."""


def propose(model, best: torch.Tensor, bounds: torch.Tensor, batch: int) -> torch.Tensor:
    if isinstance(model, LastLayer):
        return model.propose(batch)
    acquisition = qLogExpectedImprovement(model, best, sampler=SobolQMCNormalSampler(torch.Size([128])))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimization failed")  # The best point so far is still returned.
        return optimize_acqf(
            acquisition, bounds, batch, 4, 256, options={"maxiter": 50}, retry_on_optimization_warning=False
        )[0]


def optimise(problem: Problem, fit_surrogate, seed: int) -> list[float]:
    """The simple regret after each evaluation."""
    function = problem.function(negate=True)
    bounds = function.bounds
    torch.manual_seed(seed)

    def uniform(count: int) -> torch.Tensor:
        return torch.lerp(*bounds, torch.rand(count, function.dim, dtype=bounds.dtype))

    X, model = uniform(problem.initial), None
    for _ in range(problem.batches):
        if fit_surrogate is None:
            X = torch.cat([X, uniform(problem.batch)])
            continue
        Y = function(X).unsqueeze(-1)
        model = fit_surrogate(X, Y, bounds, model)
        X = torch.cat([X, propose(model, Y.max(), bounds, problem.batch)])
    return (function.optimal_value - function(X).cummax(0).values).tolist()


def main(argv: list[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, "bayesian_optimization", methods=METHODS | PEERS, seeds=10)
    parser.set_defaults(methods=list(METHODS))
    problems = PROBLEMS | TUNING_PROBLEMS
    parser.add_argument("--problems", nargs="+", choices=problems, default=list(PROBLEMS))
    parser.add_argument("--batches", type=int, help="batches of proposals; by default, each problem's own number")
    args = parser.parse_args(argv)
    results = start(args)

    def run(name: str, method: str, seed: int) -> dict:
        problem = replace(problems[name], batches=args.batches or problems[name].batches)

        def measure() -> dict:
            regret, seconds = timed(lambda: optimise(problem, (METHODS | PEERS)[method], seed))
            print(f"{name}, {method}, seed {seed}: regret {regret[-1]:.3g} in {seconds:.0f} s", flush=True)
            return {"regret": regret, "seconds": seconds}

        budget = [problem.initial, problem.batch, problem.batches]
        return results.get({"problem": name, "method": method, "seed": seed, "budget": budget}, measure)

    runs = {name: {method: [] for method in args.methods} for name in args.problems}
    for seed, name, method in product(range(args.seeds), args.problems, args.methods):
        runs[name][method].append(run(name, method, seed))
    rows = [
        [
            method,
            *(summarize((r["regret"][-1] for r in runs[name][method]), ".4f") for name in runs),
            summarize((r["seconds"] for name in runs for r in runs[name][method]), ".0f"),
        ]
        for method in args.methods
    ]
    print(markdown_table(["Final regret", *runs, "Seconds a run"], rows))
    curves = {p: {m: np.array([r["regret"] for r in runs[p][m]]) for m in args.methods} for p in runs}
    plot_curves(curves, "Evaluations", "Simple regret", args.out / "bayesian-optimization.png", log=True)


if __name__ == "__main__":
    main()
