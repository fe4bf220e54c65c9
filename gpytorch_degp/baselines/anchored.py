"""Ensembles whose members are regularised towards their own draw from the prior."""

import math

import torch
from torch import Tensor, nn

from ..ensembles import BaseEnsemble
from .base import NetworkMethod
from .prior import DEFAULT_PRIOR, WeightPrior, prior_variances


class PriorDraw(nn.Module):
    """One draw of all members' weights from the prior, kept in buffers."""

    def __init__(self, prior: WeightPrior, ensemble: BaseEnsemble) -> None:
        super().__init__()
        variances = prior_variances(prior, ensemble)
        self._names = list(variances)
        for position, (name, variance) in enumerate(variances.items()):
            self.register_buffer(str(position), torch.randn_like(ensemble.get_parameter(name)) * math.sqrt(variance))

    def by_name(self) -> dict[str, Tensor]:
        return dict(zip(self._names, self.buffers(), strict=True))


class AnchoredEnsemble(NetworkMethod):
    """Randomised MAP sampling, or RMS (Pearce et al., 2018): each member's prior is centred on a prior draw.

    For a linear model the members have the posterior's mean. Their variance is right where the data
    say nothing, and too small elsewhere; `BootstrapEnsemble` corrects that.

    Args:
        ensemble: The members.
        prior: Where the anchors come from, and how tightly they hold.
        start_at_anchors: Whether to overwrite the members' weights with their anchors now. Frozen
            weights are never touched.
        noise_outputs: As for `DeepEnsemble`.
    """

    def __init__(
        self,
        ensemble: BaseEnsemble,
        *,
        prior: WeightPrior = DEFAULT_PRIOR,
        start_at_anchors: bool = True,
        noise_outputs: bool = False,
    ) -> None:
        super().__init__(ensemble, prior, noise_outputs)
        self._draw(prior)
        if start_at_anchors:
            with torch.no_grad():
                for name, anchor in self.anchors.by_name().items():
                    ensemble.get_parameter(name).copy_(anchor)

    def _draw(self, prior: WeightPrior) -> None:
        """Fix the randomness that sets the members apart."""
        self.anchors = PriorDraw(prior, self.ensemble)

    def _centres(self) -> dict[str, Tensor]:
        return self.anchors.by_name()
