"""The time and memory of every public way to fit, predict, sample, condition, export and load.

    python -m examples.benchmarks.speed.cost
    python -m examples.benchmarks.speed.cost --subjects tables --sizes large --calls predict --profile

Each call gets a small and a large input, with a peer or its bare arithmetic beside it. It needs no data.
"""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import chdir
from functools import partial
from typing import Any

import torch

from ..common import benchmark_parser, markdown_table, start
from . import decisions, drop_in, members, networks, startup, steps, tables
from .timing import Bench

SUBJECTS: dict[str, Callable[[Bench], None]] = {
    "startup": startup.measure,
    "steps": steps.measure,
    "drop-in": drop_in.measure,
    "members": members.measure,
    "baselines": members.measure_baselines,
    "networks": networks.measure,
    "pretrained": networks.measure_pretrained,
    "tables": tables.measure,
    "botorch": decisions.measure_surrogate,
    "bandits": decisions.measure_bandit,
}
_HEADER = ["Call", "Input", "Peer", "Time", "Peer's", "Ratio", "First call", "MB; peer's", "Error; peer's"]


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"


def _cells(row: dict[str, Any]) -> list[str]:
    ours, theirs = row["seconds"]
    ratio = ours / max(theirs, 1e-9)
    return [
        *(row["call"], row["input"], row["peer"], _duration(ours), _duration(theirs)),
        f"**{ratio:.{2 if ratio < 10 else 0}f}**",
        "" if row["first"] == ours else _duration(row["first"]),
        "; ".join(f"{size / 1e6:.0f}" for size in row["bytes"]),
        "; ".join(f"{error:.3f}" for error in row.get("errors", ())),
    ]


def _run(subject: str, bench: Bench) -> dict[str, Any]:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):  # For the files that are saved and loaded.
        SUBJECTS[subject](bench)
    return {"rows": bench.rows}


def main(argv: Sequence[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, "speed", device=True, smoke=True)
    parser.add_argument("--subjects", nargs="+", choices=SUBJECTS, help="on a GPU, only steps")
    parser.add_argument("--sizes", nargs="+", choices=("small", "large"), default=["small", "large"])
    parser.add_argument("--calls", default="", help="time only the calls that match this regular expression")
    parser.add_argument("--seconds", type=float, default=0.3, help="to repeat each quick call for")
    parser.add_argument("--profile", action="store_true", help="print where each call spends its time")
    arguments = parser.parse_args(argv)
    available = list(SUBJECTS) if arguments.device.type == "cpu" else ["steps"]
    if not set(subjects := arguments.subjects or available) <= set(available):
        parser.error("only the steps are timed on an accelerator")
    results, options = start(arguments), {name: vars(arguments)[name] for name in ("seconds", "calls", "smoke")}
    torch.optim.Adam([torch.zeros(1)])  # Its first use imports much of torch, which no one call should pay for.
    for subject in subjects:
        rows = []
        for size in arguments.sizes:
            run = partial(_run, subject, Bench(size == "large", arguments.device, profile=arguments.profile, **options))
            key = {"subject": subject, "size": size, "device": str(arguments.device), **options}
            rows += (run() if arguments.profile else results.get(key, run))["rows"]
        calls = [row["call"] for row in rows]
        rows.sort(key=lambda row: calls.index(row["call"]))
        print(f"\n## {subject}\n\n{markdown_table(_HEADER, map(_cells, rows))}", flush=True)


if __name__ == "__main__":
    main()
