"""DE-GP as a BoTorch surrogate. Needs the ``botorch`` extra."""

from .._internal.checks import require

require("botorch", "botorch")

from . import _ax, _pathwise  # noqa: E402, F401
from .fitting import fit_degp_model  # noqa: E402
from .model import DEGPModel  # noqa: E402

_ax.register()

__all__ = ["DEGPModel", "fit_degp_model"]
