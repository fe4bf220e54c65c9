"""Conditioning q on Gaussian observations: as a GP if it has a prior part, or else in the space of its M − 1 weights.

With the members alone, f = m + Rw + √λ·ε, where w ~ N(0, I) and ε is white. An observation says nothing about ε
anywhere else, so conditioning is Bayesian linear regression on w, with λ added to the noise.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn

from .._internal.checks import as_tensor, check_finite, check_rows
from ..distributions.moments import Moments
from ..gp.observations import Observations, observe
from ..gp.process import Process
from ..gp.solver import WeightSolver
from ..likelihoods import as_observation_model
from .prior_part import marginals


class WeightPosterior(nn.Module):
    """w ~ N(shift/√s, factor·factorᵀ), with ``shift`` …×K×1 and ``factor`` …×K×K.

    s is the strategy's ``variance_scale``, which R includes. Calibrating later thus leaves the mean alone.
    """

    shift: Tensor
    factor: Tensor

    def __init__(self, shift: Tensor, factor: Tensor) -> None:
        super().__init__()
        self.register_buffer("shift", shift)
        self.register_buffer("factor", factor)

    def forward(self, q: Moments, variance_scale: Tensor) -> Moments:
        """The moments that the unconditioned ``q`` has under these weights."""
        shape = q.mean.shape[-2:]
        root = q.root.flatten(-3, -2)
        shift = self.shift / variance_scale.double().sqrt()
        mean = q.mean + (root @ shift.to(root)).squeeze(-1).unflatten(-1, shape)
        root = (root @ self.factor.to(root)).unflatten(-2, shape).expand(*mean.shape, -1)
        log_noise = None if q.log_noise is None else q.log_noise.expand(mean.shape)
        return replace(q, mean=mean, root=root, log_noise=log_noise)

    def __getstate__(self) -> dict[str, Any]:
        # A graph back to the observations can be neither copied nor pickled.
        return {**super().__getstate__(), "_buffers": {"shift": self.shift.detach(), "factor": self.factor.detach()}}


Conditioning = WeightPosterior | Observations


@contextmanager
def frozen(*parts: nn.Module | Tensor | None) -> Iterator[None]:
    """Keep these parameters, and those of these modules, out of the graph for a block."""
    found = (p for part in parts for p in (part.parameters() if isinstance(part, nn.Module) else [part]))
    trainable = [p for p in found if p is not None and p.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


def condition(
    q: Moments,
    variance_scale: Tensor,
    earlier: WeightPosterior | None,
    targets: Any,
    noise: Any,
    likelihood: Likelihood | None,
) -> WeightPosterior:
    """The weights after observing ``targets``, in float64 and O(nCK² + K³).

    Args:
        q: At the observations' inputs, with ``earlier`` already applied.
        variance_scale: The calibration that ``q`` includes.
        earlier: The result of the observations so far.
        targets: …×n×C, or …×n for one output.
        noise: Variances that broadcast to the targets. Used in place of the likelihood's.
        likelihood: A Gaussian likelihood of any kind.
    """
    targets, variance, shared = noisy_targets(q, targets, noise, likelihood)
    residual, root = (targets - q.mean.double()).unsqueeze(-1), q.root.double()
    variance = variance + q.diag.double().expand(q.mean.shape)
    if shared is None:
        scale = variance.sqrt().unsqueeze(-1)
        root, residual = root / scale, residual / scale
    else:
        cholesky = torch.linalg.cholesky(shared + variance.diag_embed())
        root, residual = (torch.linalg.solve_triangular(cholesky, t, upper=False) for t in (root, residual))
    solver = WeightSolver.from_features(root.flatten(-3, -2), residual.flatten(-3, -2))
    shift, factor = solver.mean * variance_scale.double().sqrt(), solver.root
    if earlier is not None:
        shift, factor = earlier.shift + earlier.factor.double() @ shift, earlier.factor.double() @ factor
    return WeightPosterior(shift.contiguous(), factor.contiguous())


def observe_in_function_space(
    q: Process, members: Moments, earlier: Observations | None, targets: Any, noise: Any, likelihood: Likelihood | None
) -> Observations:
    """As `condition`, for q with a prior part, where the ``members`` alone have these moments."""
    shape = members.mean.shape[-2:]
    targets, variance, shared = noisy_targets(marginals([q], members), targets, noise, likelihood)
    covariance = (variance + variance.new_zeros(shape)).flatten(-2).diag_embed()
    if shared is not None:
        covariance = covariance + torch.kron(torch.eye(shape[0]).to(covariance), shared.contiguous())
    return observe(q, earlier, targets, covariance)


def stored_conditioning(state_dict: dict[str, Any], prefix: str, device: torch.device) -> Conditioning | None:
    """A module that is ready to load the update under ``prefix``, if there is one."""
    if f"{prefix}shift" in state_dict:
        return WeightPosterior(
            *(state_dict[prefix + name].detach().to(device, copy=True) for name in ("shift", "factor"))
        )
    if f"{prefix}cholesky" not in state_dict:
        return None
    observations = Observations(carried=f"{prefix}carried" in state_dict)
    observations.make_room(state_dict, prefix, device)
    return observations


def noisy_targets(
    q: Moments, targets: Any, noise: Any, likelihood: Likelihood | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The targets as …×n×C, the noise's independent variance, and any C×C covariance that adds to it."""
    targets, has_output_dim = _checked_targets(targets, q.mean.shape)
    targets = targets.to(q.mean.device)
    if noise is None:
        return targets, *_likelihood_noise(likelihood, q)
    shape = torch.broadcast_shapes(targets.shape, q.mean.shape)
    return targets, _checked_noise(noise, shape, has_output_dim).to(targets), None


