"""The name under which the shared `Scaling` was first released."""

from .._scaling import Scaling

__all__ = ["Scaling"]
