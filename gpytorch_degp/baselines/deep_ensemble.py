"""Point estimates: one network, or several from different first weights."""

from torch import nn

from ..ensembles import BaseEnsemble
from .base import NetworkMethod, single
from .prior import DEFAULT_PRIOR, WeightPrior


class DeepEnsemble(NetworkMethod):
    """Independently trained members, predicting as an equal mixture (Lakshminarayanan et al., 2017).

    Args:
        ensemble: The members.
        prior: Without one, each member maximises the likelihood (DE). With one, each is a MAP
            estimate (rDE), and the ``kl_weight`` of `fit` is the regularisation coefficient.
        noise_outputs: Whether the second half of each member's outputs is its own log noise variance,
            for `HeteroscedasticLikelihood`.

    Example:
        >>> model = DeepEnsemble(MLPEnsemble(4, (64, 64), 1, num_members=10), prior=WeightPrior())
    """

    def __init__(
        self, ensemble: BaseEnsemble, *, prior: WeightPrior | None = None, noise_outputs: bool = False
    ) -> None:
        super().__init__(ensemble, prior, noise_outputs)

    @property
    def feature_layer(self) -> nn.Module | None:
        return self.ensemble.feature_layer


class MAP(NetworkMethod):
    """The single most probable network. Its epistemic uncertainty is zero.

    Args:
        network: Maps n inputs to n×C outputs. It is trained in place.
        prior: None gives maximum likelihood.
        noise_outputs: As for `DeepEnsemble`.
    """

    def __init__(
        self, network: nn.Module, *, prior: WeightPrior | None = DEFAULT_PRIOR, noise_outputs: bool = False
    ) -> None:
        super().__init__(single(network), prior, noise_outputs)
