"""Fitting a prior's hyperparameters by the exact marginal likelihood of a few rows."""

import math
from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import Kernel
from gpytorch.means import Mean, ZeroMean
from gpytorch.priors import Prior
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from .._internal.checks import as_tensor, check_count, check_finite, check_number, check_rows
from ..data.sampling import sample_rows
from .regression import cross_covariance
from .solver import DenseSolver

_JITTER = 1e-9  # Relative to the prior's variance, so that repeated rows without noise can be factored.
_PATIENCE, _TOLERANCE = 3, 0.003
"""The search stops when so many iterations together gain less than so many nats."""
_MAX_LOG = 60.0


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
    initial_noise: float | None = None,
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
        initial_noise: Where the search for that variance starts. By default, at 2% of the targets' variance.
        min_noise: The least noise variance, as a fraction of the targets' variance.
        max_rows: The cost is cubic, so of more rows than this a fixed sample is used.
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
    first = 0.02 * spread if initial_noise is None else check_number("initial_noise", initial_noise)

    given = nn.ModuleList([covar_module, ZeroMean() if mean_module is None else mean_module])
    modules: Any = deepcopy(given).double()
    kernel, mean = modules
    if kernel.batch_shape or kernel.num_outputs_per_input(x, x) != 1:
        raise ValueError(f"Expected a kernel with one output and no batch, which this {type(kernel).__name__} is not.")
    log_noise = x.new_tensor(math.log(max(first, floor)), requires_grad=known is None)
    free = [
        _Free.of(parameter, constraint, unit)
        for module, unit in ((kernel, 1.0), (mean, math.sqrt(spread)))
        for _, parameter, constraint in module.named_parameters_and_constraints()
        if parameter.requires_grad
    ]
    if known is None:
        free.append(_Free(log_noise, math.log(floor), math.log(max(floor, 100 * y.square().mean().item()))))
    with torch.no_grad():
        kernel(x[:2])  # The call checks the inputs' width. `cross_covariance` then saves the cost of lazy evaluation.
    priors = [(prior, closure, owner) for m in modules for _, owner, prior, closure, _ in m.named_priors()]

    def evidence() -> Tensor:
        covariance = cross_covariance(kernel, x, x)
        variance = log_noise.exp() if known is None else known.clamp_min(floor)
        diagonal = variance + _JITTER * covariance.diagonal().detach()
        solver = DenseSolver(covariance, y - mean(x).unsqueeze(-1), diagonal, check_errors=False)
        value = solver.log_marginal_likelihood()
        for prior, closure, owner in priors:
            value = value + prior.log_prob(closure(owner)).sum()
        return value if known is not None or noise_prior is None else value + noise_prior.log_prob(variance).sum()

    if free:
        _maximize(evidence, free, steps)
    with torch.no_grad():
        if not math.isfinite(log_evidence := evidence().item()):
            raise ValueError("Expected a kernel that is finite and positive definite on these rows. Rescale them.")
        for own, fitted in zip(given.parameters(), modules.parameters(), strict=True):
            own.copy_(fitted)
    return PriorFit((log_noise.exp() if known is None else known.mean()).item(), log_evidence)


class _Free(NamedTuple):
    """A parameter to fit, the limits of its raw value, whether softplus makes that positive, and else its unit."""

    parameter: Tensor
    low: Tensor | float = -math.inf
    high: Tensor | float = math.inf
    softplus: bool = False
    unit: float = 1.0

    @classmethod
    def of(cls, parameter: Tensor, constraint: Interval | None, unit: float) -> "_Free":
        if constraint is None:
            return cls(parameter, unit=unit)
        if not constraint.enforced:  # It has no transform, so the optimiser has to keep to it.
            return cls(parameter, constraint.lower_bound, constraint.upper_bound)
        large = torch.full_like(parameter, 100.0)
        return cls(parameter, softplus=torch.allclose(constraint.transform(large), constraint.lower_bound + large))

    def entries(self) -> Tensor:
        """For each of the parameter's entries, a row of its value and the other fields."""
        fields = (torch.as_tensor(field).detach().cpu().double().expand(self.parameter.shape) for field in self)
        return torch.stack(list(fields), -1).view(-1, len(self))


def _maximize(evidence: Callable[[], Tensor], free: list[_Free], steps: int) -> None:
    """L-BFGS, until a few iterations together gain next to nothing. The parameters are left at the best point.

    Softplus is linear above 0, so a lengthscale that has to grow tenfold would take many steps. There the raw value
    is exp(u) − 1 of the optimiser's variable u, which makes u close to the lengthscale's logarithm everywhere.
    """
    parameters = [entry.parameter for entry in free]
    start, low, high, flags, unit = torch.cat([entry.entries() for entry in free]).numpy().T
    softplus, losses = flags > 0, []

    def move_to(point: np.ndarray) -> np.ndarray:
        """Returns the derivative of the raw values."""
        stretch = np.exp(np.where(softplus, point.clip(0, _MAX_LOG), 0))
        raw = np.where(stretch > 1, stretch - 1, point * unit)
        vector_to_parameters(parameters[0].new_tensor(raw), parameters)
        return stretch * unit

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        stretch, value = move_to(point), -evidence()
        parts = torch.autograd.grad(value, parameters, materialize_grads=True)
        gradient = parameters_to_vector(parts).cpu().numpy() * stretch
        if not np.isfinite(value.item() + gradient.sum()):  # The line search then steps back.
            return 1e10, np.zeros_like(point)
        return value.item(), gradient

    def stop_if_converged(intermediate_result: Any) -> None:
        losses.append(intermediate_result.fun)
        if len(losses) > _PATIENCE and losses[-1 - _PATIENCE] - losses[-1] < _TOLERANCE:
            raise StopIteration

    best = scipy.optimize.minimize(
        loss,
        np.where(softplus & (start > 0), np.log1p(start.clip(0)), start / unit),
        jac=True,
        method="L-BFGS-B",
        bounds=scipy.optimize.Bounds(low, high),
        callback=stop_if_converged,
        options={"maxiter": steps, "maxfun": 2 * steps, "maxcor": 30, "gtol": _TOLERANCE},
    )
    move_to(best.x)


def _sample(x: Any, y: Any, noise: Any, max_rows: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """At most ``max_rows`` rows in float64: inputs n×d, targets n×C and any known noise n."""
    x, y = check_rows("inputs", x), check_rows("targets", y)
    if len(x) != len(y):
        raise ValueError(f"Expected one target for each input, got {len(x)} inputs and {len(y)} targets.")
    rows = sample_rows(len(x), max_rows)
    if noise is not None:
        noise = as_tensor("noise", noise).detach().flatten()
        check_finite("noise", noise)
        if len(noise) not in (1, len(x)) or (noise < 0).any():
            raise ValueError(f"Expected one noise variance of at least 0, or one for each of {len(x)} rows.")
        noise = noise.expand(len(x))[rows].to(x.device, torch.float64)
    x, y = (part.detach()[rows].reshape(len(rows), -1).to(x.device, torch.float64) for part in (x, y))
    return x, y, noise
