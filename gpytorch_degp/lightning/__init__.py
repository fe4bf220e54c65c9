"""Training under PyTorch Lightning. Needs the ``lightning`` extra."""

from .._internal.checks import require

require("lightning", "lightning")

from .module import DEGPModule  # noqa: E402

__all__ = ["DEGPModule"]
