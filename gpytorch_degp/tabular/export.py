"""A predictor as a graph from a read table to results in the target's units."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..likelihoods import as_observation_model
from ..prediction import RegressionPrediction
from ..prediction.families import FamilyMixture
from ..prediction.portable import PortableOperations
from ..prediction.program import Outputs, trace
from .predictor import Predictor


class _Summary(nn.Module):
    def __init__(self, predictor: Predictor, outputs: Outputs) -> None:
        super().__init__()
        self.predictor, self.outputs = deepcopy(predictor).cpu().requires_grad_(False), outputs

    def forward(self, x: Tensor, exposure: Tensor | None = None) -> Any:
        with PortableOperations():
            familiarity = self.predictor.familiarity_of(x) if "familiarity" in self.outputs else None
            return self.outputs.read(self.prediction(x, exposure).with_familiarity(familiarity))

    def prediction(self, x: Tensor, exposure: Tensor | None = None) -> Any:
        predictor, marginals = self.predictor, self.predictor.marginals(x)
        if not predictor.families:
            return predictor.classes(marginals)
        mixture = FamilyMixture(as_observation_model(predictor.likelihood), marginals, exposure)
        return RegressionPrediction.from_mixture(mixture)


@torch.no_grad()
def export_predictor(
    predictor: Predictor, example: np.ndarray, *, outputs: Sequence[str] | None = None, level: float = 0.95
) -> torch.export.ExportedProgram:
    """``outputs`` and ``level`` are those of `export`. After a fit with exposures, the program takes them too."""
    summary = _Summary(predictor, chosen := Outputs(outputs, level))
    rows = torch.tensor(example[np.arange(5) % len(example)])
    exposed = getattr(predictor.likelihood, "has_exposure", False)
    inputs = (rows, rows.new_ones(len(rows))) if exposed else (rows,)
    # An eager pass raises the usual errors, and keeps traced tensors out of the cache of draws.
    summary(*inputs)
    return trace(summary, inputs, chosen.names_for(summary.prediction(rows)))
