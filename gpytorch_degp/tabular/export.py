"""A predictor as a graph from a read table to results in the target's units."""

from collections.abc import Sequence
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..prediction.portable import PortableOperations
from ..prediction.program import EXAMPLE_ROWS, Outputs, trace
from .distribution import mixing_of, posterior_parts, target_laws
from .predictor import Predictor


class _Summary(nn.Module):
    nodes: Tensor
    log_weights: Tensor

    def __init__(self, predictor: Predictor, outputs: Outputs) -> None:
        super().__init__()
        self.predictor, self.outputs = deepcopy(predictor).cpu().requires_grad_(False), outputs
        if predictor.families:
            for name, values in zip(
                ("nodes", "log_weights"), mixing_of(self.predictor.likelihood.deg_free), strict=True
            ):
                self.register_buffer(name, values)

    def forward(self, x: Tensor) -> Any:
        with PortableOperations():
            others = {"familiarity": self.predictor.familiarity_of(x)} if "familiarity" in self.outputs else {}
            return self.outputs.read(self.prediction(x), **others)

    def prediction(self, x: Tensor) -> Any:
        predictor, marginals = self.predictor, self.predictor.marginals(x)
        if not predictor.families:
            return predictor.classes(marginals)
        noise = predictor.likelihood.noise(marginals.log_noise)
        laws = target_laws(predictor.families, posterior_parts(marginals), noise, (self.nodes, self.log_weights))
        mean, epistemic, aleatoric = torch.stack([torch.stack(law.moments()) for law in laws], -1).squeeze(-1)
        return SimpleNamespace(mean=mean, variance=epistemic + aleatoric)


@torch.no_grad()
def export_predictor(
    predictor: Predictor, example: np.ndarray, *, outputs: Sequence[str] | None = None, level: float = 0.95
) -> torch.export.ExportedProgram:
    """``outputs`` and ``level`` are those of `export`."""
    summary = _Summary(predictor, chosen := Outputs(outputs, level))
    rows = torch.tensor(example[np.arange(EXAMPLE_ROWS) % len(example)])
    # An eager pass raises the usual errors, and keeps traced tensors out of the cache of draws.
    summary(rows)
    return trace(summary, (rows,), chosen.names_for(summary.prediction(rows)), free_sizes=False)
