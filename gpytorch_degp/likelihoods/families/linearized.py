"""Each row's log likelihood to second order in f, which is all that a linear or a random-effects model needs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .family import Family
from .mixtures import log_weights as log_chances
from .terms import Encoded, TargetTerms

_NUDGE = 1e-3


class Linearized:
    """The log likelihood of n rows' plain or packed targets. Outputs and their noise are n×O, in float64."""

    def __init__(self, families: Sequence[Family], y: Tensor, num_outputs: int | None = None) -> None:
        self._families, self._terms = families, TargetTerms([families], num_outputs or families[0].num_outputs)
        self._y = self._terms.encode(y, torch.float64)

    def log_probs(self, loc: Tensor, noise: Tensor) -> Tensor:
        """…×n×C, for a noise of shape …×n×O."""
        return self._terms(self._y, loc[None], torch.zeros_like(loc[None]), noise.unsqueeze(-3)).squeeze(-3)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _score(self, loc: Tensor, noise: Tensor) -> Tensor:
        loc = loc.detach().clone().requires_grad_()
        return torch.autograd.grad(self.log_probs(loc, noise.detach()).sum(), loc)[0]

    def __call__(self, loc: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """d log p / df, and the information about f. For a real target that is a normal noise's, 1 / noise."""
        score, information, count = self._score(loc, noise), torch.zeros_like(loc), len(self._families)
        noise = noise.expand_as(loc)
        for c, family in enumerate(self._families):
            targets, f, own = Encoded(*self._y[0, :, c].unbind(-1)), loc[:, c::count], information[:, c::count]
            reached = targets.present * (
                1 - targets.zero * (family.nonzero_logit is not None and family.base != "count")
            )
            if family.nonzero_logit is not None:
                chances = None if family.base == "count" else targets.exposure
                shut, opened = (part.exp() for part in log_chances(f[:, 1] + family.nonzero_logit, chances))
                slope = (f[:, 1] + family.nonzero_logit).sigmoid() * (1 if chances is None else chances)
                own[:, 1] = targets.present * slope.square() * shut / opened.clamp_min(1e-12)
            if family.base == "count":
                mean = (f[:, 0] + family.center).clamp_max(40).exp() * targets.exposure
                own[:, 0] = reached * mean / (1 + noise[:, c] * mean) * (1 if family.nonzero_logit is None else opened)
                continue
            for k, (odds, _, log_noise) in reversed(list(enumerate(family.each_mode))):
                chance = (f[:, 2 * k - 1] + odds).sigmoid() if k else torch.ones_like(reached)
                own[:, 2 * k] = reached * chance / (noise[:, c + 2 * k * count] * loc.new_tensor(log_noise).exp())
                if k:
                    own[:, 2 * k - 1], reached = reached * chance * (1 - chance), reached * (1 - chance)
        if (inexact := Encoded(*self._y[0].unbind(-1)).inexact > 0).any():  # An interval says less than a value.
            nudged = torch.cat([loc[:, :count] + _NUDGE, loc[:, count:]], 1)
            curvature, most = (score - self._score(nudged, noise))[:, :count] / _NUDGE, information[:, :count]
            # Far on the wrong side a Student-t flattens out, and the row would seem to say nothing.
            curvature = torch.maximum(curvature, score[:, :count].square() / 4)
            information[:, :count] = torch.minimum(curvature, most).where(inexact, most)
        return score, information
