"""q(v): the whitened Gaussian of an SVGP, for each output."""

import torch
from torch import Tensor, nn

from .._internal.state import Resizable


class InducingValues(Resizable):
    """v ~ N(mean, root·rootᵀ), where f's own part is φᵀv and the prior is N(0, I).

    Attributes:
        mean: C×m.
        root: C×m×m, or 1×m×m if the outputs share it, or 1×mC×mC under a multitask kernel. Only its lower triangle
            counts.
    """

    def __init__(self, shared: bool) -> None:
        super().__init__()
        self.shared, self.mean, self.root = shared, nn.Parameter(torch.zeros(0, 0)), nn.Parameter(torch.zeros(0, 0, 0))

    def reset(self, outputs: int, count: int) -> None:
        roots = torch.eye(count).expand(1 if self.shared else outputs, -1, -1)
        self.assign(mean=torch.zeros(outputs, count), root=roots)

    def join_outputs(self) -> None:
        """Give all outputs one joint covariance, if they do not have it yet."""
        if self.root.shape[-1] != self.mean.numel():
            self.assign(root=torch.eye(self.mean.numel()).unsqueeze(0))

    def forward(self, features: Tensor, lead: torch.Size, tasks: int) -> tuple[Tensor, Tensor]:
        """From φ (``lead``×G×nT×mT) to the mean (``lead``×n×C), and a root of the covariance in the form of φ."""
        mean, root = self.mean.to(features.dtype), self.root.to(features.dtype).tril()
        carried = features @ (root if len(root) == 1 else root.view(*lead, -1, *root.shape[-2:]))
        if tasks > 1:
            return (features[0] @ mean.T.reshape(-1, 1)).view(-1, tasks), carried
        mean = mean.view(*lead, -1, mean.shape[-1])
        if features.shape[-3] == 1:
            return features.squeeze(-3) @ mean.mT, carried
        return (features * mean.unsqueeze(-2)).sum(-1).mT, carried

    def kl(self, lead: torch.Size) -> Tensor:
        """KL(q(v) ‖ N(0, I)) for each GP of a batch."""
        root = self.root.tril()
        by_root = root.square().sum((-2, -1)) - (root.diagonal(dim1=-2, dim2=-1).square().log() + 1).sum(-1)
        terms = self.mean.square().sum(-1) + by_root * (self.mean.shape[-1] / root.shape[-1])
        return terms.view(*lead, -1).sum(-1) / 2

    @torch.no_grad()
    def solve(self, gram: Tensor, projection: Tensor) -> None:
        """Become the optimum for Gaussian observations, from Σ φφᵀ/σ² (G×mT×mT) and Σ φ·residual/σ² (mT×C/T)."""
        identity = torch.eye(gram.shape[-1]).to(gram)
        precision = gram + identity
        columns = projection.unsqueeze(0) if len(gram) == 1 else projection.T.unsqueeze(-1)
        mean = torch.cholesky_solve(columns, torch.linalg.cholesky(precision))
        # The factor of the reversed precision, reversed and inverted, is a lower triangular root of its inverse.
        lower = torch.linalg.cholesky((precision.mean(0) if len(self.root) == 1 else precision).flip(-2, -1))
        root = torch.linalg.solve_triangular(lower.flip(-2, -1).mT, identity, upper=False)
        mean = mean.reshape(-1, len(self.mean)).T if len(gram) == 1 else mean.squeeze(-1)
        self.assign(mean=mean, root=root.expand_as(self.root))
