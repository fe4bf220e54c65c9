"""`distill`: one network that predicts as its teacher does, from every route, and its files."""

import copy
import pickle
from functools import cache

import gpytorch
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gpytorch_degp as degp
from gpytorch_degp import metrics
from gpytorch_degp.data import rows as _rows
from test.helpers import assert_same_state
from test.recipes.helpers import build, clusters, fitted, mlp, train


def distilled(pair, data, student=None, **options):
    return degp.distill(*pair, data, student, **{"progress": False, "seed": 0} | options)


def blobs(count):
    y = torch.arange(count) % 3
    return torch.randn(count, 4) + 2.5 * F.one_hot(y, 4), y


def waves(count):
    """In units that are far from standard."""
    x = torch.randn(count, 4)
    return 50 + 20 * x, 1000 + 100 * (x[:, 0].sin() + 0.2 * torch.randn(count))


@cache
def lesson(task):
    """The rows, their teacher and its student."""
    torch.manual_seed(5)
    data, outputs = (blobs(1000), 3) if task == "classes" else (waves(1000), 1)
    teacher = fitted(lambda: mlp(outputs), data, 15, num_members=4)
    student = distilled(teacher, data)
    torch.manual_seed(0)  # As for the tests that find these in the cache.
    return data, teacher, student


def epistemic(prediction):
    is_regression = isinstance(prediction, degp.RegressionPrediction)
    return prediction.epistemic_variance if is_regression else prediction.mutual_information


def assert_same_prediction(first, second, x):
    first, second = (degp.predict(*pair, x) for pair in (first, second))
    for name in ("probs", "mutual_information", "mean", "variance", "familiarity"):
        assert hasattr(first, name) == hasattr(second, name)
        if hasattr(first, name):
            torch.testing.assert_close(getattr(first, name), getattr(second, name))


@pytest.mark.parametrize(("task", "draw"), [("classes", blobs), ("regression", waves)])
def test_the_student_is_as_good_and_is_unsure_where_its_teacher_is(task, draw):
    (_, *pairs), (x, y) = lesson(task), draw(2000)
    far = x.mean(0) + 3 * x.std(0) * torch.randn(500, 4)
    (teacher, student), away = ([degp.predict(*pair, rows) for pair in pairs] for rows in (x, far))
    assert metrics.nll(student, y) < metrics.nll(teacher, y) + 0.02
    for wanted, found in ((teacher, student), away):
        assert 0.5 < epistemic(found).mean() / epistemic(wanted).mean() < 2
    both = torch.stack(
        [torch.cat([epistemic(near), epistemic(rest)]) for near, rest in zip((teacher, student), away, strict=True)]
    )
    assert torch.corrcoef(both.sqrt())[0, 1] > 0.7
    assert 0.01 < (student.familiarity < 0.05).float().mean() < 0.11 and away[1].familiarity.median() < 0.05
    if task == "regression":
        assert metrics.coverage(student, y, 0.9) == pytest.approx(0.9, abs=0.05)


def test_a_students_entropy_splits_as_its_shares_say():
    class Fixed(degp.Method):
        def marginals(self, x):
            return degp.Marginals(x[None].log(), epistemic_share=torch.tensor([1.0, 0.5, 0.0]).expand_as(x))

    found = degp.predict(Fixed(), degp.TemperedSoftmaxLikelihood(3), probs := torch.tensor([[0.5, 0.3, 0.2]]))
    torch.testing.assert_close(found.probs, probs)
    assert found.mutual_information.item() == pytest.approx(0.5 * 0.693147 + 0.15 * 1.203973, abs=1e-5)


def test_a_prediction_runs_one_network_once():
    (x, _), _, (student, likelihood) = lesson("classes")
    (network,), calls = student.ensemble.members, []
    with network.register_forward_hook(lambda *_: calls.append(1)):
        assert len(degp.predict(student, likelihood, x).familiarity) == len(x)
    assert calls == [1]


