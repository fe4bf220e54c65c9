"""The entry point to training."""

import hashlib
import os
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, Likelihood
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from .._checks import check_count, check_fraction, check_number, match_labels
from .._random import seeded
from ..ensembles import BaseEnsemble
from ..likelihoods.compatibility import CLASSIFICATION
from ..mlls import Regularizer
from ..models import as_method
from ..prediction.predict import device_of
from . import distributed
from .checkpoint import Checkpoint
from .data import Rows, as_rows
from .history import History
from .loop import Trainer
from .optimization import OptimizerOption, OptimizerSettings, SchedulerOption
from .search import MIN_ROWS, Runs, default_epochs, default_kl_weight, make_folds, search, split

Data = tuple[Tensor, Tensor] | Dataset | DataLoader


def fit(
    model: nn.Module,
    likelihood: Likelihood,
    data: Data,
    *,
    epochs: int | None = None,
    batch_size: int | None = None,
    kl_weight: float | Literal["auto"] = "auto",
    calibrate: bool | None = None,
    validation: Data | float | None = None,
    patience: int | None = None,
    regularizers: Iterable[Regularizer] = (),
    lr: float | None = None,
    likelihood_lr: float | None = None,
    optimizer: OptimizerOption = None,
    scheduler: SchedulerOption = None,
    scheduler_interval: Literal["step", "epoch"] = "step",
    max_grad_norm: float | None = None,
    mixed_precision: bool = False,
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

    Args:
        model: A DE-GP model or any other `Method`.
        likelihood: p(y | f). Its trainable parameters are learned too.
        data: ``(x, y)``, or a `Dataset` or `DataLoader` of such pairs.
        epochs: Passes over the data in each run. By default it is chosen from the data.
        batch_size: The most rows in a step of each process: by default 64, or 128 from 4,000 rows.
        kl_weight: α, or ``"auto"`` for the largest that held-out rows cannot fault.
        calibrate: Whether to finish with `calibrate`. By default, whenever rows are held out anyway.
        validation: Data to hold out and score after each epoch, or the fraction of ``data`` to use so.
        patience: Stop after this many epochs without a better validation loss, and keep the best weights.
        regularizers: Penalties, as for `FunctionalELBO`.
        lr: For the default optimiser, Adam with cosine decay: 0.01, or less for wide networks.
        likelihood_lr: For the likelihood, unless ``optimizer`` covers it: 0.05, or 0.001 for classes.
        optimizer: An optimiser, or a function from the model's parameters to one.
        scheduler: A scheduler, or a function from the optimiser and the number of intervals to one.
        scheduler_interval: When ``scheduler`` steps. `ReduceLROnPlateau` always steps by epoch.
        max_grad_norm: Where to clip the gradient: 1 for the default optimiser, else nowhere (``math.inf``).
        mixed_precision: Whether to train the members in bfloat16. The KL stays in float64.
        device: Where to move the model. By default it stays where it is. Batches follow it.
        checkpoint: A file to save progress to. If it exists, training resumes from it.
        checkpoint_every: Epochs between saves.
        callback: Called with the current run's `History` after each epoch. Returning True ends that run.
        progress: Whether to show a progress bar.
        seed: Makes training repeatable from the same first weights, and leaves the global random state alone.

    Raises:
        NonFiniteLossError: Training diverged.
        CheckpointError: The checkpoint is damaged, foreign, newer, or from a different run.
    """
    as_method(model)
    if not isinstance(likelihood, Likelihood):
        raise TypeError(f"Expected a GPyTorch likelihood as the second argument, got {type(likelihood).__name__}.")
    counts = {
        "epochs": epochs,
        "batch_size": batch_size,
        "patience": patience,
        "checkpoint_every": checkpoint_every,
    }
    epochs, batch_size, patience, _ = (v if v is None else check_count(name, v) for name, v in counts.items())
    seed = None if seed is None else check_count("seed", seed, minimum=0) % 2**32
    if kl_weight != "auto":
        kl_weight = check_number("kl_weight (unless it is 'auto')", kl_weight)
    if patience is not None and validation is None:
        raise ValueError("Early stopping needs validation data. Pass validation=0.1, or rows of your own.")
    if isinstance(data, DataLoader) and batch_size not in (None, data.batch_size):
        raise ValueError(f"Got batch_size={batch_size} and a DataLoader, which has its own. Leave batch_size out.")
    if mixed_precision and not any(isinstance(module, BaseEnsemble) for module in model.modules()):
        raise ValueError(f"Mixed precision applies to an ensemble's members, and {type(model).__name__} has none.")
    optimizer_settings = OptimizerSettings(optimizer, scheduler, scheduler_interval, lr, likelihood_lr, max_grad_norm)

    device = distributed.join(device_of(model) if device is None else torch.device(device))
    with seeded(seed or 0):  # Counting a loader's rows draws random numbers.
        rows = as_rows(data, batch_size, device)
        fraction = check_fraction("validation", validation) if isinstance(validation, int | float) else None
        held_out = None if validation is None or fraction else as_rows(validation, batch_size, device)
    _check_targets(likelihood, rows, held_out)
    modules = nn.ModuleDict({"model": model, "likelihood": likelihood}).to(device)
    method = as_method(model)
    tune_kl_weight = kl_weight == "auto" and method.tunes_kl_weight
    can_split = rows.splittable and rows.num_rows >= MIN_ROWS
    if (fraction and not (rows.splittable and rows.num_rows > 1)) or (
        calibrate and validation is None and not can_split
    ):
        raise ValueError(
            f"Cannot hold rows out of this data: that needs at least {MIN_ROWS} rows (2 for a fraction), and no "
            "custom sampler. Pass validation data of your own."
        )

    settings = {
        "model": _layout(modules),
        "data": rows.fingerprint(),
        "validation": fraction if held_out is None else held_out.fingerprint(),
        "batch_size": rows.batch_size,
        "processes": distributed.world_size(),
        "optimizer": [option is not None for option in (optimizer, scheduler)],
        "lr": [None if rate is None else float(rate) for rate in (lr, likelihood_lr)],
        **dict(epochs=epochs, kl_weight=kl_weight, calibrate=calibrate, patience=patience, seed=seed),
    }
    file = Checkpoint(checkpoint, settings)
    saved = file.load()
    seed = (
        distributed.agree(int(torch.randint(2**31, ())) if seed is None else seed) if saved is None else saved["seed"]
    )
    if fraction:
        rows, held_out = split(rows, min(max(1, round(fraction * rows.num_rows)), rows.num_rows - 1), seed)
    trainer = Trainer(
        modules, method, likelihood, optimizer_settings, tuple(regularizers),
        held_out, patience, mixed_precision, callback, progress,
    )  # fmt: skip
    distributed.synchronize([*modules.parameters(), *modules.buffers()])
    if saved is not None and "result" in saved:
        trainer.restore(saved["result"]["weights"])
        modules.eval()
        return History(**saved["result"]["history"])
    fresh: dict[str, Any] = {"seed": seed, "initial": trainer.snapshot(), "finished": [], "current": None}
    runs = Runs(trainer, file, checkpoint_every, fresh if saved is None else _results_to(device, saved))

    if kl_weight == "auto":
        kl_weight = default_kl_weight(rows, searching=bool(held_out or can_split)) if tune_kl_weight else 1.0
    length = epochs or default_epochs(rows)
    calibrate = (tune_kl_weight or held_out is not None) if calibrate is None else calibrate
    with seeded(seed):
        if not (tune_kl_weight or calibrate) or not (held_out or can_split):
            result = runs.run(rows, kl_weight, length, "training")
            trainer.restore(result["weights"])
            history = History(**result["history"])
        else:
            folds, refit = ([(rows, held_out)], False) if held_out else make_folds(rows, seed)
            history = search(
                runs,
                folds,
                rows if refit else None,
                kl_weight=kl_weight,
                epochs=length,
                tune_kl_weight=tune_kl_weight,
                tune_epochs=epochs is None and patience is None,
                calibrate=calibrate,
            )
    distributed.synchronize([*modules.parameters(), *modules.buffers()])
    modules.eval()
    file.save({"seed": seed, "result": {"weights": modules.state_dict(), "history": vars(history)}})
    return history


def _check_targets(likelihood: Likelihood, rows: Rows, held_out: Rows | None) -> None:
    """Find bad targets before any weight has changed, where they are all at hand."""
    for targets in (part.targets for part in (rows, held_out) if part is not None):
        if targets is not None and isinstance(likelihood, CLASSIFICATION):
            match_labels(targets, targets.shape[:1], getattr(likelihood, "num_classes", 2))
    if isinstance(likelihood, FixedNoiseGaussianLikelihood) and (count := likelihood.noise.shape[-1]) != rows.num_rows:
        raise ValueError(f"Expected a fixed noise for each of {rows.num_rows} rows, got {count}.")


def _layout(modules: nn.Module) -> str:
    shapes = [(name, tuple(p.shape), str(p.dtype)) for name, p in modules.named_parameters()]
    count = sum(p.numel() for p in modules.parameters())
    return f"{count} parameters, layout {hashlib.sha256(repr(sorted(shapes)).encode()).hexdigest()[:12]}"


def _results_to(device: torch.device, progress: dict[str, Any]) -> dict[str, Any]:
    """Move a loaded checkpoint's held-out predictions to the device. Weights move when they are restored."""

    def move(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: move(item) for key, item in value.items()}
        return value.to(device) if isinstance(value, Tensor) else value

    for result in progress["finished"]:
        result["held_out"] = move(result["held_out"])
    return progress
