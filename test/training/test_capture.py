"""The captured step: on a CPU through a stand-in for the graph, on the meta device, and on a GPU if there is one."""

import contextlib
import copy
import random
import sys
import warnings
from functools import partial

import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, TensorDataset

import gpytorch_degp as degp
from gpytorch_degp.ensembles.last_layer import Trunk
from gpytorch_degp.training import job
from gpytorch_degp.training.capture import graphs
from gpytorch_degp.training.capture.rehearsal import Guards, Rehearsal
from test.helpers import regression_data, small_model
from test.training.tape import Tape, Tapes

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"))
pytestmark = pytest.mark.filterwarnings("error::gpytorch_degp.CaptureWarning")


@pytest.fixture(params=["cpu", CUDA])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(graphs, "graphs_for", lambda _: Tapes())
        monkeypatch.setattr(torch, "get_num_threads", lambda: 2)  # With one, the ReLU kernel goes through NumPy.
        monkeypatch.setattr(Trunk, "cached", lambda trunk, x, **_: trunk(x))  # Only a CPU caches features.
    return request.param


@pytest.fixture
def replays(monkeypatch):
    """Counts the steps that came from a graph, in any `CapturedStep` that is made."""
    steps, construct = [], degp.CapturedStep.__init__
    monkeypatch.setattr(degp.CapturedStep, "__init__", lambda s, *a, **k: construct(s, *a, **k) or steps.append(s))
    return lambda: sum(step.replays for step in steps)


def cnn():
    return nn.Sequential(nn.Conv2d(1, 3, 3, bias=False), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(48, 3))


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.output = nn.Embedding(20, 4), nn.Linear(4, 3)

    def forward(self, input_ids, attention_mask):
        return self.output((self.embedding(input_ids) * attention_mask.unsqueeze(-1)).mean(1))


def problem(name, rows=37):
    torch.manual_seed(0)
    if name == "mlp":
        return small_model(), GaussianLikelihood(), regression_data(rows)
    text = {"input_ids": torch.randint(20, (rows, 5)), "attention_mask": torch.ones(rows, 5).long()}
    data = text if name == "text" else torch.randn(rows, 1, 6, 6), torch.arange(rows) % 3
    networks = {"cnn": cnn, "text": Words, "adapters": cnn()}[name]
    options = {"adapter_rank": 2} if name == "adapters" else {}
    return *degp.from_networks(networks, data, num_members=3, verbose=False, **options), data


def trained(name, device, *, loader=False, **options):
    model, likelihood, data = problem(name)
    if loader:
        data, options["batch_size"] = DataLoader(TensorDataset(*data), 8, shuffle=True), None
    options = {"epochs": 3, "batch_size": 8, "kl_weight": 0.1, "seed": 0, "progress": False, **options}
    history = degp.fit(model, likelihood, data, device=device, **options)
    state = {**model.state_dict(), **likelihood.state_dict(), "loss": torch.tensor(history.loss)}
    state.pop("setting_steps", None)  # Only eager steps are counted, as only they may leave the KL out.
    return state


SGD = partial(torch.optim.SGD, lr=0.01, momentum=0.9)
STEPS = dict(optimizer=SGD, scheduler=lambda o, _: torch.optim.lr_scheduler.StepLR(o, 2, 0.7), max_grad_norm=0.5)


@pytest.mark.parametrize(
    "name, options",
    [
        ("mlp", {}),
        ("mlp", STEPS),
        ("mlp", dict(loader=True, regularizers=[degp.WeightPenalty(0.1, num_data=37)])),
        ("mlp", dict(sample_weight=torch.linspace(1, 2, 37), validation=0.2)),
        ("mlp", dict(epochs=None, calibrate=True, validation=0.2)),
        ("adapters", dict(optimizer=SGD)),
        ("cnn", {}),
        ("cnn", dict(mixed_precision=True, optimizer=SGD)),
        ("text", {}),
    ],
    ids=[
        "adam",
        "schedule and clipping",
        "short last batch",
        "weights",
        "averaged",
        "adapters",
        "batch norm",
        "bfloat16",
        "text",
    ],
)
def test_captured_and_eager_steps_give_the_same_weights(name, options, device, replays, monkeypatch):
    monkeypatch.setattr(job, "default_epochs", lambda *_: 4)
    captured, eager = (trained(name, device, capture=capture, **options) for capture in (True, False))
    assert replays() >= 6
    tolerance = 1e-2 if "mixed_precision" in options else 1e-4
    torch.testing.assert_close(captured, eager, rtol=tolerance, atol=tolerance)


def test_a_checkpoint_resumes_with_or_without_capture(device, tmp_path):
    def interrupt(history):
        if len(history) == 1:
            raise KeyboardInterrupt

    for first in (True, False):
        with pytest.raises(KeyboardInterrupt):
            trained("mlp", device, capture=first, checkpoint=tmp_path / f"{first}.pt", callback=interrupt)
        resumed = trained("mlp", device, capture=not first, checkpoint=tmp_path / f"{first}.pt")
        torch.testing.assert_close(resumed, trained("mlp", device), rtol=1e-4, atol=1e-4)


