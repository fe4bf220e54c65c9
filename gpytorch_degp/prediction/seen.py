"""Refusing to calibrate on rows that a model has been trained on, which would make its intervals too narrow."""

from collections.abc import Callable

import scipy
import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor

from .._internal.modes import device_of, evaluating
from .._internal.scaling import Scaling
from ..data import rows as _rows
from ..data.rows import Batch, Inputs
from ..data.sampling import present, sample_rows
from ..likelihoods import as_observation_model
from ..likelihoods.packed import is_packed
from ..models import Method
from .classification import ClassificationPrediction
from .predict import Prediction, from_marginals
from .regression import RegressionPrediction

_FEWEST_ROWS, _MOST_ROWS, _MOST_VALUES = 20, 256, 2**22
_LEAST_GAIN = 0.35
"""In nats. Normal errors of half the predicted size gain 0.375, and no errors at all 0.5."""
_FEWEST_VALUES = 10
"""A column with fewer distinct values may hold codes, between which there is nothing."""


class SeenRowsError(ValueError):
    """The model fits these rows too well for rows that it has not seen."""

    def __init__(self, evidence: str) -> None:
        super().__init__(
            f"Expected rows that the model has not been trained on, but {evidence}. Intervals from them would be too "
            "narrow. Pass other rows, or seen=False if you know that these are new."
        )


@torch.no_grad()
def check_unseen(method: Method, likelihood: Likelihood, rows: Batch, batch_size: int = 64) -> None:
    """Raise a `SeenRowsError` if the record names these rows, or if the model behaves as if it had seen them.

    Without a record or an earlier calibration, only rows that the members have all but memorised are noticed.
    """
    rows = present(rows)
    rows = rows.take(sample_rows(len(rows.y), min(_MOST_ROWS, _MOST_VALUES // _rows.first(rows.x)[0].numel())))
    if not len(rows.y):
        return
    if _rows.mostly_distinct(_rows.row_keys(rows.x)) and (share := method.record.share_seen(rows.x)) > 0.5:
        raise SeenRowsError(f"fit has trained it on {share:.0%} of these")
    if len(rows.y) < _FEWEST_ROWS or is_packed(rows.y):
        return
    noises = [rows.noise] if rows.noise is not None else None
    if as_observation_model(likelihood).takes_known_noise and noises is None:
        return

    def predict(x: Inputs) -> Prediction:
        chunks = (_rows.move(chunk, device_of(method)) for chunk in _rows.chunks(x, batch_size))
        return from_marginals(likelihood, map(method.scaled_marginals, chunks), 64, noises)

    with evaluating(method, likelihood):
        if method.marginals(_rows.move(_rows.take(rows.x, slice(1)), device_of(method))).output_shape is not None:
            return
        prediction = predict(rows.x)
        if method.record.calibrated:
            check_errors(prediction, rows.y)
        _check_disagreement(predict, prediction, rows)


@torch.no_grad()
def check_errors(prediction: Prediction, y: Tensor) -> None:
    """Raise a `SeenRowsError` if a calibrated model's errors are clearly under half of what it expects on new rows."""
    if isinstance(prediction, ClassificationPrediction):
        log_probs, labels = prediction.outcomes(y)
        confidence, top = log_probs.max(-1)
        right = labels.gather(-1, top.unsqueeze(-1)) if labels.is_floating_point() else labels == top
        errors, expected = (len(top) - right.sum()).item(), (1 - confidence.exp()).sum().item()
        if scipy.special.pdtr(errors, expected / 2) < 1e-3:  # The chance of so few, by Poisson's distribution.
            raise SeenRowsError(f"it gets {errors:.0f} of these wrong, where it expects {expected:.0f}")
    elif not is_packed(y) and len(y) >= _FEWEST_ROWS:
        gains = _gains_over_own_draws(prediction, prediction.targets(y))
        if gains.mean() - 2 * gains.std() / len(gains) ** 0.5 > _LEAST_GAIN:
            raise SeenRowsError("its errors on these are under half of what it expects")


def _gains_over_own_draws(prediction: RegressionPrediction, y: Tensor, draws: int = 4) -> Tensor:
    """By how much each row's targets have a higher log density than draws from its prediction, for each target."""
    offsets = torch.rand(y.shape, generator=torch.Generator().manual_seed(0), device="cpu").clamp(1e-4, 1 - 1e-4).to(y)
    own = [prediction.quantile((stratum + offsets) / draws).where(y == y, torch.nan) for stratum in range(draws)]
    gains = prediction.log_prob(y) - torch.stack([prediction.log_prob(values) for values in own]).mean(0)
    counts = (y == y).reshape(len(y), -1).sum(1)
    return (gains / counts)[counts > 0]


def _check_disagreement(predict: Callable[[Inputs], Prediction], prediction: Prediction, rows: Batch) -> None:
    """Members that have memorised rows agree at them, and not halfway between neighbours. New rows show no such dip."""
    if (halfway := _halfway_to_neighbors(rows.x)) is None:
        return
    at_rows, between = _epistemic(prediction), _epistemic(predict(halfway))
    if isinstance(prediction, ClassificationPrediction):
        errors = -prediction.log_prob(rows.y).sum() / prediction.expected_entropy.numel()
    else:
        errors = (prediction.targets(rows.y) - prediction.mean).square().nanmean()
    rise = between - at_rows
    clear = rise.mean() > 2 * rise.std() / len(rise) ** 0.5
    if clear and between.mean() > 2 * at_rows.mean() and errors < 4 * between.mean():
        raise SeenRowsError(
            f"its members disagree {between.mean() / at_rows.mean():.0f} times less on these than between them"
        )


def _epistemic(prediction: Prediction) -> Tensor:
    classes = isinstance(prediction, ClassificationPrediction)
    values = prediction.mutual_information if classes else prediction.epistemic_variance  # type: ignore[union-attr]
    return values.reshape(len(values), -1).double().mean(1)


def _halfway_to_neighbors(x: Inputs) -> Inputs | None:
    """Each row with its continuous values moved halfway to those of the nearest other row, if it has any."""
    if not any(part.is_floating_point() for _, part in _rows.items(x)):
        return None
    values = _rows.flat(x).cpu()
    center, scale = Scaling.of(values, pooled=_rows.first(x).dim() > 2).tensors(values.double())
    values = (values - center) / scale
    distances = torch.cdist(values, values)
    nearest = distances.masked_fill(distances < 1e-6 * distances.mean(), torch.inf).argmin(1)

    def moved(part: Tensor) -> Tensor:
        if not part.is_floating_point():
            return part
        continuous = (part.sort(0).values.diff(dim=0) > 0).sum(0) >= _FEWEST_VALUES
        return torch.where(continuous, (part + part[nearest]) / 2, part)

    return _rows.apply(moved, x)
