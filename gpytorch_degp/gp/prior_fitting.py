"""Fitting a prior's hyperparameters by the exact marginal likelihood of a few rows."""

import math
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean, ZeroMean
from gpytorch.priors import Prior
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from .._internal.checks import as_tensor, check_count, check_finite, check_number, check_rows

_JITTER = 1e-9  # Relative to the prior's variance, so that repeated rows without noise can be factored.


class PriorFit(NamedTuple):
    """What `fit_prior` found besides the hyperparameters.

    Attributes:
        noise: The noise variance, or the mean of the known ones.
        log_evidence: The log marginal likelihood of the rows that were used, plus the log density of the
            hyperparameters' own priors. Of two kernels fitted to the same rows, prefer the higher.
    """

    noise: float
    log_evidence: float


@torch.enable_grad()
def fit_prior(
    covar_module: Kernel,
    x: Tensor,
    y: Tensor,
    *,
    mean_module: Mean | None = None,
    noise: Tensor | float | None = None,
    noise_prior: Prior | None = None,
    min_noise: float = 1e-6,
    max_rows: int = 300,
    steps: int = 50,
) -> PriorFit:
    """Maximise log N(y; μ, K + σ²I) over the trainable parameters of a kernel and a mean, in place.

    The functional ELBO is a poor guide to these, as it lets the prior shrink onto the posterior. Fit them here
    and freeze them instead. GPyTorch's priors and constraints on the parameters are respected. The work is done
    in float64 on a copy, so a failure changes nothing.

    Args:
        covar_module: A kernel with one output. All columns of ``y`` share it.
        x: n rows of inputs, each of which is flattened.
        y: n or n×C real targets.
        mean_module: The prior's mean. Zero by default.
        noise: Known noise variances: a number, or one for each row. By default one level is fitted.
        noise_prior: A GPyTorch prior on the fitted noise variance.
        min_noise: The least noise variance, as a fraction of the targets' variance.
        max_rows: The cost is cubic, so of more rows than this a random sample is used.
        steps: The most iterations of L-BFGS.

    Example:
        >>> x = torch.linspace(0, 1, 40).unsqueeze(-1)
        >>> kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())
        >>> fit_prior(kernel, x, (6 * x).sin() + 0.1 * torch.randn_like(x)).noise < 0.05
        True
    """
    if not isinstance(covar_module, Kernel):
        raise TypeError(f"Expected covar_module to be a GPyTorch kernel, got {type(covar_module).__name__}.")
    steps = check_count("steps", steps)
    x, y, known = _sample(x, y, noise, check_count("max_rows", max_rows))
    spread = y.var(0, correction=0).mean().item() or 1.0
    floor = check_number("min_noise", min_noise, allow_zero=False) * spread

    given = nn.ModuleList([covar_module, ZeroMean() if mean_module is None else mean_module])
    modules: Any = deepcopy(given).double()
    kernel, mean = modules
    log_noise = x.new_tensor(math.log(max(0.02 * spread, floor)), requires_grad=known is None)
    free = [(p, bounds) for module in modules for p, bounds in _bounded_parameters(module)]
    if known is None:
        free.append((log_noise, [(math.log(floor), math.log(max(floor, 100 * y.square().mean().item())))]))
    parameters = [parameter for parameter, _ in free]

    def evidence() -> Tensor:
        variance = log_noise.exp() if known is None else known.clamp_min(floor)
        value = _log_marginal_likelihood(kernel(x).to_dense(), variance, y - mean(x).unsqueeze(-1))
        for _, owner, prior, closure, _ in (*kernel.named_priors(), *mean.named_priors()):
            value = value + prior.log_prob(closure(owner)).sum()
        return value if known is not None or noise_prior is None else value + noise_prior.log_prob(variance).sum()

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        vector_to_parameters(x.new_tensor(point), parameters)
        value = -evidence() / y.numel()
        slope = parameters_to_vector(torch.autograd.grad(value, parameters, materialize_grads=True))
        if not (value + slope.sum()).isfinite():  # The line search then steps back.
            return 1e10, np.zeros_like(point)
        return value.item(), slope.cpu().numpy()

    if parameters:
        start = parameters_to_vector(parameters).detach().cpu().numpy()
        bounds = [pair for _, pairs in free for pair in pairs]
        options = {"maxiter": steps, "maxfun": 2 * steps, "ftol": 1e-7}
        best = scipy.optimize.minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        vector_to_parameters(x.new_tensor(best.x), parameters)
    with torch.no_grad():
        if not math.isfinite(log_evidence := evidence().item()):
            raise ValueError("Expected a kernel that is finite and positive definite on these rows. Rescale them.")
        for own, fitted in zip(given.parameters(), modules.parameters(), strict=True):
            own.copy_(fitted)
    return PriorFit((log_noise.exp() if known is None else known.mean()).item(), log_evidence)


def _sample(x: Any, y: Any, noise: Any, max_rows: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """At most ``max_rows`` rows in float64: inputs n×d, targets n×C and any known noise n."""
    x, y = check_rows("inputs", x), check_rows("targets", y)
    if len(x) != len(y):
        raise ValueError(f"Expected one target for each input, got {len(x)} inputs and {len(y)} targets.")
    rows = torch.randperm(len(x))[:max_rows] if len(x) > max_rows else torch.arange(len(x))
    if noise is not None:
        noise = as_tensor("noise", noise).detach().flatten()
        check_finite("noise", noise)
        if len(noise) not in (1, len(x)) or (noise < 0).any():
            raise ValueError(f"Expected one noise variance of at least 0, or one for each of {len(x)} rows.")
        noise = noise.expand(len(x))[rows].to(x.device, torch.float64)
    x, y = (part.detach()[rows].reshape(len(rows), -1).to(x.device, torch.float64) for part in (x, y))
    return x, y, noise


def _bounded_parameters(module: Any) -> list[tuple[Tensor, list[tuple[float, float]]]]:
    """The trainable parameters with each entry's limits. A constraint without a transform is ours to keep."""
    found = []
    for _, parameter, constraint in module.named_parameters_and_constraints():
        if parameter.requires_grad:
            loose = constraint is None or constraint.enforced
            limits = (-math.inf, math.inf) if loose else (constraint.lower_bound, constraint.upper_bound)
            low, high = (torch.as_tensor(limit).expand(parameter.shape).flatten().tolist() for limit in limits)
            found.append((parameter, list(zip(low, high, strict=True))))
    return found


def _log_marginal_likelihood(covariance: Tensor, noise: Tensor, residual: Tensor) -> Tensor:
    """NaN where the covariance cannot be factored. Its gradient has a closed form, cheaper than autograd's."""
    if covariance.shape != (len(residual),) * 2:
        raise ValueError(
            f"Expected a kernel with one output and no batch, got a covariance of shape {tuple(covariance.shape)} "
            f"for {len(residual)} rows."
        )
    covariance = covariance + (noise + _JITTER * covariance.diagonal()).diag()
    with torch.no_grad():
        cholesky, failed = torch.linalg.cholesky_ex(covariance)
        if failed:
            cholesky = torch.full_like(cholesky, math.nan)
        inverse = torch.cholesky_inverse(cholesky)
        weights, num_outputs = inverse @ residual, residual.shape[1]
        value = -((weights * residual).sum() + residual.numel() * math.log(2 * math.pi)) / 2
        value -= num_outputs * cholesky.diagonal().log().sum()
        slope = (weights @ weights.T - num_outputs * inverse) / 2
    linear = (slope * covariance).sum() - (weights * residual).sum()
    return value + (linear - linear.detach())
