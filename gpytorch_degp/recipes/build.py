"""`from_networks`."""

from typing import Any

import torch
from gpytorch.likelihoods import Likelihood

from .._internal.checks import check_count
from ..models import DeepEnsembleGP
from . import assembly, members, single
from .labelled import SAMPLE_ROWS
from .members import Networks, route_of
from .sample import Sample
from .targets import TASKS, Task
from .units import LOG_VARIANCE

_NUM_MEMBERS, _SAMPLE_ROWS = 10, 512


def from_networks(
    networks: Networks,
    data: Any,
    *,
    num_members: int | None = None,
    task: Task | None = None,
    num_outputs: int | None = None,
    adapter_rank: int | None = None,
    variance: str | None = None,
    seen: bool = True,
    sharded: bool = False,
    device: torch.device | str | None = None,
    verbose: bool = True,
) -> tuple[DeepEnsembleGP, Likelihood]:
    """Make a model and a likelihood that a plain `fit` trains in one run, with a prior and settings to suit the data.

    What it chose is printed and kept in ``model.choices``. The options for `fit` are in ``model.fit_defaults``, and
    any that you pass to `fit` take their place. Trained networks are copied, so yours never change.

    A single network gets a GP on its features, which is solved in closed form. Sample weights, class weights and a
    weighted sampler all count. A ``kl_weight`` of your own multiplies the noise by its ratio to the chosen one, so at 0
    the GP interpolates the labels. Under 4,096 rows, ``epochs`` and ``lr`` have nothing to act on. On a CPU the network
    runs once for each distinct row, until the features fill 512 MB.

    New networks get standardised inputs and targets. Images that are near standard stay as they are, and so do steps of
    zeros that pad a sequence, and the targets of a network with a bounded output. A final sigmoid is undone, as the
    likelihood applies its own. Weights in half precision become float32. New image classifiers take the KL at one step
    in three, with three times its weight, unless you set ``model.kl_interval = 1``.

    Args:
        networks: A function that builds a new network, a list of trained ones, a `MultiHeadEnsemble`, or a single
            trained network, which is frozen and shared by the members. Each maps n inputs to n×C logits or values.
            For a regression, each of several may give C means followed by C variances, as one tensor or as two.
        data: The training data, in any form that `fit` takes.
        num_members: M. It is 10 by default, and the length of a list.
        task: ``"classes"``, ``"labels"`` (any number of them a row) or ``"regression"``. By default whole numbers and
            rows that sum to 1 are classes, and a 0 or 1 for each output are labels.
        num_outputs: Gives a single network, which was trained for something else or is a bare encoder, a new last
            layer of this size.
        adapter_rank: Gives each head on a single network low-rank adapters inside it. A step then runs it M + 1 times.
            Such members are trained against a fixed prior, and their disagreement is scaled up with the distance from
            the training features.
        variance: What several networks give after their means: ``"variance"`` or ``"standard deviation"``, either of
            them after ``"log "`` or followed by ``" before a softplus"``. By default, the errors of trained networks
            show which. For new ones it is a variance if it is always positive, and otherwise its logarithm.
        seen: Whether networks that already fit the data may have been trained on these rows. Their errors here then say
            nothing about new rows, so `fit` asks for ``validation`` rows. Pass False if they have not seen these.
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
    route, networks = route_of(networks)
    count = _NUM_MEMBERS if num_members is None else check_count("num_members", num_members, minimum=2)
    if route in ("list", "trunk"):
        own = len(networks) if route == "list" else networks.num_members  # type: ignore[arg-type, union-attr]
        if num_members not in (None, own):
            raise ValueError(f"Got {own} networks and num_members={num_members}. Leave num_members out.")
    for name, value in (("num_outputs", num_outputs), ("adapter_rank", adapter_rank)):
        if value is not None and check_count(name, value) and route != "single":
            raise ValueError(f"{name} is for a single trained network, got several or a factory. Leave it out.")
    if variance is not None and variance not in LOG_VARIANCE:
        raise ValueError(f"Expected variance to be one of {list(LOG_VARIANCE)} or None, got {variance!r}.")
    if sharded and route != "factory":
        raise ValueError("sharded=True needs a factory, so that each process builds only its own members.")
    if variance is not None and (route == "single" or task not in (None, "regression")):
        raise ValueError("variance is for a regression with several networks or a factory. Leave it out.")

    task = task if variance is None else "regression"
    sample = Sample.of(data, SAMPLE_ROWS if route == "single" else _SAMPLE_ROWS)
    if route == "single":
        network = single.frozen_copy(networks, device)
        plan, sample, trunk, labelled = single.plan_for_single(network, sample, task, count, num_outputs)
        plan.seen, plan.adapter_rank = seen and plan.fitted, adapter_rank
        around = assembly.around_heads if adapter_rank is None else assembly.around_adapters
        model, likelihood = around(single.shared_ensemble(trunk, plan, sample, labelled), plan, sample, labelled)
    else:
        ensemble = members.whole_networks(route, networks, count, device, sharded)
        plan, sample, mean = members.plan_for_whole(route, ensemble, sample, task)
        if variance is not None and plan.variance is None:
            raise ValueError(f"Expected a {variance} after each mean, but the networks give only means. Leave it out.")
        plan.variance = variance or plan.variance
        plan.seen, plan.sharded, error = seen and plan.fitted, sharded, None
        if plan.fitted and plan.task == "regression":
            error = (mean.double() - sample.y[: len(mean)].reshape(mean.shape)).square().nanmean(0)
        model, likelihood = assembly.around_whole(ensemble, plan, sample, error)
    if verbose:
        print(model.choices)
    return model, likelihood
