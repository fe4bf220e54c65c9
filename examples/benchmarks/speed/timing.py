"""Timing one call of the package beside the same job done by a peer."""

import cProfile
import ctypes
import platform
import pstats
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from ..common import added_memory

Job = Callable[[], Any]
Size = TypeVar("Size")
_TURNS = 7


@dataclass
class Bench:
    """Collects the comparisons of one subject, on its small input or its large one.

    Attributes:
        seconds: About how long to repeat the two sides of a comparison for.
        calls: A pattern for the calls to time. Those whose results later calls need run regardless.
        profile: Whether to print where the package's side of each spends its time.
        smoke: Whether the fits are to be cut short.
    """

    large: bool
    device: torch.device
    seconds: float = 0.3
    calls: str = ""
    profile: bool = False
    smoke: bool = False
    rows: list[dict[str, Any]] = field(default_factory=list)

    def size(self, small: Size, large: Size) -> Size:
        return large if self.large else small

    def epochs(self, count: int | None = None) -> int | None:
        return 1 if self.smoke else count

    def wants(self, call: str) -> bool:
        return re.search(self.calls, call) is not None

    def compare(self, call: str, given: str, peer: str, ours: Job, theirs: Job) -> None:
        """Time ``ours``, which is ``call`` on the input ``given``, beside ``theirs``. Both can be repeated."""
        if self.wants(call):
            row = self._first_calls(call, given, peer, ours, theirs)[0]
            if max(row["seconds"]) < 5 * self.seconds:
                row["seconds"] = self._take_turns(ours, theirs)
            self._keep(row, ours)

    def build(
        self, call: str, given: str, peer: str, ours: Job, theirs: Job, error: Callable[[Any], float] | None = None
    ) -> tuple[Any, Any]:
        """Time one run of each, and return their results. ``error`` scores a result on test rows."""
        row, results = self._first_calls(call, given, peer, ours, theirs)
        if self.wants(call):
            self._keep(row if error is None else row | {"errors": [float(error(each)) for each in results]}, ours)
        return results

    def _first_calls(self, call: str, given: str, peer: str, *jobs: Job) -> tuple[dict[str, Any], Any]:
        results, seconds, memory = zip(*map(self._with_memory, jobs), strict=True)
        row = {"call": call, "input": given, "peer": peer, "seconds": seconds, "first": seconds[0], "bytes": memory}
        return row, results

    def _with_memory(self, job: Job) -> tuple[Any, float, int]:
        def run() -> tuple[Any, float]:
            began = self._clock()
            return job(), self._clock() - began

        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            before = torch.cuda.memory_allocated(self.device)
            return *run(), torch.cuda.max_memory_allocated(self.device) - before
        _return_freed_memory()
        outcome, memory = added_memory(run)
        return *outcome, memory

    def _take_turns(self, *jobs: Job) -> list[float]:
        """Median seconds. Taking turns lets a busy spell slow both sides alike."""
        turns, began = list[list[float]](), self._clock()
        while len(turns) < 3 or self._clock() - began < self.seconds:  # A slow call is still cold in its first turn.
            turns.append([self._mean_seconds(job, self.seconds / _TURNS / 2) for job in jobs])
        return [statistics.median(own) for own in zip(*turns, strict=True)]

    def _mean_seconds(self, job: Job, least: float) -> float:
        began, calls = self._clock(), 0
        while not calls or self._clock() - began <= least:
            job()
            calls += 1
        return (self._clock() - began) / calls

    def _clock(self) -> float:
        """Processor time on a CPU, which other jobs hardly disturb. Wall time on an accelerator."""
        if self.device.type == "cpu":
            return time.process_time()
        torch.accelerator.synchronize(self.device)
        return time.perf_counter()

    def _keep(self, row: dict[str, Any], ours: Job) -> None:
        self.rows.append(row)
        if self.profile:
            print(f"\n{row['call']}: {row['input']}")
            profile = cProfile.Profile(time.process_time)
            profile.runcall(self._mean_seconds, ours, self.seconds)
            pstats.Stats(profile).sort_stats("cumulative").print_stats("gpytorch_degp", 25)


def _return_freed_memory() -> None:
    """Otherwise a job reuses what earlier ones have freed, and seems to need none. Only glibc has the call."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
