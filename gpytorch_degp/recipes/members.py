"""From a factory, several trained networks or heads on a shared trunk to an ensemble."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._internal.modes import copy_module, device_of, evaluating, uncompiled
from ..data import rows as _rows
from ..ensembles import BaseEnsemble, Ensemble, MultiHeadEnsemble, ShardedEnsemble
from .inputs import Standardise, content, exact_dtype, padding_index
from .plan import Plan
from .probes import check_rows_apart, made_up_row, output_range
from .sample import Sample
from .targets import Task, beats_a_constant, checked_task, gives_variances
from .units import LOG_VARIANCE, as_logits

Networks = Callable[[], nn.Module] | Sequence[nn.Module] | nn.Module
Route = Literal["factory", "list", "single", "trunk"]
_SLACK = 2.0  # In nats, over all rows.


def route_of(networks: Any) -> tuple[Route, Any]:
    """Which way the networks came, and them as a function, a list, one network or a `MultiHeadEnsemble`."""
    if isinstance(networks, MultiHeadEnsemble):
        return "trunk", networks
    if isinstance(networks, BaseEnsemble):
        raise TypeError(f"Expected networks, got a {type(networks).__name__}. Pass its members, or a factory of them.")
    if isinstance(networks, list | tuple | nn.ModuleList):
        if not len(networks) or not all(isinstance(network, nn.Module) for network in networks):
            raise TypeError(f"Expected a list of torch.nn.Module, got {[type(n).__name__ for n in networks]}.")
        return ("single", networks[0]) if len(networks) == 1 else ("list", list(networks))
    if not callable(networks):
        raise TypeError(f"Expected a factory, a list of networks or one network, got {type(networks).__name__}.")
    return "single" if isinstance(networks, nn.Module) else "factory", networks


def whole_networks(route: Route, networks: Any, num_members: int, device: Any, sharded: bool = False) -> BaseEnsemble:
    """New networks or copies. Weights in half precision become float32, as small steps would be lost on them."""
    ensemble: BaseEnsemble
    if sharded:
        ensemble = ShardedEnsemble(networks, num_members, device=device or "cpu")
    elif route == "factory":
        ensemble = Ensemble(networks, num_members)
    elif route == "trunk":
        ensemble = copy_module(networks)
    else:
        copies = copy_module(nn.ModuleList(map(uncompiled, networks)))
        for network in copies:
            if not any(parameter.requires_grad for parameter in network.parameters()):
                network.requires_grad_(True)
        ensemble = Ensemble.from_modules(copies)
    if any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in ensemble.parameters()):
        ensemble.float()
    return ensemble if sharded else ensemble.to(device)


def first_network(ensemble: Any) -> nn.Module:
    """One that reads the inputs."""
    return ensemble.trunk if isinstance(ensemble, MultiHeadEnsemble) else ensemble.members[0]


def first_plan(route: Route, count: int, network: nn.Module, sample: Sample, task: Task, num_outputs: int) -> Plan:
    """What every route decides in the same way."""
    kinds, padding = content(sample.batches[0], network), padding_index(network)
    sizes = sample.num_rows, sample.batch_size, sample.epochs, sample.splittable
    plan = Plan(route, count, made_up_row(sample.batches, kinds, padding), task, num_outputs, kinds, padding, *sizes)
    if task == "regression":
        mean, variance = sample.moments()
        precise = exact_dtype([sample.all_targets]) == torch.float64 and (mean.square() > 1e4 * variance).any()
        plan.output_dtype = torch.float64 if precise else None
    return plan


def plan_for_whole(
    route: Route, ensemble: BaseEnsemble, sample: Sample, task: Task | None
) -> tuple[Plan, Sample, Tensor]:
    """The plan, the sample with a target for each token if it has those, and the members' mean on its first rows."""
    pair = isinstance(ensemble, Ensemble) and _join_pairs(ensemble, sample)
    outputs = [outputs_on(ensemble, x) for x in sample.batches[: 1 if route == "factory" else 4]]
    by_token = task in (None, "classes") and sample.labels_tokens(outputs[0][0])
    if by_token:
        sample, outputs = sample.by_token(), [part.flatten(1, 2) for part in outputs]
    else:
        sample.check_alike()
    values, spreads = torch.cat(outputs, 1), None
    if gives_variances("regression" if pair and task is None else task, sample.all_targets, values):
        task, (values, spreads) = "regression", values.chunk(2, -1)
    elif pair:
        raise TypeError(
            "Expected each network to return one tensor, or for a regression a mean and a variance of the targets' "
            "shape, got two other tensors. Wrap the network in a module that picks the output."
        )
    task = checked_task(task, sample.all_targets, values)
    plan = first_plan(route, ensemble.num_members, first_network(ensemble), sample, task, values.shape[-1])
    plan.reads, plan.pair = "tokens" if by_token else "rows", pair
    x = _rows.move(_rows.take(sample.batches[0], slice(2)), device_of(ensemble))
    low, high = output_range(ensemble, x)
    if min(values.min(), low[: plan.num_outputs].min()) >= -1:
        within = min(values.min(), low.min()) >= 0 and max(values.max(), high.max()) <= 1
        plan.ending = "sigmoid" if within else "bounded"
    mean = (as_logits(values) if plan.ending == "sigmoid" and task != "regression" else values).mean(0)
    if route == "factory":
        _note_odd_inputs(plan, sample)
    else:
        plan.fitted = beats_a_constant(task, mean, sample.y[: len(mean)])
    if spreads is not None and plan.fitted:
        plan.variance = _likeliest_form(spreads, values - sample.y[: len(mean)].reshape(mean.shape))
    elif spreads is not None:
        plan.variance = "variance" if low[plan.num_outputs :].min() >= 0 else "log variance"
    few = _rows.take(sample.batches[0], slice(8))
    check_rows_apart(lambda rows: outputs_on(ensemble, rows).transpose(0, 1), few, ensemble.dtype)
    return plan, sample, mean