@pytest.mark.parametrize("task", ["classes", "regression"])
def test_it_is_saved_copied_and_exported_whole(task, tmp_path):
    (x, _), _, pair = lesson(task)
    safetensors, outputs = pytest.importorskip("safetensors.torch"), pair[0].form.num_outputs
    degp.save(tmp_path / "student.pt", *pair)
    for networks in (lambda: mlp(outputs), mlp(outputs), pair[0]):
        assert_same_prediction(pair, degp.load(tmp_path / "student.pt", networks), x)
    assert_same_prediction(pair, pickle.loads(pickle.dumps(pair)), x)
    blank = distilled(lesson(task)[1], lesson(task)[0], epochs=1, familiarity=False)[0]
    blank.load_state_dict(safetensors.load(safetensors.save(pair[0].state_dict())))
    assert_same_prediction(pair, (blank, pair[1]), x)
    with pytest.raises(degp.CheckpointError, match="other networks"):
        degp.load(tmp_path / "student.pt", lambda: nn.Sequential(nn.Linear(4, 24), nn.Tanh(), nn.Linear(24, outputs)))

    program, prediction = degp.export(*pair, x), degp.predict(*pair, x)
    torch.testing.assert_close(program.module()(x)[0], getattr(prediction, "probs" if outputs > 1 else "mean"))
    assert sum(node.op == "call_function" for node in program.graph.nodes) < 36
    stored = sum(tensor.numel() for tensor in (*program.state_dict.values(), *program.constants.values()))
    assert stored < sum(weight.numel() for weight in mlp(outputs).parameters()) + 1000


def test_it_can_be_calibrated_on_new_rows_only_and_chooses_rows_to_label():
    (x, y), _, pair = copy.deepcopy(lesson("regression"))
    with pytest.raises(ValueError, match="has not been trained on"):
        degp.calibrate(*pair, x, y)
    x, y = waves(1000)
    degp.calibrate(*pair, x[:500], (y := y + 60 * torch.randn(1000))[:500])
    assert metrics.coverage(degp.predict(*pair, x[500:]), y[500:], 0.9) == pytest.approx(0.9, abs=0.05)
    pool = blobs(300)[0]
    entropy = degp.predict(*lesson("classes")[2], pool).entropy
    assert entropy[degp.select_batch(*lesson("classes")[2], pool, 10)].mean() > 1.5 * entropy.mean()


def test_the_teacher_and_the_random_state_stay_as_they_were():
    def network():
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))

    teacher = fitted(network, data := blobs(250), 1, num_members=2)
    teacher[0].train()
    before, state = copy.deepcopy(teacher), torch.get_rng_state()
    students = [distilled(teacher, data, epochs=1) for _ in range(2)]
    assert torch.equal(state, torch.get_rng_state()) and all(module.training for module in teacher[0].modules())
    for old, new, first, second in zip(before, teacher, *students, strict=True):
        assert_same_state(old, new)
        assert_same_state(first, second)
        assert not {p.data_ptr() for p in new.parameters()} & {p.data_ptr() for p in first.parameters()}
        assert all(parameter.grad is None for parameter in new.parameters())


def test_a_new_network_of_another_shape_learns_in_the_datas_units(tmp_path):
    def small():
        return nn.Sequential(nn.Linear(4, 12), nn.Tanh(), nn.Linear(12, 1))

    (data, teacher, _), (x, y) = lesson("regression"), waves(1000)
    pair = distilled(teacher, data, small, epochs=25)
    assert metrics.nll(degp.predict(*pair, x), y) < metrics.nll(degp.predict(*teacher, x), y) + 0.05
    degp.save(tmp_path / "student.pt", *pair)
    assert_same_prediction(pair, degp.load(tmp_path / "student.pt", small), x)


class Words(nn.Module):
    def __init__(self, by_token=False):
        super().__init__()
        self.embedding, self.last, self.by_token = nn.Embedding(20, 8, padding_idx=0), nn.Linear(8, 2), by_token

    def forward(self, tokens, mask):
        vectors = self.embedding(tokens) * mask.unsqueeze(-1)
        return self.last(vectors if self.by_token else vectors.sum(1))


