"""Deep ensembles as Gaussian-process posteriors (DE-GP), for GPyTorch."""

import importlib
from types import ModuleType

from ._version import __version__
from .distributions import Marginals
from .ensembles import BaseEnsemble, Ensemble, FourierEnsemble, MLPEnsemble, MultiHeadEnsemble, ShardedEnsemble
from .kernels import (
    ConvNNGPKernel,
    EmpiricalNTKKernel,
    FeatureKernel,
    IndependentOutputKernel,
    LogitKernel,
    MonteCarloNNGPKernel,
    NeuralTangentKernel,
    NNGPKernel,
)
from .likelihoods import (
    CountLikelihood,
    GammaLikelihood,
    HeteroscedasticLikelihood,
    LogNormalLikelihood,
    MultiLabelLikelihood,
    OrdinalLikelihood,
    TargetLikelihood,
    TemperedSoftmaxLikelihood,
    ZeroInflatedLikelihood,
    pack_targets,
)
from .measurement.blending import BlendSampler, ShuffleSampler, TokenBlendSampler
from .measurement.samplers import DatasetSampler, UniformSampler
from .mlls import FunctionalELBO, PosteriorConstraint, WeightPenalty
from .models import DeepEnsembleGP, FitDefaults, Method
from .prediction import (
    ClassificationPrediction,
    MultiLabelPrediction,
    OrdinalPrediction,
    RegressionPrediction,
    SplitConformal,
    calibrate,
    export,
    predict,
    select_batch,
)
from .recipes import distill, from_networks, load, save
from .training import CapturedStep, CaptureWarning, CheckpointError, History, NonFiniteLossError, fit
from .variational import EnsembleVariationalStrategy, Remainder, TrainingWarning

__all__ = [
    "BaseEnsemble",
    "BlendSampler",
    "CaptureWarning",
    "CapturedStep",
    "CheckpointError",
    "ClassificationPrediction",
    "ConvNNGPKernel",
    "CountLikelihood",
    "DatasetSampler",
    "DeepEnsembleGP",
    "EmpiricalNTKKernel",
    "Ensemble",
    "EnsembleVariationalStrategy",
    "FeatureKernel",
    "FitDefaults",
    "FourierEnsemble",
    "FunctionalELBO",
    "GammaLikelihood",
    "HeteroscedasticLikelihood",
    "History",
    "IndependentOutputKernel",
    "LogNormalLikelihood",
    "LogitKernel",
    "MLPEnsemble",
    "Marginals",
    "Method",
    "MonteCarloNNGPKernel",
    "MultiHeadEnsemble",
    "MultiLabelLikelihood",
    "MultiLabelPrediction",
    "NNGPKernel",
    "NeuralTangentKernel",
    "NonFiniteLossError",
    "OrdinalLikelihood",
    "OrdinalPrediction",
    "PosteriorConstraint",
    "RegressionPrediction",
    "Remainder",
    "ShardedEnsemble",
    "ShuffleSampler",
    "SplitConformal",
    "TargetLikelihood",
    "TemperedSoftmaxLikelihood",
    "TokenBlendSampler",
    "TrainingWarning",
    "UniformSampler",
    "WeightPenalty",
    "ZeroInflatedLikelihood",
    "__version__",
    "calibrate",
    "distill",
    "export",
    "fit",
    "from_networks",
    "load",
    "pack_targets",
    "predict",
    "save",
    "select_batch",
]


# Imported on first use, as most of them need an optional dependency.
_SUBMODULES = ("bandits", "baselines", "botorch", "formats", "lightning", "metrics", "plotting", "sklearn")


def __getattr__(name: str) -> ModuleType:
    if name in _SUBMODULES:
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
