"""An estimator's pickled state: arrays and plain values only, so that it depends on no class but the estimator's."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import nn

from .._internal.random import seeded
from ..formats import columns, estimator_v1, estimator_v2
from ..gp.adaptive_kernel import AdaptiveKernel
from ..likelihoods.families.family import Family
from ..tabular.features import Encoder
from ..tabular.memory import Evidence
from ..tabular.model import TabularModel
from ..tabular.own_part import OwnPart
from ..tabular.predictor import Predictor
from ..tabular.sample import Sample
from ..tabular.unfamiliar import Unfamiliar
from ..training import History
from ..variational import Remainder

_VERSION = 4


def to_stored(attributes: dict[str, Any]) -> dict[str, Any]:
    state = {**attributes, "_pickle_version": _VERSION}
    if (predictor := state.get("_predictor")) is not None:
        state["_predictor"] = {
            "architecture": predictor.model.architecture,
            "encoder": predictor.encoder.arrays(),
            "families": [family._asdict() for family in predictor.families],
            "model": _arrays(predictor.model),
            "likelihood": _arrays(predictor.likelihood),
            "own_part": predictor.own_part and _arrays(predictor.own_part),
            "unfamiliar": predictor.unfamiliar and _arrays(predictor.unfamiliar),
        }
        state["history_"] = asdict(state["history_"])
        state["_kept"] = tuple(state["_kept"]) if state["keep_rows"] and state["_kept"] is not None else None
        state["_evidence"], state["_texts"] = tuple(state["_evidence"]), state["_texts"] if state["_kept"] else {}
    return state


def from_stored(stored: dict[str, Any], *, regression: bool) -> dict[str, Any]:
    state = dict(stored)
    if (version := state.pop("_pickle_version")) > _VERSION:
        raise ValueError(
            f"This estimator was pickled in format {version}, and this release reads up to {_VERSION}. "
            "Upgrade gpytorch-degp."
        )
    if version == 1:
        estimator_v1.upgrade(state, regression)
    if version <= 2:
        estimator_v2.upgrade(state)
    if version <= 3:
        columns.upgrade(state, version)
    if (parts := state.get("_predictor")) is not None:
        with seeded(0):
            model = TabularModel(*parts["architecture"])
        if "variational_strategy.remainder.rows" in parts["model"]:
            model.variational_strategy.remainder = Remainder(AdaptiveKernel(parts["architecture"][0]))
        predictor = Predictor(
            Encoder(parts["encoder"]), model, [Family.from_dict(family) for family in parts["families"]]
        )
        _load(predictor.model, parts["model"])
        _load(predictor.likelihood, parts["likelihood"])
        if parts.get("own_part"):
            predictor.own_part = OwnPart({name: torch.tensor(values) for name, values in parts["own_part"].items()})
        if parts.get("unfamiliar"):
            predictor.unfamiliar = Unfamiliar(parts["architecture"][0])
            _load(predictor.unfamiliar, parts["unfamiliar"])
        state["_predictor"], state["history_"] = predictor, History(**state["history_"])
        state["_kept"] = None if state["_kept"] is None else Sample(*state["_kept"])
        state["_evidence"] = Evidence(*state["_evidence"])
    return state


def _arrays(module: nn.Module) -> dict[str, np.ndarray]:
    return {key: value.cpu().numpy() for key, value in module.state_dict().items() if isinstance(value, torch.Tensor)}


def _load(module: nn.Module, arrays: dict[str, np.ndarray]) -> None:
    """What an older format lacks stays as the module was built."""
    module.load_state_dict(module.state_dict() | {key: torch.tensor(value) for key, value in arrays.items()})
