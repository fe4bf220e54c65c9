"""Plots of predictions and training. Each draws on ``ax``, or on a new figure, and returns the `Axes`.

To compare methods, call a function once for each, with the same ``ax`` and a ``label``. Needs the extra ``plot``.
"""

from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from . import metrics
from ._internal.checks import check_count, check_fraction, require
from .prediction import ClassificationPrediction, RegressionPrediction
from .prediction.checks import check_kind, per_row
from .training import History

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "plot_bands",
    "plot_error_vs_uncertainty",
    "plot_history",
    "plot_reliability",
    "plot_uncertainty_histogram",
]

_DIAGONAL = "_calibrated"  # Legends skip labels that start with an underscore.


def plot_bands(
    x: Tensor,
    prediction: RegressionPrediction,
    *,
    levels: Sequence[float] = (0.68, 0.95),
    epistemic: bool = False,
    data: tuple[Tensor, Tensor] | None = None,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """The predictive mean and central intervals of one target along one input.

    Args:
        x: Each predicted row's position on the horizontal axis, in any order.
        prediction: Of one target.
        levels: The probability that each band holds.
        epistemic: Whether to leave the noise out, and draw normal bands for f alone.
        data: Points ``(x, y)`` to draw on top.
        ax: Where to draw.
        **style: For the mean's line, such as ``label`` and ``color``.
    """
    check_kind(prediction, RegressionPrediction)
    x, mean = per_row("x", x), per_row("the prediction", prediction.mean)
    if len(x) != len(mean):
        raise ValueError(f"Expected an x for each of the prediction's {len(mean)} rows, got {len(x)}.")
    bands = [_epistemic_interval(prediction, level) if epistemic else prediction.interval(level) for level in levels]
    order, ax = x.argsort(), _axes(ax)
    (line,) = ax.plot(x[order], mean[order], **style)
    for band in bands:
        lower, upper = (end.detach().cpu()[order] for end in band)
        ax.fill_between(x[order], lower, upper, color=line.get_color(), alpha=0.2, linewidth=0)
    if data is not None:
        ax.scatter(per_row("the data's x", data[0]), per_row("the data's y", data[1]), s=12, c="black", zorder=3)
    return _finish(ax, "x", "f(x)" if epistemic else "y")


def plot_reliability(
    prediction: RegressionPrediction | ClassificationPrediction,
    y: Tensor,
    *,
    num_bins: int = 15,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """`metrics.reliability_curve`, for either task. Below the diagonal the model is overconfident."""
    curve, ax = metrics.reliability_curve(prediction, y, num_bins=num_bins), _axes(ax)
    if all(line.get_label() != _DIAGONAL for line in ax.lines):
        ax.plot([0, 1], [0, 1], color="grey", linestyle=":", label=_DIAGONAL)
    ax.plot(*curve, **{"marker": ".", **style})
    if isinstance(prediction, ClassificationPrediction):
        return _finish(ax, "confidence", "accuracy")
    return _finish(ax, "interval level", "coverage")


def plot_error_vs_uncertainty(errors: Tensor, uncertainty: Tensor, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
    """`metrics.error_vs_uncertainty`. A lower curve means that the mistakes are among the uncertain rows."""
    curve, ax = metrics.error_vs_uncertainty(errors, uncertainty), _axes(ax)
    ax.plot(*curve, **style)
    return _finish(ax, "uncertainty threshold τ", "mean error of rows with uncertainty ≤ τ")


def plot_uncertainty_histogram(
    groups: Mapping[str, Tensor], *, num_bins: int = 30, ax: "Axes | None" = None, **style: Any
) -> "Axes":
    """Histograms on shared bins, from each group's name to its rows' uncertainties."""
    if not isinstance(groups, Mapping) or not groups:
        raise TypeError(f"Expected groups such as {{'test': a, 'unfamiliar': b}}, got {type(groups).__name__}.")
    values = {name: per_row(name, group).numpy() for name, group in groups.items()}
    edges = np.histogram_bin_edges(np.concatenate(list(values.values())), check_count("num_bins", num_bins))
    ax = _axes(ax)
    for name, group in values.items():
        ax.hist(group, edges.tolist(), **{"density": True, "alpha": 0.5, "label": _as_text(name), **style})
    return _finish(ax, "uncertainty", "density")


def plot_history(history: History, *, terms: bool = False, ax: "Axes | None" = None, **style: Any) -> "Axes":
    """The training and validation loss by epoch, and with ``terms`` each term's share of the training loss."""
    if not isinstance(history, History):
        raise TypeError(f"Expected a History, as returned by fit, got {type(history).__name__}.")
    curves = {"training": history.loss, "validation": history.validation_loss}
    if terms:
        curves |= {f"{_as_text(name)} term": [-value for value in values] for name, values in history.terms.items()}
    prefix, ax = style.pop("label", ""), _axes(ax)
    for name, values in curves.items():
        if values:
            ax.plot(range(1, len(values) + 1), values, label=f"{prefix} {name}".strip(), **style)
    if history.best_epoch is not None:
        ax.axvline(history.best_epoch + 1, color="grey", linestyle=":")
    return _finish(ax, "epoch", "loss per row")


def _epistemic_interval(prediction: RegressionPrediction, level: float) -> tuple[Tensor, Tensor]:
    reach = prediction.epistemic_variance.sqrt() * NormalDist().inv_cdf((1 + check_fraction("level", level)) / 2)
    return prediction.mean - reach, prediction.mean + reach


def _as_text(name: Any) -> str:
    """Matplotlib would read dollar signs as a formula, and leave a name with a leading underscore out of the legend."""
    text = str(name).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def _axes(ax: "Axes | None") -> "Axes":
    return require("matplotlib.pyplot", "plot").subplots()[1] if ax is None else ax


def _finish(ax: "Axes", xlabel: str, ylabel: str) -> "Axes":
    ax.set(xlabel=ax.get_xlabel() or xlabel, ylabel=ax.get_ylabel() or ylabel)
    if ax.get_legend_handles_labels()[0]:
        ax.legend()
    return ax
