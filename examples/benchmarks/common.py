"""What the benchmarks share: their flags, resumable results, timing, memory and tables."""

import argparse
import io
import json
import math
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch


class Results:
    """Finished measurements in a JSON-lines file. Running a benchmark again does only what is missing."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def _records(self) -> list[dict[str, Any]]:
        records = []
        for line in self.path.read_text(encoding="utf-8").splitlines() if self.path.exists() else ():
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
        with self.path.open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps({"key": key, "values": values}))
        return values

    def select(self, **where: Any) -> list[dict[str, Any]]:
        """Each record's key and values in one dict, for the keys that match."""
        where = json.loads(json.dumps(where))
        return [{**r["key"], **r["values"]} for r in self._records() if where.items() <= r["key"].items()]


def use_one_core() -> None:
    torch.set_num_threads(1)


def benchmark_parser(
    description: str | None,
    name: str,
    *,
    data: bool = False,
    methods: Iterable[str] = (),
    seeds: int | None = None,
    device: bool = False,
    smoke: bool = False,
) -> argparse.ArgumentParser:
    """The flags that mean the same in every benchmark. Each keyword adds its flag, and ``--out`` is always there."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("results", name), help="the folder for results and figures")
    if data:
        parser.add_argument("--data-dir", type=Path, required=True, help="the folder that holds the data")
    if methods := list(methods):
        parser.add_argument("--methods", nargs="+", choices=methods, default=methods, help="run only these")
    if seeds is not None:
        parser.add_argument("--seeds", type=int, default=seeds, help="runs of each method, from consecutive seeds")
    if device:
        parser.add_argument("--device", type=torch.device, default="cpu", help="where to train")
    if smoke:
        parser.add_argument("--smoke", action="store_true", help="train for a moment only, to check that it runs")
    _print_utf8()
    return parser


def _print_utf8() -> None:
    """The help and the tables hold Greek letters, which a Windows code page lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")


def start(arguments: argparse.Namespace) -> Results:
    """Limits PyTorch to one core, and opens the results in ``--out``."""
    use_one_core()
    return Results(arguments.out / "runs.jsonl")


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    """The result, and the processor seconds it took. Unlike wall time, that hardly depends on other jobs."""
    start = time.process_time()
    result = function()
    return result, time.process_time() - start


def added_memory(function: Callable[[], Any]) -> tuple[Any, int]:
    """The result, and the most resident bytes that the process gained meanwhile, sampled every few milliseconds."""
    process, finished = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not finished.wait(0.005):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = function()
    finally:
        finished.set()
        watcher.join()
    return result, max(*sizes, process.memory_info().rss) - sizes[0]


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
