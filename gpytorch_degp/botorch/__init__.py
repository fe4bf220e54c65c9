"""DE-GP as a BoTorch surrogate. Needs the ``botorch`` extra."""

from .._internal.checks import require

require("botorch", "botorch")

from . import _ax, _pathwise  # noqa: E402, F401
from .fitting import fit_degp_model  # noqa: E402
from .model import DEGPModel  # noqa: E402

__all__ = ["DEGPModel", "fit_degp_model", "register_with_ax"]


def register_with_ax(model_class: type[DEGPModel] = DEGPModel) -> None:
    """Import Ax, and tell it how to fit and store `DEGPModel` or a subclass.

    That happens by itself if Ax was imported before this package, and whenever Ax builds such a model. Call this to
    save or load an Ax configuration that names the class before either has happened.
    """
    _ax.register(model_class)


_ax.register_if_imported(DEGPModel)
