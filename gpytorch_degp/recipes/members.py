"""From a factory, several trained networks or a single one to an ensemble."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._internal.modes import copy_module, device_of, evaluating, uncompiled
from ..blending import Key
from ..data import rows as _rows
from ..data.rows import Inputs
from ..ensembles import BaseEnsemble, Ensemble, ShardedEnsemble
from ..ensembles.last_layer import Trunk, find_last_layer
from ..ensembles.shared import SharedEnsemble
from .inputs import Standardise, content
from .sample import Sample
from .targets import Task, beats_a_constant, checked_task


@dataclass(frozen=True)
class Members:
    """An ensemble, and what building it showed.

    Attributes:
        network: One of the networks, to tell from its layers what it reads.
        noise: The mean squared error of each output if the networks already fit the data, and else None.
    """

    ensemble: BaseEnsemble
    network: nn.Module
    task: Task
    num_outputs: int
    noise: Tensor | None
    description: str


def from_factory(
    factory: Callable[[], nn.Module], sample: Sample, task: Task | None, num_members: int, device: Any, sharded: bool
) -> Members:
    ensemble = (
        ShardedEnsemble(factory, num_members, device=device or "cpu") if sharded else Ensemble(factory, num_members)
    )
    outputs = _outputs(ensemble if sharded else ensemble.to(device), sample.batches[:1])
    task, network = checked_task(task, sample.all_targets, outputs), ensemble.members[0]
    units = _Units(sample, content(sample.batches[0], network), task).to(device_of(ensemble))
    description = f"{num_members} new networks" + ", divided among the processes" * sharded
    if units.parts:
        units.attach(ensemble)
        description += f", with their {' and '.join(units.parts)} standardised"
    return Members(ensemble, network, task, outputs.shape[-1], None, description)


def from_trained(networks: Sequence[nn.Module], sample: Sample, task: Task | None, device: Any) -> Members:
    copies = copy_module(nn.ModuleList(map(uncompiled, networks))).to(device)
    for network in copies:
        if not any(parameter.requires_grad for parameter in network.parameters()):
            network.requires_grad_(True)
    ensemble = Ensemble.from_modules(copies)
    outputs = _outputs(ensemble, sample.batches[:4])
    task = checked_task(task, sample.all_targets, outputs)
    noise = _noise_if_fitted(task, outputs.mean(0), sample.y)
    state = "trained networks" if noise is not None else "networks, which do not fit the data yet"
    return Members(ensemble, copies[0], task, outputs.shape[-1], noise, f"copies of {len(copies)} {state}")


@torch.no_grad()
def from_one(
    network: nn.Module,
    sample: Sample,
    task: Task | None,
    num_members: int,
    device: Any,
    num_outputs: int | None,
    adapter_rank: int | None,
) -> Members:
    network = copy_module(uncompiled(network)).to(device)
    probe = Ensemble.from_modules([network])
    batches = [probe.cast(_rows.move(x, device_of(network))) for x in sample.batches]
    name = find_last_layer(network, _rows.take(batches[0], slice(4)))
    layer: Any = copy_module(network.get_submodule(name))
    if num_outputs is not None:
        layer = nn.Linear(layer.in_features, num_outputs).to(layer.weight)
        layer.weight.zero_()
        layer.bias.zero_()
    task = checked_task(task, sample.all_targets, layer(layer.weight.new_zeros(1, 1, layer.in_features)).cpu() - 1)
    if task == "classes" and sample.y[0].numel() == 1 and layer.out_features > 10 * (sample.all_targets.max() + 1):
        warnings.warn(
            f"The network has {layer.out_features} outputs, and the labels stop at {int(sample.all_targets.max())}. "
            "If it was trained on other classes, pass num_outputs to give it a new last layer.",
            stacklevel=3,
        )
    trunk = Trunk(network, name)
    features = torch.cat([trunk.cached(x) for x in batches])
    if not features.isfinite().all():
        raise ValueError("Expected the network to give finite features on the data. Check its weights and inputs.")
    outputs = layer(features).cpu()
    noise, unit = _noise_if_fitted(task, outputs, sample.y), torch.ones(layer.out_features)
    if task == "regression":
        mean, variance = sample.moments()
        unit = variance.sqrt()
        if noise is None:
            layer.weight.zero_()
            layer.bias = nn.Parameter(mean.to(layer.weight))
    y = sample.y.reshape(len(features), -1).to(features.device)
    labels = None if task != "classes" else y[:, 0] if y.shape[1] == 1 else y.argmax(1)
    ensemble = SharedEnsemble(trunk, layer, features, num_members, unit=unit, labels=labels, adapter_rank=adapter_rank)
    adapters = f", each with adapters of rank {adapter_rank} on {len(ensemble.adapters)} layers," * bool(adapter_rank)
    description = f"{num_members} heads{adapters} on a frozen copy of the network up to {name or 'its only layer'}"
    return Members(ensemble, network, task, layer.out_features, noise, description)


@torch.no_grad()
def _outputs(ensemble: BaseEnsemble, batches: list[Inputs]) -> Tensor:
    try:
        with evaluating(ensemble):
            outputs = torch.cat([ensemble(_rows.move(x, device_of(ensemble))).cpu() for x in batches], 1)
    except RuntimeError as error:
        error.add_note(f"The networks were called on the data's rows, of shape {_rows.row_shapes(batches[0])}.")
        raise
    if not outputs.isfinite().all():
        raise ValueError("Expected the networks to give finite outputs on the data. Check their weights and inputs.")
    return outputs


def _noise_if_fitted(task: Task, outputs: Tensor, y: Tensor) -> Tensor | None:
    y = y[: len(outputs)].reshape(len(outputs), -1)
    return (outputs.double() - y.double()).square().nanmean(0) if beats_a_constant(task, outputs, y) else None


class _Units(nn.Module):
    """Standard inputs for new networks, and their outputs in the targets' unit, where the data are far from standard.

    Attributes:
        parts: Which of the two it does.
    """

    centre: Tensor
    scale: Tensor

    def __init__(self, sample: Sample, kinds: dict[Key, Any], task: Task) -> None:
        super().__init__()
        columns = [dict(_rows.items(x)) for x in sample.batches]
        # In a dict or tuple, integers are indices and lengths.
        real = [
            k
            for k, kind in kinds.items()
            if kind != "text" and (columns[0][k].is_floating_point() or len(columns[0]) == 1)
        ]
        readers = {key: Standardise([x[key] for x in columns]) for key in real}
        readers = {key: reader for key, reader in readers.items() if reader.matters}
        self.keys, self.readers = list(readers), nn.ModuleList(readers.values())
        mean, variance = sample.moments()
        odd = task == "regression" and bool(((variance > 4) | (variance < 0.25) | (mean.square() > variance)).any())
        self.register_buffer("centre", mean.float() if odd else torch.zeros(()))
        self.register_buffer("scale", variance.sqrt().float() if odd else torch.ones(()))
        self.parts = ["inputs"] * bool(readers) + ["targets"] * odd

    def attach(self, ensemble: BaseEnsemble) -> None:
        ensemble.units = self
        ensemble.register_forward_pre_hook(self._before)
        ensemble.register_forward_hook(self._after)

    def _before(self, ensemble: BaseEnsemble, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(None if x is None else self._standardised(ensemble.cast(x)) for x in arguments)

    def _standardised(self, x: Inputs) -> Inputs:
        parts = dict(_rows.items(x))
        for key, reader in zip(self.keys, self.readers, strict=True):
            if key not in parts:
                raise ValueError(
                    f"Expected inputs named as those given to from_networks, with {key!r}, got {list(parts)}."
                )
            parts[key] = reader(parts[key])
        return parts[0] if isinstance(x, Tensor) else parts if isinstance(x, dict) else tuple(parts.values())

    def _after(self, ensemble: BaseEnsemble, arguments: Any, outputs: Tensor) -> Tensor:
        return self.centre.to(outputs) + self.scale.to(outputs) * outputs
