"""From one trained network to members that share it."""

import warnings
from typing import Any

import torch
from torch import nn

from .._internal.modes import copy_module, device_of, uncompiled
from ..data import rows as _rows
from ..ensembles import Ensemble
from ..ensembles._arguments import check_arguments
from ..ensembles.last_layer import Trunk
from ..ensembles.shared import LastLayer, SharedEnsemble
from .inputs import padding_index
from .labelled import Labelled, cast_for, feature_dtype
from .members import first_plan
from .plan import Plan
from .probes import check_rows_apart, ignores_padding
from .sample import Sample
from .splitting import NoLastLayerError, Split, as_linear, find_last_layer
from .targets import IGNORED, Task, beats_a_constant, checked_task, gives_variances


def frozen_copy(network: Any, device: Any) -> nn.Module:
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
    trunk.ignores_padding = ignores_padding(trunk, (cast_for(trunk, x) for x in sample.batches), probe.dtype)
    x = cast_for(trunk, sample.batches[0])
    first = trunk.cached(x)
    check_rows_apart(trunk, _rows.take(x, slice(4)), probe.dtype)

    if split.reads == "tokens" and not (task in (None, "classes") and sample.labels_tokens(first)):
        raise ValueError(
            f"The network has outputs for each of {first.shape[1]} tokens, so expected a class for each, got targets "
            f"of shape {tuple(sample.labelled[0].y.shape)}. For a target a row, pass num_outputs to add a last layer."
        )
    sample = sample.by_token() if split.reads == "tokens" else sample
    if split.reads != "tokens":
        sample.check_alike()
    own: Any = num_outputs or network.get_submodule(split.name or "").out_features
    keeps_layer = split.reads != "choices" and num_outputs is None
    if keeps_layer and gives_variances(task, sample.all_targets, torch.ones(1, 1, own)):
        task, own = "regression", own // 2  # The variances are for the network's own means, which the GP will correct.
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
    plan.new_layer, labelled = num_outputs is not None, next(Labelled.in_blocks(trunk, sample.labelled), None)
    if labelled is None:
        raise ValueError(f"Expected at least one label, but all are {IGNORED}, which stands for none.")
    if not plan.new_layer and split.name is not None and (task != "regression" or split.ending == "none"):
        outputs, y = as_linear(network.get_submodule(split.name), first, layer_shape[1])(labelled.features), labelled.y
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
    dtype = feature_dtype(trunk)
    features = torch.eye(2, inputs, dtype=dtype, device=device_of(trunk)) if labelled is None else labelled.features
    mean, variance = sample.moments() if plan.task == "regression" else (torch.zeros(outputs), torch.ones(outputs))
    if plan.fitted and plan.last_layer is not None and labelled is not None:
        layer = as_linear(trunk.network.get_submodule(plan.last_layer), features, outputs)
    else:  # The network's own knows nothing of these targets.
        layer = LastLayer(features.new_zeros(outputs, inputs), mean.to(features))
    return SharedEnsemble(
        trunk, layer, features, plan.num_members, unit=variance.sqrt(), adapter_rank=plan.adapter_rank
    )


def describe_shared(ensemble: SharedEnsemble, plan: Plan) -> str:
    rank, end = plan.adapter_rank, "its features" if plan.last_layer is None else plan.last_layer or "its only layer"
    adapters = f", each with adapters of rank {rank} on {len(ensemble.adapters)} layers," * bool(rank)
    return f"{plan.num_members} heads{adapters} on a frozen copy of the network up to {end}"
