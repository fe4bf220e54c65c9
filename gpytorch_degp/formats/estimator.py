"""The state that a scikit-learn estimator pickles: arrays and plain values only."""

from typing import Any, cast

import numpy as np

from . import columns
from .familiarity import from_unfamiliar

VERSION = 4
_ENSEMBLE = "variational_strategy.ensemble."


def stamped(state: dict[str, Any]) -> dict[str, Any]:
    return state | {"_pickle_version": VERSION}


def upgraded(stored: dict[str, Any], *, regression: bool) -> dict[str, Any]:
    """Today's state of an estimator that predicts the same, without its version."""
    state = dict(stored)
    if (version := state.pop("_pickle_version")) > VERSION:
        raise ValueError(
            f"This estimator was pickled in format {version}, and this release reads up to {VERSION}. "
            "Upgrade gpytorch-degp."
        )
    if version == VERSION:
        return state
    own = {"distribution": "symmetric", "bounds": None, "remainder": False} if regression else {"class_weight": None}
    state = {"categorical_features": None, "keep_rows": True} | own | state
    if "n_samples_seen_" in state:
        if version == 1:
            _from_1(state, regression)
        if version <= 2:
            _from_2(state, regression)
        _from_3(state)
        columns.upgrade(state, version)
    return state


def _from_1(state: dict[str, Any], regression: bool) -> None:
    """Format 1 had columns of numbers, symmetric noise and no linear model."""
    (x, y), weights = state["_kept"], dict(state.pop("model_"))
    del weights["adapted"]
    outputs = _last_weight(weights).shape[-1]
    weights[_ENSEMBLE + "linear"] = np.zeros((x.shape[1] + 1, outputs))
    weights[_ENSEMBLE + "linear_share"] = np.zeros(outputs)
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
    quantiles = np.quantile(x, (np.arange(8) + 0.5) / 8, axis=0).T
    stand_ins = np.column_stack([np.random.default_rng(c).permutation(own) for c, own in enumerate(quantiles)])
    unused = (
        "gaps",
        "cycle_sources",
        "cycle_periods",
        "categories",
        "indicator_sources",
        "indicator_slots",
        "averaged",
    )
    return (
        {"fill": np.median(x, axis=0), "knee": 0 * scale, "center": center, "scale": scale, "stand_ins": stand_ins}
        | {"numbers": np.arange(len(scale)), "complete": np.ones(len(scale), bool), "offsets": np.zeros(1, int)}
        | {"means": np.zeros((0, 0)), "seen": np.zeros(0, bool)}
        | {name: np.zeros(0, int) for name in unused}
    )


def _from_2(state: dict[str, Any], regression: bool) -> None:
    """Format 2 had no prior part and no familiarity, and its encoder knew no far piles of one value."""
    encoder = state["_predictor"]["encoder"]
    added = {
        "limit": np.full(len(encoder["numbers"]), np.inf),
        "scores": np.zeros(0, int),
        "pile_sources": np.zeros(0, int),
        "piles": np.zeros(0),
        "pile_reach": np.zeros(0),
        "pile_columns": np.zeros((0, len(encoder["complete"]))),
        "cycle_origins": np.zeros(len(encoder["cycle_sources"])),
    }
    state["_predictor"] = state["_predictor"] | {"encoder": encoder | added, "own_part": None, "unfamiliar": None}
    state["_evidence"], state["_texts"], state["_categorical"] = (state.pop("_rows_at_last_fit"),), {}, set()
    if regression:
        state["_target_units"] = ()


def _from_3(state: dict[str, Any]) -> None:
    """Format 3 kept rows where format 4 keeps their summary, and had one table of effects for all columns."""
    predictor = dict(state["_predictor"])
    members, hidden, outputs = _last_weight(predictor["model"]).shape
    added = {"correction": np.zeros((members, hidden + 1, outputs)), "noise_limit": np.full(outputs, np.inf)}
    predictor["model"] = predictor["model"] | {_ENSEMBLE + name: values for name, values in added.items()}
    part = predictor.pop("own_part")
    predictor["prior_part"] = part and _prior_part(part, predictor["encoder"])
    predictor["unfamiliar"] = predictor["unfamiliar"] and _unfamiliar(predictor["unfamiliar"])
    state["_predictor"], state["_surprise"] = predictor, state.pop("_evidence")
    state["_kept"] = state["_kept"] or (np.zeros((0, 0)), np.zeros(0), np.zeros(0))
    state["_information"], state["_factors"], state["_novel_rows"] = None, None, 0


def _prior_part(old: dict[str, np.ndarray], encoder: dict[str, np.ndarray]) -> dict[str, Any]:
    levels = []
    for c, shared in zip(encoder["averaged"], old["shared"], strict=True):
        slots = slice(*encoder["offsets"][c : c + 2])
        tables = {"mean": old["shift"][slots], "variance": old["variance"][slots], "seen": encoder["seen"][slots]}
        levels.append(tables | {"column": encoder["categories"][[c]], "shared": shared})
    kept = {name: old[name] for name in ("projection", "root", "amplitude")}
    return kept | {"rate": old["noise"], "levels": levels}


def _unfamiliar(old: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    state = {f"familiarity.{name}": np.asarray(values) for name, values in from_unfamiliar(cast(Any, old)).items()}
    return state | {"weights": old["weights"], "usual": old["usual"]}


def _last_weight(weights: dict[str, np.ndarray]) -> np.ndarray:
    count = sum(key.startswith(_ENSEMBLE + "layers.") and key.endswith(".weight") for key in weights)
    return weights[f"{_ENSEMBLE}layers.{count - 1}.weight"]
