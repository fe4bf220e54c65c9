"""Functions drawn from a `Process`, for any kernel, at a cost linear in the points.

A draw is q's mean plus fixed features times normal weights. The first features give q's exact dependence on its
values at some anchors. The others are waves at the kernel's frequencies, sized to the variance that is then left. So
the mean and the variance are exact everywhere, and the correlations are as good as the anchors and the waves.
"""

from functools import partial

import scipy
import torch
from torch import Tensor

from ..distributions.marginals import normal_draws
from .process import Process
from .solver import solve_lower

_ANCHOR_VALUES, _LEAST_ANCHORS, _WAVES = 256, 8, 128


def anchor_count(outputs: int) -> int:
    return max(_LEAST_ANCHORS, _ANCHOR_VALUES // outputs)


def rows_around(landmarks: Tensor, count: int) -> Tensor:
    """The same ``count`` rows at every call: among the ``landmarks`` (m×d), and up to 30% of their range beyond."""
    generator, (low, high) = torch.Generator().manual_seed(0), landmarks.aminmax(dim=0)
    order = torch.randperm(max(count, len(landmarks)), generator=generator, device="cpu")
    near, uniform = landmarks[order[:count] % len(landmarks)], partial(torch.rand, generator=generator, device="cpu")
    box = torch.lerp(low, high, 1.6 * uniform(near.shape).to(near) - 0.3)
    return torch.lerp(near, box, (3 * uniform(count, 1).to(near) - 1).clamp(0, 1))


class PathFeatures:
    """The features that go with these ``anchors``. They are the same whenever they are built from them.

    Attributes:
        size: The number of normal weights in a draw.
    """

    def __init__(self, anchors: Process, *, waves: bool = True) -> None:
        self._anchors, covariance = anchors, anchors.covariance_with(anchors)
        prior_variance = anchors.prior_std.square().mean(-1, keepdim=True)
        jitter = 1e-7 * covariance.diagonal(dim1=-2, dim2=-1).abs() + 1e-9 * prior_variance
        for factor in (1, 1e3, 1e6, 1e9):  # A kernel in float32 needs more.
            self._cholesky, failed = torch.linalg.cholesky_ex(covariance + (factor * jitter).diag_embed())
            if not failed.any():
                break
        else:
            raise ValueError("Expected a finite covariance to draw functions from. Has training diverged?")
        self._frequencies = _frequencies(anchors) if waves else None
        generator = torch.Generator().manual_seed(0)
        draws = torch.randn(sum(anchors.root.shape[-2:]), _WAVES, generator=generator, device="cpu")
        self._directions = draws.sign().to(covariance)
        self.size = covariance.shape[-1] + 2 * _WAVES * waves

    def __call__(self, q: Process) -> Tensor:
        """…×nC×size. With waves, each row's squared norm is q's variance."""
        anchored = solve_lower(self._cholesky, q.covariance_with(self._anchors).mT).mT
        if self._frequencies is None:
            return anchored * q.scale.sqrt()
        variance = q.variance()
        left = variance - anchored.square().sum(-1).unflatten(-1, variance.shape[-2:])
        own = (left - q.root.square().sum(-1)).clamp_min(1e-12 * variance).sqrt()
        rank = q.root.shape[-1]
        sizes = q.root @ self._directions[:rank] + own.unsqueeze(-1) * self._directions[rank:]
        sizes = sizes * (left.clamp_min(1e-12 * variance) / sizes.square().sum(-1)).sqrt().unsqueeze(-1)
        phases = (q.rows @ self._frequencies).unsqueeze(-2)
        waves = ((sizes * wave).flatten(-3, -2) for wave in (phases.cos(), phases.sin()))
        return torch.cat([anchored, *waves], -1) * q.scale.sqrt()


@torch.no_grad()
def _frequencies(q: Process) -> Tensor:
    """d×W draws from the mixture of Gaussian spectra that best gives the kernel's correlation around one row."""
    rows = q.rows.flatten(0, -2)
    start, (low, high) = rows[len(rows) // 2], rows.aminmax(dim=0)
    room = (high - start).where(high - start > start - low, low - start)  # A kernel may be defined only in this box.
    room = room.where(room != 0, start).where((room != 0) | (start != 0), 1)

    def correlation(shares: Tensor) -> Tensor:
        """With the rows that are these ``shares`` of the way to the box's far corner."""
        points = torch.cat([start[None], start + shares * room]).expand(*q.kernel.lead, -1, -1)
        size = len(shares) + 1
        covariance = q.shared(q.kernel(points, points), size).reshape(-1, size, size)
        std = covariance.diagonal(dim1=-2, dim2=-1).sqrt()
        return (covariance[:, 0] / (std[:, :1] * std)).mean(0)[1:].nan_to_num(1.0)

    steps = torch.full_like(room, 0.01)
    for _ in range(3):  # Each column's inverse lengthscale, measured ever closer to half a lengthscale away.
        found = torch.cat([correlation(part) for part in steps.diag().split(256)]).clamp(1e-3, 1 - 1e-12)
        rates = (-2 * found.log()).sqrt() / steps
        steps = (0.5 / rates).clamp_max(1)
    moves = (torch.logspace(-2, 1, 25).to(rows).unsqueeze(-1) / rates / len(rates) ** 0.5).clamp_max(1)
    lags, fall = (moves * rates).norm(dim=-1, keepdim=True), (1 - correlation(moves)).cummax(0).values
    scales = torch.logspace(-1.5, 2.5, 17).to(rows)
    weights = fall.clamp_min(1e-6).rsqrt()  # Near rows decide how smooth a draw looks.
    design = -(-(lags * scales).square() / 2).expm1() * weights.unsqueeze(-1)
    shares = rows.new_tensor(scipy.optimize.nnls(design.cpu(), (fall * weights).cpu(), maxiter=2000)[0])
    shares[0] += (1 - shares.sum()).clamp_min(0)
    levels = (torch.arange(_WAVES).to(rows) + 0.5) / _WAVES * shares.sum()
    chosen = scales[torch.searchsorted(shares.cumsum(0), levels).clamp_max(len(scales) - 1)]
    return normal_draws(len(room), _WAVES).to(rows) * (rates / room).unsqueeze(-1) * chosen
