"""Estimators' pickles of format 1, which had columns of numbers, symmetric noise and no linear model."""

from typing import Any

import numpy as np

from ..tabular.features import Encoder


def upgrade(state: dict[str, Any], regression: bool) -> None:
    """Turn the state into one of format 2."""
    if regression:
        state["distribution"] = "symmetric"
    if "model_" not in state:
        return
    (x, y), weights = state["_kept"], dict(state.pop("model_"))
    del weights["adapted"]
    scalings = zip(*state.pop("_target_scaling"), strict=True) if regression else ()
    state["_predictor"] = {
        "architecture": (*state.pop("_architecture"), regression),
        "encoder": _standardising(x, *state.pop("_input_scaling")),
        "families": [{"base": "symmetric", "center": float(c), "scale": float(s)} for c, s in scalings],
        "model": weights,
        "likelihood": state.pop("likelihood_"),
    }
    state["_kept"], state["_columns"] = (x, y, np.ones(len(x))), [{"kind": "number"}] * x.shape[1]


def _standardising(x: np.ndarray, center: np.ndarray, scale: np.ndarray) -> dict[str, np.ndarray]:
    arrays = Encoder.of(x, [{"kind": "number"}] * x.shape[1]).arrays()
    quantiles = np.quantile(x, (np.arange(8) + 0.5) / 8, axis=0).T
    stand_ins = np.column_stack([np.random.default_rng(c).permutation(own) for c, own in enumerate(quantiles)])
    return arrays | {"knee": 0 * scale, "center": center, "scale": scale, "stand_ins": stand_ins}
