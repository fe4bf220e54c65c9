"""A default `fit` beside the exact GP, on the problems with a known function, at three sizes.

python -m examples.benchmarks.gpytorch.default_fit
"""

from dataclasses import replace
from functools import partial
from itertools import product

import gpytorch
import torch
from torch import Tensor

import gpytorch_degp as degp
from gpytorch_degp.gp.prior_fitting import fit_prior

from ..common import benchmark_parser, markdown_table, start, timed
from .problems import PROBLEMS, Sample

EXACT, MEMBERS, INDUCING = "Exact GP", "Members", "With inducing points"
INDUCING_POINTS, EVIDENCE_ROWS = 128, 1000


def prior(x: Tensor) -> tuple[gpytorch.means.Mean, gpytorch.kernels.Kernel]:
    """A constant mean and an RBF kernel. Its lengthscales start at half the spread and move in logarithms."""
    logarithmic = gpytorch.constraints.Positive(torch.exp, torch.log)
    kernel = gpytorch.kernels.RBFKernel(ard_num_dims=x.shape[1], lengthscale_constraint=logarithmic)
    kernel.lengthscale = x.std(0) / 2
    return gpytorch.means.ConstantMean(), gpytorch.kernels.ScaleKernel(kernel)


def exact(sample: Sample, smoke: bool) -> tuple[Tensor, Tensor]:
    """The posterior's mean and standard deviation in dense float64, at the maximum of the marginal likelihood."""
    x, y, test_x, _ = (part.double() for part in sample)
    mean, kernel = (part.double() for part in prior(sample.x))
    noise = fit_prior(kernel, x, y, mean_module=mean, max_rows=EVIDENCE_ROWS, steps=2 if smoke else 50).noise
    with torch.no_grad():
        factor = torch.linalg.cholesky(kernel(x).to_dense() + noise * torch.eye(len(x)))
        columns = torch.cat([kernel(x, test_x).to_dense(), (y - mean(x))[:, None]], 1)
        cross, residual = torch.linalg.solve_triangular(factor, columns, upper=False).split(len(test_x), 1)
        return mean(test_x) + (cross * residual).sum(0), (kernel(test_x, diag=True) - cross.square().sum(0)).sqrt()


def fitted(sample: Sample, smoke: bool, **options: int) -> tuple[Tensor, Tensor]:
    mean, kernel = prior(sample.x)
    model = degp.DeepEnsembleGP(degp.FourierEnsemble(sample.x), kernel, mean_module=mean, **options)
    degp.fit(model, gpytorch.likelihoods.GaussianLikelihood(), sample[:2], epochs=1 if smoke else None, progress=False)
    with torch.no_grad():
        q = model(sample.test_x)
    return q.mean, q.stddev


METHODS = {EXACT: exact, MEMBERS: fitted, INDUCING: partial(fitted, inducing_points=INDUCING_POINTS)}


def measure(method: str, sample: Sample, seed: int, smoke: bool) -> dict[str, float]:
    torch.manual_seed(seed)
    (mean, stddev), seconds = timed(lambda: METHODS[method](sample, smoke))
    errors = mean - sample.test_f
    covered = (errors.abs() < 1.96 * stddev).float().mean().item()
    return {"rmse": errors.square().mean().sqrt().item(), "coverage": covered, "seconds": seconds}


def main(argv: list[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, "default_fit", methods=METHODS, seeds=1, smoke=True)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--rows", nargs="+", type=int, default=[0, 600, 2000], help="0 is a problem's own size")
    args = parser.parse_args(argv)
    results = start(args)

    def mean(name: str, rows: int, method: str, score: str) -> float:
        total = 0.0
        for seed in range(args.seeds):
            job = partial(measure, method, replace(PROBLEMS[name], rows=rows).sample(seed), seed, args.smoke)
            key = {"problem": name, "rows": rows, "method": method, "seed": seed, "smoke": args.smoke}
            total += results.get(key, job)[score]
        return total / args.seeds

    table = []
    for rows, name in product(args.rows, args.problems):
        score = partial(mean, name, rows := rows or PROBLEMS[name].rows)
        line = [name, rows, f"{score(EXACT, 'rmse'):.3f}; {score(EXACT, 'coverage'):.0%}"]
        for method in (each for each in args.methods if each != EXACT):
            ratio = score(method, "rmse") / score(EXACT, "rmse")
            line.append(f"{ratio:.2f}; {score(method, 'coverage'):.0%}; {score(method, 'seconds'):.0f} s")
        table.append(line)
    others = [f"{method}: RMSE ratio; coverage; time" for method in args.methods if method != EXACT]
    print(markdown_table(["Problem", "Rows", f"{EXACT}: RMSE; coverage", *others], table))


if __name__ == "__main__":
    main()
