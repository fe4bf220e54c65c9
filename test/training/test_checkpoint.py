import signal
import subprocess
import sys

import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gpytorch_degp as degp
from gpytorch_degp.training import job
from test.helpers import ROOT, assert_same_state

X = torch.arange(-20, 20).unsqueeze(-1) / 16  # Exact in any arithmetic, as a checkpoint holds the data's hash.
Y = X[:, 0] ** 2


def member():
    return nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))


def train(path=None, *, stop_at=None, data=(X, Y), first_weights=0, members=2, **options):
    """Returns the trained modules, the history and the number of steps taken."""
    torch.manual_seed(first_weights)
    sampler = degp.UniformSampler(-2.0, 2.0, num_points=2)
    model = degp.DeepEnsembleGP(degp.Ensemble(member, members), degp.NNGPKernel(1), measurement_sampler=sampler)
    likelihood, steps = GaussianLikelihood(), []

    def count(model, batch_size):
        steps.append(batch_size)
        if len(steps) == stop_at:
            raise KeyboardInterrupt
        return torch.zeros(())

    options = {"epochs": 4, "batch_size": 16, "kl_weight": 0.1, "seed": 0, "progress": False, **options}
    history = degp.fit(model, likelihood, data, checkpoint=path, regularizers=[count], **options)
    return nn.ModuleList([model, likelihood]), history, len(steps)


SETTINGS = {
    "plain": {},
    "search": {"kl_weight": "auto"},
    "searched length": {"calibrate": True, "epochs": None},
    "early stopping": {"validation": 0.25, "patience": 2},
    "loader": {"data": DataLoader(TensorDataset(X, Y), 16, shuffle=True)},
    "own optimiser": {
        "optimizer": lambda parameters: torch.optim.SGD(parameters, 1e-5, momentum=0.9),
        "scheduler": lambda optimizer, steps: torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-5, steps),
    },
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("share", [0.45, 1.0])
def test_a_resumed_run_ends_as_an_unbroken_one(name, share, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "default_epochs", lambda *_: 12)
    expected, expected_history, steps = train(**SETTINGS[name])
    stop_at = round(share * steps)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "run.pt", stop_at=stop_at, **SETTINGS[name])
    resumed, history, remaining = train(tmp_path / "run.pt", first_weights=1, **SETTINGS[name])
    assert_same_state(resumed, expected)
    assert history == expected_history
    assert remaining <= steps - stop_at + 3
    finished, history, remaining = train(tmp_path / "run.pt", first_weights=2, **SETTINGS[name])
    assert_same_state(finished, expected)
    assert history == expected_history and remaining == 0


KILLED_WHILE_WRITING = """
import os, signal, sys, torch
from test.training.test_checkpoint import train

save, saves = torch.save, []

def save_half(content, file):
    save(content, file)
    saves.append(file.tell())
    if len(saves) == 3:
        file.truncate(saves[-1] // 2)
        os.kill(os.getpid(), signal.SIGKILL)

torch.save = save_half
train(sys.argv[1])
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="Windows has no SIGKILL.")
def test_a_process_killed_in_the_middle_of_a_save(tmp_path):
    process = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, tmp_path / "run.pt"], cwd=ROOT)
    assert process.returncode == -signal.SIGKILL
    resumed, _, steps = train(tmp_path / "run.pt")
    assert steps == 6
    assert_same_state(resumed, train()[0])
    assert [path.name for path in tmp_path.iterdir()] == ["run.pt"]


def flip_a_weight(path):
    content = path.read_bytes()
    weight = torch.load(path)["progress"]["result"]["weights"]["model.variational_strategy.ensemble.members.0.0.weight"]
    path.write_bytes(content.replace(weight.numpy().tobytes(), (weight + 1).numpy().tobytes()))


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), {}, "truncated"),
        (lambda path: path.write_bytes(b""), {}, "truncated"),
        (flip_a_weight, {}, "corrupt"),
        (lambda path: torch.save(member().state_dict(), path), {}, "not written by"),
        (lambda path: torch.save({**torch.load(path), "version": 99}, path), {}, "version 99"),
        (None, {"members": 3}, "different model"),
        (None, {"data": (X, -Y)}, "different data"),
        (None, {"kl_weight": 0.2}, "different kl_weight"),
    ],
)
def test_unusable_checkpoints_are_refused_and_kept(damage, options, message, tmp_path):
    train(path := tmp_path / "run.pt", epochs=1)
    if damage:
        damage(path)
    content = path.read_bytes()
    with pytest.raises(degp.CheckpointError, match=message):
        train(path, epochs=1, **options)
    assert path.read_bytes() == content


def test_state_dicts_of_format_1_still_load():
    stored, modules = torch.load(ROOT / "test/fixtures/state_dict_v1.pt", weights_only=True), train(epochs=1)[0]
    modules.load_state_dict(stored["state_dict"])
    prediction = degp.predict(*modules, X)
    torch.testing.assert_close((prediction.mean, prediction.variance), (stored["mean"], stored["variance"]))
