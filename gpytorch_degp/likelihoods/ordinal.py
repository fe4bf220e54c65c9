"""Ordered classes, such as ratings and grades."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn.functional import logsigmoid, pad

from .._internal.checks import check_count
from .._internal.settings import StoresSettings
from ._base import ForwardLikelihood


class OrdinalLikelihood(StoresSettings, ForwardLikelihood):
    """P(y ≤ k | f) = sigmoid(cₖ − f / T), with learned cut points c₀ < c₁ < … and temperature T.

    The members have one output, and the targets are the classes 0 to ``num_classes`` − 1 in their order. `predict`
    returns an `OrdinalPrediction`, with class probabilities and the mean and quantiles of the class numbers.

    Args:
        num_classes: How many there are.
        ignore_index: The label of a row or position that has none.

    Example:
        >>> OrdinalLikelihood(3)(torch.tensor([-9.0, 9.0])).probs.argmax(-1)
        tensor([0, 2])
    """

    num_outputs = 1
    _adopted_settings = ("ignore_index",)

    def __init__(self, num_classes: int, *, ignore_index: int = -100) -> None:
        super().__init__()
        self.num_classes = check_count("num_classes", num_classes, minimum=2)
        self.ignore_index = check_count("ignore_index", ignore_index, minimum=-(2**31))
        cuts = torch.arange(1, num_classes).div(num_classes).logit() * 2
        self.first_cut = nn.Parameter(cuts[:1].clone())
        self.log_gaps = nn.Parameter(cuts.diff().log())
        self.log_temperature = nn.Parameter(torch.zeros(()))

    @property
    def cut_points(self) -> Tensor:
        return torch.cat([self.first_cut, self.log_gaps.exp()]).cumsum(0)

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Categorical:
        margins = self.cut_points - (function_samples / self.log_temperature.exp()).unsqueeze(-1)
        # sigmoid(b) − sigmoid(a) = sigmoid(b)·sigmoid(−a)·(1 − exp(a − b)), which does not cancel in the tails.
        widths = pad((-(-self.log_gaps.exp()).expm1()).log(), (1, 1))
        logits = pad(logsigmoid(margins), (0, 1)) + pad(logsigmoid(-margins), (1, 0)) + widths
        return Categorical(logits=logits, validate_args=False)
