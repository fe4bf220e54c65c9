"""From a factory or several trained networks to an ensemble."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._internal.modes import copy_module, device_of, evaluating, uncompiled
from .._internal.random import seeded
from ..data import rows as _rows
from ..ensembles import BaseEnsemble, Ensemble, ShardedEnsemble
from .inputs import Standardise, content, exact_dtype, padding_index
from .plan import Plan
from .probes import final_activation, made_up_row, warn_if_rows_mix
from .sample import Sample
from .targets import Task, beats_a_constant, checked_task
from .units import _Units, real_keys  # Pickles of format 2 look for the class here.


def whole_networks(
    networks: Callable[[], nn.Module] | Sequence[nn.Module], num_members: int, device: Any, sharded: bool = False
) -> Ensemble:
    """New networks or copies. Weights in half precision become float32, as small steps would be lost on them."""
    if callable(networks):
        ensemble = (
            ShardedEnsemble(networks, num_members, device=device or "cpu")
            if sharded
            else Ensemble(networks, num_members)
        )
    else:
        copies = copy_module(nn.ModuleList(map(uncompiled, networks)))
        for network in copies:
            if not any(parameter.requires_grad for parameter in network.parameters()):
                network.requires_grad_(True)
        ensemble = Ensemble.from_modules(copies)
    if any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in ensemble.parameters()):
        ensemble.float()
    return ensemble if sharded else ensemble.to(device)


def first_plan(route: Any, count: int, network: nn.Module, sample: Sample, task: Task, num_outputs: int) -> Plan:
    """What every route decides in the same way."""
    x, sizes = sample.batches[0], (sample.num_rows, sample.batch_size, sample.epochs, sample.splittable)
    plan = Plan(route, count, made_up_row(x), task, num_outputs, content(x, network), padding_index(network), *sizes)
    if task == "regression":
        mean, variance = sample.moments()
        plan.odd_targets = bool(((variance > 4) | (variance < 0.25) | (mean.square() > variance)).any())
        precise = exact_dtype([sample.all_targets]) == torch.float64 and (mean.square() > 1e4 * variance).any()
        plan.output_dtype = torch.float64 if precise else None
    return plan


def plan_for_whole(ensemble: Ensemble, sample: Sample, task: Task | None, *, new: bool) -> tuple[Plan, Sample, Tensor]:
    """The plan, the sample with a target for each token if it has those, and the members' mean on its first rows."""
    outputs = [_outputs(ensemble, x) for x in sample.batches[: 1 if new else 4]]
    by_token = task in (None, "classes") and sample.labels_tokens(outputs[0][0])
    if by_token:
        sample, outputs = sample.by_token(), [part.flatten(1, 2) for part in outputs]
    else:
        sample.check_alike()
    values = torch.cat(outputs, 1)
    task = checked_task(task, sample.all_targets, values)
    network = ensemble.members[0]
    plan = first_plan("factory" if new else "list", ensemble.num_members, network, sample, task, values.shape[-1])
    plan.reads = "tokens" if by_token else "rows"
    if values.min() >= -1:
        with evaluating(network), seeded(0), torch.enable_grad():
            x = ensemble.cast(_rows.move(_rows.take(sample.batches[0], slice(2)), device_of(network)))
            output = _rows.call(network, x)
        plan.ending = final_activation(output) if isinstance(output, Tensor) else "none"
    mean = values.mean(0) if not gives_probabilities(plan) else _as_logits(ensemble, (), values).mean(0)
    if new:
        columns = {key: [dict(_rows.items(x))[key] for x in sample.batches] for key in real_keys(plan)}
        plan.odd_inputs = [key for key, parts in columns.items() if Standardise(parts, find_padding=False).matters]
        if any(exact_dtype(columns[key]) == torch.float64 for key in plan.odd_inputs):
            plan.input_dtype = torch.float64
    else:
        plan.fitted = beats_a_constant(task, mean, sample.y[: len(mean)])
    return plan, sample, mean


def prepare(ensemble: BaseEnsemble, plan: Plan, sample: Sample) -> str:
    """Give the networks the units and the ending that the plan asks for, and describe them."""
    if gives_probabilities(plan):
        ensemble.register_forward_hook(_as_logits)
    if plan.route == "list":
        state = "trained networks" if plan.fitted else "networks, which do not fit the data yet"
        return f"copies of {plan.num_members} {state}"
    description = f"{plan.num_members} new networks" + ", divided among the processes" * plan.sharded
    if (units := _Units(sample, plan).to(device_of(ensemble))).parts:
        units.attach(ensemble)
        ensemble.input_dtype = plan.input_dtype
        description += f", with their {' and '.join(units.parts)} standardised"
    return description


def check_rows_apart(ensemble: BaseEnsemble, sample: Sample) -> None:
    x = _rows.take(sample.batches[0], slice(8))
    outputs = _outputs(ensemble, x).transpose(0, 1)
    warn_if_rows_mix(lambda rows: _outputs(ensemble, rows).transpose(0, 1), x, outputs, ensemble.dtype)


def gives_probabilities(plan: Plan) -> bool:
    return plan.ending == "sigmoid" and plan.task != "regression"


def _as_logits(ensemble: BaseEnsemble, arguments: Any, probabilities: Tensor) -> Tensor:
    """The likelihood applies a sigmoid or a softmax of its own."""
    limits = torch.finfo(probabilities.dtype)
    inside = probabilities.clamp(limits.tiny**0.5, 1 - limits.eps)
    return inside.log() - (-inside).log1p()


@torch.no_grad()
def _outputs(ensemble: BaseEnsemble, x: _rows.Inputs) -> Tensor:
    try:
        with evaluating(ensemble):
            outputs = ensemble(_rows.move(x, device_of(ensemble))).cpu()
    except RuntimeError as error:
        error.add_note(f"The networks were called on the data's rows, of shape {_rows.row_shapes(x)}.")
        raise
    if not outputs.isfinite().all():
        raise ValueError("Expected the networks to give finite outputs on the data. Check their weights and inputs.")
    return outputs