class Series(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.last = nn.GRU(2, 6, batch_first=True), nn.Linear(7, 2)

    def forward(self, steps, age):
        return self.last(torch.cat([self.gru(steps)[0][:, -1], age], 1))


class WithVariance(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(2)

    def forward(self, x):
        mean, spread = self.layers(x).unbind(-1)
        return mean, F.softplus(spread)


def texts(by_token=False):
    tokens = torch.randint(1, 20, (240, 6)) * (torch.arange(6) < torch.randint(2, 7, (240, 1)))
    y = (tokens > 9).long().where(tokens > 0, -100) if by_token else (tokens[:, 0] > 9).long()
    return {"tokens": tokens, "mask": (tokens > 0).long()}, y


def padded_by_batch(by_token):
    x, y = texts(by_token)

    def collate(rows):
        kept = x["mask"][rows].any(0)
        return {key: part[rows][:, kept] for key, part in x.items()}, y[rows][:, kept] if by_token else y[rows]

    return DataLoader(range(len(y)), 30, collate_fn=collate)


def images():
    x = torch.randint(256, (240, 1, 5, 5), dtype=torch.uint8)
    return TensorDataset(x, (x[:, 0, 2, 2] > 127).long())


def cnn():
    return nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(27, 2))


def vectors(target):
    x = torch.randn(240, 4)
    return x, target(x)


def trained_networks(count):
    return [train(mlp(), *blobs(100), steps=10) for _ in range(count)]


ROUTES = {
    "images": lambda: (cnn, images(), {}),
    "text": lambda: (Words, padded_by_batch(False), {}),
    "tokens": lambda: (lambda: Words(True), padded_by_batch(True), {}),
    "frozen tokens": lambda: (Words(True), texts(True), {}),
    "sequences": lambda: (Series, ((torch.randn(240, 3, 2), torch.randn(240, 1)), torch.arange(240) % 2), {}),
    "labels": lambda: (lambda: mlp(4), vectors(lambda x: (x > 0).float()), {}),
    "targets": lambda: (lambda: mlp(2), vectors(lambda x: x[:, :2].double() + 1e9), {}),
    "variances": lambda: (WithVariance, vectors(lambda x: x[:, 0] + x[:, 1] * torch.randn(240)), {}),
    "list": lambda: (trained_networks(2), blobs(240), dict(seen=False)),
    "frozen": lambda: (trained_networks(1)[0], blobs(240), dict(seen=False)),
    "frozen regression": lambda: (mlp(), vectors(lambda x: x[:, 0]), dict(num_outputs=1)),
    "adapters": lambda: (trained_networks(1)[0], blobs(240), dict(seen=False, adapter_rank=2)),
    "trunk": lambda: (degp.MultiHeadEnsemble(mlp(6), lambda: nn.Linear(6, 3), 2), blobs(240), {}),
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_of_from_networks_is_distilled_and_saved(route, tmp_path):
    networks, data, options = ROUTES[route]()
    teacher = fitted(networks, data, 1, num_members=2, **options)
    pair = distilled(teacher, data, epochs=1)
    x = data[0] if isinstance(data, tuple) else next(iter(data))[0] if isinstance(data, DataLoader) else data.tensors[0]
    wanted, found = degp.predict(*teacher, x), degp.predict(*pair, x)
    assert type(found) is type(wanted) and epistemic(found).shape == epistemic(wanted).shape
    assert epistemic(found).min() >= 0 and epistemic(found).max() > 0 and found.familiarity.shape == (_rows.count(x),)
    if route == "targets":
        assert (found.mean - wanted.mean).abs().max() < 5
    degp.save(tmp_path / "student.pt", *pair)
    assert_same_prediction(pair, degp.load(tmp_path / "student.pt", networks), x)


def test_the_student_of_a_frozen_network_keeps_it_frozen_and_learns_its_gp():
    y = torch.arange(700) % 5
    x, network = clusters(y), nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 9))
    teacher = fitted(network, data := (x[:200], y[:200]), num_outputs=5)
    pair = distilled(teacher, data)
    assert_same_state(pair[0].ensemble.trunk.network, network)
    assert (
        metrics.nll(degp.predict(*pair, x[200:]), y[200:]) < metrics.nll(degp.predict(*teacher, x[200:]), y[200:]) + 0.1
    )


