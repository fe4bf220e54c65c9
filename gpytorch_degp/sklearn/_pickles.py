"""An estimator's pickled state: arrays and plain values only, so that it depends on no class but the estimator's."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..formats.estimator import stamped, upgraded
from ..gp.adaptive_kernel import AdaptiveKernel
from ..likelihoods.families.family import Family
from ..tabular.columns import without_rare_names
from ..tabular.effects import LevelEffects
from ..tabular.features import Encoder
from ..tabular.model import TabularModel
from ..tabular.predictor import Predictor
from ..tabular.prior_part import TablePriorPart
from ..tabular.sample import Sample
from ..tabular.surprise import Surprise
from ..tabular.unfamiliar import Unfamiliar
from ..tabular.update import Information
from ..training import History
from ..variational import Remainder


def to_stored(attributes: dict[str, Any]) -> dict[str, Any]:
    state = dict(attributes)
    if "_predictor" in state:
        if not state["keep_rows"]:
            state["_kept"], state["_texts"] = state["_kept"].take(np.arange(0)), {}
            state["_columns"] = without_rare_names(state["_columns"])
        state["_predictor"], state["history_"] = _stored_predictor(state["_predictor"]), asdict(state["history_"])
        state |= {name: state[name] and tuple(state[name]) for name in ("_kept", "_surprise", "_information")}
    return stamped(state)


def from_stored(stored: dict[str, Any], *, regression: bool) -> dict[str, Any]:
    state = upgraded(stored, regression=regression)
    if "_predictor" in state:
        state["_predictor"], state["history_"] = _built_predictor(state["_predictor"]), History(**state["history_"])
        state["_kept"], state["_surprise"] = Sample(*state["_kept"]), Surprise(*state["_surprise"])
        state["_information"] = state["_information"] and Information(*state["_information"])
    return state


def _stored_predictor(predictor: Predictor) -> dict[str, Any]:
    part = predictor.prior_part
    return {
        "architecture": predictor.model.architecture,
        "encoder": predictor.encoder.arrays(),
        "families": [family._asdict() for family in predictor.families],
        "model": _arrays(predictor.model),
        "likelihood": _arrays(predictor.likelihood),
        "prior_part": part and _stored_prior_part(part),
        "unfamiliar": predictor.unfamiliar and _arrays(predictor.unfamiliar),
    }


def _stored_prior_part(part: TablePriorPart) -> dict[str, Any]:
    own = {name: values.cpu().numpy() for name, values in part.named_buffers(recurse=False)}
    return {**own, "levels": [_arrays(effects) for effects in part.levels]}


def _built_predictor(parts: dict[str, Any]) -> Predictor:
    model, width = TabularModel(*parts["architecture"], blank=True), parts["architecture"][0]
    if "variational_strategy.remainder.rows" in parts["model"]:
        model.variational_strategy.remainder = Remainder(AdaptiveKernel(width))
    model.double().load_state_dict(_tensors(parts["model"]), assign=True)
    predictor = Predictor(Encoder(parts["encoder"]), model, [Family.from_dict(family) for family in parts["families"]])
    predictor.likelihood.load_state_dict(_tensors(parts["likelihood"]))
    if parts["prior_part"]:
        own = dict(parts["prior_part"])
        levels = [LevelEffects(**_tensors(effects)) for effects in own.pop("levels")]
        predictor.prior_part = TablePriorPart(levels, **_tensors(own))
    if parts["unfamiliar"]:
        predictor.unfamiliar = Unfamiliar(width)
        predictor.unfamiliar.load_state_dict(_tensors(parts["unfamiliar"]))
    return predictor


def _arrays(module: nn.Module) -> dict[str, np.ndarray]:
    return {key: value.cpu().numpy() for key, value in module.state_dict().items() if isinstance(value, Tensor)}


def _tensors(arrays: dict[str, np.ndarray]) -> dict[str, Tensor]:
    return {key: torch.tensor(values) for key, values in arrays.items()}
