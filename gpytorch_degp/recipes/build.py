"""`from_networks`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from torch import nn

from .._internal.checks import check_count
from .._internal.modes import device_of
from .._internal.random import seeded
from ..data import rows as _rows
from ..ensembles import BaseEnsemble
from ..ensembles.shared import SharedEnsemble
from ..models import DeepEnsembleGP, as_method
from ..training.optimization import default_lr
from . import members as routes
from . import priors
from .choices import Choices
from .inputs import Kind, PriorInputs, content, padding_index
from .members import Members
from .sample import Sample
from .targets import TASKS, Task, build_likelihood

_NUM_MEMBERS = 10
_SAMPLE_ROWS, _ANCHOR_ROWS = 512, 4096
_FEWEST_TO_CALIBRATE, _MOST_HELD_OUT = 200, 2000
_HEAD_STEPS, _FINE_TUNING_STEPS = 300, 150


def from_networks(
    networks: Callable[[], nn.Module] | Sequence[nn.Module] | nn.Module,
    data: Any,
    *,
    num_members: int | None = None,
    task: Task | None = None,
    num_outputs: int | None = None,
    adapter_rank: int | None = None,
    sharded: bool = False,
    device: torch.device | str | None = None,
    verbose: bool = True,
) -> tuple[DeepEnsembleGP, Likelihood]:
    """Make a model and a likelihood that a plain `fit` trains in one run, with a prior and settings to suit the data.

    What it chose is printed and kept in ``model.choices``. The options for `fit` are in ``model.fit_defaults``, and
    any that you pass to `fit` take their place. Trained networks are copied, so yours never change.

    Args:
        networks: A function that builds a new network, a list of trained ones, or a single trained one, which is
            frozen and shared by the members. Each maps n inputs to n×C logits or values.
        data: The training data, in any form that `fit` takes.
        num_members: M. It is 10 by default, and the length of a list.
        task: ``"classes"``, ``"labels"`` (any number of them a row) or ``"regression"``. By default the targets say.
        num_outputs: Gives a single network, which was trained for something else, a new last layer of this size.
        adapter_rank: Gives each head on a single network low-rank adapters inside it. A step then runs it M + 1 times.
        sharded: Whether a factory's members are divided among the processes of ``torchrun``, as a `ShardedEnsemble`.
        device: Where to put the model. By default it is where the networks are.
        verbose: Whether to print the choices.

    Example:
        >>> x = torch.randn(100, 4)
        >>> data = x, (x[:, 0] > 0).long()
        >>> def network():
        ...     return nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
        >>> model, likelihood = from_networks(network, data, num_members=4, verbose=False)
        >>> history = degp.fit(model, likelihood, data, epochs=2, progress=False)
        >>> model.choices.inputs, model.choices.task
        ('vectors', 'classes')
    """
    if task is not None and task not in TASKS:
        raise ValueError(f"Expected task to be one of {TASKS} or None, got {task!r}.")
    given = _as_list(networks)
    single = given is not None and len(given) == 1
    count = _NUM_MEMBERS if num_members is None else check_count("num_members", num_members, minimum=2)
    if given is not None and not single and num_members not in (None, len(given)):
        raise ValueError(f"Got {len(given)} networks and num_members={num_members}. Leave num_members out.")
    for name, value in (("num_outputs", num_outputs), ("adapter_rank", adapter_rank)):
        if value is not None and check_count(name, value) and not single:
            raise ValueError(f"{name} is for a single trained network, got several or a factory. Leave it out.")
    if sharded and given is not None:
        raise ValueError("sharded=True needs a factory, so that each process builds only its own members.")

    sample = Sample.of(data, _ANCHOR_ROWS if single else _SAMPLE_ROWS)
    if given is None:
        members = routes.from_factory(networks, sample, task, count, device, sharded)  # type: ignore[arg-type]
    elif single:
        members = routes.from_one(given[0], sample, task, count, device, num_outputs, adapter_rank)
    else:
        members = routes.from_trained(given, sample, task, device)
    model, likelihood = _assemble(members, sample)
    if verbose:
        print(model.choices)
    return model, likelihood


def _as_list(networks: Any) -> list[nn.Module] | None:
    """The networks that exist, or None for a factory."""
    if isinstance(networks, BaseEnsemble):
        raise TypeError(f"Expected networks, got a {type(networks).__name__}. Pass its members, or a factory of them.")
    if isinstance(networks, list | tuple | nn.ModuleList):
        if not len(networks) or not all(isinstance(network, nn.Module) for network in networks):
            raise TypeError(f"Expected a list of torch.nn.Module, got {[type(n).__name__ for n in networks]}.")
        return list(networks)
    if not callable(networks):
        raise TypeError(f"Expected a factory, a list of networks or one network, got {type(networks).__name__}.")
    return [networks] if isinstance(networks, nn.Module) else None


def _assemble(members: Members, sample: Sample) -> tuple[DeepEnsembleGP, Likelihood]:
    ensemble, task, device = members.ensemble, members.task, device_of(members.ensemble)
    batches = [ensemble.cast(x) for x in sample.batches[:8]]
    kinds, padding = content(batches[0], members.network), padding_index(members.network)
    kind = next(iter(kinds.values()))
    reader: Any
    if isinstance(ensemble, SharedEnsemble):
        reader, reads, depth, sampler = ensemble.prior_inputs, "the frozen features", 1, None
    else:
        reader = PriorInputs(batches, kinds, padding).to(device, ensemble.dtype)
        reads, depth = reader.describe(), 2
        sampler = priors.build_sampler(kinds, padding, max(4, sample.batch_size // 8))
    if task == "regression":
        with seeded(0):
            rows = priors.first_rows(lambda x: _rows.call(reader, _rows.move(x, device)), batches)
            prior = priors.regression_prior(depth, rows, sample)
    else:
        prior = priors.logit_prior(depth, members.num_outputs, softmax=task == "classes")

    # λ is noise on each logit, and would count as mutual information on familiar inputs too.
    diagonal_factor = 0.01 if task == "regression" else 0.002
    options = dict(measurement_sampler=sampler, diagonal_factor=diagonal_factor, prior_inputs=reader)
    model = DeepEnsembleGP(ensemble, prior.kernel, mean_module=prior.mean, **options)
    noise = prior.noise if members.noise is None else members.noise
    likelihood = build_likelihood(task, members.num_outputs, sample.moments()[1], noise)
    for part in (model.covar_module, model.mean_module, likelihood):
        part.to(torch.promote_types(ensemble.dtype, torch.float32))
    if members.noise is not None:
        as_method(model).record.trained = True
    model.fit_defaults = _training(members, sample, kind, model)
    points = "none" if sampler is None else f"{sampler.num_points} a step, from a {type(sampler).__name__}"
    model.choices = Choices(
        kind, task, members.description, type(likelihood).__name__, f"{prior.description} on {reads}", prior.scale,
        diagonal_factor, points, model.fit_defaults,
    )  # fmt: skip
    return model.to(device).train(), likelihood.to(device)


def _training(members: Members, sample: Sample, kind: Kind, model: nn.Module) -> dict[str, Any]:
    shared, fitted = isinstance(members.ensemble, SharedEnsemble), members.noise is not None
    steps = math.ceil(sample.num_rows / sample.batch_size)
    kl_weight = 0.3 if kind == "images" or shared else 0.1
    if members.task == "regression":  # An ordinary minibatch ELBO's, as a larger one passes signal off as noise.
        kl_weight = min(1.0, sample.batch_size / sample.num_rows)
    # Adam moves every weight by about its rate, so a large network needs a smaller one to stay near what it knows.
    reach = sum(parameter.numel() for parameter in members.network.parameters()) ** -0.5
    epochs, lr = sample.epochs, min(default_lr(model), 3 * reach)
    if shared:
        epochs, lr = max(3, math.ceil(_HEAD_STEPS / steps)), min(3e-3, 3 * reach) if members.ensemble.adapters else 3e-3
    elif fitted:
        epochs, lr = math.ceil(_FINE_TUNING_STEPS / steps), min(lr / 2, reach)
    options = dict(kl_weight=kl_weight, epochs=epochs, batch_size=sample.batch_size, lr=lr)
    # Networks that fit these rows may have been trained on them, and then none can be held out.
    if not fitted and sample.splittable and sample.num_rows >= _FEWEST_TO_CALIBRATE:
        options["validation"] = min(0.2, min(max(0.1 * sample.num_rows, 100), _MOST_HELD_OUT) / sample.num_rows)
    return options | {"spread": members.task == "regression"}
