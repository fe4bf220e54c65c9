"""Points that summarise rows and may be stored in their place: each is the mean of at least ten of them."""

import numpy as np
import torch
from torch import Tensor

MIN_CLUSTER_SIZE = 10


def clusters(rows: Tensor, max_clusters: int) -> Tensor:
    """The number of each row's cluster, for rows n×d, on the CPU.

    Each cluster has at least ten distinct rows, and all have about as many. Under twenty rows make a single one. The
    result does not depend on the rows' order.
    """
    distinct, copies = _distinct(rows)
    return _microaggregate(distinct, max_clusters)[copies]


def cluster_means(rows: Tensor, max_clusters: int) -> Tensor:
    """The mean of each of the `clusters`, k×d. A repeated row counts once, so that it cannot stand for its cluster."""
    distinct, _ = _distinct(rows)
    numbers = _microaggregate(distinct, max_clusters)
    sizes = numbers.bincount()
    sums = distinct.new_zeros(len(sizes), distinct.shape[1]).index_add_(0, numbers, distinct)
    return (sums / sizes.unsqueeze(-1)).to(rows)


def _distinct(rows: Tensor) -> tuple[Tensor, Tensor]:
    values = np.ascontiguousarray(rows.detach().cpu().double().numpy() + 0.0)  # The sum turns −0 into 0.
    as_bytes = values.view(np.dtype((np.void, values.itemsize * values.shape[1]))).ravel()
    _, first, copies = np.unique(as_bytes, return_index=True, return_inverse=True)
    return torch.from_numpy(values[first]), torch.from_numpy(copies)


def _microaggregate(rows: Tensor, max_clusters: int) -> Tensor:
    """The free row that is farthest from the centre takes its nearest free rows, until none is left."""
    values = (rows - rows.mean(0)).numpy()
    count = max(1, min(max_clusters, len(values) // MIN_CLUSTER_SIZE))
    squares = np.square(values).sum(1)
    numbers = np.full(len(values), -1)
    for number in range(count):
        free = numbers < 0
        size = free.sum() // (count - number)
        farthest = values[np.where(free, squares, -1).argmax()]
        distances = np.where(free, squares - 2 * (values @ farthest), np.inf)
        numbers[distances.argpartition(size - 1)[:size]] = number
    return torch.from_numpy(numbers)
