"""State dicts of versions 1 to 3, as the modules of version 4 hold them. Each function edits a dict in place."""

from typing import Any

import torch
from torch import Tensor

from .familiarity import from_ordinary_rows

VERSION = 4
_RECORD = ("variance_scale", "setting_trained", "setting_calibrated", "seen_rows", "familiarity.")


def upgrade_record(state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    """Version 1 did not say whether it was trained. Versions 2 and 3 kept two things in the dict's ``_metadata``."""
    if (scale := state.get(f"{prefix}variance_scale")) is None:
        return
    state.setdefault(f"{prefix}setting_calibrated", scale != 1)
    state.setdefault(f"{prefix}setting_trained", torch.ones(()))
    if (seen := metadata.get("seen_rows")) is not None:
        state[f"{prefix}seen_rows"] = seen
    if ordinary := metadata.get("ordinary_rows"):
        state.update({f"{prefix}familiarity.{name}": value for name, value in from_ordinary_rows(ordinary).items()})


def upgrade_strategy(state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    """The record was a part of the strategy itself, and version 3 had inducing points in a form of its own."""
    if f"{prefix}variance_scale" in state:
        upgrade_record(state, prefix, metadata)
        for key in [key for key in state if key.startswith(tuple(prefix + name for name in _RECORD))]:
            state[f"{prefix}record.{key.removeprefix(prefix)}"] = state.pop(key)
    if (start := f"{prefix}inducing_part.") + "locations.start" in state:
        old = {key.removeprefix(start): state.pop(key) for key in list(state) if key.startswith(start)}
        new = _points_and_values(old) | {f"inducing_part.{key}": value for key, value in _inducing_part(old).items()}
        state.update({prefix + key: value for key, value in new.items()})


def _points_and_values(old: dict[str, Tensor]) -> dict[str, Tensor]:
    """Z was a start plus an offset in each column's units. q(v) had a first dimension for the outputs."""
    points, mean, root = old["locations.start"], old["values.mean"], old["values.root"]
    count, width = points.shape[-2:]
    if width:
        points = points + old["locations.offset"] * (old["locations.spread"] * count ** (-0.5 / width))
    if not mean.numel():  # The number of outputs was not known yet.
        mean, root = mean.new_zeros(1, count), torch.eye(count).to(root).unsqueeze(0)
    joint = root.shape[-1] != count
    return {
        "inducing_points": points,
        "variational_params_initialized": (old["evidence.steps"] > 0).long(),
        "updated_strategy": torch.tensor(True),
        "_variational_distribution.variational_mean": mean.T.flatten() if joint else mean.squeeze(0),
        "_variational_distribution.chol_variational_covar": root.squeeze(0),
    }


def _inducing_part(old: dict[str, Tensor]) -> dict[str, Tensor]:
    """The members' weight and units were worked out from running means at each call. They are now stored."""
    width, outputs = old["locations.start"].shape[-1], len(old["values.mean"])
    sums = old["evidence.sums"] if outputs else torch.zeros(3, 0)
    (product, square, error), residual = sums.double().clamp_min(0), old["evidence.leftover"].double().expand(outputs)
    shrunk = product - error.square() / product.where(product > 0, 1)
    weight = (shrunk / square.maximum(shrunk).where(shrunk > 0, 1)).clamp_min(0)
    explained, unit, zero = weight.square() * square, 3 * residual.sqrt(), torch.zeros_like(weight)
    share = 1 / (1 + explained / residual.where(residual > 0, 1))
    # The residuals' own mean square was not kept. If training goes on, its running mean starts from this.
    total = residual + explained
    means = torch.stack([total, weight * square, zero, zero, weight * square, square, *[zero] * 14], -1)
    gain = explained / total.where(total > 0, 1)
    like = old["locations.reach"]
    return {
        "setting_jitter": torch.zeros(()),
        "vacant": old["locations.vacant"],
        "scaled": old["locations.scaled"],
        "residual_share": old["evidence.leftover_share"],
        "same_rows": like.new_tensor(-1),
        "members_kl": like.new_zeros(()),
        "region.center": old["locations.center"].expand(width),
        "region.spread": old["locations.spread"].expand(width),
        "region.box": old["locations.box"].expand(2, width),
        "region.reach": like,
        "cross_fit.steps": old["evidence.steps"],
        "cross_fit.means": means.to(like),
        "cross_fit.summary": torch.stack([weight, unit, gain, explained, share, zero + 1, *[zero] * 3]).to(like),
        "cross_fit.raw_takeover": zero.to(like),
    }


def upgrade_fourier_ensemble(state: dict[str, Any], prefix: str) -> None:
    """All columns had the same frequencies, and were not clipped."""
    if (frequencies := state.get(f"{prefix}frequencies")) is not None and frequencies.dim() == 1:
        state[f"{prefix}frequencies"] = frequencies.expand(len(state[f"{prefix}center"]), -1)
        state[f"{prefix}wave_columns"] = torch.arange(len(state[f"{prefix}center"]))
        state[f"{prefix}softness"] = frequencies.new_zeros(())
