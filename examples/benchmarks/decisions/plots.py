"""Learning curves for the bandit and optimisation benchmarks."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure


def plot_curves(
    panels: dict[str, dict[str, np.ndarray]], x_label: str, y_label: str, path: Path, *, log: bool = False
) -> None:
    """One panel for each problem, with each method's seeds×steps values as a mean ± one standard error."""
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for axis, (title, curves) in zip(axes, panels.items(), strict=True):
        for label, values in curves.items():
            steps, mean = np.arange(1, values.shape[1] + 1), values.mean(0)
            (line,) = axis.plot(steps, mean, label=label)
            if len(values) > 1:
                error = values.std(0, ddof=1) / np.sqrt(len(values))
                axis.fill_between(steps, mean - error, mean + error, color=line.get_color(), alpha=0.2, linewidth=0)
        axis.set(title=title, xlabel=x_label, yscale="log" if log else "linear")
    axes[0].set_ylabel(y_label)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)
