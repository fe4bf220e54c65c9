"""DE-GP as a BoTorch surrogate. Needs the ``botorch`` extra."""

from .._checks import require

require("botorch", "botorch")

from .fitting import fit_degp_model  # noqa: E402
from .model import DEGPModel  # noqa: E402

__all__ = ["DEGPModel", "fit_degp_model"]
