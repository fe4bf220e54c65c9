"""What the targets are, whether the networks' outputs suit them, and the likelihood for them."""

from typing import Any, Literal

import torch
from gpytorch.constraints import GreaterThan
from gpytorch.likelihoods import GaussianLikelihood, Likelihood, MultitaskGaussianLikelihood
from torch import Tensor

from ..likelihoods import MultiLabelLikelihood, TemperedSoftmaxLikelihood

Task = Literal["classes", "labels", "regression"]
TASKS = ("classes", "labels", "regression")
IGNORED = -100


def infer_task(y: Tensor, num_outputs: int) -> Task:
    """Whole numbers against several outputs are classes, 0s and 1s are labels, and other numbers a regression."""
    y = y.reshape(len(y), -1)
    binary = bool(((y == 0) | (y == 1) | y.isnan()).all())
    if y.shape[1] > 1:
        shares = bool((y >= 0).all() and ((y.sum(1) - 1).abs() < 1e-3).all())
        return "classes" if shares else "labels" if binary else "regression"
    if num_outputs == 1 and binary:
        return "labels"
    return "classes" if not y.is_floating_point() or (num_outputs > 1 and (y == y.round()).all()) else "regression"


def gives_variances(task: Task | None, y: Tensor, outputs: Tensor) -> bool:
    """Whether the members' M×n×C outputs are a mean and a variance for each target of a regression."""
    twice = outputs.dim() == 3 and y.dim() <= 2 and outputs.shape[-1] == 2 * y[0].numel()
    return twice and (task or infer_task(y, outputs.shape[-1])) == "regression"


def check_suits(task: Task, y: Tensor, num_outputs: int) -> None:
    problem = "The networks' outputs do not suit the targets"
    if y.dim() > 2:
        raise ValueError(
            f"Expected targets of shape n or n×C, got {tuple(y.shape)}. For dense outputs, build a DeepEnsembleGP."
        )
    y = y.reshape(len(y), -1)
    if task == "classes" and y.shape[1] == 1:
        labels = y[y != IGNORED]
        advice = " If the targets are amounts, pass task='regression'." if num_outputs == 1 else ""
        if not len(labels) or (labels != labels.long()).any() or labels.min() < 0:
            raise ValueError(
                f"Expected class labels 0, 1, 2 and so on, got values from {y.min():g} to {y.max():g}.{advice}"
            )
        if (needed := max(2, int(labels.max()) + 1)) > num_outputs:
            raise ValueError(
                f"{problem}: the labels go up to {int(labels.max())}, so they need {needed} outputs, one for each "
                f"class, but the networks have {num_outputs}.{advice}"
            )
    elif y.shape[1] != num_outputs:
        advice = " If they are classes, number them from 0." if y.shape[1] == 1 else ""
        raise ValueError(
            f"{problem}: {task} with {y.shape[1]} target(s) a row needs as many outputs, but the networks have "
            f"{num_outputs}.{advice}"
        )
    elif task != "regression" and ((y < 0) | (y > 1)).any():
        raise ValueError(f"Expected {task} between 0 and 1, got values from {y.min():g} to {y.max():g}.")


def check_logits(outputs: Tensor, task: Task) -> None:
    if task == "classes" and (outputs >= 0).all() and ((outputs.sum(-1) - 1).abs() < 1e-4).all():
        raise ValueError(
            "The networks' outputs do not suit the targets: they are probabilities, and the likelihood applies a "
            "softmax of its own. Take off the final softmax, so that they are logits."
        )


def beats_a_constant(task: Task, outputs: Tensor, y: Tensor) -> bool:
    """Whether these n×C outputs clearly predict the targets, as those of a network trained on them do."""
    outputs, y = outputs.double(), y.reshape(len(y), -1)
    if task == "classes":
        labels = y[:, 0].long() if y.shape[1] == 1 else y.argmax(1)
        outputs, labels = outputs[labels >= 0], labels[labels >= 0]
        return bool((outputs.argmax(1) != labels).sum() < 0.7 * (len(labels) - labels.bincount().max()))
    y, predicted = y.double(), outputs.sigmoid() if task == "labels" else outputs
    variance = (y - y.nanmean(0)).square().nanmean(0)
    if task == "labels":  # Rare labels must not decide.
        variance = variance.mean()
    return bool(((predicted - y).square().nanmean(0) / variance.where(variance > 0, 1)).mean() < 0.7)


def build_likelihood(
    task: Task, num_outputs: int, spread: Tensor | None = None, noise: Tensor | None = None
) -> Likelihood:
    """``spread`` and ``noise`` are each target's variance and first noise variance, for a regression."""
    if task != "regression":
        return TemperedSoftmaxLikelihood(num_outputs) if task == "classes" else MultiLabelLikelihood(num_outputs)
    assert spread is not None
    # On a logarithmic scale the noise learns at one pace, whatever the targets' unit.
    bound = GreaterThan(1e-6 * spread.min().item(), transform=torch.exp, inv_transform=torch.log)
    if num_outputs == 1:
        likelihood = GaussianLikelihood(noise_constraint=bound)
    else:
        likelihood = MultitaskGaussianLikelihood(num_outputs, noise_constraint=bound, has_global_noise=False)
    set_noise(likelihood, spread if noise is None else torch.maximum(noise, 1e-4 * spread))
    return likelihood


def noise_of(likelihood: Any) -> Tensor:
    """Each target's noise variance, under a likelihood from `build_likelihood`."""
    return likelihood.task_noises if hasattr(likelihood, "task_noises") else likelihood.noise


def set_noise(likelihood: Any, noise: Tensor) -> None:
    """Give a likelihood from `build_likelihood` this variance for each target, or about the least that it allows."""
    owner, name = (likelihood.noise_covar, "noise") if noise.numel() == 1 else (likelihood, "task_noises")
    bound = getattr(owner, f"raw_{name}_constraint").lower_bound
    setattr(owner, name, noise.to(bound).clamp_min(2 * bound))


def checked_task(task: Task | None, y: Tensor, outputs: Tensor) -> Task:
    """The given task, or else the one that the targets show, once the members' M×n×C outputs are seen to suit it."""
    if outputs.dim() != 3:
        raise ValueError(
            f"The networks' outputs do not suit the targets: expected n×C, or n×T×C for a class at each of T tokens, "
            f"got {tuple(outputs.shape[1:])}. Pool them, or for other dense targets build a DeepEnsembleGP."
        )
    task = task or infer_task(y, outputs.shape[-1])
    check_suits(task, y, outputs.shape[-1])
    check_logits(outputs, task)
    return task
