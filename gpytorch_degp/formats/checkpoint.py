"""Checkpoints of `fit`."""

import re
from collections.abc import Collection
from typing import Any

NAME = "gpytorch_degp.checkpoint"
VERSION = 4

_PLAIN_SETTINGS = (
    *("data", "validation", "batch_size", "processes", "optimizer", "lr", "epochs", "kl_weight", "calibrate"),
    *("likelihood_lr", "patience", "seed", "mixed_precision", "accumulate"),
)


def upgrade(content: dict[str, Any], left_to_defaults: Collection[str]) -> dict[str, Any]:
    """Today's form of a checkpoint of any version.

    Versions 1 to 3 described the model by the classes of their day, so only their plain settings are kept. Those
    that are ``left_to_defaults`` go too, as the defaults have changed since.
    """
    if content["version"] == VERSION:
        return content
    stored = content["settings"] | dict(zip(("lr", "likelihood_lr"), content["settings"]["lr"], strict=True))
    settings = {name: stored[name] for name in _PLAIN_SETTINGS if name in stored and name not in left_to_defaults}
    digest = re.match(r"\['([0-9a-f]{16})', ", stored.get("data, or order of rows", ""))
    if digest and "hash" in stored["data"]:  # Only for tensors, as a data set's digest depended on the batch size.
        settings["rows"] = digest[1]
    return content | {"settings": settings, "progress": _upgrade_progress(content["progress"])}


def _upgrade_progress(progress: dict[str, Any]) -> dict[str, Any]:
    """An unfinished search had other folds, so its scores are dropped. The final run goes on from its weights."""
    if "result" in progress:
        return progress
    runs = [run for run in (*progress["finished"], progress["current"]) if run and run["weights"] is not None]
    inherited = None
    if runs:
        inherited = {"weights": runs[-1]["weights"], "history": runs[-1]["history"], "best": runs[-1].get("best")}
    return progress | {"finished": [], "current": None, "inherited": inherited}
