"""Scoring targets under whatever distribution a likelihood's ``forward`` returns."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from gpytorch import likelihoods, settings
from gpytorch.distributions import MultivariateNormal
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, OneHotCategorical
from torch.nn.functional import logsigmoid

from .._internal.checks import check_rows, match_labels, match_targets, nan_is_missing, same_but_for_a_column
from ..distributions.outcomes import Support


def squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def sum_to(shape: tuple[int, ...], values: Tensor) -> Tensor:
    """Sum over the dimensions that ``values`` has after those of ``shape``."""
    return values if values.dim() == len(shape) else values.flatten(len(shape)).sum(-1)


def binary_log_probs(logits: Tensor) -> Tensor:
    """From …×P logits to the …×2×P log probabilities of 0 and 1."""
    return logsigmoid(torch.stack([-logits, logits], -2))


def observed(y: Tensor, placeholder: float = 0.0) -> tuple[Tensor, Tensor | None]:
    """The targets with ``placeholder`` for the missing ones, and a mask of the others if any can be missing."""
    if not nan_is_missing():
        return y, None
    return y.nan_to_num(placeholder), y == y


def masked(values: Tensor, mask: Tensor | None) -> Tensor:
    return values if mask is None else values.where(mask, 0)


def class_shares(y: Any, shape: torch.Size, num_classes: int, ignored: int | None) -> Tensor:
    """Labels of ``shape``, with -1 for none, or soft labels with a last dimension of classes, with 0s for none."""
    y = check_rows("labels", y, missing=True)
    if not y.is_floating_point() or y.shape != (*shape, num_classes):
        return match_labels(y, shape, num_classes, ignored)
    total = y.sum(-1, keepdim=True)
    if (y < 0).any() or ((total - 1).abs() > 1e-2).any():
        binary = ((y == 0) | (y == 1)).all()
        raise ValueError(
            f"Expected labels of shape {tuple(shape)}, or soft labels that are at least 0 and sum to 1 over the "
            f"classes, got sums from {total.min():.3g} to {total.max():.3g}."
            + (" For any number of labels a row, use MultiLabelLikelihood." if binary else "")
        )
    return y.where(total == total, 0)


def pick(log_probs: Tensor, labels: Tensor, class_weight: Tensor | None = None) -> Tensor:
    """The result of `class_shares` scored under log probabilities …×classes×U, as …×U."""
    if labels.is_floating_point():
        shares = labels.to(log_probs) if class_weight is None else labels.to(log_probs) * class_weight
        return (log_probs.clamp_min(-1e30) * shares.unsqueeze(-1)).sum(-2)
    present, index = labels >= 0, labels.clamp_min(0)
    chosen = log_probs.gather(-2, index[..., None, None].expand(*log_probs.shape[:-2], 1, log_probs.shape[-1]))
    chosen = chosen.squeeze(-2).where(present.unsqueeze(-1), 0)
    return chosen if class_weight is None else chosen * class_weight[index].unsqueeze(-1)


def check_binary(y: Tensor) -> None:
    if (bad := (y < 0) | (y > 1)).any():
        raise ValueError(f"Expected labels in the range 0 to 1, got {y[bad][0].item()}. Write absent as 0.")


def log_prob(name: str, outcome: Any, y: Any, rows: torch.Size, ignored: int | None = None) -> Tensor:
    """log p(y) under ``outcome``, which comes from function values of shape ``rows``×C, as ``rows``."""
    if isinstance(outcome, Categorical | OneHotCategorical):
        labels = class_shares(y, rows[1:], outcome.param_shape[-1], ignored)
        return pick(outcome.logits.movedim(0, -1), labels).movedim(-1, 0)
    y, shape = check_rows("targets", y, missing=True), (outcome.batch_shape + outcome.event_shape)[1:]
    stock = type(outcome).log_prob.__module__.startswith(
        ("torch.", "pyro.", "gpytorch.", "gpytorch_degp.distributions.")
    )
    if not stock and not same_but_for_a_column(y.shape, shape):
        return sum_to(rows, outcome.log_prob(y))  # Only the distribution knows what its targets look like.
    like = next(value for value in _tensors(outcome) if value.is_floating_point())
    y = match_targets(y, like.new_empty(()).expand(shape))
    if isinstance(outcome, Bernoulli):  # Soft labels too.
        check_binary(y)
        y, mask = observed(y)
        return sum_to(rows, masked(y * logsigmoid(outcome.logits) + (1 - y) * logsigmoid(-outcome.logits), mask))
    support = Support.of(outcome)
    check_support(name, support, y)
    y, mask = observed(y, support.inside)
    if mask is not None and outcome.event_shape:
        mask = mask.flatten(-len(outcome.event_shape)).all(-1)
    return sum_to(rows, masked(outcome.log_prob(y), mask))


def _tensors(outcome: Distribution) -> list[Tensor]:
    own = [value for value in vars(outcome).values() if isinstance(value, Tensor)]
    return own or [t for part in vars(outcome).values() if isinstance(part, Distribution) for t in _tensors(part)]


def check_support(name: str, support: Support, y: Tensor) -> None:
    if support.is_real_line:
        return
    bad = ~support.holds(y) & (y == y)
    if bad.any():
        value = y[bad][0].item()
        advice = " For amounts that can be 0, use ZeroInflatedLikelihood." if value == 0 else ""
        advice = " Rescale or clip them." if math.isfinite(support.upper) and not support.whole else advice
        raise ValueError(f"Expected {name}'s targets to be {support}, got {value:g}, outside its support.{advice}")


def has_own_expectation(likelihood: Any) -> bool:
    """Whether ``expected_log_prob`` was written for this ``forward``, rather than for a parent's or for any."""
    order = type(likelihood).__mro__
    own, forward = (next(c for c in order if name in vars(c)) for name in ("expected_log_prob", "forward"))
    general = (likelihoods.likelihood._Likelihood, likelihoods.Likelihood, likelihoods._OneDimensionalLikelihood)
    return own not in general and order.index(own) <= order.index(forward) and "through_protocol" not in vars(own)


