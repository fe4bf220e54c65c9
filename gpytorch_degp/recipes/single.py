"""From one trained network to members that share it."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._internal.modes import copy_module, device_of, reads_integers, uncompiled
from ..data import rows as _rows
from ..data.rows import Batch
from ..ensembles import Ensemble
from ..ensembles._arguments import check_arguments
from ..ensembles.last_layer import Trunk
from ..ensembles.shared import SharedEnsemble
from .inputs import padding_index
from .members import first_plan
from .plan import Plan
from .probes import ignores_padding, warn_if_rows_mix
from .sample import Sample
from .splitting import NoLastLayerError, Split, as_linear, find_last_layer
from .targets import IGNORED, Task, beats_a_constant, checked_task

SAMPLE_ROWS = 4096


@dataclass(frozen=True)
class Labelled:
    """Frozen features with their targets. Each token or choice is a row, and tokens without a label are left out.

    Attributes:
        y: Classes as numbers (n) or shares (n×C), or any other targets (n×C). A choice's is 1 if it is the right one.
        groups: The same number for rows that come from one input.
    """

    features: Tensor
    y: Tensor
    weight: Tensor
    groups: Tensor

    @classmethod
    def of(cls, trunk: Trunk, batch: Batch, first_group: int = 0) -> "Labelled":
        x = _cast(trunk, batch.x)
        check_arguments(trunk.network, x)
        features = trunk.cached(x)
        if not features.isfinite().all():
            raise ValueError("Expected the network to give finite features on the data. Check its weights and inputs.")
        y, count, each = batch.y.to(features.device), len(features), features[0, ..., 0].numel()
        if trunk.reads == "choices" and y.numel() == count:
            y = (y.view(-1, 1) == torch.arange(each, device=y.device)).where(y.view(-1, 1) != IGNORED, IGNORED)
        weight = torch.ones(count) if batch.weight is None else batch.weight
        columns = (part.to(y.device).repeat_interleave(each) for part in (weight, first_group + torch.arange(count)))
        parts = features.flatten(0, -2), y.reshape(count * each, -1).squeeze(-1), *columns
        kept = (parts[1] != IGNORED).reshape(len(parts[1]), -1).any(1) | y.is_floating_point()
        return cls(*(part[kept] for part in parts))

    @classmethod
    def read(cls, trunk: Trunk, batches: Iterable[Batch]) -> "Labelled":
        """Whole batches, until there are enough rows."""
        parts, inputs, count = [], 0, 0
        for batch in batches:
            parts.append(cls.of(trunk, batch, inputs))
            inputs, count = inputs + len(batch.y), count + len(parts[-1].y)
            if count >= SAMPLE_ROWS:
                break
        if not count:
            raise ValueError(f"Expected at least one label, but all are {IGNORED}, which stands for none.")
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))


def _precision(network: nn.Module) -> torch.dtype:
    return next((p.dtype for p in network.parameters() if p.is_floating_point()), torch.get_default_dtype())


def _cast(trunk: Trunk, x: _rows.Inputs) -> _rows.Inputs:
    """As the ensemble will, so that it finds the same rows in the cache."""
    dtype, x = torch.promote_types(_precision(trunk), torch.float32), _rows.move(x, device_of(trunk))
    if isinstance(x, Tensor) and not reads_integers(trunk):
        return x.to(dtype)
    return _rows.apply(lambda part: part.to(dtype) if part.is_floating_point() else part, x)


def frozen_copy(network: nn.Module, device: Any) -> nn.Module:
    return copy_module(uncompiled(network)).to(device)


@torch.no_grad()
def plan_for_single(
    network: nn.Module, sample: Sample, task: Task | None, num_members: int, num_outputs: int | None
) -> tuple[Plan, Sample, Trunk, Labelled]:
    """``network`` is a copy, and becomes the trunk."""
    probe = Ensemble.from_modules([network])
    x = probe.cast(_rows.move(_rows.take(sample.batches[0], slice(3)), device_of(network)))
    check_arguments(network, x)
    split = _split(network, x, sample, num_outputs)
    trunk = Trunk(network, split.name, split.reads, padding_index(network))
    trunk.ignores_padding = ignores_padding(trunk, (_cast(trunk, x) for x in sample.batches), probe.dtype)
    x = _cast(trunk, sample.batches[0])
    first = trunk.cached(x)
    warn_if_rows_mix(trunk, x, first, probe.dtype)

    if split.reads == "tokens" and not (task in (None, "classes") and sample.labels_tokens(first)):
        raise ValueError(
            f"The network has outputs for each of {first.shape[1]} tokens, so expected a class for each, got targets "
            f"of shape {tuple(sample.labelled[0].y.shape)}. For a target a row, pass num_outputs to add a last layer."
        )
    sample = sample.by_token() if split.reads == "tokens" else sample
    if split.reads != "tokens":
        sample.check_alike()
    own = network.get_submodule(split.name).out_features if num_outputs is None else num_outputs  # type: ignore[arg-type]
    layer_shape = first.shape[-1], 1 if split.reads == "choices" else own
    size: Any = first.shape[1] if split.reads == "choices" else own
    task = checked_task(task, sample.all_targets, -torch.ones(1, 1, size))
    if task == "classes" and sample.y[0].numel() == 1 and size > 10 * (sample.all_targets.max() + 1):
        warnings.warn(
            f"The network has {size} outputs, and the labels stop at {int(sample.all_targets.max())}. "
            "If it was trained on other classes, pass num_outputs to give it a new last layer.",
            stacklevel=3,
        )
    plan = first_plan("single", num_members, network, sample, task, size)
    plan.last_layer, plan.reads, plan.ending = split
    plan.layer_shape, plan.ignores_padding = layer_shape, trunk.ignores_padding  # type: ignore[assignment]
    plan.new_layer, labelled = num_outputs is not None, Labelled.read(trunk, sample.labelled)
    if not plan.new_layer and split.name is not None and (task != "regression" or split.ending == "none"):
        outputs, y = as_linear(network.get_submodule(split.name), first)(labelled.features), labelled.y
        outputs, y = (part.view(-1, size) for part in (outputs, y)) if split.reads == "choices" else (outputs, y)
        plan.fitted = beats_a_constant(task, outputs, y)
    return plan, sample, trunk, labelled


def _split(network: nn.Module, x: _rows.Inputs, sample: Sample, num_outputs: int | None) -> Split:
    y, tokens = sample.labelled[0].y, _rows.first(sample.batches[0])
    by_token = (
        y.dim() == 2 and not y.is_floating_point() and y.shape[1] == tokens.shape[1] and y.shape[1] != num_outputs
    )
    try:
        split = find_last_layer(network, x)
    except NoLastLayerError:
        if num_outputs is None:
            raise
        return Split(None, "tokens" if by_token else "rows")
    if split.reads == "tokens" and num_outputs is not None and not by_token:
        return split._replace(reads="averaged")
    return split


@torch.no_grad()
def shared_ensemble(trunk: Trunk, plan: Plan, sample: Sample, labelled: Labelled | None) -> SharedEnsemble:
    """Without ``labelled`` rows, its numbers are left to a state dict."""
    inputs, outputs = plan.layer_shape
    dtype = torch.promote_types(_precision(trunk), torch.float32)
    features = torch.eye(2, inputs, dtype=dtype, device=device_of(trunk)) if labelled is None else labelled.features
    if plan.new_layer or plan.last_layer is None:
        layer = nn.Linear(inputs, outputs).to(features)
    else:
        layer = as_linear(trunk.network.get_submodule(plan.last_layer), features)
    mean, variance = sample.moments() if plan.task == "regression" else (torch.zeros(outputs), torch.ones(outputs))
    if not plan.fitted:  # It knows nothing of these targets.
        layer.weight.zero_()
    if not plan.fitted or layer.bias is None:
        layer.bias = nn.Parameter((mean * (not plan.fitted)).to(features))
    labels = None
    if plan.task == "classes" and labelled is not None:
        labels = labelled.y if labelled.y.dim() == 1 else labelled.y.argmax(1)
    options: Any = dict(adapter_rank=plan.adapter_rank, remote=plan.adapter_rank is not None)
    return SharedEnsemble(trunk, layer, features, plan.num_members, unit=variance.sqrt(), labels=labels, **options)


def describe_shared(ensemble: SharedEnsemble, plan: Plan) -> str:
    rank, end = plan.adapter_rank, "its features" if plan.last_layer is None else plan.last_layer or "its only layer"
    adapters = f", each with adapters of rank {rank} on {len(ensemble.adapters)} layers," * bool(rank)
    return f"{plan.num_members} heads{adapters} on a frozen copy of the network up to {end}"
