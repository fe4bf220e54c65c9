"""Any number of labels a row."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli

from .._internal.checks import check_count
from . import targets
from ._base import ForwardLikelihood
from .protocol import Kind, ObservationModel, as_observation_model


class MultiLabelLikelihood(ForwardLikelihood):
    """Each of L labels is present with probability sigmoid(f / T), for a trainable temperature T.

    Targets are n×L, of 0 and 1 or anything between. Dense outputs have targets of their own shape. `predict`
    returns a `MultiLabelPrediction`.

    Args:
        num_labels: L.

    Example:
        >>> MultiLabelLikelihood(2)(torch.zeros(1, 2)).probs.detach()
        tensor([[0.5000, 0.5000]])
    """

    elementwise = True

    def __init__(self, num_labels: int) -> None:
        super().__init__()
        self.num_labels = self.num_outputs = check_count("num_labels", num_labels)
        self.log_temperature = nn.Parameter(torch.zeros(()))

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Bernoulli:
        return Bernoulli(logits=function_samples / self.log_temperature.exp(), validate_args=False)


@as_observation_model.register(MultiLabelLikelihood)
class _MultiLabel(ObservationModel):
    learning_rate = 1e-3
    predicts_values = False

    def kind(self, values: Tensor, log_noise: Tensor | None = None) -> Kind:
        return "labels"

    def check_targets(self, y: Tensor) -> None:
        targets.check_binary(y)

    def class_log_probs(self, points: Tensor) -> Tensor:
        return targets.binary_log_probs(points / self.likelihood.log_temperature.exp().to(points.dtype))