def test_fit_names_a_divergence_and_keeps_finite_weights(device):
    model, likelihood, (x, y) = problem("mlp")
    y[17] = 1e30
    with pytest.raises(degp.NonFiniteLossError, match="log likelihood"):
        degp.fit(model, likelihood, (x, y), batch_size=4, kl_weight=0.1, capture=True, device=device, progress=False)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def own_loop(name, device, optimizer=torch.optim.Adam, **options):
    model, likelihood, (x, y) = problem(name, 8)
    mll = degp.FunctionalELBO(likelihood, model, kl_weight=0.1).to(device)
    step = degp.CapturedStep(lambda x, y: -mll(model(x), y), mll, optimizer(mll.parameters()), **options)
    return step, mll, x.to(device), y.to(device)


@pytest.mark.parametrize(
    "name, spoil, error, cause",
    [
        ("mlp", lambda x, y: (x * torch.nan, y), ValueError, "finite inputs"),
        ("mlp", lambda x, y: (x, y * 1e30), degp.NonFiniteLossError, "step 5: the loss"),
        ("cnn", lambda x, y: (x, y + 5), ValueError, "range 0 to 2"),
    ],
)
def test_a_late_check_names_the_cause_and_keeps_the_last_good_weights(name, spoil, error, cause, device):
    step, mll, x, y = own_loop(name, device)
    for _ in range(4):
        step(x, y)
    good = copy.deepcopy(mll.state_dict())
    step(*spoil(x, y))
    step(x, y)
    assert step.replays >= 3
    with pytest.raises(error, match=cause):
        step.check()
    torch.testing.assert_close(mll.state_dict(), good, rtol=1e-4, atol=1e-4)
    with step:
        assert step(x, y).isfinite()


def test_a_failed_cholesky_factorisation_is_named(device):
    model = small_model(kernel=degp.NNGPKernel(0, bias_variance=0.0), extra=0)
    mll = degp.FunctionalELBO(GaussianLikelihood(), model).to(device)
    step = degp.CapturedStep(lambda x, y: -mll(model(x), y), mll, torch.optim.Adam(mll.parameters()), check_every=4)
    x, y = (part.to(device) for part in regression_data(8))
    for _ in range(3):
        step(x, y)
    with pytest.raises(ValueError, match="not positive definite"):
        step(0 * x, y)
    assert step.replays >= 1


def test_a_branch_that_goes_the_other_way_is_taken_again_eagerly(device):
    def run(captured):
        torch.manual_seed(0)
        layer = nn.Linear(2, 1).to(device)
        optimizer, losses = torch.optim.SGD(layer.parameters(), 0.1), []

        def loss(x):
            return layer(x).square().mean() * (3 if (x > 0).all() else 1)

        step = degp.CapturedStep(loss, layer, optimizer)
        for sign in (1, 1, 1, -1, 1):
            x = torch.full((4, 2), 0.5 * sign, device=device)
            optimizer.param_groups[0]["lr"] *= 0.9
            if captured:
                losses.append(step(x))
            else:
                optimizer.zero_grad()
                losses.append(loss(x))
                losses[-1].backward()
                optimizer.step()
        step.check()
        return losses, layer.weight, optimizer.param_groups[0]["lr"]

    torch.testing.assert_close(run(True), run(False))


def test_a_changed_setting_is_not_ignored(device):
    step, mll, x, y = own_loop("mlp", device, partial(torch.optim.SGD, lr=0.0))
    before = [step(x, y) for _ in range(4)][-1]
    mll.kl_weight = 100.0
    assert step.replays >= 1 and step(x, y) > 10 * before


class Awkward(nn.Linear):
    def __init__(self, kind):
        super().__init__(2, 1)
        self.kind, self.calls = kind, 0

    def forward(self, x):
        self.calls += self.kind == "Python number"
        factors = {"reads a number": lambda: x.std().item(), "shape": lambda: x[x > 0].sum(), "NumPy": random.random}
        return super().forward(x) * factors.get(self.kind, lambda: 1)()


@pytest.mark.parametrize("kind", ["reads a number", "shape", "NumPy", "Python number", "optimizer", "accumulates"])
def test_what_cannot_be_captured_runs_eagerly_with_one_notice(kind, device, replays):
    options = {
        "optimizer": dict(optimizer=partial(torch.optim.Adagrad, foreach=False)),
        "accumulates": dict(accumulate=2),
    }
    results = []
    for capture in (True, False):
        torch.manual_seed(0)
        model = degp.DeepEnsembleGP(degp.Ensemble(partial(Awkward, kind), 3), degp.NNGPKernel(1))
        with warnings.catch_warnings(record=True) as notices:
            warnings.simplefilter("always")
            common = dict(epochs=2, batch_size=8, kl_weight=0.1, seed=0, progress=False, device=device)
            degp.fit(
                model, GaussianLikelihood(), regression_data(24), capture=capture, **common, **options.get(kind, {})
            )
        notices = [str(notice.message) for notice in notices if notice.category is degp.CaptureWarning]
        assert len(notices) == capture and all(kind in notice or kind == "optimizer" for notice in notices)
        results.append(model.state_dict())
    assert replays() == 0
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_without_a_gpu_it_says_so_and_trains_as_usual():
    with pytest.warns(degp.CaptureWarning, match="needs a CUDA device") as notices:
        captured = trained("mlp", "cpu", capture=True)
    assert len(notices) == 1
    torch.testing.assert_close(captured, trained("mlp", "cpu"))


