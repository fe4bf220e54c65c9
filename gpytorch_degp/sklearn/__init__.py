"""scikit-learn estimators for tables, with nothing to tune."""

from .._checks import require

require("sklearn", "sklearn")

from .classifier import DEGPClassifier  # noqa: E402
from .regressor import DEGPRegressor  # noqa: E402

__all__ = ["DEGPClassifier", "DEGPRegressor"]
