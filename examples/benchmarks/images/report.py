"""Tables and figures from the runs of an image experiment."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ..common import markdown_table, summarize
from .runs import Run, compare
from .settings import METHODS, Settings, chosen_settings, image_parser

_SCORES = {"accuracy": "Accuracy", "nll": "NLL", "ece": "ECE", "auroc": "AUROC", "entropy_auroc": "AUROC by entropy"}
_LABEL_SCORES = ("accuracy", "nll", "ece")


def _by_method(runs: Sequence[Run]) -> dict[str, list[Run]]:
    groups = {name: [run for run in runs if run["method"] == method] for method, name in METHODS.items()}
    return {name: group for name, group in groups.items() if group}


def _cells(scores: Sequence[Run], names: Sequence[str] = tuple(_SCORES)) -> list[str]:
    return [summarize((score[name] for score in scores), ".2%" if name == "accuracy" else ".3f") for name in names]


def score_table(runs: Sequence[Run]) -> str:
    """Means over seeds. AUROC tells unfamiliar images from test images, by mutual information."""
    rows = []
    for name, group in _by_method(runs).items():
        minutes = summarize((run["seconds"] / 60 for run in group if run["seconds"] is not None), ".1f")
        rows.append([name, *_cells(group), minutes])
        if group[0]["calibrate"]:
            rows.append([f"{name}, uncalibrated", *_cells([run["uncalibrated"] for run in group]), ""])
    return markdown_table(["Method", *_SCORES.values(), "CPU minutes"], rows)


def _at_severity(runs: Sequence[Run], severity: int, score: str) -> list[float]:
    return [entry[score] for run in runs for entry in run["corrupted"] if entry["severity"] == severity]


def _severities(runs: Sequence[Run]) -> list[int]:
    return sorted({entry["severity"] for entry in runs[0]["corrupted"]})


def corruption_table(runs: Sequence[Run]) -> str:
    """Means over kinds of corruption and seeds."""
    rows = [
        [
            severity,
            name,
            *_cells([{s: np.mean(_at_severity(group, severity, s)) for s in _LABEL_SCORES}], _LABEL_SCORES),
        ]
        for severity in _severities(runs)
        for name, group in _by_method(runs).items()
    ]
    return markdown_table(["Severity", "Method", *(_SCORES[score] for score in _LABEL_SCORES)], rows)


def report(runs: Sequence[Run], stem: Path) -> None:
    """Print the tables of one comparison, and save its figures as ``stem``_*.png."""
    if not runs:
        raise ValueError("None of these methods applies: the anchored ensemble needs whole, untrained networks.")
    print(score_table(runs))
    figure = Figure(figsize=(5, 3.4), layout="constrained")
    ax = figure.subplots()
    for name, group in _by_method(runs).items():
        curve = np.mean([run["error_curve"] for run in group], 0)
        ax.plot(np.linspace(0, 1, len(curve)), curve, label=name)
    ax.set(xlabel="threshold τ on normalised mutual information", ylabel="error of images with uncertainty ≤ τ")
    ax.legend()
    figure.savefig(f"{stem}_uncertainty.png", dpi=110)
    if runs[0]["corrupted"]:
        print("\n" + corruption_table(runs))
        _plot_corruptions(runs).savefig(f"{stem}_corruptions.png", dpi=110)


def run_comparison(description: str | None, presets: dict[str, Settings], argv: Sequence[str] | None = None) -> None:
    """A whole command: train the methods under the command line's settings, and report on them."""
    arguments = image_parser(description, presets).parse_args(argv)
    settings = chosen_settings(arguments)
    name = f"{settings.dataset}_{settings.network}" + ("_shared" if settings.shared else "")
    report(compare(settings, arguments), arguments.out / name)


def _plot_corruptions(runs: Sequence[Run]) -> Figure:
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    groups, severities = _by_method(runs), _severities(runs)
    width = 0.8 / len(groups)
    for ax, score in zip(figure.subplots(1, 3), _LABEL_SCORES, strict=True):
        for index, (name, group) in enumerate(groups.items()):
            ax.boxplot(
                [_at_severity(group, severity, score) for severity in severities],
                positions=np.arange(len(severities)) - 0.4 + (index + 0.5) * width,
                widths=0.8 * width,
                patch_artist=True,
                boxprops={"facecolor": f"C{index}"},
                medianprops={"color": "black"},
                label=name,
            )
        ax.set_xticks(range(len(severities)), map(str, severities))
        ax.set(xlabel="severity", ylabel=_SCORES[score])
    figure.axes[0].legend()
    return figure


def report_sweep(label: str, sweep: dict[float, list[Run]], stem: Path) -> None:
    """Print the scores for each value of one setting, and plot them as ``stem``.png."""
    groups = {value: _by_method(runs) for value, runs in sweep.items()}
    rows = [[value, name, *_cells(group)] for value, methods in groups.items() for name, group in methods.items()]
    print(markdown_table([label, "Method", *_SCORES.values()], rows))
    figure = Figure(figsize=(10, 3), layout="constrained")
    for ax, score in zip(figure.subplots(1, 3), ("accuracy", "nll", "auroc"), strict=True):
        for name in next(iter(groups.values())):
            means = [np.mean([run[score] for run in methods[name]]) for methods in groups.values()]
            ax.plot([f"{value:g}" for value in groups], means, marker="o", label=name)
        ax.set(xlabel=label, ylabel=_SCORES[score])
    figure.axes[0].legend()
    figure.savefig(f"{stem}.png", dpi=110)
