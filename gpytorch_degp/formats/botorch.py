"""A `DEGPModel`'s state dict.

| Version | What changed |
| --- | --- |
| 1 | The members are the whole posterior. |
| 2 | Each outcome has a remainder, with its own kernel and its stored rows. |
| 3 | ``_rows`` names the training rows, and ``_training`` has the options of the fit. |
| 4 | The remainder's kernel is ``covar_module`` and its settings are ``correction``. No rows are stored. |

An earlier state keeps its remainder and its later observations, and so predicts as it did.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

_SETTINGS = ("member_weight", "amplitude", "inflation", "rare_amplitude")


def upgrade(state: dict[str, Tensor], prefix: str, kernels: Sequence[Mapping[str, Tensor]]) -> None:
    """Bring the entries under ``prefix`` to version 4, in place.

    Args:
        state: Of any version.
        prefix: The model's.
        kernels: For each outcome, the state of the kernel that it will be loaded into.
    """
    if state.pop(f"{prefix}_training", None) is not None:
        state[f"{prefix}_added_noise"] = torch.zeros(0, len(kernels))
    for index, kernel in enumerate(kernels):
        output = f"{prefix}models.{index}."
        if f"{output}noise" in state and f"{output}correction.active" not in state:
            _upgrade_output(state, output, kernel, bool(state[f"{prefix}_fitted"]))


def _upgrade_output(state: dict[str, Tensor], output: str, own_kernel: Mapping[str, Tensor], fitted: bool) -> None:
    remainder, covar_module = f"{output}variational_strategy.remainder.", f"{output}covar_module."
    kernel = {key.removeprefix(covar_module): state.pop(key) for key in list(state) if key.startswith(covar_module)}
    settings = {"noise": state[f"{output}noise"], **{name: torch.tensor(1.0) for name in _SETTINGS}}
    if f"{remainder}rows" in state:
        start = f"{remainder}kernel."
        kernel = {key.removeprefix(start): value for key, value in state.items() if key.startswith(start)}
        settings |= {name: state[remainder + name][0] for name in _SETTINGS} | {"active": torch.tensor(True)}
        state[f"{output}mean_module.raw_constant"] = state[f"{remainder}offset"][0]
    else:
        settings |= {"active": torch.tensor(not fitted), "member_weight": torch.tensor(float(fitted))}
        if "log_lengthscale" in own_kernel and "raw_lengthscale" in kernel:  # The default was a Matérn of variance 1.
            matern = {"log_scale": torch.tensor(0.0), "smooth": torch.tensor(False)}
            kernel = {**own_kernel, **matern, "log_lengthscale": kernel["raw_lengthscale"][0].log()}
    state.update({covar_module + name: value for name, value in kernel.items()})
    state.update({f"{output}correction.{name}": value for name, value in settings.items()})
