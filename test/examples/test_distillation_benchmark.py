"""The code paths of the benchmark of `distill`, on a tiny generated problem."""

import pytest
import torch
from torch import nn

pytest.importorskip("onnxruntime")

from examples.benchmarks.networks import distillation, distillation_tasks


def test_every_method_is_scored(tmp_path, capsys, monkeypatch):
    x, y = torch.randn(3, 60, 4), torch.arange(60) % 2
    rows, unfamiliar = [(part, y) for part in x], {"held out": x[0] + 9, "other": 9 * x[0]}

    def network():
        return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))

    problem = distillation_tasks.Problem(*rows, [x[2] + 1], unfamiliar, 0 * x[0, :1], network)
    monkeypatch.setattr(distillation_tasks, "load", lambda *_: problem)
    distillation.main(["--tasks", "digits", "--seeds", "1", "--smoke", "--no-export", "--out", str(tmp_path)])
    table = capsys.readouterr().out
    assert table.count("\n| digits") == 5 and "nan" not in table


def test_a_program_is_timed_in_both_runtimes():
    x = torch.randn(8, 4)
    program = torch.export.export(nn.Linear(4, 500).eval(), (x,))
    *times, size = distillation.serving_costs({"layer": program}, x, 1)["layer"]
    assert max(times) < float("inf") and size == pytest.approx(4 * 5 * 500 / 1000, abs=3)