@torch.no_grad()
def _join_pairs(ensemble: Ensemble, sample: Sample) -> bool:
    """Whether the members return two tensors. If so, the ensemble puts them side by side from now on."""
    ensemble.joins_pairs = True
    x = _rows.take(sample.batches[0], slice(2))
    with evaluating(ensemble):
        outputs_on(ensemble, x)  # It explains what goes wrong.
        output = _rows.call(ensemble.members[0], ensemble.cast(_rows.move(x, device_of(ensemble))))
    ensemble.joins_pairs = isinstance(output, tuple | list) and len(output) == 2
    return ensemble.joins_pairs


def _note_odd_inputs(plan: Plan, sample: Sample) -> None:
    columns = {key: [dict(_rows.items(x))[key] for x in sample.batches] for key in plan.real_inputs}
    plan.odd_inputs = [key for key, parts in columns.items() if Standardise(parts, find_padding=False).matters]
    if any(exact_dtype(columns[key]) == torch.float64 for key in plan.odd_inputs):
        plan.input_dtype = torch.float64


def _likeliest_form(spreads: Tensor, errors: Tensor) -> str:
    """The reading of trained networks' second outputs under which their errors are likeliest.

    Several readings can be almost the same function. The first and most usual of those is taken.
    """

    def loss(form: str) -> float:
        log_variance = LOG_VARIANCE[form](spreads.double())
        return (errors.square() / log_variance.exp() + log_variance).mean(0).nansum().item() / 2

    losses = {form: loss(form) for form in LOG_VARIANCE}
    return next(form for form, value in losses.items() if value <= min(losses.values()) + _SLACK)


def describe(plan: Plan, standardised: list[str]) -> str:
    count, state = plan.num_members, "trained networks" if plan.fitted else "networks, which do not fit the data yet"
    texts = {
        "factory": f"{count} new networks" + ", divided among the processes" * plan.sharded,
        "list": f"copies of {count} {state}",
        "trunk": f"a copy of {count} heads on a shared trunk",
    }
    text = texts[plan.route] + f", each giving a mean and a {plan.variance}" * bool(plan.variance)
    return text + f", with their {' and '.join(standardised)} standardised" * bool(standardised)


@torch.no_grad()
def outputs_on(ensemble: BaseEnsemble, x: _rows.Inputs) -> Tensor:
    try:
        with evaluating(ensemble):
            outputs = ensemble(_rows.move(x, device_of(ensemble))).cpu()
    except RuntimeError as error:
        error.add_note(f"The networks were called on the data's rows, of shape {_rows.row_shapes(x)}.")
        raise
    if not outputs.isfinite().all():
        raise ValueError("Expected the networks to give finite outputs on the data. Check their weights and inputs.")
    return outputs
