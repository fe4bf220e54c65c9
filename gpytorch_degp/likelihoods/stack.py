"""The likelihoods of R runs that train side by side, whose members' outputs are R×M×n×O."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..distributions import ensemble_normal
from ..distributions.moments import white_variance

if TYPE_CHECKING:
    from .protocol import ObservationModel


class LikelihoodStack:
    """It takes the runs one after another, which suits any likelihood. A subclass takes them all at once."""

    def __init__(self, runs: Sequence["ObservationModel"]) -> None:
        self.runs = runs

    def parameters(self) -> list[nn.Parameter]:
        """Those of the likelihoods that train with the members."""
        return [p for run in self.runs for p in run.likelihood.parameters() if p.requires_grad]

    def encode(self, y: Tensor) -> Tensor:
        """All rows' targets as each run reads them, R×n×…. The other methods take some of these rows."""
        return y.expand(len(self.runs), *y.shape)

    def expected_log_prob(self, y: Tensor, values: Tensor, log_noise: Tensor | None, diagonal_factor: float) -> Tensor:
        """E_q log p(y | f), R×n."""
        return self._each_run("expected_log_prob", y, values, log_noise, diagonal_factor)

    def rough_losses(self, y: Tensor, values: Tensor, log_noise: Tensor | None) -> Tensor:
        """Each of T targets' negative log predictive density under each of G rough calibrations, G×R×n×T."""
        return -self._each_run("log_marginal", y, values, log_noise, 0.0)[None, ..., None]

    def _each_run(self, name: str, y: Tensor, values: Tensor, log_noise: Tensor | None, white: float) -> Tensor:
        results = []
        for position, (run, own) in enumerate(zip(self.runs, values, strict=True)):
            root = (own - own.mean(0)).permute(1, 2, 0) / len(own) ** 0.5
            diag = white_variance(root.detach().square().sum(-1).mean(), own.abs().mean(), white)
            q = ensemble_normal(own.mean(0), root, diag, None if log_noise is None else log_noise[position].mean(0))
            results.append(getattr(run, name)(y[position], q))
        return torch.stack(results)


class SoftmaxStack(LikelihoodStack):
    """Hard labels without class weights are taken at once. The temperatures stay as they are until calibration."""

    _TEMPERATURES = (0.8, 1.0, 1.25, 1.6)

    def parameters(self) -> list[nn.Parameter]:
        return []

    def encode(self, y: Tensor) -> Tensor:
        self._temperature = torch.stack([run.likelihood.temperature.detach() for run in self.runs]).view(-1, 1, 1, 1)
        self._plain = y.dim() == 1 and all(run.row_weights(y).eq(1).all() for run in self.runs)
        self._tempered = bool((self._temperature != 1).any())
        return super().encode(y.long() if self._plain else y)

    def _logits(self, values: Tensor) -> Tensor:
        return (values / self._temperature.to(values) if self._tempered else values).mT

    def expected_log_prob(self, y: Tensor, values: Tensor, log_noise: Tensor | None, diagonal_factor: float) -> Tensor:
        if not self._plain:
            return super().expected_log_prob(y, values, log_noise, diagonal_factor)
        # The members and their mirror images about the mean match q's first three moments.
        points = torch.cat([values, 2 * values.mean(1, keepdim=True) - values], 1)
        return self._logits(points).log_softmax(2).mean(1).gather(1, y.unsqueeze(1)).squeeze(1)

    def rough_losses(self, y: Tensor, values: Tensor, log_noise: Tensor | None) -> Tensor:
        if not self._plain:
            return super().rough_losses(y, values, log_noise)
        logits = self._logits(values) / values.new_tensor(self._TEMPERATURES).view(-1, 1, 1, 1, 1)
        chances = logits.softmax(3).mean(2).take_along_dim(y[None, :, None], 2)
        return -chances.clamp_min(1e-9).log().mT
