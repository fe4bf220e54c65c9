"""A trained model as a graph that runs without this package."""

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn

from .._checks import check_rows
from .._modes import evaluating
from ..likelihoods.compatibility import CLASSIFICATION
from ..models import as_method
from .classification import ClassificationPrediction, integrate_classes
from .noise import additive_noise
from .predict import device_of, predict
from .regression import additive_moments

_NUM_SAMPLES = 1024


class _Summary(nn.Module):
    def __init__(self, model: nn.Module, likelihood: Likelihood) -> None:
        super().__init__()
        self.method, self.likelihood = as_method(model), likelihood

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        marginals = self.method.scaled_marginals(x)
        if isinstance(self.likelihood, CLASSIFICATION):
            classes = ClassificationPrediction(*integrate_classes(self.likelihood, marginals, _NUM_SAMPLES))
            return classes.probs, classes.mutual_information
        noise = additive_noise(self.likelihood, marginals.log_noise, None)
        if noise is None:
            raise TypeError(f"Export needs additive noise or classes, got {type(self.likelihood).__name__}.")
        mean, epistemic, aleatoric = additive_moments(marginals.loc, marginals.component_variance, noise)
        return mean.squeeze(-1), (epistemic + aleatoric).squeeze(-1)


def export(model: nn.Module, likelihood: Likelihood, example: Tensor) -> torch.export.ExportedProgram:
    """Export prediction with `torch.export`, for any number of rows. The graph does not check its inputs.

    Args:
        model: A trained model.
        likelihood: The one it was trained with.
        example: One or more rows of inputs.

    Returns:
        A program from inputs to (mean, variance), or for classes to (probabilities, mutual information).

    Example:
        >>> torch.export.save(export(model, likelihood, x), "model.pt2")
        >>> mean, variance = torch.export.load("model.pt2").module()(x_new)
    """
    row = check_rows("example inputs", example)[:1].to(device_of(model))
    # An eager pass raises the usual errors, and keeps traced tensors out of the cache of draws.
    predict(model, likelihood, row, num_samples=_NUM_SAMPLES)
    with evaluating(model, likelihood), torch.no_grad():
        rows = torch.cat([row] * 3)  # Sizes 0 and 1 would be fixed in the graph.
        return torch.export.export(
            _Summary(model, likelihood), (rows,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
        )
