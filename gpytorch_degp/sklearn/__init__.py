"""scikit-learn estimators for tables, with nothing to tune."""

from .._internal.checks import require

require("pandas", "sklearn")

from ..tabular.distribution import TargetDistribution  # noqa: E402
from .classifier import DEGPClassifier  # noqa: E402
from .conformal import ConformalEstimator  # noqa: E402
from .regressor import DEGPRegressor  # noqa: E402
from .scoring import crps_scorer, interval_scorer, nll_scorer  # noqa: E402

__all__ = [
    "ConformalEstimator",
    "DEGPClassifier",
    "DEGPRegressor",
    "TargetDistribution",
    "crps_scorer",
    "interval_scorer",
    "nll_scorer",
]
