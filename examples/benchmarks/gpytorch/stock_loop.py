"""DE-GP beside SVGP and the exact GP, each in the loop of a GPyTorch tutorial: Adam on all rows, with a trained kernel.

python -m examples.benchmarks.gpytorch.stock_loop
"""

from collections.abc import Callable
from functools import partial
from itertools import product

import gpytorch
import torch
from gpytorch import variational
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

import gpytorch_degp as degp

from ..common import benchmark_parser, markdown_table, start, summarize, timed
from .default_fit import EXACT, prior
from .problems import PROBLEMS, Sample

METHODS = (EXACT, "SVGP", "DE-GP")
INDUCING_POINTS = 64
FLAT = 10.0
"""A lengthscale of over this many standard deviations leaves a column almost linear, and is barely determined."""


class Prior:
    def add_prior(self, x: Tensor) -> None:
        self.mean_module, self.covar_module = prior(x)

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


class Exact(Prior, gpytorch.models.ExactGP):
    def __init__(self, x: Tensor, y: Tensor, likelihood: gpytorch.likelihoods.Likelihood) -> None:
        super().__init__(x, y, likelihood)
        self.add_prior(x)


class Variational(Prior, gpytorch.models.ApproximateGP):
    def __init__(self, x: Tensor, strategy: Callable[..., variational._VariationalStrategy]) -> None:
        super().__init__(strategy(self, x))
        self.add_prior(x)


def inducing_points(model: Variational, x: Tensor) -> variational.VariationalStrategy:
    points = x[:INDUCING_POINTS]
    return variational.VariationalStrategy(model, points, variational.CholeskyVariationalDistribution(len(points)))


def members(model: Variational, x: Tensor) -> degp.EnsembleVariationalStrategy:
    return degp.EnsembleVariationalStrategy(model, degp.FourierEnsemble(x))


def train(method: str, x: Tensor, y: Tensor, steps: int, lr: float, smoke: bool) -> gpytorch.models.GP:
    likelihood = gpytorch.likelihoods.GaussianLikelihood()
    if method == EXACT:
        model = Exact(x, y, likelihood).to(x.dtype)
        mll = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)
    else:
        model = Variational(x, inducing_points if method == "SVGP" else members)
        mll = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=len(y))
    optimizer = torch.optim.Adam(mll.parameters(), lr)
    for _ in range(2 if smoke else steps):
        optimizer.zero_grad()
        (-mll(model(x), y)).backward()
        optimizer.step()
    return model.eval()


def measure(method: str, sample: Sample, seed: int, **training: float) -> dict[str, object]:
    x, y, test_x, test_f = sample
    if method in (EXACT, "SVGP"):  # Adam's steps would throw inducing points out of a small box.
        x, test_x = ((part - x.mean(0)) / x.std(0) for part in (x, test_x))
    torch.manual_seed(seed)
    model, seconds = timed(lambda: train(method, x, y, **training))
    with torch.no_grad():
        q = model(test_x)
        return {
            "rmse": (q.mean - test_f).square().mean().sqrt().item(),
            "coverage": ((q.mean - test_f).abs() < 1.96 * q.stddev).float().mean().item(),
            "width": q.stddev.mean().item(),
            "lengthscales": (model.covar_module.base_kernel.lengthscale[0] / x.std(0)).tolist(),
            "seconds": seconds,
        }


def lengthscale_factor(ours: list[float], exact: list[float]) -> float:
    """The largest ratio, either way, between a column's two lengthscales. Each counts as at most `FLAT`."""
    logs = torch.tensor([ours, exact]).clamp_max(FLAT).log()
    return (logs[0] - logs[1]).abs().max().exp().item()


def main(argv: list[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, "stock_loop", methods=METHODS, seeds=3, smoke=True)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--lr", type=float, default=0.1)
    args = parser.parse_args(argv)
    results, training = start(args), {"steps": args.steps, "lr": args.lr, "smoke": args.smoke}

    def run(name: str, method: str, seed: int) -> dict:
        job = partial(measure, method, PROBLEMS[name].sample(seed), seed, **training)
        return results.get({"problem": name, "method": method, "seed": seed, **training}, job)

    rows = []
    for name, method in product(args.problems, args.methods):
        pairs = [(run(name, method, seed), run(name, EXACT, seed)) for seed in range(args.seeds)]
        rows.append(
            [
                name,
                method,
                summarize((ours["rmse"] for ours, _ in pairs), ".3f"),
                f"{sum(ours['rmse'] for ours, _ in pairs) / sum(exact['rmse'] for _, exact in pairs):.2f}",
                summarize((100 * ours["coverage"] for ours, _ in pairs), ".0f"),
                f"{sum(ours['width'] for ours, _ in pairs) / sum(exact['width'] for _, exact in pairs):.2f}",
                f"{max(lengthscale_factor(ours['lengthscales'], exact['lengthscales']) for ours, exact in pairs):.2f}",
                f"{sum(ours['seconds'] for ours, _ in pairs) / len(pairs):.1f}",
            ]
        )
    header = ["Problem", "Method", "RMSE", "RMSE ratio", "Coverage (%)", "Width ratio", "Lengthscale factor", "Seconds"]
    print(markdown_table(header, rows))


if __name__ == "__main__":
    main()
