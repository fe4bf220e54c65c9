"""Likelihoods that suit an ensemble's posterior, and the protocol through which the package sees any likelihood."""

from . import stock as _stock  # noqa: F401 (registers GPyTorch's likelihoods)
from .amounts import GammaLikelihood, LogNormalLikelihood, ZeroInflatedLikelihood
from .counts import CountLikelihood
from .heteroscedastic import HeteroscedasticLikelihood
from .multilabel import MultiLabelLikelihood
from .ordinal import OrdinalLikelihood
from .protocol import ObservationModel, as_observation_model
from .softmax import TemperedSoftmaxLikelihood

__all__ = [
    "CountLikelihood",
    "GammaLikelihood",
    "HeteroscedasticLikelihood",
    "LogNormalLikelihood",
    "MultiLabelLikelihood",
    "ObservationModel",
    "OrdinalLikelihood",
    "TemperedSoftmaxLikelihood",
    "ZeroInflatedLikelihood",
    "as_observation_model",
]
