"""A predictor as a graph from a read table to results in the target's units."""

from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn

from .distribution import mixing_of, posterior_parts, target_laws
from .predictor import Predictor


class _Summary(nn.Module):
    nodes: Tensor
    log_weights: Tensor

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.predictor = deepcopy(predictor).cpu().requires_grad_(False)
        if predictor.families:
            for name, values in zip(
                ("nodes", "log_weights"), mixing_of(self.predictor.likelihood.deg_free), strict=True
            ):
                self.register_buffer(name, values)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        predictor, marginals = self.predictor, self.predictor.marginals(x)
        if not predictor.families:
            classes = predictor.classes(marginals)
            return classes.probs, classes.mutual_information
        noise = predictor.likelihood.noise(marginals.log_noise)
        laws = target_laws(predictor.families, posterior_parts(marginals), noise, (self.nodes, self.log_weights))
        mean, epistemic, aleatoric = torch.stack([torch.stack(law.moments()) for law in laws], -1).squeeze(-1)
        return mean, epistemic + aleatoric


@torch.no_grad()
def export_predictor(predictor: Predictor, example: np.ndarray) -> torch.export.ExportedProgram:
    summary = _Summary(predictor)
    rows = torch.tensor(example[np.arange(5) % len(example)])  # Sizes 0 and 1 would be fixed in the graph.
    summary(rows)  # An eager pass keeps traced tensors out of the cache of draws.
    return torch.export.export(summary, (rows,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), strict=False)
