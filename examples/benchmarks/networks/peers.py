"""Detectors of unfamiliar inputs that read a network's features. Each gives several variants' scores."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor


def nearest_neighbours(train: Tensor, y: Tensor, x: Tensor) -> Iterator[Tensor]:
    """The angle to the k-th nearest training row (Sun et al., 2022), for k of 1, 10 and 50."""
    anchors = F.normalize(train)
    nearest = torch.cat([(F.normalize(part) @ anchors.T).topk(min(50, len(train))).values for part in x.split(512)])
    return (-nearest[:, min(k, len(train)) - 1] for k in (1, 10, 50))


def mahalanobis(train: Tensor, y: Tensor, x: Tensor) -> Iterator[Tensor]:
    """The distance to the nearest class under one covariance (Lee et al., 2018), of raw and of normalised features."""
    classes, labels = y.unique(return_inverse=True)
    for known, asked in ((train.double(), x.double()), (F.normalize(train.double()), F.normalize(x.double()))):
        means = torch.stack([known[y == label].mean(0) for label in classes])
        covariance = (known - means[labels]).T.cov()
        covariance += 1e-3 * covariance.diagonal().mean() * torch.eye(len(covariance))
        whiten = torch.linalg.inv(torch.linalg.cholesky(covariance)).T
        yield torch.cdist(asked @ whiten, means @ whiten).amin(1)
