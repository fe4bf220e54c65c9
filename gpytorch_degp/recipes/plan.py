"""What `from_networks` has decided, in plain values. With the networks and a state dict, it gives the model again."""

from dataclasses import dataclass, field
from typing import Literal

import torch

from ..data import rows as _rows
from ..data.padding import Key
from ..data.rows import Inputs
from ..ensembles.last_layer import Reading
from .inputs import Kind
from .targets import Task


@dataclass
class Plan:
    """The decisions that shape a model. Its numbers are in its state dict.

    Attributes:
        route: Whether the networks came as a factory, a list, a single one, or heads on a shared trunk.
        example: A row of the inputs' form, with made-up values.
        num_outputs: The likelihood's.
        kinds: The tensors that describe a row.
        padding: The token that pads a row.
        num_rows: Of the training data, with their ``batch_size``, and the ``epochs`` that a fresh network needs.
        splittable: Whether some of them can be held out.
        fitted: Whether the networks already fit those rows.
        seen: Whether they may have been trained on them.
        input_dtype: float64, if float32 would round the inputs before they are standardised.
        output_dtype: float64, if float32 would round the targets.
        odd_inputs: The inputs that are far from standard.
        ending: What follows the networks' last layer.
        variance: How the networks give each target's variance, if they do, and whether in a ``pair`` of tensors.
        last_layer: A single network's, with what it ``reads``, the number of those features and of its own outputs.
        new_layer: Whether another has been asked for in its place.
    """

    route: Literal["factory", "list", "single", "trunk"]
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
    ending: str = "none"
    variance: str | None = None
    pair: bool = False
    sharded: bool = False
    last_layer: str | None = None
    reads: Reading = "rows"
    layer_shape: tuple[int, int] = (0, 0)
    new_layer: bool = False
    ignores_padding: bool = False
    adapter_rank: int | None = None

    @property
    def kind(self) -> Kind:
        return next(iter(self.kinds.values()))

    @property
    def real_inputs(self) -> list[Key]:
        """Those that hold measurements. In a dict or tuple, integers are indices and lengths."""
        parts = dict(_rows.items(self.example))
        real = [key for key, part in parts.items() if part.is_floating_point() or len(parts) == 1]
        return [key for key, kind in self.kinds.items() if kind != "text" and key in real]

    @property
    def standardised_inputs(self) -> list[Key]:
        """For new networks. Images that are near standard stay, as a pretrained part may expect their normalisation."""
        wanted = [key for key in self.real_inputs if self.kinds[key] != "images" or key in self.odd_inputs]
        return wanted if self.route == "factory" else []

    @property
    def by_position(self) -> bool:
        """Whether each token or choice has outputs of its own."""
        return self.reads in ("tokens", "choices")
