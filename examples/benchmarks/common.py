"""What the benchmarks share: resumable results, timing and tables."""

import json
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch


class Results:
    """Finished measurements in a JSON-lines file. Running a benchmark again does only what is missing."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def _records(self) -> list[dict[str, Any]]:
        records = []
        for line in self.path.read_text().splitlines() if self.path.exists() else ():
            try:
                records.append(json.loads(line))
            except json.JSONDecodeError:  # A line cut short by a kill: that measurement runs again.
                continue
        return records

    def get(self, key: dict[str, Any], measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """The saved values for ``key``, or else those of ``measure()``. Put every setting that matters in the key."""
        key = json.loads(json.dumps(key))
        for record in self._records():
            if record["key"] == key:
                return record["values"]
        values = measure()
        with self.path.open("a") as file:
            file.write("\n" + json.dumps({"key": key, "values": values}))
        return values

    def select(self, **where: Any) -> list[dict[str, Any]]:
        """Each record's key and values in one dict, for the keys that match."""
        where = json.loads(json.dumps(where))
        return [{**r["key"], **r["values"]} for r in self._records() if where.items() <= r["key"].items()]


def use_one_core() -> None:
    torch.set_num_threads(1)


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    """The result, and the processor seconds it took. Unlike wall time, that hardly depends on other jobs."""
    start = time.process_time()
    result = function()
    return result, time.process_time() - start


def mean_and_error(values: Iterable[float]) -> tuple[float, float]:
    """The mean and its standard error, which is NaN for a single value."""
    values = list(values)
    return statistics.fmean(values), statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.nan


def summarize(values: Iterable[float], spec: str = ".2f") -> str:
    """'mean ± standard error', or a dash if there are no values."""
    if not (values := list(values)):
        return "–"
    mean, error = mean_and_error(values)
    return f"{mean:{spec}}" if math.isnan(error) else f"{mean:{spec}} ± {error:{spec}}"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))
