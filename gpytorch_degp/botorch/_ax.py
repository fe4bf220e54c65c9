"""Tells Ax how to fit and store a `DEGPModel`. Ax takes seconds to import, so that is left to those who use it."""

import sys
from typing import Any

import torch
from botorch.models.transforms import Normalize

from ._state import ModelState
from .fitting import fit_degp_model


def register_if_imported(model_class: type[Any]) -> None:
    if sys.modules.get("ax") is not None:
        register(model_class)


def register(model_class: type[Any]) -> None:
    from ax.generators.torch.botorch_modular.utils import fit_botorch_model
    from ax.storage.botorch_modular_registry import register_model

    fit_botorch_model.add((ModelState,), _fit)
    register_model(model_class)


def _fit(model: ModelState, mll_class: Any = None, mll_options: dict[str, Any] | None = None) -> None:
    """Ax's ``mll_options`` are passed to `fit_degp_model`."""
    # Ax gives the search space as a Normalize transform, or leaves that out if it is the unit cube.
    transform = model.optional_transform("input_transform")
    if transform is None:
        model.bounds = torch.stack([model.bounds[0].clamp_max(0), model.bounds[1].clamp_min(1)])
    elif isinstance(transform, Normalize) and transform.bounds.shape == model.bounds.shape:
        model.bounds = transform.bounds.to(model.bounds)
    fit_degp_model(model, **(mll_options or {}))
