"""What `from_networks` has decided, in plain values. With the networks and a state dict, it gives the model again."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from .._internal.settings import PREFIX
from ..data.padding import Key
from ..data.rows import Inputs
from ..ensembles.last_layer import Reading
from ..models import DeepEnsembleGP, FitDefaults
from .choices import Choices
from .inputs import Kind
from .targets import Task

_MARK = PREFIX + "recipe"


@dataclass
class Plan:
    """The decisions that shape a model. Its numbers are in its state dict.

    Attributes:
        route: Whether the networks came as a factory, a list or a single one.
        example: One made-up row of inputs.
        num_outputs: The likelihood's.
        kinds: The tensors that describe a row.
        padding: The token that pads a row.
        num_rows: Of the training data, with their ``batch_size``, and the ``epochs`` that a fresh network needs.
        splittable: Whether some of them can be held out.
        fitted: Whether the networks already fit those rows.
        seen: Whether they may have been trained on them.
        input_dtype: float64, if float32 would round the inputs before they are standardised.
        output_dtype: float64, if float32 would round the targets.
        odd_inputs: The inputs that are far from standard, and ``odd_targets`` likewise.
        ending: The activation after the networks' last layer.
        last_layer: A single network's, with what it ``reads``, the number of those features and of its own outputs.
        new_layer: Whether another has been asked for in its place.
        released: Whether the model has taken the form of format 2.
    """

    route: Literal["factory", "list", "single"]
    num_members: int
    example: Inputs
    task: Task
    num_outputs: int
    kinds: dict[Key, Kind]
    padding: int | None
    num_rows: int
    batch_size: int
    epochs: int
    splittable: bool
    fitted: bool = False
    seen: bool = False
    input_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    odd_inputs: list[Key] = field(default_factory=list)
    odd_targets: bool = False
    ending: str = "none"
    sharded: bool = False
    last_layer: str | None = None
    reads: Reading = "rows"
    layer_shape: tuple[int, int] = (0, 0)
    new_layer: bool = False
    ignores_padding: bool = False
    adapter_rank: int | None = None
    released: bool = False

    @property
    def kind(self) -> Kind:
        return next(iter(self.kinds.values()))


class NetworksGP(DeepEnsembleGP):
    """A model from `from_networks`."""

    plan: Plan
    choices: Choices
    fit_defaults: FitDefaults
    first_rows: tuple[Tensor, Tensor, tuple[Tensor, Tensor]] | None = None
    """Features, targets and the targets' moments, to which format 2 fitted a single network's prior."""

    def as_released(self, version: int = 2) -> None:
        """Take the form that the model had in format 2, so as to load its state or resume its checkpoint."""
        from .._legacy.networks_v2 import revert

        revert(self)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            destination[prefix + _MARK] = torch.tensor(3.0, device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if (
            state_dict.pop(prefix + _MARK, None) is None
            and f"{prefix}variational_strategy.variance_scale" in state_dict
        ):
            self.as_released()
        DeepEnsembleGP._load_from_state_dict(self, state_dict, prefix, *args, **kwargs)
