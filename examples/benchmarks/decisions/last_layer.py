"""The variational Bayesian last layer (VBLL) model of `botorch_community`, as a peer in optimisation."""

import torch
from botorch.utils.transforms import normalize, standardize, unnormalize
from botorch_community.models.vblls import VBLLModel

COLD_STEPS, WARM_STEPS = 800, 250
"""Sized to take about as long as DE-GP. Its own default is up to 10,000 epochs from scratch."""


class LastLayer:
    """Proposes by Thompson sampling, as its authors do. Its `posterior` has no covariance for a batch's improvement."""

    def __init__(self, X: torch.Tensor, Y: torch.Tensor, bounds: torch.Tensor, previous: "LastLayer | None") -> None:
        self.bounds = bounds
        self.model = previous.model if previous else VBLLModel(in_features=X.shape[-1], device=X.device)
        settings = {"num_epochs": WARM_STEPS if previous else COLD_STEPS, "batch_size": len(X), "lr": 0.005}
        self.model.fit(2 * normalize(X, bounds) - 1, standardize(Y), optimization_settings=settings)

    def propose(self, batch: int) -> torch.Tensor:
        best = torch.stack([self._maximise(self.model.sample()) for _ in range(batch)])
        return unnormalize((best + 1) / 2, self.bounds)

    def _maximise(self, function: torch.nn.Module) -> torch.Tensor:
        """Projected gradient ascent from the best 4 of 256 uniform points."""
        points = 2 * torch.rand(256, self.bounds.shape[1], dtype=self.bounds.dtype) - 1
        points = points[function(points).flatten().topk(4).indices].requires_grad_()
        optimizer = torch.optim.Adam([points], 0.05, maximize=True)
        for _ in range(50):
            (points.grad,) = torch.autograd.grad(function(points).sum(), points)
            optimizer.step()
            points.data.clamp_(-1, 1)
        return points.detach()[function(points).argmax()]
