"""From a user's networks and data to a model that needs no tuning."""

from . import pretrained_method  # noqa: F401  # It registers itself with as_method.
from .build import from_networks
from .choices import Choices
from .distillation import distill
from .files import load, save
from .student import Student

__all__ = ["Choices", "Student", "distill", "from_networks", "load", "save"]
