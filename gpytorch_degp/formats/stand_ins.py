"""Objects that take the place of a pickle's classes, and write the state dict that those wrote up to version 3."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

_KERNEL = ("depth", "activation", "kernel_size", "stride", "scale_by_fan_in")
_SETTINGS = {
    "EnsembleVariationalStrategy": ("diagonal_factor", "noise_outputs", "prior_jitter"),
    "ShardedEnsemble": ("num_members", "first_member"),
    "NNGPKernel": _KERNEL,
    "NeuralTangentKernel": _KERNEL,
    "ConvNNGPKernel": _KERNEL,
    "MonteCarloNNGPKernel": _KERNEL,
    "Standardise": ("padded",),
    "TemperedSoftmaxLikelihood": ("class_dim", "ignore_index"),
    "OrdinalLikelihood": ("ignore_index",),
    "CountLikelihood": ("log_unit",),
    "GammaLikelihood": ("log_unit",),
    "LogNormalLikelihood": ("log_unit",),
    "HeteroscedasticLikelihood": ("log_unit",),
    "MCDropout": ("num_samples",),
    "MeanFieldVI": ("num_samples",),
    "RandomFeatureDeepGP": ("num_samples",),
    "Laplace": ("curvature",),
}
"""The plain attributes that each class wrote, if it had them."""
_FAMILY_FIELDS = (
    *("base", "center", "scale", "origin", "knee", "low", "high", "floor", "whole", "gate", "skew", "may_skew"),
    *("drift", "lower", "upper", "coarse", "modes", "skew_share", "stretch", "bend", "widest", "exposure"),
)
_SETTING_BYTES, _FAMILY_BYTES = 48, 1280


class StandIn(nn.Module):
    """Takes whatever a pickle puts into an object, whether that was a module, a named tuple, a dict or a list.

    Attributes:
        names: The name of the class that it replaces, and those of its bases among our classes.
        fields: The values, if it was a named tuple.
        entries: The items, if it was a dict.
        was_module: Whether it was a module.
    """

    names: tuple[str, ...] = ()
    fields: tuple[Any, ...]
    entries: dict[Any, Any]
    was_module = False

    @classmethod
    def named(cls, *names: str) -> type["StandIn"]:
        return type(names[0], (cls,), {"names": names})

    def __new__(cls, *fields: Any, **_: Any) -> Self:
        self = super().__new__(cls)
        vars(self).update(fields=fields, entries={})
        return self

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self)["was_module"] = "_modules" in state
            super().__setstate__(state)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, values: Iterable[Any]) -> None:
        """No state dict held the items of a list."""

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({f"{prefix}setting_{name}": _encoded(value) for name, value in self._settings()})
        destination.update({prefix + name: value for name, value in self._other_entries()})
        own, metadata = vars(self), destination._metadata[prefix[:-1]]
        if own.get("ordinary_rows") is not None:
            metadata["ordinary_rows"] = own["ordinary_rows"].entries
        if own.get("seen_rows") is not None:
            metadata["seen_rows"] = own["seen_rows"]

    def _settings(self) -> Iterator[tuple[str, float | str]]:
        own = vars(self)
        for name in self.names:
            yield from ((setting, own[setting]) for setting in _SETTINGS.get(name, ()) if setting in own)
        # Version 1 had neither guidance nor these two, and a state without them counts as trained.
        if "variance_scale" in self._buffers and ("trained" in own or "guidance" in self._modules):
            yield from ((setting, own.get(setting, False)) for setting in ("trained", "calibrated"))
        if "MLPEnsemble" in self.names:
            activation = self.get_submodule("activation")
            options = (part for part in activation.extra_repr().split(", ") if not part.startswith("inplace"))
            yield "_activation_name", f"{type(activation).__name__}({', '.join(options)})"

    def _other_entries(self) -> Iterator[tuple[str, Any]]:
        own = vars(self)
        if own.get("_key_order") is not None:
            yield "setting_key_order", torch.tensor(own["_key_order"], dtype=torch.float64)
        if {"NetworksGP", "PretrainedGP"} & set(self.names):
            yield "setting_recipe", torch.tensor(3.0)
        if {"Laplace", "HMC"} & set(self.names):
            yield "_extra_state", own["_posterior"]
        if "TargetLikelihood" in self.names:
            texts = (json.dumps(dict(zip(_FAMILY_FIELDS, family.fields, strict=True))) for family in own["families"])
            yield "setting_families", torch.tensor([list(text.encode().ljust(_FAMILY_BYTES)) for text in texts]).float()
        if "DEGPModel" in self.names and own.get("_training") is not None and self._data("train_Y").dim() == 2:
            yield "_rows", own["_loaded"].fields[0] if own.get("_loaded") is not None else self._row_hashes()
            options = [math.inf if value is None else value for value in own["_training"]]
            yield "_training", torch.tensor(options, dtype=torch.float64)

    def _data(self, name: str) -> Any:
        return (self._buffers | vars(self)).get(name)

    def _row_hashes(self) -> Tensor:
        parts = [part for part in map(self._data, ("train_X", "train_Y", "train_Yvar")) if part is not None]
        rows = (torch.cat(parts, -1).detach().double() + 0.0).numpy()  # The sum has no negative zeros.
        hashes = b"".join(hashlib.sha256(row.tobytes()).digest()[:8] for row in rows)
        return torch.from_numpy(np.sort(np.frombuffer(hashes, np.int64)))


def _encoded(value: float | str) -> Tensor:
    numbers = list(value.encode()[:_SETTING_BYTES].ljust(_SETTING_BYTES)) if isinstance(value, str) else float(value)
    return torch.tensor(numbers, dtype=torch.float64)
