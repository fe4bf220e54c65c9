"""The models that `from_networks` built in format 2, whose state dicts and checkpoints have to go on working."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .._internal.modes import device_of
from ..ensembles.remoteness import Remoteness
from ..models import DeepEnsembleGP
from ..recipes import assembly, training
from ..recipes.inputs import Standardise
from ..recipes.splitting import as_linear


def revert(model: Any) -> None:
    """Change a model in place. Its members keep their parameters, so an optimiser that holds those stays valid."""
    plan, ensemble, training_mode = model.plan, model.ensemble, model.training
    plan.released, plan.seen = True, plan.fitted
    if (
        plan.route == "single"
        and not plan.new_layer
        and plan.last_layer is not None
        and (plan.fitted or plan.task != "regression")
    ):
        own = ensemble.trunk.network.get_submodule(plan.last_layer)
        ensemble.last_layer = as_linear(own, ensemble.centre).requires_grad_(False)
    if plan.route == "single" and plan.adapter_rank is None:
        _without_inducing_points(model)
    model.__class__ = DeepEnsembleGP
    ensemble.output_units = None
    if plan.route != "single":
        _with_odd_units_only(ensemble, plan)
    for module in model.modules():
        if isinstance(module, Standardise):
            module.padded = False
    network = ensemble.trunk.network if plan.route == "single" else ensemble.members[0]
    model.fit_defaults = training.fit_defaults(plan, model, network)
    model.choices = replace(model.choices, training=model.fit_defaults)
    model.variational_strategy.trained |= plan.fitted
    model.to(device_of(ensemble)).train(training_mode)


def _without_inducing_points(model: Any) -> None:
    """Heads on the last layer, with the remoteness factor and a prior of a fixed scale."""
    plan, ensemble, choices = model.plan, model.ensemble, model.choices
    features = model.mean_module.space.features(model.variational_strategy.inducing_points.detach(), capped=False)
    ensemble.remoteness = Remoteness(features if len(features) > 1 else features.repeat(2, 1))
    unknown = torch.zeros(1, 1), torch.full((1, plan.num_outputs), torch.nan), (torch.ones(plan.num_outputs),) * 2
    prior = assembly.prior_for(plan, 1, model.first_rows or unknown)
    old = assembly.against_the_kl(DeepEnsembleGP, ensemble, plan, prior, prior_inputs=ensemble.prior_inputs)
    model.__class__ = DeepEnsembleGP
    model.__dict__.clear()
    DeepEnsembleGP.__init__(
        model, ensemble, old.covar_module, mean_module=old.mean_module, prior_inputs=ensemble.prior_inputs,
        diagonal_factor=old.variational_strategy.diagonal_factor,
    )  # fmt: skip
    model.variational_strategy.row_summary = ensemble.row_summary
    description = f"{prior.description} on the frozen features"
    model.plan, model.choices = plan, replace(choices, prior=description, prior_scale=prior.scale)


def _with_odd_units_only(ensemble: Any, plan: Any) -> None:
    """Only values far from standard were standardised, and a final sigmoid was taken for part of the logits."""
    ensemble.input_dtype, units = None, getattr(ensemble, "units", None)
    ensemble._forward_hooks.clear()
    ensemble._forward_pre_hooks.clear()
    if units is not None:
        del ensemble.units
    if units is None or not (plan.odd_inputs or plan.odd_targets):
        return
    readers = dict(zip(units.keys, units.readers, strict=True))
    units.keys, units.readers = plan.odd_inputs, nn.ModuleList(readers[key] for key in plan.odd_inputs)
    shape = (plan.num_outputs,) if plan.odd_targets else ()
    units.centre, units.scale = units.centre.new_zeros(shape), units.scale.new_ones(shape)
    units.attach(ensemble)
