"""The file of a `ThompsonSampling` agent.

| Version | What changed |
| --- | --- |
| 1 | The first. |
| 2 | The settings have ``remainder``. |
| 3 | The weights are a state dict of version 4. Earlier ones upgrade themselves as they are loaded. |
"""

from typing import Any

NAME, VERSION = "gpytorch_degp.bandit", 3


def upgrade(state: dict[str, Any]) -> dict[str, Any]:
    """From the content of a file of any version to today's."""
    return {**state, "settings": {"remainder": False, **state["settings"]}}
