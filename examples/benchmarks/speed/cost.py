"""What a DE-GP step costs beside a plain ensemble's, and how its parts scale. It needs no data.

python -m examples.benchmarks.speed.cost
python -m examples.benchmarks.speed.cost --parts steps --works small wide
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from ..common import benchmark_parser, markdown_table, start
from . import scaling
from .peers import deep_kernel_step, time_torchensemble
from .steps import WORKS, Work, degp_step, looped_step

Clock = Callable[[], float]
_CONTENDERS = {
    "Loop": looped_step,
    "DE-GP": degp_step,
    "Floor": partial(degp_step, kl_weight=0.0),
    "Deep kernel": deep_kernel_step,
}
_LIGHT = "DE-GP, 2 prior networks"
_JOBS = {
    "KL": scaling.kl,
    "Softmax likelihood": scaling.softmax,
    "Whole step": scaling.whole_step,
    "Prediction": scaling.prediction,
}
_TURN_SECONDS = 0.1


def _clock(device: torch.device) -> Clock:
    """Processor time on a CPU, which other jobs hardly disturb. Wall time on an accelerator."""

    def synchronized() -> float:
        torch.accelerator.synchronize(device)
        return time.perf_counter()

    return time.process_time if device.type == "cpu" else synchronized


def _seconds(job: Callable[[], object], clock: Clock, repeats: int = 1) -> float:
    """The mean time of one call. A coarse clock gets further calls, until it has ticked."""
    began, calls = clock(), 0
    while calls < repeats or clock() == began:
        job()
        calls += 1
    return (clock() - began) / calls


def time_steps(work: Work, device: torch.device, seconds: float) -> dict[str, float]:
    """Each contender's median seconds a step. They take turns, so that a busy spell slows them all alike."""
    torch.manual_seed(0)
    clock, (x, y) = _clock(device), work.batch(device)
    steps = {name: build(work, x, y) for name, build in _CONTENDERS.items()}
    if work.images:
        steps[_LIGHT] = degp_step(replace(work, prior=partial(work.prior, num_samples=2)), x, y)
    for step in steps.values():
        step()
    estimate = _seconds(steps["Loop"], clock)
    repeats = math.ceil(min(_TURN_SECONDS, seconds) / estimate)
    turns = {name: partial(_seconds, step, clock, repeats) for name, step in steps.items()}
    times: dict[str, list[float]] = {name: [] for name in (*turns, "torchensemble")}
    for turn in range(max(3, round(seconds / (repeats * estimate)))):
        for name, measure in turns.items():
            times[name].append(measure())
        if turn % 4 == 0:  # It has to build its members anew each time.
            times["torchensemble"].append(time_torchensemble(work, x, y, repeats, clock))
    return {name: statistics.median(values) for name, values in times.items()}


def measure_job(name: str, classes: int, rows: int, device: torch.device, seconds: float) -> dict[str, float]:
    torch.manual_seed(0)
    clock, job = _clock(device), _JOBS[name](classes, rows, device)
    repeats = min(30, math.ceil(seconds / 3 / _seconds(job, clock)))
    median = statistics.median(_seconds(job, clock) for _ in range(repeats))
    return {"seconds": median, "bytes": scaling.peak_bytes(job, device)}


def compare_with_dense(classes: int, device: torch.device, seconds: float) -> dict[str, float]:
    model, _ = scaling.classifier(classes, device)
    x = torch.randn(scaling.ROWS, scaling.FEATURES, device=device)
    dense = _seconds(partial(scaling.dense_kl, model, x), _clock(device))
    return {"dense": dense, "ours": measure_job("KL", classes, len(x), device, seconds)["seconds"]}


def _parser() -> argparse.ArgumentParser:
    parser = benchmark_parser(__doc__, "speed", device=True)
    parts = ("steps", "tuned", "scaling", "dense")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--classes", nargs="+", type=int, default=[10, 100, 1000])
    parser.add_argument("--rows", nargs="+", type=int, default=[1000, 10_000, 100_000], help="to predict")
    parser.add_argument("--dense-classes", type=int, default=100, help="at 100 the dense KL needs about 4 GB")
    parser.add_argument("--seconds", type=float, default=3.0, help="to time each loop for, in at least 3 turns")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    results, options = start(arguments), (arguments.device, arguments.seconds)

    def get(measure: Callable[[], dict[str, float]], **key: object) -> dict[str, float]:
        return results.get({**key, "device": str(arguments.device), "budget": arguments.seconds}, measure)

    for part, title in (
        ("steps", "Step ÷ loop, PyTorch's defaults"),
        ("tuned", "Step ÷ loop, fused and channels-last"),
    ):
        if part in arguments.parts:
            others, table = ["DE-GP", _LIGHT, "Floor", "torchensemble", "Deep kernel"], []
            for name in arguments.works:
                work = replace(WORKS[name], tuned=part == "tuned")
                times = get(partial(time_steps, work, *options), part=part, work=name)
                ratios = (f"{times[other] / times['Loop']:.2f}" if other in times else "–" for other in others)
                table.append([work.title, f"{1e3 * times['Loop']:,.1f}", *ratios])
            print(markdown_table([title, "Loop, ms", *others], table), end="\n\n")

    def cost(name: str, classes: int, rows: int) -> str:
        found = get(partial(measure_job, name, classes, rows, *options), part=name, classes=classes, rows=rows)
        return f"{1e3 * found['seconds']:,.1f} ms, {found['bytes'] / 1e6:,.1f} MB"

    if "scaling" in arguments.parts:
        table = [[name, *(cost(name, classes, scaling.ROWS) for classes in arguments.classes)] for name in _JOBS]
        print(markdown_table([f"{scaling.ROWS} rows", *(f"C = {c:,}" for c in arguments.classes)], table))
        table = [["Prediction", *(cost("Prediction", 10, rows) for rows in arguments.rows)]]
        print("\n" + markdown_table(["C = 10", *(f"{rows:,} rows" for rows in arguments.rows)], table), end="\n\n")
    if "dense" in arguments.parts:
        classes = arguments.dense_classes
        times = get(partial(compare_with_dense, classes, *options), part="dense", classes=classes)
        print(
            f"At C = {classes} the KL takes {1e3 * times['ours']:.1f} ms and the dense form {times['dense']:.1f} s, "
            f"{times['dense'] / times['ours']:,.0f} times as long."
        )


if __name__ == "__main__":
    main()