@pytest.mark.parametrize("kind", ["inducing points", "counts", "pixels", "probit"])
def test_a_model_that_was_built_by_hand(kind, tmp_path):
    x = torch.randn(100, 1, 4, 3) if kind == "pixels" else torch.randn(100, 2)

    def model():
        if kind == "inducing points":
            return degp.DeepEnsembleGP(degp.FourierEnsemble(x), gpytorch.kernels.RBFKernel(), inducing_points=8)
        pixels = degp.Ensemble(lambda: nn.Conv2d(1, 2, 1), 2)
        members = pixels if kind == "pixels" else degp.MLPEnsemble(2, (8,), 1, num_members=2)
        return degp.DeepEnsembleGP(members, degp.NNGPKernel(1))

    likelihood, y = {
        "inducing points": (gpytorch.likelihoods.GaussianLikelihood(), x[:, 0]),
        "counts": (degp.CountLikelihood(), x[:, 0].exp().round()),
        "pixels": (degp.TemperedSoftmaxLikelihood(2, class_dim=1), (x[:, 0] > 0).long()),
        "probit": (gpytorch.likelihoods.BernoulliLikelihood(), (x[:, 0] > 0).float()),
    }[kind]
    degp.fit(teacher := model(), likelihood, (x, y), epochs=15, kl_weight=0.05, lr=0.05, progress=False)
    pair = distilled((teacher, likelihood), (x, y), epochs=40, lr=0.05)
    wanted, found = degp.predict(teacher, likelihood, x), degp.predict(*pair, x)
    name = "probs" if kind in ("pixels", "probit") else "mean"
    wanted, found = getattr(wanted, name), getattr(found, name)
    assert (found - wanted).square().mean() < 0.1 * wanted.var()
    degp.save(tmp_path / "student.pt", *pair)
    assert_same_prediction(pair, degp.load(tmp_path / "student.pt", model(), likelihood), x)


def test_embeddings_are_kept_as_far_as_the_members_share_them():
    data, first = texts(), Words()

    def pretrained():
        network = Words()
        network.embedding = copy.deepcopy(first.embedding)
        return network

    for factory, share in ((pretrained, 1.0), (Words, 0.1)):
        teacher = fitted(factory, data, 1, num_members=2)
        pair = teacher, distilled(teacher, data, epochs=1, lr=1e-9)
        before, after = (model.ensemble.members[0].embedding.weight.norm().item() for model, _ in pair)
        assert after / before == pytest.approx(share, abs=0.1)


def test_bad_input_is_named():
    (x, y), teacher, pair = lesson("classes")
    with pytest.raises(ValueError, match="got an untrained NetworksGP"):
        distilled(build(mlp, (x, y), num_members=2), (x, y))
    with pytest.raises(ValueError, match=r"outputs, of shape \(3,\) a row, got \(5,\)"):
        distilled(teacher, (x, y), lambda: mlp(5))
    with pytest.raises(ValueError, match=r"a student that reads the data's rows, of shape .*4"):
        distilled(teacher, (x, y), lambda: mlp(3, 7))
    for other in (x[:, :3], x[:, :1]):
        with pytest.raises(ValueError, match="rows that the model was trained on"):
            distilled(teacher, (other, y))
    with pytest.raises(TypeError, match="function that builds a network"):
        distilled(teacher, (x, y), mlp())
    with pytest.raises(TypeError, match="kl_weight"):
        distilled(teacher, (x, y), kl_weight=0.1)
    with pytest.raises(TypeError, match="got a student"):
        degp.fit(*pair, (x, y))
    assert hasattr(degp.predict(*pair, x), "familiarity")
