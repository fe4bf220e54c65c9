"""Likelihoods that suit an ensemble's posterior, and the protocol through which the package sees any likelihood."""

from . import stock as _stock  # noqa: F401 (registers GPyTorch's likelihoods)
from .amounts import GammaLikelihood, LogNormalLikelihood, ZeroInflatedLikelihood
from .calibration import CalibrationHooks
from .counts import CountLikelihood
from .families import observations as _families  # noqa: F401 (registers TargetLikelihood)
from .families.likelihood import TargetLikelihood
from .heteroscedastic import HeteroscedasticLikelihood
from .multilabel import MultiLabelLikelihood
from .ordinal import OrdinalLikelihood
from .packed import pack_targets
from .protocol import ObservationModel, as_observation_model
from .softmax import TemperedSoftmaxLikelihood
from .stack import side_by_side

__all__ = [
    "CalibrationHooks",
    "CountLikelihood",
    "GammaLikelihood",
    "HeteroscedasticLikelihood",
    "LogNormalLikelihood",
    "MultiLabelLikelihood",
    "ObservationModel",
    "OrdinalLikelihood",
    "TargetLikelihood",
    "TemperedSoftmaxLikelihood",
    "ZeroInflatedLikelihood",
    "as_observation_model",
    "pack_targets",
    "side_by_side",
]
