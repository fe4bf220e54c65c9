"""Estimators' pickles of format 2."""

from typing import Any

import numpy as np


def upgrade(state: dict[str, Any]) -> None:
    """Turn the state into one of format 3 that predicts the same."""
    if (predictor := state.get("_predictor")) is None:
        return
    encoder = predictor["encoder"]
    added = {
        "limit": np.full(len(encoder["numbers"]), np.inf),
        "scores": np.zeros(0, int),
        "pile_sources": np.zeros(0, int),
        "piles": np.zeros(0),
        "pile_reach": np.zeros(0),
        "pile_columns": np.zeros((0, len(encoder["complete"]))),
        "cycle_origins": np.zeros(len(encoder["cycle_sources"])),
    }
    state["_predictor"] = predictor | {"encoder": encoder | added}
    state["_evidence"], state["_texts"], state["_categorical"] = (state.pop("_rows_at_last_fit"),), {}, set()
