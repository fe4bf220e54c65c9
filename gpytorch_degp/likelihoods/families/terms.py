"""The expected log likelihood of R runs at once, whose members' outputs are R×M×n×O."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import softplus

from .family import Family
from .laws import negative_binomial

_DEG_FREE = 8.5  # `HeteroscedasticLikelihood`'s in training.
_T_CONSTANT = math.lgamma((_DEG_FREE + 1) / 2) - math.lgamma(_DEG_FREE / 2) - math.log(_DEG_FREE * math.pi) / 2


def class_log_probs(outputs: Tensor, labels: Tensor) -> Tensor:
    """E_q log p(y | f), R×n, for labels R×n."""
    log_probs = _sigma_points(outputs).transpose(2, 3).log_softmax(2).mean(1)
    return log_probs.gather(1, labels.unsqueeze(1)).squeeze(1)


class TargetTerms:
    """The expected log likelihood of runs that may each give C targets other families.

    The outputs are C working values, then C gates if any family has one, and then a noise output for each of those.
    """

    def __init__(self, families: Sequence[Sequence[Family]], diagonal_factor: float, device: torch.device) -> None:
        def table(read: Callable[[Family], float]) -> Tensor:
            return torch.tensor([[read(family) for family in run] for run in families], device=device).unsqueeze(1)

        self._counts, self._gated = table(lambda f: f.base == "count"), table(lambda f: f.gate is not None)
        self._center, self._gate = table(lambda f: f.center * (f.base == "count")), table(lambda f: f.gate or 0.0)
        self._any_count, self._all_counts, self._any_gate = self._counts.any(), self._counts.all(), self._gated.any()
        self._white = diagonal_factor

    @staticmethod
    def encode(families: Sequence[Family], y: Tensor) -> Tensor:
        """n×C×3: the working value or the count, the variance that rounding hides, and whether the target is 0."""
        columns = []
        for family, values in zip(families, y.T, strict=True):
            ends = torch.stack([family.to_working(values + half * family.whole) for half in (-0.5, 0.5)])
            working = values if family.base == "count" else family.to_working(values)
            hidden = (ends.diff(dim=0)[0].square() / 12).clamp_max(1).nan_to_num() * (family.base != "count")
            columns.append(torch.stack([working, hidden, values == 0], -1))
        return torch.stack(columns, 1).float()

    def __call__(self, outputs: Tensor, targets: Tensor, *, widen: Tensor | None = None) -> Tensor:
        """R×n×C, for encoded targets R×n×C×3.

        With ``widen``, G×2, it is a quick predictive log probability instead, G×R×n×C, under each of G factors on the
        noise and shares of the mean noise to add to it.
        """
        y, hidden, zero = targets.unbind(-1)
        count, (values, log_noise) = y.shape[-1], outputs.chunk(2, -1)
        f, noise = values[..., :count], log_noise[..., :count].mean(1).clamp(-16, 16).exp()
        if widen is not None:
            factor, share = widen.T.view(2, -1, 1, 1, 1)
            noise = factor * noise + share * noise.log().mean(1, keepdim=True).exp()
        result = torch.zeros_like(noise)
        if not self._all_counts:
            result = self._student_t(f, y, hidden, noise, widen is None)
        if self._any_count:
            log_mean = (_sigma_points(f) if widen is None else f.mean(1, keepdim=True)) + self._center.unsqueeze(1)
            size = 1 / noise.clamp(1e-4, 1e3).unsqueeze(-3).double()
            masses = negative_binomial((y * self._counts).unsqueeze(1).double(), log_mean, size).mean(-3)
            result = torch.where(self._counts, masses.float(), result)
        if not self._any_gate:
            return result
        gates = values[..., count:]
        logits = (_sigma_points(gates) if widen is None else gates.mean(1, keepdim=True)) + self._gate.unsqueeze(1)
        shut, through = -softplus(logits).mean(1), result - softplus(-logits).mean(1)
        at_zero = torch.where(self._counts, torch.logaddexp(shut, through), shut)
        return torch.where(self._gated, torch.where(zero > 0, at_zero, through), result)

    def _student_t(self, f: Tensor, y: Tensor, hidden: Tensor, noise: Tensor, training: bool) -> Tensor:
        mean = f.mean(1)
        variance = (f - mean.unsqueeze(1)).square().mean(1)
        squares = (y - mean).square() + hidden
        if training:
            squares = squares + variance + self._white * variance.detach().mean((1, 2), keepdim=True)
        else:
            noise = noise + variance
        log_prob = _T_CONSTANT - noise.log() / 2 - (_DEG_FREE + 1) / 2 * (squares / (_DEG_FREE * noise)).log1p()
        if not training:
            return log_prob
        # As in `HeteroscedasticLikelihood`, the gradient is weighted so that no row is given up on early.
        weight = noise.detach().sqrt()
        return torch.lerp(log_prob.detach(), log_prob, weight / weight.mean(1, keepdim=True))


def _sigma_points(values: Tensor) -> Tensor:
    """The members and their mirror images about the mean, which match q's first three moments."""
    return torch.cat([values, 2 * values.mean(1, keepdim=True) - values], 1)