def own_expectation(likelihood: Any, y: Any, q: MultivariateNormal, elementwise: bool, **kwargs: Any) -> Tensor:
    y = match_targets(y, q.mean) if elementwise else check_rows("targets", y, missing=True)
    if not elementwise and y.shape == (*q.mean.shape, 1):  # It would broadcast against the mean.
        y = y.squeeze(-1)
    return sum_to((*q.batch_shape, q.event_shape[0]), likelihood.expected_log_prob(y, q, **kwargs))


def noise_output(q: MultivariateNormal) -> Tensor | None:
    """The members' noise output, shaped as q's mean. GPyTorch's own normals carry none."""
    return getattr(q, "log_noise", None)


def log_noise(q: MultivariateNormal) -> Tensor | None:
    """The members' noise output, …×n×C."""
    values = noise_output(q)
    return values.unsqueeze(-1) if values is not None and len(q.event_shape) == 1 else values


def integration_points(q: MultivariateNormal, elementwise: bool) -> tuple[Tensor, Tensor]:
    """Function values S×…×n×C and their weights: Gauss-Hermite nodes if each value stands alone, else joint draws."""
    shape = (*q.batch_shape, q.event_shape[0], -1)
    if elementwise or len(q.event_shape) == 1:
        nodes, weights = _hermite(settings.num_gauss_hermite_locs.value(), q.mean.dtype, q.mean.device)
        mean, stddev = q.mean.reshape(shape), q.variance.sqrt().reshape(shape)
        return torch.addcmul(mean, stddev, nodes.view(-1, *[1] * mean.dim())), weights
    draws = q.rsample(torch.Size([settings.num_likelihood_samples.value()]))
    values = torch.cat([draws, 2 * q.mean - draws])  # Opposite pairs cancel the first-order noise.
    return values, values.new_full((len(values),), 1 / len(values))


@cache
@torch.inference_mode(False)
def _hermite(count: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    return torch.tensor(nodes).to(device, dtype), torch.tensor(weights / weights.sum()).to(device, dtype)
