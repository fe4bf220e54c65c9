"""Training and scoring image classifiers, resumably: by run from the results, and by epoch from checkpoints."""

import argparse
import hashlib
import json
import math
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import gpytorch_degp as degp
from gpytorch_degp import metrics

from ..common import Results, timed
from .models import build_model, build_optimizer, build_schedule
from .settings import Settings
from .task import Task

Run = dict[str, Any]
"""A method's name, its settings and its scores."""


# Runs that differ only in these share their training.
_SCORING_SETTINGS = ("tune", "calibrate", "keep_spread", "test_size", "corruptions", "corrupted_size")


def compare(settings: Settings, arguments: argparse.Namespace) -> list[Run]:
    """Each of the command line's methods and seeds under these settings."""
    results, runs = Results(arguments.out / "runs.jsonl"), []
    task = Task(settings, arguments.data_dir, arguments.device)
    for trial in range(arguments.seeds):
        for method in arguments.methods:
            if method == "anchored" and (settings.shared or settings.network == "fine-tuned"):
                continue  # Anchors are independent draws of whole networks, as the paper notes.
            own = replace(settings.for_method(method), seed=settings.seed + trial)
            key = {"method": method, **asdict(own)}
            runs.append(key | results.get(key, partial(_run, method, own, task, arguments.out, not arguments.quiet)))
    return runs


def _run(method: str, settings: Settings, task: Task, out: Path, progress: bool) -> dict[str, Any]:
    torch.manual_seed(settings.seed)
    model = build_model(method, settings, task).to(task.device, memory_format=torch.channels_last)
    likelihood = degp.TemperedSoftmaxLikelihood(task.num_classes)
    likelihood.requires_grad_(method == "degp")  # A plain ensemble's temperature is 1 while it trains.
    key = {"method": method, **{k: v for k, v in asdict(settings).items() if k not in _SCORING_SETTINGS}}
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:16]
    checkpoint = out / "checkpoints" / f"{method}-{digest}.pt"
    data, resumed = task.train(), checkpoint.exists()
    train = partial(_train, model, likelihood, data, method, settings, task, checkpoint, progress)

    def train_and_time() -> dict[str, float | None]:
        _, seconds = timed(lambda: (_precompute(model, data, settings, task), train()))
        return {"seconds": None if resumed else seconds}

    scores: dict[str, Any] = Results(out / "training.jsonl").get(key, train_and_time)
    if model.training:  # It was trained before, and `fit` only loads the checkpoint.
        train()

    model.ensemble.autocast_dtype = torch.bfloat16 if settings.mixed_precision else None
    if settings.calibrate:
        scores["uncalibrated"] = _score(model, likelihood, task)
        calibrate = fit_temperature if settings.keep_spread else degp.calibrate
        calibrate(model, likelihood.requires_grad_(True), *task.validation(), batch_size=128)
    scores |= _score(model, likelihood, task)
    scores["corrupted"] = [
        {"kind": kind, "severity": severity, **_label_scores(_predict(model, likelihood, x), y)}
        for kind, severity, (x, y) in task.corrupted()
    ]
    return scores


def _precompute(model: nn.Module, data: Any, settings: Settings, task: Task) -> None:
    if task.device.type == "cpu" and not settings.augment and settings.epochs > 1:
        for module in model.modules():
            if isinstance(module, degp.MonteCarloNNGPKernel):
                module.precompute(data[0])


def _train(
    model: nn.Module,
    likelihood: degp.TemperedSoftmaxLikelihood,
    data: Any,
    method: str,
    settings: Settings,
    task: Task,
    checkpoint: Path,
    progress: bool,
) -> None:
    penalty = {"degp": settings.weight_penalty, "regularised": settings.baseline_penalty}.get(method)
    degp.fit(
        model,
        likelihood,
        data,
        epochs=settings.epochs,
        batch_size=settings.batch_size,
        kl_weight=settings.kl_weight if method == "degp" else settings.baseline_penalty,
        regularizers=[degp.WeightPenalty(penalty, num_data=task.num_train)] if penalty else [],
        optimizer=build_optimizer(settings, model.ensemble),
        scheduler=partial(build_schedule, settings),
        max_grad_norm=settings.max_grad_norm or math.inf,
        mixed_precision=settings.mixed_precision,
        checkpoint=checkpoint,
        progress=progress,
        seed=settings.seed,
    )


fit_temperature = partial(degp.calibrate, spread=False)
_predict = partial(degp.predict, batch_size=128, num_samples=1000)


def _label_scores(prediction: degp.ClassificationPrediction, y: torch.Tensor) -> dict[str, float]:
    return {
        "accuracy": metrics.accuracy(prediction, y),
        "nll": metrics.nll(prediction, y),
        "ece": metrics.expected_calibration_error(prediction, y),
    }


def _score(model: nn.Module, likelihood: degp.TemperedSoftmaxLikelihood, task: Task) -> dict[str, Any]:
    x, y = task.test()
    test, unfamiliar = _predict(model, likelihood, x), _predict(model, likelihood, task.unfamiliar())
    # As in the paper, every prediction for an unfamiliar image counts as wrong.
    errors = torch.cat([test.probs.argmax(-1).cpu() != y, torch.ones(len(unfamiliar.probs), dtype=torch.bool)])
    uncertainty = torch.cat([test.mutual_information, unfamiliar.mutual_information])
    return _label_scores(test, y) | {
        "auroc": metrics.auroc(test.mutual_information, unfamiliar.mutual_information),
        "entropy_auroc": metrics.auroc(test.entropy, unfamiliar.entropy),
        "error_curve": metrics.error_vs_uncertainty(errors, uncertainty)[1].tolist(),
    }
