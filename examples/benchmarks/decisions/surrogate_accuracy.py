"""How well surrogates fit known functions, and whether their 95% bands hold, also after 100 more observations.

    python -m examples.benchmarks.decisions.surrogate_accuracy

Inputs are uniform in the unit cube. Errors and noise are in units of the function's standard deviation.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from statistics import fmean

import torch
from botorch.test_functions import Branin, Hartmann
from torch import Tensor

from gpytorch_degp.botorch import DEGPModel, fit_degp_model

from ..common import benchmark_parser, markdown_table, start, timed
from .bayesian_optimization import fit_exact_gp

MORE_ROWS, TEST_ROWS = 100, 1000


@dataclass(frozen=True)
class Problem:
    function: Callable[[Tensor], Tensor]
    dim: int
    rows: int
    noise: float = 0.0


def branin(x: Tensor) -> Tensor:
    function = Branin()
    return function(torch.lerp(*function.bounds, x))


def wave(x: Tensor) -> Tensor:
    return (1 + 2.5 * x[:, 0]) * (50 * x[:, 0]).cos()


def step(x: Tensor) -> Tensor:
    return (x.mean(-1) > 0.5) + 0.5 * x[:, 0]


def doppler(x: Tensor) -> Tensor:
    return (x[:, 0] * (1 - x[:, 0])).sqrt() * (2.1 * torch.pi / (x[:, 0] + 0.25)).sin()


def peak(x: Tensor) -> Tensor:
    """Flat but for one corner (Gramacy and Lee's exponential)."""
    x = 8 * x - 2
    return x[:, 0] * (-x.square().sum(-1)).exp()


PROBLEMS = {
    "Branin": Problem(branin, 2, 20),
    "Branin, more rows": Problem(branin, 2, 40),
    "Hartmann-6": Problem(Hartmann(6), 6, 30),
    "Hartmann-6, noisy": Problem(Hartmann(6), 6, 500, 0.2),
    "Wave": Problem(wave, 1, 80),
    "Step": Problem(step, 2, 100),
    "Step, noisy": Problem(step, 4, 300, 0.1),
    "Doppler, noisy": Problem(doppler, 1, 150, 0.1),
    "Peak": Problem(peak, 2, 100),
}
TUNING_PROBLEMS = {
    "Hartmann-3": Problem(Hartmann(3), 3, 30),
    "Sine, noisy": Problem(lambda x: (6 * x).sin().sum(-1), 2, 60, 0.3),
    "Disc": Problem(lambda x: ((x - 0.4).norm(dim=-1) < 0.35).to(x), 2, 120),
    "Ledge": Problem(lambda x: (x[:, 0] - x[:, 1] > 0.1) + x[:, 2].square(), 3, 80, 0.05),
    "Chirp": Problem(lambda x: (25 * x[:, 0] ** 3).sin(), 1, 60, 0.05),
}


def fit_degp(X, Y, bounds, steps, remainder=True, kl_weight=1.0):
    return fit_degp_model(DEGPModel(X, Y, bounds=bounds, remainder=remainder), steps=steps, kl_weight=kl_weight)


METHODS = {
    "DE-GP": fit_degp,
    "α → 0": partial(fit_degp, kl_weight=1e-9),  # At exactly 0 the exact GP would go too.
    "Members untrained": lambda X, Y, bounds, steps: fit_degp(X, Y, bounds, 1),  # Little but its exact GP is left.
    "Members alone": partial(fit_degp, remainder=False),
    "SingleTaskGP": lambda X, Y, bounds, steps: fit_exact_gp(X, Y, bounds, None),
}
ABLATIONS = ("α → 0", "Members untrained")
"""Run only when named with --methods."""


def measure(problem: Problem, fit_surrogate, seed: int, steps: int | None) -> dict[str, float]:
    torch.manual_seed(seed)
    test_X, X, more_X = torch.rand(TEST_ROWS + problem.rows + MORE_ROWS, problem.dim, dtype=torch.float64).split(
        [TEST_ROWS, problem.rows, MORE_ROWS]
    )
    truth = problem.function(test_X).unsqueeze(-1)
    Y, more_Y = (
        problem.function(x)[:, None] + problem.noise * truth.std() * torch.randn(len(x), 1) for x in (X, more_X)
    )
    bounds = torch.tensor([[0.0], [1.0]]).to(X).expand(2, problem.dim)
    model, seconds = timed(lambda: fit_surrogate(X, Y, bounds, steps))

    @torch.no_grad()
    def scores(model) -> tuple[float, float]:
        posterior = model.posterior(test_X)
        error = posterior.mean - truth
        covered = error.abs() <= 1.96 * posterior.variance.sqrt()
        return (error.square().mean().sqrt() / truth.std()).item(), covered.double().mean().item()

    values = *scores(model), *scores(model.condition_on_observations(more_X, more_Y)), seconds
    return dict(zip(("RMSE", "Covered", "RMSE after", "Covered after", "Fit (s)"), values, strict=True))


def main(argv: list[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, "surrogate_accuracy", methods=METHODS, seeds=3, smoke=True)
    parser.set_defaults(methods=[method for method in METHODS if method not in ABLATIONS])
    problems = PROBLEMS | TUNING_PROBLEMS
    parser.add_argument("--problems", nargs="+", choices=problems, default=list(PROBLEMS))
    args = parser.parse_args(argv)
    results, steps = start(args), 2 if args.smoke else None
    for method in args.methods:  # The first fit pays for imports.
        measure(PROBLEMS["Branin"], METHODS[method], 0, 2)
    runs = {key: [] for key in product(args.problems, args.methods)}
    for seed, (name, method) in product(range(args.seeds), runs):
        key = {"problem": name, "method": method, "seed": seed, "steps": steps}
        runs[name, method].append(results.get(key, partial(measure, problems[name], METHODS[method], seed, steps)))
    columns = {"RMSE": ".3f", "Covered": ".0%", "RMSE after": ".3f", "Covered after": ".0%", "Fit (s)": ".2f"}
    rows = [
        [name, problems[name].dim, problems[name].rows, method]
        + [f"{fmean(record[column] for record in records):{spec}}" for column, spec in columns.items()]
        for (name, method), records in runs.items()
    ]
    print(markdown_table(["Function", "Inputs", "Rows", "Surrogate", *columns], rows))


if __name__ == "__main__":
    main()
