"""Dropout left on at prediction."""

from copy import copy

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from .._internal.checks import check_count
from .._internal.random import seeded
from ..data import rows as _rows
from ..data.rows import Inputs
from .base import NetworkMethod, single
from .prior import WeightPrior

_ROWS_A_PASS = 1024


class MCDropout(NetworkMethod):
    """Monte Carlo dropout: the mixture of one network under many dropout masks.

    At prediction the dropout layers stay on, while batch norm and all else is in evaluation mode. All
    rows share the same fixed masks, so each sample is one function and predictions are repeatable.

    Args:
        network: Maps n inputs to n×C outputs, and has `torch.nn.Dropout` layers of any kind, whose inputs
            have the rows first. Dropout that is not a layer, such as an LSTM's own, is off at prediction.
        num_samples: Masks to predict with.
        prior: For weight decay.
        noise_outputs: As for `DeepEnsemble`.
    """

    _adopted_settings = (*NetworkMethod._adopted_settings, "num_samples")
    _checked_settings = (*NetworkMethod._checked_settings, "_dropout_rates")

    def __init__(
        self,
        network: nn.Module,
        *,
        num_samples: int = 64,
        prior: WeightPrior | None = None,
        noise_outputs: bool = False,
    ) -> None:
        super().__init__(single(network), prior, noise_outputs)
        self.num_samples = check_count("num_samples", num_samples)
        if not self._dropout_layers():
            raise ValueError(
                "Expected a network with dropout layers, got none with p > 0. Add torch.nn.Dropout(0.1) after "
                "its activations."
            )

    @property
    def _dropout_rates(self) -> str:
        return " ".join(dict.fromkeys(f"{layer.p:g}" for layer in self._dropout_layers()))

    def _dropout_layers(self) -> list[_DropoutNd]:
        return [module for module in self.ensemble.modules() if isinstance(module, _DropoutNd) and module.p > 0]

    def _predictive_outputs(self, x: Inputs) -> Tensor:
        num_rows = _rows.count(x)
        masks, twin, parts = _Masks(self.num_samples, num_rows), self._twin(), []
        for layer in twin._dropout_layers():
            layer.register_forward_hook(masks.apply)
        # Few rows go through the network under several masks at once.
        for samples in torch.arange(self.num_samples).split(max(1, _ROWS_A_PASS // num_rows)):
            masks.start_pass(samples)
            outputs = twin._outputs(_rows.join([x] * len(samples)))
            parts.append(outputs[0].unflatten(0, (len(samples), num_rows)))
        return torch.cat(parts)


class _Masks:
    """The masks of one prediction. Each call of a dropout layer within a pass has its own."""

    def __init__(self, num_samples: int, num_rows: int) -> None:
        self._num_samples, self._num_rows = num_samples, num_rows
        self._drawn: list[tuple[Tensor, Tensor]] = []

    def start_pass(self, samples: Tensor) -> None:
        self._samples, self._calls = samples, 0

    def apply(self, layer: nn.Module, _: object, hidden: Tensor) -> Tensor:
        if len(hidden) != len(self._samples) * self._num_rows:
            raise ValueError(
                f"Expected the inputs of {layer} to have one entry for each row in their first dimension, got "
                f"shape {tuple(hidden.shape)}. Build sequence layers with batch_first=True."
            )
        if self._calls == len(self._drawn):
            self._drawn.append(self._draw(layer, hidden))
        offset, scale = (part[self._samples].unsqueeze(1) for part in self._drawn[self._calls])
        self._calls += 1
        return torch.addcmul(offset, scale, hidden.unflatten(0, (-1, self._num_rows))).flatten(0, 1)

    def _draw(self, layer: nn.Module, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Given its mask, every kind of dropout is affine. Its values at 0 and 1 give the offset and scale."""
        active, values = copy(layer).train(), []
        for fill in (0.0, 1.0):
            with seeded(self._calls):  # A dropout layer takes no generator.
                constant = torch.full((self._num_samples, *hidden.shape[1:]), fill, device="cpu")
                values.append(active.forward(constant).to(hidden))
        return values[0], values[1] - values[0]
