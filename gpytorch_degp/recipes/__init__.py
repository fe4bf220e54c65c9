"""From a user's networks and data to a model that needs no tuning."""

from .build import from_networks
from .choices import Choices
from .files import load, save

__all__ = ["Choices", "from_networks", "load", "save"]
