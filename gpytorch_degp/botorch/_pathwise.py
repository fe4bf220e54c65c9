"""Lets BoTorch's pathwise tools, such as `PathwiseThompsonSampling`, draw functions from a `DEGPModel`."""

from typing import Any

import torch
from botorch.sampling.pathwise.paths import SamplePath
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from torch import Tensor

from .model import DEGPModel


class _Path(SamplePath):
    """BoTorch's layout: the samples' dimensions broadcast against the inputs' batch, and outcomes come before rows."""

    def __init__(self, model: DEGPModel, sample_shape: torch.Size) -> None:
        super().__init__()
        self._functions, self._sample_shape = model.sample_functions(sample_shape.numel()), sample_shape
        self._single = model.num_outputs == 1

    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        """The members are no batch of models, so there is nothing to choose."""

    def forward(self, X: Tensor) -> Tensor:
        values = self._functions(X if self._single or X.dim() == 2 else X.squeeze(-3))
        batch_shape = torch.broadcast_shapes(self._sample_shape, values.shape[1:-2])
        sample = torch.arange(len(values), device=values.device).view(*self._sample_shape, 1, 1, 1)
        values = values.movedim(0, -1).expand(*batch_shape, -1, -1, -1)
        chosen = values.gather(-1, sample.expand(*values.shape[:-1], 1)).squeeze(-1)
        return chosen.squeeze(-1) if self._single else chosen.mT


@DrawMatheronPaths.register(DEGPModel)
def _draw_paths(model: DEGPModel, *, sample_shape: torch.Size, **samplers: Any) -> _Path:
    if model.batch_shape:
        raise ValueError(f"Cannot draw paths from a batch {tuple(model.batch_shape)} of fantasies.")
    return _Path(model, torch.Size(sample_shape))
