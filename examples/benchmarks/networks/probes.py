"""What users put on frozen features today. Each function gives predictions for the test rows, and detectors' scores."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import scipy.optimize
import torch
import torch.nn.functional as F
from sklearn.linear_model import BayesianRidge, LogisticRegressionCV, RidgeCV
from sklearn.model_selection import train_test_split
from torch import Tensor
from torch.distributions import Categorical, Normal

import gpytorch_degp as degp

from ..common import timed

_HEAD_STEPS, _LAPLACE_SAMPLES = 150, 128


class Fitted(NamedTuple):
    """A distribution for each asked row, scores that grow with unusualness, and the seconds that the fit took."""

    distribution: Categorical | Normal
    scores: dict[str, Tensor]
    seconds: float


def prepared(train: Tensor, asked: Tensor) -> tuple[Tensor, Tensor]:
    """Centred and of unit length."""
    return F.normalize(train - train.mean(0)), F.normalize(asked - train.mean(0))


def _of_samples(logits: Tensor, seconds: float) -> Fitted:
    mean = Categorical(probs=logits.softmax(-1).mean(0))
    information = mean.entropy() - Categorical(logits=logits).entropy().mean(0)
    return Fitted(mean, {"entropy": mean.entropy(), "mutual information": information}, seconds)


def linear(train: Tensor, y: Tensor, asked: Tensor) -> tuple[Fitted, Fitted]:
    """Cross-validated logistic or ridge regression, and a Laplace approximation of such a last layer."""
    train, asked = prepared(train, asked)
    if y.is_floating_point():
        ridge = RidgeCV(torch.logspace(-4, 2, 13).tolist(), store_cv_results=True)
        seconds = timed(lambda: ridge.fit(train, y))[1]
        bayes, more = timed(lambda: BayesianRidge().fit(train.double(), y.double()))
        mean, spread = (torch.tensor(part).float() for part in bayes.predict(asked.numpy(), return_std=True))
        point = Normal(torch.tensor(ridge.predict(asked)).float(), math.sqrt(ridge.cv_results_.mean(0).min()))
        return Fitted(point, {}, seconds), Fitted(Normal(mean, spread), {"variance": spread}, more)
    probe, seconds = timed(lambda: logistic_regression(train, y))
    logits = torch.tensor(probe.decision_function(asked)).float()
    point = Categorical(logits=logits)
    samples, more = timed(lambda: _laplace(probe, train, asked))
    scores = {"entropy": point.entropy(), "largest logit": -logits.amax(1)}
    return Fitted(point, scores, seconds), _of_samples(logits + samples, seconds + more)


def logistic_regression(train: Tensor, y: Tensor) -> Any:
    """With scikit-learn's ten strengths and five folds, over the range that suits features of unit length."""
    return LogisticRegressionCV(Cs=torch.logspace(-1, 4, 10).tolist(), scoring="neg_log_loss").fit(train, y)


def _laplace(probe: Any, train: Tensor, asked: Tensor) -> Tensor:
    """Draws of the logits' deviations under Kronecker-factored curvature, with the prior of the highest evidence."""
    probs, size = torch.tensor(probe.predict_proba(train)).float(), float((probe.coef_**2).sum())
    inputs, input_axes = torch.linalg.eigh(train.T @ train)
    outputs, output_axes = torch.linalg.eigh(probs.mean(0).diag() - probs.T @ probs / len(probs))
    curvature = inputs.clamp_min(0).outer(outputs.clamp_min(0))
    precisions = torch.logspace(-4, 3, 29)
    precision = max(precisions, key=lambda value: -value * size - (curvature / value).log1p().sum())
    variance = (asked @ input_axes).square() @ (1 / (curvature + precision))
    return (variance.sqrt() * torch.randn(_LAPLACE_SAMPLES, 1, len(outputs))) @ output_axes.T


def plain_heads(train: Tensor, y: Tensor, asked: Tensor) -> Fitted:
    """Ten heads with a hidden layer. A fifth of the rows set their temperature or noise, and then they train on all."""
    train, asked = (part * train.shape[1] ** 0.5 for part in prepared(train, asked))
    real = y.is_floating_point()
    centre, scale = (y.mean(), y.std()) if real else (0, 1)
    y = (y - centre) / scale if real else y
    kept, held = map(torch.tensor, train_test_split(range(len(y)), test_size=0.2, stratify=None if real else y))

    def fitted() -> tuple[Callable[[Tensor], Tensor], float]:
        with torch.no_grad():
            outputs = _trained_heads(train[kept], y[kept])(train[held])
        if real:
            return _trained_heads(train, y), (outputs.mean(0)[:, 0] - y[held]).square().mean().item()

        def loss(log_temperature: float) -> float:
            return F.nll_loss((outputs / math.exp(log_temperature)).softmax(-1).mean(0).add(1e-9).log(), y[held]).item()

        return _trained_heads(train, y), math.exp(scipy.optimize.minimize_scalar(loss, bounds=(-1, 2)).x)

    (heads, setting), seconds = timed(fitted)
    outputs = heads(asked).detach()
    if not real:
        return _of_samples(outputs / setting, seconds)
    variance, mean = torch.var_mean(outputs[..., 0], 0)
    return Fitted(Normal(centre + scale * mean, scale * math.sqrt(setting)), {"variance": variance}, seconds)


@torch.enable_grad()
def _trained_heads(x: Tensor, y: Tensor) -> Callable[[Tensor], Tensor]:
    real = y.is_floating_point()
    heads = degp.MLPEnsemble(x.shape[1], (128,), 1 if real else int(y.max()) + 1, num_members=10)
    optimizer = torch.optim.AdamW(heads.parameters(), 3e-3, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _HEAD_STEPS)
    for _ in range(_HEAD_STEPS):
        rows = torch.randperm(len(y))[:64]
        outputs, targets = heads(x[rows]).flatten(0, 1), y[rows].repeat(10)
        optimizer.zero_grad()
        (F.mse_loss(outputs[:, 0], targets) if real else F.cross_entropy(outputs, targets)).backward()
        optimizer.step()
        schedule.step()
    return heads
