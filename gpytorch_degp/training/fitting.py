"""The entry point to training."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, Literal

import torch
from gpytorch.likelihoods import Likelihood
from torch import nn
from torch.utils.data import DataLoader, Dataset

from .._internal.checks import check_fraction
from .._internal.modes import device_of, uncompiled
from ..ensembles import BaseEnsemble
from ..mlls import Regularizer
from ..models import as_method, fit_defaults_of
from . import distributed
from .checkpoint import Checkpoint
from .history import History
from .job import Job
from .optimization import OptimizerOption, OptimizerSettings, SchedulerOption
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
    starts again from its first weights, with a warning.

    Args:
        model: A DE-GP model or any other `Method`.
        likelihood: p(y | f). Its trainable parameters are learned too.
        data: ``(x, y)``, or a `Dataset` or `DataLoader` of such pairs. ``x`` is a tensor, or a dict or tuple of them.
            A third part can hold ``sample_weight``, ``noise``, ``groups`` and ``times`` in a dict.
        sample_weight: How much each row counts. Only the ratios matter.
        groups: Each row's group, such as its patient. A group's rows are held out together.
        times: Each row's time, as a number or a date. The latest rows are held out.
        epochs: Passes over the data in each run. By default it is chosen from the data.
        batch_size: The most rows in a step of each process: by default 64, 128 from 4,000 rows, and 256 from
            100,000 rows or for a `FourierEnsemble`.
        kl_weight: α, or ``"auto"`` to lower it only as far as held-out rows clearly gain.
        calibrate: Whether to finish with `calibrate`. By default, whenever rows are held out anyway.
        familiarity: Whether to learn what ordinary rows look like, for a prediction's ``familiarity``. By default it
            does, and the state dict then holds a summary of up to 1,024 training rows.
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
        progress: Whether to show a progress bar.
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
    model, regularizers = uncompiled(model), tuple(regularizers)
    as_method(model)
    if not isinstance(likelihood, Likelihood):
        raise TypeError(f"Expected a GPyTorch likelihood as the second argument, got {type(likelihood).__name__}.")
    if patience is not None and validation is None:
        raise ValueError("Early stopping needs validation data. Pass validation=0.1, or rows of your own.")
    if isinstance(data, DataLoader) and batch_size not in (None, data.batch_size):
        raise ValueError(f"Got batch_size={batch_size} and a DataLoader, which has its own. Leave batch_size out.")
    if mixed_precision and not any(isinstance(module, BaseEnsemble) for module in model.modules()):
        raise ValueError(f"Mixed precision applies to an ensemble's members, and {type(model).__name__} has none.")
    device = distributed.join(device_of(model) if device is None else torch.device(device))
    with (
        distributed.dividing_work_for(model),
        Checkpoint(checkpoint) as file,
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        if hasattr(model, "adapt_to"):
            model.adapt_to(likelihood)  # type: ignore[operator]

        def new_job() -> Job:
            own = fit_defaults_of(model)
            given = dict(epochs=epochs, lr=lr or likelihood_lr, calibrate=calibrate, validation=validation)
            given["kl_weight"] = None if kl_weight == "auto" else kl_weight
            left_to_defaults = [name for name, value in given.items() if value is None and own]
            rate = own.get("lr") if lr is None and optimizer is None else lr
            likelihood_rate = own.get("likelihood_lr") if likelihood_lr is None else likelihood_lr
            if own.get("needs_validation") and validation is None and calibrate is None:
                warnings.warn(
                    "The networks already fit these rows and may have been trained on them, so nothing here can "
                    "calibrate them. Pass validation=(x, y) with rows that they have not seen. If they have not seen "
                    "these, pass seen=False to from_networks. To go without, pass calibrate=False.",
                    stacklevel=3,
                )
            held_out = own.get("validation") if validation is None and calibrate is not False else validation
            options = Options(
                epochs=own.get("epochs") if epochs is None else epochs,
                batch_size=own.get("batch_size") if batch_size is None else batch_size,
                kl_weight=own.get("kl_weight", "auto") if kl_weight == "auto" else kl_weight,
                calibrate=own.get("calibrate") if calibrate is None else calibrate,
                spread=own.get("spread", True),
                familiarity=own.get("familiarity", True) if familiarity is None else familiarity,
                fraction=check_fraction("validation", held_out) if isinstance(held_out, Real) else None,
                patience=patience,
                regularizers=tuple(regularizers),
                optimizer=OptimizerSettings(
                    optimizer, scheduler, scheduler_interval, rate, likelihood_rate, max_grad_norm, accumulate
                ),
                mixed_precision=mixed_precision,
                capture=capture,
                checkpoint_every=checkpoint_every,
                seed=seed,
                left_to_defaults=left_to_defaults + ["batch_size"] * (batch_size is None),
            )
            job = Job(model, likelihood, options, device)
            job.read(data, held_out, {"sample_weight": sample_weight, "groups": groups, "times": times})
            return job

        job = new_job()
        if (saved := job.load(file)) is not None:
            job = new_job()  # The stored weights may be of a model with other defaults.
        return job.run(file, saved, callback, progress)
