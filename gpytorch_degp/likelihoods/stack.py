"""The likelihoods of R runs that train in the same steps, as one. The moments of q are R×n×O."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..distributions.moments import Moments, centring_basis
from .families.family import BINARY_NOISE
from .families.likelihood import TargetLikelihood
from .families.terms import TargetTerms
from .noise_output import LOG_NOISE_RANGE


class LikelihoodStack(Protocol):
    """The likelihoods' own parameters stay as they are until calibration."""

    def encode(self, y: Tensor) -> Tensor:
        """All rows' targets as each run reads them, R×n×…. The other methods take some of these rows."""

    def expected_log_prob(self, y: Tensor, q: Moments) -> Tensor:
        """E_q log p(y | f), R×n."""

    def log_marginal(self, y: Tensor, q: Moments, scale: Tensor, floor: Tensor) -> Tensor:
        """A quick log predictive density of each of T targets under each of G calibrations, G×R×n×T.

        ``scale`` multiplies the noise's variance or the squared temperature, and ``floor`` times the typical noise
        adds to the noise. Both are G×1×1×1.
        """


def side_by_side(likelihoods: Sequence[Any]) -> LikelihoodStack:
    """For uncalibrated likelihoods: `TargetLikelihood`s with noise outputs, or softmaxes with class indices."""
    if isinstance(likelihoods[0], TargetLikelihood):
        return _TargetStack(likelihoods)
    return _SoftmaxStack(len(likelihoods))


class _SoftmaxStack:
    def __init__(self, num_runs: int) -> None:
        self._num_runs = num_runs
        self._to_members: Tensor | None = None

    def encode(self, y: Tensor) -> Tensor:
        return y.long().expand(self._num_runs, -1)

    def _logits(self, q: Moments) -> Tensor:
        """The members and their mirror images about the mean, R×2M×O×n, which match q's first three moments."""
        if self._to_members is None:
            count = q.root.shape[-1] + 1
            members = count * centring_basis(count).to(q.root)
            self._to_members = torch.cat([members, -members])
        return q.mean.mT.unsqueeze(1) + torch.einsum("pk,rnok->rpon", self._to_members, q.root)

    def expected_log_prob(self, y: Tensor, q: Moments) -> Tensor:
        return self._logits(q).log_softmax(2).mean(1).gather(1, y.unsqueeze(1)).squeeze(1)

    def log_marginal(self, y: Tensor, q: Moments, scale: Tensor, floor: Tensor) -> Tensor:
        members = self._logits(q).chunk(2, 1)[0]
        probs = (members * scale.to(members).rsqrt().unsqueeze(-1)).softmax(3).mean(2)
        return probs.take_along_dim(y[None, :, None], 2).clamp_min(1e-9).log().mT


class _TargetStack:
    def __init__(self, likelihoods: Sequence[TargetLikelihood]) -> None:
        self._terms = TargetTerms([each.families for each in likelihoods], likelihoods[0].num_outputs)
        binary = [each.binary_outputs for each in likelihoods]
        self._binary = likelihoods[0].log_scale.new_tensor(binary)[:, None] > 0 if any(map(any, binary)) else None

    def encode(self, y: Tensor) -> Tensor:
        return self._terms.encode(y)

    def _variance_and_noise(self, q: Moments) -> tuple[Tensor, Tensor]:
        assert q.log_noise is not None
        noise = q.log_noise.clamp(*LOG_NOISE_RANGE).exp()
        noise = noise if self._binary is None else noise.masked_fill(self._binary, BINARY_NOISE)
        return q.root.square().sum(-1) + q.diag, noise

    def expected_log_prob(self, y: Tensor, q: Moments) -> Tensor:
        return self._terms(y, q.mean, *self._variance_and_noise(q), weighted=True).sum(-1)

    def log_marginal(self, y: Tensor, q: Moments, scale: Tensor, floor: Tensor) -> Tensor:
        variance, noise = self._variance_and_noise(q)
        noise = scale.to(noise) * noise + floor.to(noise) * noise.log().mean(1, keepdim=True).exp()
        return self._terms(y, q.mean, variance, noise, predictive=True)
