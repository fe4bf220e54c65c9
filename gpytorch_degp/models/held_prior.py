"""Under `fit` with Gaussian noise, a model's prior is fitted exactly before each run, and then held."""

from collections.abc import Iterable
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor, nn

from ..data.rows import Batch
from ..data.sampling import sample_batches
from ..gp.prior_fitting import fit_prior
from ..variational.units import ScaledKernel
from .inducing_fit import NEGLIGIBLE, choose_points, residual_variance
from .method import TrainingSet

MAX_ROWS = 500
_MAX_HELD_ROWS = 4096
_PROBE_ROWS = 8


def fit_and_hold_prior(model: Any, data: TrainingSet, noise_model: Any) -> list[nn.Module]:
    """Fit the trainable ``mean_module`` and ``covar_module`` to a sample of the rows.

    A trainable noise starts at the fit's, if that is on all rows or the noise is still at its first value.

    Returns:
        The two modules, which the run should keep out of its gradients. Nothing if they are not the whole prior,
        have several outputs or a batch, or the rows have weights or several inputs. Such a prior follows the sites of
        each batch instead. Nothing either for inducing points on many rows, which say more than a sample does.
    """
    kernel, mean = getattr(model, "covar_module", None), getattr(model, "mean_module", None)
    strategy = model.variational_strategy
    if not isinstance(kernel, Kernel) or not isinstance(mean, Mean) or strategy.guidance.prior_gradient != "sites":
        return []
    if not any(parameter.requires_grad for module in (kernel, mean) for parameter in module.parameters()):
        return []
    if strategy.has_inducing_points and data.num_rows > _MAX_HELD_ROWS:
        return []
    sample = _sample(strategy, data)
    if sample is None or not _is_the_prior(model, mean, kernel, sample[0][:_PROBE_ROWS]):
        return []
    (x, y), units = sample, strategy.record.prior_units
    scaled, y = (kernel, y) if units is None else (ScaledKernel(kernel, units[1].square()), y - units[0])
    noise = fit_prior(scaled, x, y, mean_module=mean, max_rows=MAX_ROWS).noise
    raw, floor = noise_model.raw_noise, noise_model.raw_noise_constraint.lower_bound
    if raw.requires_grad and (data.num_rows <= MAX_ROWS or not raw.any() or noise_model.noise > y.var() / 2):
        if strategy.has_inducing_points:  # The ELBO also counts what they leave out, once in the mean and once in q.
            choose_points(strategy, data)
            left_out = residual_variance(strategy, sample_batches(data, MAX_ROWS)[0].x)
            noise = noise + 2 * left_out * (left_out >= NEGLIGIBLE * noise)
        ceiling = floor.lerp(noise_model.raw_noise_constraint.upper_bound.clamp_max(1e30), 0.99)
        noise_model.noise = (2 * floor).clamp_min(noise).minimum(ceiling)
    return [kernel, mean]


@torch.no_grad()
def _sample(strategy: Any, data: Iterable[Batch]) -> tuple[Tensor, Tensor] | None:
    """What the prior reads of a uniform sample of the rows whose targets are present, and those targets."""
    batch, *others = sample_batches(data, MAX_ROWS)
    if others or not isinstance(batch.x, Tensor) or batch.weight is not None or batch.y.numel() != len(batch.y):
        return None
    x, y = strategy.prior_rows(strategy.ensemble.cast(batch.x)), batch.y.reshape(-1, 1)
    known = y.isfinite().all(-1)
    return (x[known], y[known]) if x.is_floating_point() and known.sum() > 1 else None


@torch.no_grad()
def _is_the_prior(model: Any, mean: Mean, kernel: Kernel, x: Tensor) -> bool:
    """A model's ``forward`` may do more than call the two, as when it extracts features first."""
    prior = model.forward(x)
    try:
        parts = mean(x), kernel(x).to_dense()
    except RuntimeError:  # They were built for inputs of another width.
        return False
    return parts[1].shape == (len(x), len(x)) and all(
        own.shape == part.shape and torch.allclose(own, part.to(own))
        for own, part in zip((prior.mean, prior.covariance_matrix), parts, strict=True)
    )
