"""The entry point to training."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
from gpytorch.likelihoods import Likelihood
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from .._internal import processes
from .._internal.modes import device_of, uncompiled
from ..ensembles import BaseEnsemble
from ..mlls import Regularizer
from ..models import as_method
from . import distributed
from .checkpoint import Checkpoint
from .history import History
from .job import Job
from .optimization import OptimizerOption, OptimizerSettings, SchedulerOption, parameters_of
from .options import Options

Data = tuple[Any, ...] | Mapping[str, Any] | Dataset | DataLoader


def fit(
    model: nn.Module,
    likelihood: Likelihood,
    data: Data,
    *,
    sample_weight: Any = None,
    groups: Any = None,
    times: Any = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    kl_weight: float | Literal["auto"] = "auto",
    calibrate: bool | None = None,
    familiarity: bool | None = None,
    validation: Data | float | None = None,
    patience: int | None = None,
    regularizers: Iterable[Regularizer] = (),
    lr: float | None = None,
    likelihood_lr: float | None = None,
    optimizer: OptimizerOption = None,
    scheduler: SchedulerOption = None,
    scheduler_interval: Literal["step", "epoch"] = "step",
    max_grad_norm: float | None = None,
    accumulate: int = 1,
    mixed_precision: bool = False,
    capture: bool = False,
    device: torch.device | str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int = 1,
    callback: Callable[[History], bool | None] | None = None,
    progress: bool = True,
    seed: int | None = None,
) -> History:
    """Train a model and its likelihood in place, and leave both in evaluation mode.

    With the defaults, a DE-GP is trained a few times from its current weights, to choose α, the length
    and the calibration on held-out rows. Give ``kl_weight`` a number for one plain run on all rows.
    A model that has been trained before is calibrated only on rows that it has not seen. If there are too few, it
    starts again from its first weights, with a warning. First weights of over 256 MB are not kept.

    From 5,000 rows on, a tenth of them is held out, within 1,000 to 5,000. Classes are spread evenly over both sides,
    and up to 10 exact copies of an input stay together. On small data up to three folds calibrate, so that about 150
    rows take part. A weaker prior or an earlier epoch has to gain two standard errors and 0.01 nats a row, because
    held-out rows lie near the training rows, where the best score would tune the prior away. Rows that come as tensors
    are put in an order of their own, so a seeded fit does not depend on how they were sorted.

    Args:
        model: A DE-GP model or any other `Method`. To compile the members, call ``model.ensemble.compile()`` first.
        likelihood: p(y | f). Its trainable parameters are learned too.
        data: ``(x, y)``, or a `Dataset` or `DataLoader` of such pairs. ``x`` is a tensor, or a dict or tuple of them.
            A third part can hold ``sample_weight``, ``noise``, ``groups`` and ``times`` in a dict.
        sample_weight: How much each row counts. Only the ratios matter.
        groups: Each row's group, such as its patient. A group's rows are held out together.
        times: Each row's time, as a number or a date. Rows that are held out are the latest. If a column of the inputs
            follows it, the variance of a real target grows past the data, as it does for inputs of one column.
        epochs: Passes over the data in each run. By default there are up to 40·√N steps, within 400 to 5,000, and at
            least 10 passes, unless the model asks for another length or converges sooner.
        batch_size: The most rows in a step of each process: by default 64, 128 from 4,000 rows, and 256 from
            100,000 rows or for a `FourierEnsemble`.
        kl_weight: α, or ``"auto"`` to lower it only as far as held-out rows clearly gain.
        calibrate: Whether to finish with `calibrate`. By default it does if ``kl_weight`` is searched for, or if
            ``validation``, ``groups`` or ``times`` is given. False, like one plain run, also keeps the variance
            from growing past the data.
        familiarity: Whether to learn what ordinary rows look like, for a prediction's ``familiarity``. By default yes.
        validation: Data to hold out and score after each epoch, or the fraction of ``data`` to use so.
        patience: Stop after this many epochs without a better validation loss, and keep the best weights.
        regularizers: Penalties, as for `FunctionalELBO`.
        lr: For the default optimiser, Adam with cosine decay: 0.01, or less for wide networks.
        likelihood_lr: For the likelihood, unless ``optimizer`` covers it: 0.05, or 0.001 for classes.
        optimizer: An optimiser, or a function from the model's parameters to one.
        scheduler: A scheduler, or a function from the optimiser and the number of intervals to one.
        scheduler_interval: When ``scheduler`` steps. `ReduceLROnPlateau` always steps by epoch.
        max_grad_norm: Where to clip the gradient: 1 for the default optimiser, else nowhere (``math.inf``).
        accumulate: The batches whose gradients make one step. Each batch has its own KL.
        mixed_precision: Whether to train the members in bfloat16. The KL stays in float64.
        capture: Whether to replay each step from a CUDA graph, as a `CapturedStep`. It has not been run on a GPU yet.
        device: Where to move the model. By default it stays where it is. Batches follow it.
        checkpoint: A file to save progress to. If it exists, training resumes from it.
        checkpoint_every: Epochs between saves.
        callback: Called with the current run's `History` after each epoch. Returning True ends that run.
        progress: Whether to show a progress bar. It is drawn only on a terminal or in a notebook.
        seed: Makes training repeatable from the same first weights, and leaves the global random state alone.

    Raises:
        NonFiniteLossError: Training diverged.
        CheckpointError: The checkpoint is damaged, foreign, newer, from a different run, or in use by one.

    Example:
        >>> x = torch.randn(60, 2)
        >>> y = x[:, 0].sin() + 0.1 * torch.randn(60)
        >>> model = degp.DeepEnsembleGP(degp.MLPEnsemble(2, (16,), 1, num_members=5), degp.NNGPKernel(depth=2))
        >>> likelihood = gpytorch.likelihoods.GaussianLikelihood()
        >>> history = degp.fit(model, likelihood, (x, y), epochs=5, progress=False, seed=0)
        >>> len(history), degp.predict(model, likelihood, x).mean.shape
        (5, torch.Size([60]))
    """
    model = uncompiled(model)
    as_method(model)
    if not isinstance(likelihood, Likelihood):
        raise TypeError(f"Expected a GPyTorch likelihood as the second argument, got {type(likelihood).__name__}.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("Expected every layer's size to be known, got lazy layers. Call model(x) on a batch first.")
    if isinstance(data, DataLoader) and batch_size not in (None, data.batch_size):
        raise ValueError(f"Got batch_size={batch_size} and a DataLoader, which has its own. Leave batch_size out.")
    if mixed_precision and not any(isinstance(module, BaseEnsemble) for module in model.modules()):
        raise ValueError(f"Mixed precision applies to an ensemble's members, and {type(model).__name__} has none.")
    covered = set(parameters_of(optimizer if isinstance(optimizer, Optimizer) else None))
    if likelihood_lr is not None and not covered.isdisjoint(likelihood.parameters()):
        raise ValueError("Got likelihood_lr and an optimizer that has the likelihood's parameters. Set it there.")
    options = Options(
        OptimizerSettings(optimizer, scheduler, scheduler_interval, lr, likelihood_lr, max_grad_norm, accumulate),
        epochs=epochs,
        batch_size=batch_size,
        kl_weight=kl_weight,
        calibrate=calibrate,
        familiarity=familiarity,
        validation=validation,
        patience=patience,
        regularizers=tuple(regularizers),
        mixed_precision=mixed_precision,
        capture=capture,
        checkpoint_every=checkpoint_every,
        seed=seed,
    )
    columns = {"sample_weight": sample_weight, "groups": groups, "times": times}
    device = processes.join(device_of(model) if device is None else torch.device(device))
    with (
        distributed.dividing_work_for(model),
        Checkpoint(checkpoint) as file,
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        return Job(model, likelihood, options, device, data, columns).run(file, callback, progress)