def test_bad_arguments():
    layer, other = nn.Linear(2, 1), nn.Linear(2, 1)
    with pytest.raises(ValueError, match="every parameter"):
        degp.CapturedStep(layer, layer, torch.optim.Adam(other.parameters()))
    with pytest.raises(TypeError, match="then their optimizers"):
        degp.CapturedStep(layer, layer, layer)
    with pytest.warns(degp.CaptureWarning), pytest.raises(TypeError, match="scalar"):
        degp.CapturedStep(layer, layer, torch.optim.Adam(layer.parameters()))(torch.ones(3, 2))


class PassingChecks(Guards):
    """Meta tensors have no values to rehearse with, so each check gets the answer that good data give."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.lt.Scalar and args[1] == torch.inf:
            self.finite = function(*args)
            return self.finite
        if function is torch.ops.aten._local_scalar_dense.default and args[0].dtype == torch.bool:
            self._answers.append(args[0] is getattr(self, "finite", None))
        return super().__torch_dispatch__(function, types, args, kwargs)


@pytest.mark.parametrize("name", ["mlp", "cnn", "text", "adapters"])
def test_a_recorded_step_reads_nothing_back_and_leaves_nothing_on_the_cpu(name, monkeypatch):
    # Meta tensors hold no data, so any read raises. PyTorch keeps autocast and fused optimisers off that device.
    rates = []
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_, **__: None)
    monkeypatch.setattr(torch, "_fused_adam_", lambda *_, lr, **__: rates.append(lr))
    monkeypatch.setattr("torch.nn.utils.clip_grad._device_has_foreach_support", lambda *_: True)
    meta, (model, likelihood, (x, y)) = torch.device("meta"), problem(name, 8)
    mll = degp.FunctionalELBO(likelihood, model, regularizers=[degp.WeightPenalty(0.1, num_data=100)]).to(meta)
    optimizer = torch.optim.Adam([p for p in mll.parameters() if p.requires_grad], fused=True)
    step = degp.CapturedStep(lambda x, y: -mll(model(x), y), mll, optimizer, max_grad_norm=1.0)
    batch = torch.utils._pytree.tree_map(lambda part: part.to(meta), (x, y))
    for _ in range(2):  # The first step moves a constant to the device.
        with (
            graphs.rates_as_tensors(optimizer.param_groups, [torch.zeros((), device=meta)]),
            Rehearsal(meta) as traffic,
            PassingChecks(meta, []) as guards,
        ):
            values = step._step(batch)
            flag = guards.surprised()
    assert traffic.obstacle is None and traffic.answers == []
    assert len(guards._answers) >= 3 and all(tensor.is_meta for tensor in (values, flag, *tree_leaves(batch)))
    assert [rate.device for rate in rates] == [meta] * 2
    assert len(optimizer.state) == len(optimizer.param_groups[0]["params"])


@pytest.mark.parametrize(
    "work, cause",
    [
        (lambda: torch.rand(3), "random numbers on the CPU"),
        (lambda: torch.ones(3).to("meta"), "copies a tensor"),
    ],
)
def test_a_rehearsal_notices_work_on_the_host(work, cause):
    rehearsal = Rehearsal(torch.device("meta"))
    rehearsal.watch(work)
    assert cause in rehearsal.obstacle and "test_capture.py" in rehearsal.obstacle


def test_the_stand_in_runs_no_python_and_refuses_reads():
    x, calls = torch.zeros(2), []
    replay, result = Tapes().record(lambda: calls.append(1) or x.add_(1) * 2)
    assert x.tolist() == [0, 0]
    replay(), replay()
    assert (result.tolist(), calls) == ([4, 4], [1])
    with pytest.raises(RuntimeError, match="read"), Tape():
        x.sum().item()


@pytest.mark.parametrize("operation", [torch.linalg.cholesky, torch.linalg.inv, torch.linalg.eigh, torch.linalg.svd])
def test_a_factorisation_that_waits_for_the_device_is_noticed(operation):
    rehearsal, matrix = Rehearsal(torch.device("cpu")), torch.eye(3) + 1
    rehearsal.watch(lambda: torch.linalg.cholesky_ex(matrix))
    assert rehearsal.obstacle is None
    rehearsal.watch(lambda: operation(matrix))
    assert "waits for the device" in rehearsal.obstacle
