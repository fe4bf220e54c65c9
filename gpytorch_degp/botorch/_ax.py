"""Tells Ax, if it is installed, how to fit and store a `DEGPModel`."""

import warnings
from typing import Any

import torch
from botorch.models.transforms import Normalize

from .fitting import fit_degp_model
from .model import DEGPModel


def register() -> None:
    try:
        with warnings.catch_warnings(action="ignore"):  # Ax warns of its own use of what it has deprecated.
            from ax.generators.torch.botorch_modular.utils import fit_botorch_model
            from ax.storage.botorch_modular_registry import register_model
    except ImportError:
        return
    fit_botorch_model.add((DEGPModel,), _fit)
    register_model(DEGPModel)


def _fit(model: DEGPModel, mll_class: Any = None, mll_options: dict[str, Any] | None = None) -> None:
    """Ax's ``mll_options`` are passed to `fit_degp_model`."""
    # Ax gives the search space as a Normalize transform, or leaves that out if it is the unit cube.
    transform = getattr(model, "input_transform", None)
    if transform is None:
        model.bounds = torch.stack([model.bounds[0].clamp_max(0), model.bounds[1].clamp_min(1)])
    elif isinstance(transform, Normalize) and transform.bounds.shape == model.bounds.shape:
        model.bounds = transform.bounds.to(model.bounds)
    fit_degp_model(model, **(mll_options or {}))
