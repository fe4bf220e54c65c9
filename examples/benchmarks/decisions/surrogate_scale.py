"""The time to fit a surrogate and propose a batch, from 500 to 50,000 observations.

    python -m examples.benchmarks.decisions.surrogate_scale

The observations are uniform points of Hartmann-6 with noise. Held-out error is reported too, as a fit is only
fast if it is also good.
"""

import math
from functools import partial
from itertools import product

import torch
from botorch.models import SingleTaskGP, SingleTaskVariationalGP
from botorch.models.transforms import Standardize
from botorch.test_functions import Hartmann
from gpytorch.mlls import VariationalELBO

from ..common import benchmark_parser, markdown_table, start, summarize, timed
from .bayesian_optimization import fit_ensemble, fit_exact_gp, propose
from .inducing import InducingSurrogate

NOISE = 0.1
SUBSET_ROWS = 300
EXACT_LIMIT = 10_000
"""The most rows for an exact GP. At 50,000, one copy of its kernel matrix takes 20 GB."""


def fit_degp(X, Y, bounds, steps):
    return fit_ensemble(X, Y, bounds, None, steps=steps)


def fit_exact(X, Y, bounds, steps):
    return fit_exact_gp(X, Y, bounds, None)


def fit_exact_on_subset(X, Y, bounds, steps):
    """Conditions on all rows, with hyperparameters from as few as DE-GP's prior uses."""
    small = fit_exact_gp(X[:SUBSET_ROWS], Y[:SUBSET_ROWS], bounds, None)
    model = SingleTaskGP(X, Y, likelihood=small.likelihood, covar_module=small.covar_module)
    model.mean_module = small.mean_module
    return model.eval()


def fit_variational(X, Y, bounds, steps, inducing_points=128, batch_size=256, lr=0.03):
    """Minibatch Adam, sized to take about as long as DE-GP. `fit_gpytorch_mll` would use all rows in each step."""
    standardize = Standardize(1)
    targets = standardize(Y)[0]
    model = SingleTaskVariationalGP(X[:2000], targets[:2000], inducing_points=min(inducing_points, len(X)))
    mll = VariationalELBO(model.likelihood, model.model, num_data=len(X))
    optimizer = torch.optim.Adam(model.parameters(), lr=lr, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for rows in torch.randint(len(X), (steps, batch_size)):
        optimizer.zero_grad()
        mll(model.model(X[rows]), targets[rows, 0]).neg().backward()
        optimizer.step()
        schedule.step()
    model.outcome_transform = standardize
    return model.eval()


METHODS = {
    "DE-GP": fit_degp,
    "DE-GP with inducing points": InducingSurrogate,
    "SingleTaskVariationalGP": fit_variational,
    "SingleTaskGP, fitted on 300 rows": fit_exact_on_subset,
    "SingleTaskGP": fit_exact,
}
ABLATIONS = ("DE-GP with inducing points",)
"""Run only when named with --methods."""
COLUMNS = {
    "Fit (s)": ".1f",
    "Propose (s)": ".2f",
    "RMSE": ".3f",
    "NLL": ".2f",
    "Peak covered": ".0%",
    "Regret": ".2f",
}


def default_steps(rows: int) -> int:
    """As many as `fit_degp_model` takes by default."""
    return round(600 * min(math.sqrt(max(1, rows / 1000)), 4))


def measure(fit_surrogate, rows: int, steps: int, seed: int) -> dict[str, float]:
    function = Hartmann(6, negate=True)
    torch.manual_seed(seed)
    test_X, X = (torch.rand(count, 6, dtype=torch.float64) for count in (1000, rows))
    test_Y, Y = (function(x)[:, None] + NOISE * torch.randn(len(x), 1) for x in (test_X, X))
    model, fit_seconds = timed(lambda: fit_surrogate(X, Y, function.bounds, steps))
    # The best observation is mostly luck at these sizes, so the incumbent is the best of the means at the top ten.
    top = X[Y[:, 0].topk(10).indices]
    batch, propose_seconds = timed(lambda: propose(model, model.posterior(top).mean.max().detach(), function.bounds, 4))
    with torch.no_grad():
        posterior = model.posterior(test_X, observation_noise=True)
        predictive = torch.distributions.Normal(posterior.mean, posterior.variance.sqrt())
        peak = torch.rand(40_000, 6, dtype=torch.float64)
        values, best = function(peak).topk(200)
        bands = model.posterior(peak[best])
        covered = ((bands.mean[:, 0] - values).abs() < 1.96 * bands.variance[:, 0].sqrt()).double().mean().item()
    rmse = (predictive.mean[:, 0] - function(test_X)).square().mean().sqrt().item()
    regret = function.optimal_value - function(batch).max().item()
    figures = fit_seconds, propose_seconds, rmse, -predictive.log_prob(test_Y).mean().item(), covered, regret
    return dict(zip(COLUMNS, figures, strict=True))


def main(argv: list[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, "surrogate_scale", methods=METHODS, seeds=5)
    parser.set_defaults(methods=[method for method in METHODS if method not in ABLATIONS])
    parser.add_argument("--rows", type=int, nargs="+", default=[500, 5000, 50_000])
    parser.add_argument("--slow-seeds", type=int, default=1, help="for SingleTaskGP's own fit above 1,000 rows")
    parser.add_argument("--steps", type=int, help="for the minibatch methods; by default 600 to 2,400")
    args = parser.parse_args(argv)
    results = start(args)
    for method in args.methods:  # A first call pays for imports.
        measure(METHODS[method], 20, 1, 0)

    runs = {(rows, method): [] for rows in args.rows for method in args.methods}
    for seed, (rows, method) in product(range(args.seeds), runs):
        too_large = method.startswith("SingleTaskGP") and rows > EXACT_LIMIT
        if too_large or (method == "SingleTaskGP" and rows > 1000 and seed >= args.slow_seeds):
            continue
        key = {"rows": rows, "steps": args.steps or default_steps(rows), "seed": seed}
        record = results.get({"method": method, **key}, partial(measure, METHODS[method], **key))
        print(f"{rows} rows, {method}, seed {seed}: fitted in {record['Fit (s)']:.1f} s", flush=True)
        runs[rows, method].append(record)
    table = [
        [f"{rows:,}", method, len(records), *(summarize((r[c] for r in records), spec) for c, spec in COLUMNS.items())]
        for (rows, method), records in runs.items()
    ]
    print(markdown_table(["Rows", "Surrogate", "Seeds", *COLUMNS], table))


if __name__ == "__main__":
    main()