def _checked_targets(targets: Any, shape: torch.Size) -> tuple[Tensor, bool]:
    """The targets as …×n×C, and whether they came with that last dimension."""
    given = torch.atleast_1d(check_rows("targets", targets)).double()
    n, num_outputs = shape[-2:]
    # One output has targets …×n. A column is accepted too, unless n = 1 makes it the same as a batch.
    has_output_dim = num_outputs > 1 or (n > 1 and given.shape[-2:] == (n, 1))
    targets = given if has_output_dim else given.unsqueeze(-1)
    if targets.shape[-2:] != shape[-2:] or _broadcast(targets.shape, shape) is None:
        expected = tuple(shape if num_outputs > 1 else shape[:-1])
        raise ValueError(
            f"Expected targets of shape {expected}, after any dimensions of fantasies, got {tuple(given.shape)}."
        )
    return targets, has_output_dim


def _checked_noise(noise: Any, shape: torch.Size, has_output_dim: bool) -> Tensor:
    given = as_tensor("noise", noise)
    check_finite("noise", given)
    is_column = shape[-2] > 1 and given.shape[-2:] == shape[-2:]
    noise = given if shape[-1] > 1 or is_column else given.unsqueeze(-1)
    if _broadcast(noise.shape, shape) != shape:
        expected = tuple(shape if has_output_dim else shape[:-1])
        raise ValueError(f"Expected noise that broadcasts to the targets, {expected}, got {tuple(given.shape)}.")
    if (noise < 0).any():
        raise ValueError(f"Expected noise variances of at least 0, got {noise.min().item():g}.")
    return noise


def _broadcast(first: torch.Size, second: torch.Size) -> torch.Size | None:
    try:
        return torch.broadcast_shapes(first, second)
    except RuntimeError:
        return None


def _likelihood_noise(likelihood: Likelihood | None, q: Moments) -> tuple[Tensor, Tensor | None]:
    """The noise's independent variance, and the C×C covariance within a row that adds to it."""
    if likelihood is None or (observations := as_observation_model(likelihood)).takes_known_noise:
        raise ValueError(
            "Expected the noise of the new observations. Pass noise= with its variance, or likelihood= with one "
            "that has learned it."
        )
    observations.check_outputs(q.mean.shape[-1])
    if (noise := observations.gaussian_noise(q.log_noise)) is not None:
        variance, shared = noise
        if not observations.reads_log_noise:  # Any leading dimensions are those of a batch of likelihoods.
            variance = torch.atleast_1d(variance).unsqueeze(-2)
        return variance.double(), None if shared is None else shared.double()
    raise TypeError(
        f"Conditioning in closed form needs Gaussian noise, which this {type(likelihood).__name__} does not have. "
        "Refit instead, or pass noise= to treat it as Gaussian."
    )
