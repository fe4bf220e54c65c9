"""What earlier releases stored of a model from `from_networks`, translated to today's plan and state dict."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

FILE_FORMAT, FILE_VERSION = "gpytorch_degp.save", 2

_BEFORE_VERSION_4, _VERSION_3 = "variational_strategy.setting_trained", "setting_recipe"
_UNITS = "variational_strategy.ensemble.units."


def upgrade_file(content: dict[str, Any]) -> dict[str, Any]:
    """What `save` wrote, in today's version. Its state dicts are upgraded when they are loaded."""
    if content["version"] == 1:
        plan = {name: value for name, value in content["plan"].items() if name not in ("released", "odd_targets")}
        content = content | {"plan": plan, "likelihood_class": content["choices"]["likelihood"]}
    return content


def is_outdated(state: Mapping[str, Any], prefix: str) -> bool:
    return prefix + _BEFORE_VERSION_4 in state


def upgrade_state(
    state: dict[str, Tensor], prefix: str, template: Mapping[str, Tensor], odd_inputs: Sequence[int]
) -> None:
    """Rewrite, in place, the entries of a state of version 2 or 3 that are `from_networks`' own.

    Args:
        state: The stored entries.
        prefix: That of the model's.
        template: The state dict of a model as it is built today, without the prefix.
        odd_inputs: Of the inputs that are standardised today, the positions of those that are far from standard.
    """
    version = 2 if state.pop(prefix + _VERSION_3, None) is None else 3
    if version == 2:
        _renumber_readers(state, f"{prefix}{_UNITS}readers.", odd_inputs)
    for key, today in template.items():
        if prefix + key not in state and (value := _implied(key, today, version)) is not None:
            state[prefix + key] = value
    if state.pop(f"{prefix}closed_form.key", None) is not None:
        _upgrade_closed_form(state, prefix, template)


def _renumber_readers(state: dict[str, Tensor], start: str, positions: Sequence[int]) -> None:
    """Version 2 standardised only the inputs that were far from standard."""
    stored = {key.removeprefix(start): state.pop(key) for key in list(state) if key.startswith(start)}
    for key, value in stored.items():
        number, _, name = key.partition(".")
        state[f"{start}{positions[int(number)] if int(number) < len(positions) else number}.{name}"] = value


def _implied(key: str, today: Tensor, version: int) -> Tensor | None:
    """The value under which a step that the stored model lacked changes nothing."""
    name = key.rpartition(".")[2]
    if key.startswith(_UNITS) and name in ("centre", "scale"):
        return torch.full_like(today, float(name == "scale"))
    if name == "setting_undoes_sigmoid":
        return today * (version > 2)
    if version == 2 and (name == "setting_padded" or key.endswith("last_layer.bias")):
        return torch.zeros_like(today)
    return torch.ones_like(today) if version == 2 and name == "output_units" else None


def _upgrade_closed_form(state: dict[str, Tensor], prefix: str, template: Mapping[str, Tensor]) -> None:
    """Version 3 did not record which rows it was solved for, only at least how many there were."""
    for key, today in template.items():
        if key.startswith("closed_form."):
            state.setdefault(prefix + key, today[:0] if today.dim() else torch.zeros_like(today))
    count = len(state[f"{prefix}variational_strategy.inducing_part.locations.start"])
    state[f"{prefix}closed_form.num_rows"] = torch.tensor(count * int(state[prefix + _BEFORE_VERSION_4]))
