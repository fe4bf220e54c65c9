"""The speed benchmark's code paths. Nothing here depends on a real time."""

import time
from dataclasses import replace

import pytest
import torch

from test.training.tape import Tapes

for name in ("botorch", "catboost", "pandas", "psutil"):
    pytest.importorskip(name)

from examples.benchmarks.speed import cost, steps  # noqa: E402
from examples.benchmarks.speed.timing import Bench  # noqa: E402
from gpytorch_degp.training.capture import graphs  # noqa: E402

CPU = torch.device("cpu")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("subject", [name for name in cost.SUBJECTS if name != "startup"])
def test_each_subject_prints_its_table_and_resumes(subject, tmp_path, capsys):
    slow = "^(?!.*(export|DEGPModule|partial_fit|Laplace))"  # Their imports and traces take seconds.
    command = ["--subjects", subject, "--sizes", "small", "--calls", slow, "--seconds", "0", "--smoke"]
    cost.main([*command, "--out", str(tmp_path)])
    first = capsys.readouterr().out
    assert first.count("| **") >= 3
    cost.main([*command, "--out", str(tmp_path)])
    assert capsys.readouterr().out == first


def test_the_first_call_is_reported_apart_from_the_later_ones(monkeypatch):
    ticks, ours = [], iter([0.05] + [0.03] * 100)
    monkeypatch.setattr(time, "process_time", lambda: sum(ticks))
    bench = Bench(False, CPU, calls="timed")
    bench.compare("left out", "", "", pytest.fail, pytest.fail)
    bench.compare("timed", "", "", lambda: ticks.append(next(ours)), lambda: ticks.append(0.01))
    (row,) = bench.rows
    assert [row["first"], *row["seconds"]] == pytest.approx([0.05, 0.03, 0.01])


@pytest.mark.parametrize("work", steps.SMALL + steps.LARGE, ids=lambda work: work.title)
def test_both_sides_of_a_step_train_members_of_the_same_size(work):
    work = replace(work, members=2, batch_shape=(20, *work.batch_shape[1:]))
    batch = work.batch(CPU)
    sides = work.ours(*batch)[0].model.ensemble, work.looped(*batch)[0]
    assert len({sum(p.numel() for p in side.parameters() if p.requires_grad) for side in sides}) == 1


def test_the_captured_step_replays(monkeypatch):
    monkeypatch.setattr(graphs, "graphs_for", lambda _: Tapes())
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)  # With one, the ReLU kernel goes through NumPy.
    work = replace(steps.SMALL[0], members=2)
    assert steps.captured(work.ours, *work.batch(CPU))().isfinite()
