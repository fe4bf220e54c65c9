"""The speed benchmark's code paths and its counts of memory. Nothing here depends on a time."""

from dataclasses import replace

import pytest
import torch

from examples.benchmarks.speed import cost as speed
from examples.benchmarks.speed import scaling as speed_scaling
from examples.benchmarks.speed import steps as speed_steps

CPU = torch.device("cpu")


def test_the_command_prints_every_table_and_resumes(tmp_path, capsys, monkeypatch):
    pytest.importorskip("torchensemble")
    for name, work in speed_steps.WORKS.items():
        small = replace(work, members=2, batch_shape=(2, *work.batch_shape[1:]))
        monkeypatch.setitem(speed_steps.WORKS, name, small)
    options = "--works small lenet --classes 3 --rows 5 --dense-classes 2 --seconds 0.001"
    speed.main([*options.split(), "--out", str(tmp_path)])
    first = capsys.readouterr().out
    assert all(text in first for text in ("Fashion-MNIST", "fused", "torchensemble", "C = 3", "5 rows", "dense form"))
    speed.main([*options.split(), "--out", str(tmp_path)])
    assert capsys.readouterr().out == first


@pytest.mark.parametrize("name", speed_steps.WORKS)
def test_both_sides_train_members_of_the_same_size(name):
    work = speed_steps.WORKS[name]
    ours, one = (sum(p.numel() for p in m.parameters()) for m in (work.ensemble(2), work.network(work.outputs)))
    assert ours == (one + 64 * 10 + 10 if name == "heads" else 2 * one)


def test_the_dense_kl_is_the_same_kl():
    model = speed_scaling.classifier(3, CPU)[0].double()
    x, weights = torch.randn(9, speed_scaling.FEATURES).double(), list(model.variational_parameters())
    dense = speed_scaling.dense_kl(model, x)
    model(x)
    kl = model.variational_strategy.kl_divergence()
    torch.testing.assert_close(dense, kl)
    torch.testing.assert_close([w.grad for w in weights], list(torch.autograd.grad(kl, weights)))


def test_peak_bytes_counts_what_is_alive_at_once():
    def job():
        for _ in range(3):
            torch.empty(1000).clone()

    assert speed_scaling.peak_bytes(job, CPU) == 8000


@pytest.mark.parametrize("job", [speed_scaling.kl, speed_scaling.softmax])
def test_memory_is_linear_in_the_classes(job):
    few, many = (speed_scaling.peak_bytes(job(classes, 16, CPU), CPU) for classes in (100, 1000))
    assert many < 10.5 * few


def test_a_step_with_1000_classes_adds_under_a_gigabyte():
    assert speed_scaling.peak_bytes(speed_scaling.whole_step(1000, 128, CPU), CPU) < 1e9
