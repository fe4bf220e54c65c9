"""Choosing the rows to label next."""

import math
from collections.abc import Iterator

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from .._internal.checks import check_count
from .._internal.modes import device_of, evaluating
from ..data import rows as _rows
from ..data.rows import Inputs
from ..models import as_method
from .classification import ClassificationPrediction
from .covariance import covariance_between_rows
from .inputs import input_chunks
from .predict import Prediction, predict

_CANDIDATES, _CHOSEN_TOGETHER = 2048, 512
_LABEL_NOISE = 0.25
"""A class says about as much as an observation of f with this share of its variance as noise."""


@torch.no_grad()
def select_batch(
    model: nn.Module, likelihood: Likelihood, pool: Inputs | Dataset | DataLoader, size: int, *, batch_size: int = 1024
) -> Tensor:
    """Choose the rows of ``pool`` whose labels would together teach the model most.

    Each is the row that most lowers q's variance over the pool, given those before it. So the rows are unlike each
    other and typical of the pool, which the most uncertain ones are not. For classes, a row's variance counts as far as
    its class is in doubt. The choice is repeatable, and its time grows linearly with the pool.

    Args:
        model: A trained model.
        likelihood: The one it was trained with.
        pool: Unlabelled rows, in any form that `predict` takes. It is read three times, but predicted once.
        size: How many to choose. A repeated row is chosen again only if no other is left.
        batch_size: The most rows that go through the networks at once.

    Returns:
        ``size`` distinct positions in ``pool``, on the CPU.

    Example:
        >>> x = torch.randn(500, 4)
        >>> pair = degp.from_networks(nn.Linear(4, 2), (x[:20], (x[:20, 0] > 0).long()), verbose=False)
        >>> select_batch(*pair, x[20:], 5).shape
        torch.Size([5])
    """
    size, method = check_count("size", size), as_method(model)

    def chunks() -> Iterator[Inputs]:
        return (x for x, _ in input_chunks(pool, check_count("batch_size", batch_size), method))

    keys = torch.cat([torch.zeros(0).long(), *(_exact_keys(x) for x in chunks())])
    if size > len(keys):
        raise ValueError(f"Expected a size of at most the pool's {len(keys)} rows, got {size}.")
    _, same, copies = keys.unique(return_inverse=True, return_counts=True)
    distinct = same.new_empty(len(copies)).scatter_reduce(0, same, torch.arange(len(keys)), "amin", include_self=False)
    distinct = distinct.sort().values
    if size >= len(distinct):
        return torch.cat([distinct, torch.isin(torch.arange(len(keys)), distinct, invert=True).nonzero()[:, 0]])[:size]

    prediction = predict(model, likelihood, pool, batch_size=batch_size, num_samples=32)
    worth, promise, noise = (values[distinct] for values in _importance(prediction))
    rounds = math.ceil(size / _CHOSEN_TOGETHER)
    candidates, chance = _priority_sample(promise, rounds * _CANDIDATES)
    weight, chosen = (worth * copies[same[distinct]])[candidates] / chance, []
    with evaluating(method, model):
        for number in range(rounds):  # A large batch is chosen in parts, each from candidates of its own.
            own, part = candidates[number::rounds], slice(number, None, rounds)
            rows = (_rows.move(x, device_of(model)) for x in _at(chunks(), distinct[own]))
            covariance = covariance_between_rows(method, rows, isinstance(prediction, ClassificationPrediction)).cpu()
            chosen.append(own[_greedy(covariance, weight[part], noise[own], len(range(number, size, rounds)))])
    return distinct[torch.cat(chosen)]


def _exact_keys(x: Inputs) -> Tensor:
    """Times in float64 would be equal in float32, so what that leaves of them counts too."""
    parts = [part for _, part in sorted(_rows.items(x), key=lambda pair: str(pair[0]))]
    long = [part.double() - part.float() for part in parts if part.element_size() == 8]
    return _rows.row_keys((*parts, *long))


def _importance(prediction: Prediction) -> list[Tensor]:
    """For each row: how much its variance matters, how promising it is, and its label's noise over that variance."""

    def by_row(values: Tensor) -> Tensor:
        return values.reshape(len(values), -1).double().nanmean(1).nan_to_num().cpu()

    if isinstance(prediction, ClassificationPrediction):
        first, second = prediction.outcome_log_probs.topk(2).values.exp().unbind(-1)
        doubt = by_row(1 - first + second) + 1e-6
        return [doubt, doubt + by_row(prediction.mutual_information), torch.full_like(doubt, _LABEL_NOISE)]
    epistemic = prediction.epistemic_variance.double().clamp_min(1e-300)
    promise = by_row(epistemic / epistemic.nanmean(0))
    return [torch.ones_like(promise), promise, by_row(prediction.aleatoric_variance / epistemic).clamp(1e-6, 1e12)]


def _priority_sample(sizes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """``count`` ascending positions, drawn in proportion to ``sizes``, and the chance that each had."""
    if len(sizes) <= count:
        return torch.arange(len(sizes)), torch.ones_like(sizes)
    draws = 1 - torch.rand(len(sizes), generator=torch.Generator().manual_seed(0), dtype=sizes.dtype)
    priorities, positions = (sizes / draws).topk(count + 1)
    positions = positions[:-1].sort().values
    return positions, (sizes[positions] / priorities[-1]).nan_to_num(1).clamp(1e-12, 1)


def _at(chunks: Iterator[Inputs], positions: Tensor) -> Iterator[Inputs]:
    start = 0
    for x in chunks:
        own = positions[(start <= positions) & (positions < start + _rows.count(x))] - start
        start += _rows.count(x)
        if len(own):
            yield _rows.take(x, own)


def _greedy(covariance: Tensor, weight: Tensor, noise_share: Tensor, size: int) -> Tensor:
    covariance = (covariance / covariance.diagonal().mean().clamp_min(1e-300)).float()
    weight, noise = (weight / weight.mean()).float(), (noise_share * covariance.diagonal()).float() + 1e-6
    taken, chosen = torch.zeros(len(weight), dtype=torch.bool), []
    explained = weight @ covariance.square()  # Kept up to date, which saves squaring the matrix at each step.
    for _ in range(size):
        total = covariance.diagonal().clamp_min(0) + noise
        chosen.append(row := int((explained / total).masked_fill(taken, -math.inf).argmax()))
        taken[row], column = True, covariance[row] / total[row].sqrt()
        explained += column * (column * (weight @ column.square()) - 2 * covariance @ (weight * column))
        covariance.addr_(column, column, alpha=-1)
    return torch.tensor(chosen)
