"""Functions drawn from q and its remainder, for any kernel, at a cost linear in the points.

A draw is q's mean plus fixed features times normal weights. The first features give q's exact dependence on the
remainder's values at some anchors around the training rows. The others are waves at the kernel's lengthscales, sized
to the variance that is then left. So the mean and the variance are exact everywhere, and the correlations are as good
as the anchors and the waves.
"""

from dataclasses import replace

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .remainder import Remainder
from .remainder_conditioning import Observations
from .remainder_process import Process
from .remainder_regression import cross_covariance

_ANCHOR_VALUES, _LEAST_ANCHORS, _WAVES = 256, 8, 128


class PathFeatures:
    """The features of one state of a remainder. They are the same whenever they are built from that state.

    Attributes:
        size: The number of normal weights in a draw.
    """

    @torch.no_grad()
    def __init__(self, remainder: Remainder, observations: Observations | None, rank: int) -> None:
        generator, stored, num_outputs = torch.Generator().manual_seed(0), remainder.rows, len(remainder.offset)
        count, (low, high) = max(_LEAST_ANCHORS, _ANCHOR_VALUES // num_outputs), stored.aminmax(dim=0)
        near = stored[torch.randint(len(stored), (count,), generator=generator)]
        box = torch.lerp(low, high, 1.6 * torch.rand(near.shape, generator=generator).to(near) - 0.3)
        rows = torch.lerp(near, box, (2 * torch.rand(count, 1, generator=generator).to(near)).clamp_max(1))
        _, prior_variance, explained = remainder.prior_terms(rows)
        zeros = rows.new_zeros(count, num_outputs)
        root, one = rows.new_zeros(count, num_outputs, rank), rows.new_ones(())
        anchors = Process(remainder.kernel, rows, zeros, root, prior_variance.sqrt(), explained, zeros + 1, zeros, one)
        self._anchors = anchors if observations is None else replace(observations(anchors), mean=zeros)
        covariance = self._anchors.covariance_with(self._anchors)
        jitter = 1e-6 * covariance.diagonal(dim1=-2, dim2=-1).abs() + 1e-9 * prior_variance.mean()
        self._upper = torch.linalg.cholesky(covariance + jitter.diag_embed(), upper=True)
        draws = torch.randn(stored.shape[-1] + rank + num_outputs, _WAVES, generator=generator).to(stored)
        frequencies, self._directions = draws.split([stored.shape[-1], rank + num_outputs])
        self._frequencies = frequencies * _inverse_lengthscales(remainder.kernel, stored).unsqueeze(-1)
        self.size = count * num_outputs + 2 * _WAVES

    def __call__(self, q: Process) -> Tensor:
        """…×nC×size. Each row's squared norm is q's variance."""
        cross = q.covariance_with(self._anchors)
        if self._upper.dim() == 2:
            anchored = torch.linalg.solve_triangular(self._upper, cross.flatten(0, -2), upper=True, left=False)
            anchored = anchored.view(cross.shape)
        else:
            anchored = torch.linalg.solve_triangular(self._upper, cross, upper=True, left=False)
        variance = q.variance()
        left = variance - anchored.square().sum(-1).unflatten(-1, variance.shape[-2:])
        own = (left - q.root.square().sum(-1)).clamp_min(1e-12 * variance).sqrt()
        rank = q.root.shape[-1]
        sizes = q.root @ self._directions[:rank] + own.unsqueeze(-1) * self._directions[rank:]
        sizes = sizes * (left.clamp_min(1e-12 * variance) / sizes.square().sum(-1)).sqrt().unsqueeze(-1)
        phases = (q.rows @ self._frequencies).unsqueeze(-2)
        waves = ((sizes * wave).flatten(-3, -2) for wave in (phases.cos(), phases.sin()))
        return torch.cat([anchored, *waves], -1) * q.scale.sqrt()


def _inverse_lengthscales(kernel: Kernel, rows: Tensor) -> Tensor:
    """How fast the kernel's correlation falls along each input, from the first stored row."""
    steps = (rows.amax(0) - rows.amin(0)) / 100
    steps = steps.where(steps > 0, 0.01)
    start, moved = rows[:1].expand(len(steps), -1), rows[:1] + steps.diag()
    first, second, both = (
        cross_covariance(kernel, *x, diag=True) for x in [(start,) * 2, (moved,) * 2, (start, moved)]
    )
    correlation = (both / (first * second).sqrt()).nan_to_num(1.0).clamp(1e-6, 1)
    return (-2 * correlation.log()).sqrt() / steps
