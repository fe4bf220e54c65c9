"""What `from_networks` chose, in a form to read."""

from dataclasses import dataclass, fields
from typing import Any

from ..models import FitDefaults


@dataclass(frozen=True)
class Choices:
    """The record that `from_networks` leaves in ``model.choices``. Printing it gives a table.

    Attributes:
        inputs: What the inputs were taken for: images, text, sequences or vectors.
        task: What the targets were taken for: classes, labels or regression.
        members: How the networks became members.
        likelihood: The likelihood's class.
        prior: The kernel, and what it reads.
        prior_scale: The factor on the kernel.
        diagonal_factor: λ over the members' variance.
        measurement_points: The extra points of each step.
        training: The options that `fit` takes unless it is given others, α (``kl_weight``) among them.
    """

    inputs: str
    task: str
    members: str
    likelihood: str
    prior: str
    prior_scale: float
    diagonal_factor: float
    measurement_points: str
    training: FitDefaults

    def __str__(self) -> str:
        def text(value: Any) -> str:
            if isinstance(value, dict):
                return ", ".join(f"{name}={text(item)}" for name, item in value.items())
            return f"{value:.3g}" if isinstance(value, float) else str(value)

        return "\n".join(f"{f.name.replace('_', ' '):<20}{text(getattr(self, f.name))}" for f in fields(self))
