"""One model in the loop of a GPyTorch tutorial, and its scores."""

import time

import gpytorch
import torch
from gpytorch import variational
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

import gpytorch_degp as degp

from .tasks import Data, Task

DEGP, SVGP, EXACT, MEMBERS, NO_KL = "DE-GP", "SVGP", "Exact GP", "Members alone", "DE-GP, α = 0"


class Prior:
    def add_prior(self, task: Task, data: Data) -> None:
        self.mean_module, self.covar_module = gpytorch.means.ConstantMean(), task.kernel(data.x, data.y, data.season)

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


class Exact(Prior, gpytorch.models.ExactGP):
    pass


class Variational(Prior, gpytorch.models.ApproximateGP):
    def __init__(self, method: str, x: Tensor, count: int) -> None:
        points = x[:count].clone()
        if method == SVGP:
            distribution = variational.CholeskyVariationalDistribution(len(points))
            super().__init__(variational.VariationalStrategy(self, points, distribution))
        else:
            options = {} if method == MEMBERS else {"inducing_points": points}
            super().__init__(degp.EnsembleVariationalStrategy(self, degp.FourierEnsemble(x), **options))


class Run:
    """Adam on ``VariationalELBO``, or on the exact marginal likelihood."""

    def __init__(self, method: str, task: Task, data: Data, lr: float, inducing_points: int | None = None) -> None:
        if method in (SVGP, EXACT) and task.forecast:  # In float32 they cannot factor these kernels.
            data = Data(*(part.double() for part in data[:4]), data.season)
        self.data, self.likelihood = data, task.new_likelihood()
        if method == EXACT:
            self.model = Exact(data.x, data.y, self.likelihood)
        else:
            self.model = Variational(method, data.x, inducing_points or task.inducing_points)
        self.model.add_prior(task, data)
        if method == EXACT:
            self.mll = gpytorch.mlls.ExactMarginalLogLikelihood(self.likelihood, self.model)
        elif method == NO_KL:
            self.mll = degp.FunctionalELBO(self.likelihood, self.model, kl_weight=0)
        else:
            self.mll = gpytorch.mlls.VariationalELBO(self.likelihood, self.model, num_data=len(data.y))
        self.optimizer = torch.optim.Adam(self.mll.to(data.x.dtype).parameters(), lr)

    def train(self, steps: int) -> float:
        """On all rows, with a tenth of the rate in the last fifth. Gives the processor seconds."""
        start, rate = time.process_time(), self.optimizer.defaults["lr"]
        self.mll.train()
        with _exactly():
            for step in range(steps):
                self.optimizer.param_groups[0]["lr"] = rate if step < 0.8 * steps else rate / 10
                self.optimizer.zero_grad()
                (-self.mll(self.model(self.data.x), self.data.y)).backward()
                self.optimizer.step()
        return time.process_time() - start

    @torch.no_grad()
    def scores(self) -> dict[str, float]:
        """Of the test targets. A band is the predictive mean ± 1.96 standard deviations."""
        self.mll.eval()
        y, likelihood = self.data.test_y, self.likelihood
        with _exactly():
            parts = [self.model(x) for x in self.data.test_x.split(1024)]
            mean, variance = torch.cat([q.mean for q in parts]), torch.cat([q.variance for q in parts])
        if isinstance(likelihood, gpytorch.likelihoods.GaussianLikelihood):
            variance = variance + likelihood.noise
            log_probs = torch.distributions.Normal(mean, variance.sqrt()).log_prob(y)
        else:
            levels = torch.special.ndtri((torch.arange(400.0) + 0.5) / 400).unsqueeze(-1)
            given = likelihood.forward(mean + variance.sqrt() * levels)
            log_probs = given.log_prob(y).exp().mean(0).log()
            mean, variance = given.mean.mean(0), given.variance.mean(0) + given.mean.var(0)
        part = getattr(getattr(self.model, "variational_strategy", None), "inducing_part", None)
        return {
            "rmse": (mean - y).square().mean().sqrt().item(),
            "nll": -log_probs.mean().item(),
            "coverage": ((mean - y).abs() < 1.96 * variance.sqrt()).float().mean().item(),
            "weight": None if part is None else part.member_weight.item(),
        }

    @torch.no_grad()
    def far_share(self) -> float:
        """q's standard deviation over the prior's, at test rows moved by 100 standard deviations in every column."""
        x = self.data.test_x[:50] + 100
        with _exactly():
            return (self.model.eval()(x).stddev / self.model.forward(x).stddev).mean().item()

    @torch.no_grad()
    def neighbours_correlation(self) -> float:
        """Of 1,000 draws of f at 200 test rows and at rows 0.05 standard deviations from them, on average."""
        x = self.data.test_x[:200]
        step = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
        with _exactly():
            q = self.model.eval()(torch.cat([x, x + 0.05 * step / step.norm(dim=-1, keepdim=True)]))
            first, second = (q.sample(torch.Size([1000])) - q.mean).chunk(2, -1)
        return torch.cosine_similarity(first, second, dim=0).mean().item()


def _exactly() -> gpytorch.settings.fast_computations:
    """Above 800 rows GPyTorch would switch to randomised estimates."""
    return gpytorch.settings.fast_computations(False, False, False)
