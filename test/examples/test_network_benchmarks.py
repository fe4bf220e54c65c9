"""The code paths of the benchmarks of `from_networks`, on tiny generated problems."""

import numpy as np
import pytest
import torch
from torch import nn

pytest.importorskip("torchvision")

from examples.benchmarks.networks import active, compare, features, few_labels, noise, peers, tasks, text
from gpytorch_degp.recipes import sample


def tiny_network():
    return nn.Sequential(nn.Conv2d(1, 2, 2), nn.Flatten(), nn.Linear(8, 2))


def test_every_method_is_scored_and_the_command_resumes(tmp_path, capsys, monkeypatch):
    x, y = torch.randn(3, 20, 1, 3, 3), torch.arange(20) % 2
    monkeypatch.setattr(tasks, "load", lambda *_: tasks.Problem((x[0], y), (x[0], y), (x[1], y), x[2], 2, tiny_network))
    command = ["small-digits", "--members", "2", "--epochs", "1", "--out", str(tmp_path)]
    compare.main(command)
    first = capsys.readouterr().out
    assert first.count("\n| ") == 2 + 6 and "nan" not in first
    compare.main(command)
    assert capsys.readouterr().out == first


@pytest.fixture
def few_features(monkeypatch):
    classes = torch.arange(300) % 6
    x = (2 * torch.randn(6, 33)[classes] + torch.randn(300, 33)).relu()
    monkeypatch.setitem(features.TASKS, "cifar", lambda _: features.Features(x, classes, classes))
    monkeypatch.setitem(features.TASKS, "angles", lambda _: features.Features(x, classes, x[:, 0] + x[:, 1]))
    monkeypatch.setattr(few_labels.probes, "_HEAD_STEPS", 2)


def test_a_split_keeps_test_rows_and_held_out_classes_out_of_training():
    classes = torch.arange(300) % 6
    for tune in (False, True):
        split = features.split(features.Features(torch.arange(300)[:, None], classes, classes), 5, 1, tune=tune)
        train, pool, test, unfamiliar = (set(x.flatten().tolist()) for x in (*(p[0] for p in split[:3]), split[3]))
        assert train <= pool and not pool & test and not {row % 6 for row in pool} & {row % 6 for row in unfamiliar}
        assert (max(test) < 228) == tune and split.train[1].bincount().tolist() == [5] * 3


@pytest.mark.parametrize("benchmark, more", [(few_labels, ["--labels", "6"]), (active, ["--rounds", "1"])])
def test_the_benchmarks_on_frozen_features_run(benchmark, more, few_features, tmp_path, capsys):
    benchmark.main(["--tasks", "cifar", "angles", "--seeds", "1", "--out", str(tmp_path), *more])
    assert capsys.readouterr().out.count("| angles |") >= 1


@pytest.mark.parametrize("detector", [peers.nearest_neighbours, peers.mahalanobis])
def test_a_peer_scores_far_rows_higher(detector):
    y = torch.arange(200) % 2
    train = 5 * torch.eye(4)[y] + 0.1 * torch.randn(200, 4)
    for scores in detector(train, y, 5 * torch.eye(4)):
        assert scores[2:].min() > scores[:2].max()


def test_definitions_are_read_without_their_examples(tmp_path):
    lines = [
        "  1 A licence",
        '01 05 n 01 cat | a small pet; "the cat sat"',
        "02 13 n 01 pie | a dish",
        "03 03 n 01 x | y",
    ]
    (tmp_path / "data.noun").write_text("\n".join(lines), encoding="utf-8")
    definitions, y = text.read_definitions([tmp_path], 5, "noun")
    names = list(text.CATEGORIES["noun"])
    assert {d: names[label] for d, label in zip(definitions, y, strict=True)} == {
        "a small pet": "animal",
        "a dish": "food",
    }


def test_the_benchmark_of_varying_noise_scores_each_method_on_other_rows(tmp_path, capsys, monkeypatch):
    np.savez(tmp_path / "table.npz", x=np.arange(50.0)[:, None], y=np.sin(np.arange(50.0)))
    (train, _), (test, _) = noise.load(tmp_path / "table.npz", 100, 0, False)
    assert len(torch.cat([train, test]).unique()) == 50 and len(test) == 10
    monkeypatch.setattr(sample, "default_epochs", lambda rows: 1)
    noise.main(["--data-dir", str(tmp_path), "--tables", "table", "--members", "2", "--out", str(tmp_path)])
    shown = capsys.readouterr().out
    assert shown.count("| table |") == 4 and "nan" not in shown
