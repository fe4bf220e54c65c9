"""What likelihoods over classes share."""

from typing import Any

import torch
from torch import Tensor

from . import targets
from .protocol import Kind, ObservationModel

_ROWS_TO_TELL = 4


class ClassObservations(ObservationModel):
    """One label a row, or a soft label. A subclass gives `class_log_probs`."""

    learning_rate = 1e-3  # A temperature that moves fast destabilises the members.
    predicts_values = False

    @property
    def num_classes(self) -> int:
        return self.likelihood.num_classes

    @property
    def num_outputs(self) -> int:
        return super().num_outputs or self.num_classes

    def kind(self, values: Tensor, log_noise: Tensor | None = None) -> Kind:
        return "classes"

    def check_values(self, values: Tensor) -> None:
        totals = values.sum(-1)
        # Logits can sum to 1 by chance in a row or two, but not in rows that otherwise differ.
        constant = len(values) >= _ROWS_TO_TELL and totals.std() < values.std(0).mean() / 10
        if values.shape[-1] > 1 and constant and values.min() >= 0 and (totals - 1).abs().max() < 1e-2:
            raise ValueError(
                f"The members' outputs are probabilities, but {self.name} expects logits and applies the softmax "
                "itself, so it would be far too unsure. Remove the softmax at the end of the network."
            )

    def check_targets(self, y: Tensor) -> None:
        if y.dim() == 1 or not y.is_floating_point():  # The shape has to wait for the model's outputs.
            targets.class_shares(y, y.shape, self.num_classes, self.ignore_index)

    def log_prob(self, y: Any, values: Tensor, log_noise: Tensor | None = None, **kwargs: Any) -> Tensor:
        self.check_outputs(values.shape[-1])
        labels = targets.class_shares(y, values.shape[1:-1], self.num_classes, self.ignore_index)
        return targets.pick(self.class_log_probs(values.movedim(0, -1)), labels, self.class_weight).movedim(-1, 0)

    def row_weights(self, y: Tensor) -> Tensor:
        if self.num_outputs == 1:
            return super().row_weights(y)
        labels = targets.class_shares(y, y.shape[:1], self.num_classes, self.ignore_index)
        ones = torch.ones(1, self.num_classes, 1, device=y.device).expand(len(y), -1, -1)
        return targets.pick(ones, labels, self.class_weight).flatten()
