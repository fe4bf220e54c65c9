"""The tables benchmark's results as Markdown. Each figure is a mean over the splits that its method has finished."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..common import markdown_table
from .real_data import TASKS
from .real_scores import OURS

_SCORES = ("Familiarity", *(f"Epistemic spread, {method}" for method in OURS), "Nearest neighbours", "Isolation forest")


class _Figures:
    def __init__(self, records: list[dict[str, Any]]) -> None:
        self._values = defaultdict(list)
        for record in records:
            for field, value in record.items():
                if isinstance(value, dict):  # A score's AUROC for each kind of unfamiliar row.
                    for kind, auroc in value.items():
                        self._values[record["table"], field, kind].append(auroc)
                else:
                    self._values[record["table"], record["method"], field] += np.ravel(value).tolist()

    def of(self, *key: str) -> list[float]:
        return self._values.get(key, [])

    def __call__(self, *key: str) -> float:
        return float(np.mean(self.of(*key))) if self.of(*key) else np.nan


def report(records: list[dict[str, Any]]) -> str:
    figure = _Figures(records)
    names = [name for name in TASKS if figure.of(name, "DE-GP", "loss")]
    return "\n\n".join(part for section in (_losses, _coverage, _unfamiliar, _times) for part in section(figure, names))


def _losses(figure: _Figures, names: list[str]) -> Iterator[str]:
    for title, classes, peers in (("CRPS", False, ["CatBoost"]), ("Log loss", True, ["CatBoost", "Logistic"])):
        methods, rows = [*OURS, "Release", *peers], []
        for name in (name for name in names if TASKS[name].classes == classes):
            losses = [figure(name, method, "loss") for method in methods]
            rows.append([_label(name), *map(_digits, losses), _shown(losses[0] / losses[3] - 1, "+.1%")])
        yield markdown_table([title, *methods, "Above CatBoost"], rows)
    rows = []
    for other in ("α = 0", "Release", "CatBoost"):
        if len(above := _ratios(figure, names, other, "loss") - 1):
            counts = [f"{np.sum(these)} of {len(above)}" for these in (above <= 0, above > 0.05)]
            middles = np.exp(np.log1p(above).mean()) - 1, np.median(above)
            rows.append([other, *(_shown(value, "+.1%") for value in middles), *counts])
    yield markdown_table(["DE-GP's loss beside", "Geometric mean", "Median", "No higher", "Over 5% higher"], rows)


def _coverage(figure: _Figures, names: list[str]) -> Iterator[str]:
    names, methods = [name for name in names if not TASKS[name].classes], [*OURS, "Release", "CatBoost"]
    rows = []
    for name in names:
        means = _shown(figure(name, "DE-GP", "rmse"), ".2f"), _shown(figure(name, "DE-GP", "bias"), "+.1%")
        rows.append([_label(name), *(_shown(figure(name, method, "coverage"), ".0%") for method in methods), *means])
    yield markdown_table(["90% coverage", *methods, "RMSE over a constant's", "Error of the training mean"], rows)
    rows = []
    for title, field in (("Totals of 200 rows", "totals"), ("Rows with a level seen once", "once")):
        ordinary = [name for name in names if not TASKS[name].is_shifted]
        pooled = [[value for name in ordinary for value in figure.of(name, method, field)] for method in methods]
        rows.append([title, len(pooled[0]), *(f"{np.mean(values):.0%}" if values else "–" for values in pooled)])
    yield markdown_table(["90% coverage", "Count", *methods], rows)


def _unfamiliar(figure: _Figures, names: list[str]) -> Iterator[str]:
    names, rows, means = [name for name in names if not TASKS[name].is_shifted], [], []
    for kind, title in (("shuffled", "Shuffled columns"), ("unit", "Another unit"), ("cluster", "A held-out cluster")):
        each = np.array([[figure(name, score, kind) for score in _SCORES] for name in names]).reshape(-1, len(_SCORES))
        if len(each := each[~np.isnan(each).any(1)]):
            means.append(each.mean(0))
            rows.append([title, len(each), *(f"{value:.3f}" for value in means[-1])])
    if rows:
        rows.append(["Mean", "", *(f"{value:.3f}" for value in np.mean(means, 0))])
        yield markdown_table(["AUROC", "Tables", *_SCORES], rows)
        flagged = [figure(name, "DE-GP", "flagged") for name in names]
        spread = f"{min(flagged):.1%} to {max(flagged):.1%}"
        yield f"familiarity < 0.05 flags {np.mean(flagged):.1%} of ordinary rows on average, and {spread} by table."


def _times(figure: _Figures, names: list[str]) -> Iterator[str]:
    rows = []
    for method in (*OURS, "Release", "CatBoost"):
        if len(ratios := _ratios(figure, names, method, "seconds")):
            seconds = [figure(name, method, "seconds") for name in names]
            spread = f"{np.nanmin(seconds):.1f} to {np.nanmax(seconds):.1f}"
            rows.append([method, f"{np.nanmedian(seconds):.1f}", spread, f"{np.exp(np.log(ratios).mean()):.2f}"])
    yield markdown_table(["Fit", "Median seconds", "Range", "DE-GP's time over it, geometric mean"], rows)


def _ratios(figure: _Figures, names: list[str], other: str, field: str) -> np.ndarray:
    ratios = np.array([figure(name, "DE-GP", field) / max(figure(name, other, field), 1e-9) for name in names])
    return ratios[~np.isnan(ratios)]


def _label(name: str) -> str:
    return name + " †" * TASKS[name].set_aside


def _shown(value: float, spec: str) -> str:
    return "–" if np.isnan(value) else f"{value:{spec}}".replace("-", "−")


def _digits(value: float) -> str:
    return _shown(value, ",.0f" if value >= 1000 else "#.4g")
