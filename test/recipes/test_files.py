"""`save` and `load`, and what earlier releases stored."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpytorch_degp as degp
from gpytorch_degp.recipes.probes import made_up_row
from test.helpers import ROOT, assert_same_state
from test.recipes import released
from test.recipes.helpers import build, fitted, mlp, train

X = 100 + 5 * torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
CLASSES, VALUES = X[:, :3].argmax(1), X[:, :3] * torch.tensor([1e-3, 1, 1e3])
FIXTURES = ROOT / "test/fixtures"


def heads_on_a_trunk():
    return degp.MultiHeadEnsemble(mlp(8), lambda: nn.Linear(8, 3), 2)


def parts(pair, x=X[:7] + 2):
    prediction = degp.predict(*pair, x)
    names = ("probs", "mutual_information") if hasattr(prediction, "probs") else ("mean", "variance")
    return [getattr(prediction, name) for name in (*names, "familiarity")]


@pytest.mark.parametrize("y", [CLASSES, VALUES], ids=["classes", "values"])
@pytest.mark.parametrize("route", ["factory", "list", "single", "adapters", "trunk"])
def test_a_file_loads_without_data_and_trains_on(route, y, tmp_path):
    def networks():
        if route == "trunk":
            return heads_on_a_trunk()
        return mlp if route == "factory" else [mlp(), mlp()] if route == "list" else mlp()

    pair = fitted(networks(), (X, y), 1, num_members=2, adapter_rank=2 if route == "adapters" else None)
    degp.save(tmp_path / "model.pt", *pair)
    torch.load(tmp_path / "model.pt", weights_only=True)
    others, random_state = networks(), torch.get_rng_state()
    loaded = degp.load(tmp_path / "model.pt", others)
    assert torch.equal(random_state, torch.get_rng_state()) and not loaded[0].training
    assert loaded[0].choices == pair[0].choices
    torch.testing.assert_close(parts(loaded), parts(pair), rtol=0, atol=0)
    for both in (pair, loaded):
        degp.fit(*both, (X[5:], y[5:]), epochs=1, seed=1, progress=False)
    torch.testing.assert_close(parts(loaded), parts(pair), rtol=1e-3, atol=1e-6)


def test_padding_a_final_sigmoid_and_precise_inputs_survive(tmp_path):
    class Steps(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps = mlp(1, 2)

        def forward(self, x):
            return (self.steps(x) * (x != 0).any(-1, keepdim=True)).sum(1).sigmoid()

    x = (1.7e9 + torch.randn(30, 5, 2, dtype=torch.float64)) * (torch.arange(5) < torch.randint(2, 6, (30, 1)))[
        ..., None
    ]
    pair = fitted(Steps, (x, torch.arange(30) % 2), 1, num_members=2)
    degp.save(tmp_path / "model.pt", *pair)
    torch.testing.assert_close(parts(degp.load(tmp_path / "model.pt", Steps), x), parts(pair, x), rtol=0, atol=0)


def with_tanh():
    return nn.Sequential(nn.Linear(4, 24), nn.Tanh(), nn.Linear(24, 3))


@pytest.mark.parametrize(
    "saved, given, cause",
    [
        (mlp, mlp(), "made from a function"),
        ([mlp(), mlp()], [mlp() for _ in range(3)], r"list of networks \(2\)"),
        (mlp, lambda: mlp(width=8), "size mismatch"),
        (mlp(), mlp(width=8), r"size .*24.*8"),
        (mlp(), nn.Linear(4, 3), "other networks"),
        (mlp, with_tanh, "compute something else"),
        (mlp(), with_tanh(), "compute something else"),
    ],
)
def test_a_file_for_other_networks_is_refused(saved, given, cause, tmp_path):
    degp.save(tmp_path / "model.pt", *build(saved, (X, CLASSES), num_members=2))
    with pytest.raises(degp.CheckpointError, match=f"(?s)other networks.*{cause}|{cause}"):
        degp.load(tmp_path / "model.pt", given)


def test_a_damaged_file_is_refused_and_a_failed_save_leaves_the_old_one(tmp_path, monkeypatch):
    path, pair = tmp_path / "model.pt", build(mlp(), (X, CLASSES))
    degp.save(path, *pair)
    whole = path.read_bytes()

    def full_disk(content, file):
        file.write(b"part")
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(torch, "save", full_disk)
        degp.save(path, *pair)
    with pytest.raises(TypeError, match="DE-GP model"):
        degp.save(path, mlp(), pair[1])
    assert path.read_bytes() == whole and list(tmp_path.iterdir()) == [path]
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(degp.CheckpointError, match="truncated"):
        degp.load(path, mlp())
    torch.save(pair[0].state_dict(), path)
    with pytest.raises(degp.CheckpointError, match="another kind"):
        degp.load(path, mlp())


def test_a_trained_network_needs_no_weights_of_its_own_to_load(tmp_path):
    network = train(mlp(), X - 100, CLASSES)
    pair = fitted(network, (X - 100, CLASSES), seen=False)
    degp.save(tmp_path / "model.pt", *pair)
    assert_same_state(degp.load(tmp_path / "model.pt", mlp())[0], pair[0])


def test_a_model_that_was_built_by_hand_loads_into_another(tmp_path):
    def pair():
        return degp.DeepEnsembleGP(heads_on_a_trunk(), degp.NNGPKernel(1)), degp.TemperedSoftmaxLikelihood(3)

    saved, blank, path = pair(), pair(), tmp_path / "model.pt"
    degp.fit(*saved, (X, CLASSES), epochs=1, kl_weight=0.1, progress=False)
    degp.save(path, *saved)
    before = copy.deepcopy(blank[0])
    torch.testing.assert_close(parts(degp.load(path, *blank)), parts(saved), rtol=0, atol=0)
    assert_same_state(blank[0], before)
    with pytest.raises(degp.CheckpointError, match="TemperedSoftmaxLikelihood"):
        degp.load(path, blank[0])
    with pytest.raises(degp.CheckpointError, match="Pass a model"):
        degp.load(path, heads_on_a_trunk())


@pytest.mark.parametrize("route", ["factory", "single", "adapters"])
def test_a_state_survives_safetensors(route):
    safetensors = pytest.importorskip("safetensors.torch")
    options = dict(num_members=2, adapter_rank=2 if route == "adapters" else None)
    networks = mlp if route == "factory" else mlp()
    pair, other = fitted(networks, (X, VALUES), 1, **options), build(networks, (X[:12], VALUES[:12]), **options)
    for part, blank in zip(pair, other, strict=True):
        blank.load_state_dict(safetensors.load(safetensors.save(part.state_dict())))
    torch.testing.assert_close(parts(other), parts(pair), rtol=0, atol=0)


def matrices_in(value):
    if isinstance(value, torch.Tensor) and value.dim() > 1:
        yield value.flatten(1)
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from matrices_in(part)


@pytest.mark.parametrize("later", [0, 1, 30])
@pytest.mark.parametrize("rank", [None, 2])
def test_a_file_holds_no_row_and_no_rows_features(rank, later, tmp_path):
    network = nn.Sequential(nn.Linear(50, 60), nn.Tanh(), nn.Linear(60, 3))
    x, y = torch.randn(90, 50), torch.arange(90) % 3
    pair = fitted(network, (x[:60], y[:60]), 1, num_members=2, adapter_rank=rank)
    if later:
        degp.fit(*pair, (x[-later:], y[-later:]), epochs=1, calibrate=False, progress=False)
    degp.save(tmp_path / "model.pt", *pair)
    compared = 0
    for stored in matrices_in(torch.load(tmp_path / "model.pt")):
        for rows in (x, network[:2](x)):
            if len(stored) and 0 <= stored.shape[1] - rows.shape[1] <= 1:  # A direction is followed by its length.
                cosines = F.normalize(rows) @ F.normalize(stored[:, : rows.shape[1]].float()).T
                compared += len(stored)
                assert cosines.max() < 0.95
    assert compared >= 60


def test_the_made_up_row_has_none_of_the_first_rows_values():
    tokens = torch.tensor([[1, 7, 8, 9, 2, 0], [1, 9, 7, 8, 5, 2]])
    x = dict(tokens=tokens, attention_mask=(tokens > 0).long(), age=torch.tensor([71.0, 20]), ward=torch.tensor([5, 3]))
    batches = [{key: part[row : row + 1] for key, part in x.items()} for row in range(2)]
    row = made_up_row(batches, dict(tokens="text", age="vectors"), 0)
    assert row["tokens"].tolist() == [[1, 5, 5, 5, 5, 2]] and row["attention_mask"].all()
    assert 20 < row["age"] < 71 and row["ward"] == 3


def test_a_file_of_version_1_predicts_as_it_did():
    pair = degp.load(FIXTURES / "model_v1.pt", nn.Linear(4, 3))
    expected = torch.load(FIXTURES / "model_v1_expected.pt")
    torch.testing.assert_close(parts(pair), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", released.CASES)
def test_state_dicts_and_checkpoints_of_format_2_still_work(name, tmp_path):
    stored, (pair, data) = torch.load(FIXTURES / "networks_v2.pt")[name], released.build(name)
    kind = type(pair[0])
    for part, key in zip(pair, ("model", "likelihood"), strict=True):
        part.load_state_dict(stored[key])
    torch.testing.assert_close(released.summary(pair, data), stored["expected"], rtol=1e-4, atol=1e-6)
    assert type(pair[0]) is kind

    degp.save(tmp_path / "model.pt", *pair)
    loaded = degp.load(tmp_path / "model.pt", released.network() if "single" in name else released.network)
    torch.testing.assert_close(released.summary(loaded, data), stored["expected"], rtol=1e-4, atol=1e-6)

    torch.save(stored["checkpoint"], tmp_path / "run.pt")
    pair, data = released.build(name)
    history = degp.fit(*pair, data, checkpoint=tmp_path / "run.pt", **released.OPTIONS)
    losses = stored["checkpoint"]["progress"]["current"]["history"]["loss"]
    assert history.loss[: len(losses)] == losses and len(history) == released.OPTIONS["epochs"]
    # The last step is taken without the stored optimiser.
    torch.testing.assert_close(released.summary(pair, data)[0], stored["expected"][0], rtol=0.02, atol=0.01)
