"""A checkpoint answers for its own run and no other, and no run is lost."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from gpytorch.means import ConstantMean
from torch import nn
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import LambdaLR, StepLR
from torch.utils import data as td

import gpytorch_degp as degp
from test.helpers import ROOT, assert_same_state, regression_data
from test.training.test_checkpoint import X as FIXTURE_X
from test.training.test_checkpoint import train

X, Y = regression_data(32)


def run(path, seed=0, activation=nn.ReLU, kernel=None, model=None, likelihood=None, data=(X, Y), **options):
    torch.manual_seed(seed)
    members = degp.Ensemble(lambda: nn.Sequential(nn.Linear(2, 3), activation(), nn.Linear(3, 1)), 2)
    pair = degp.DeepEnsembleGP(members, kernel or degp.NNGPKernel(1), **model or {}), likelihood or GaussianLikelihood()
    degp.fit(*pair, data, checkpoint=path, **{"epochs": 1, "kl_weight": 0.1, "progress": False, **options})
    return nn.ModuleList(pair)


def frozen_rbf(lengthscale):
    return RBFKernel().initialize(lengthscale=lengthscale).requires_grad_(False)


def sampled(sampler):
    return {"model": {"measurement_sampler": sampler}}


def loaded(**options):
    return {"data": td.DataLoader(td.TensorDataset(X, Y), 8, **options)}


class Swish(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.factor = slope

    def forward(self, x):
        return x * (self.factor * x).sigmoid()


class Stream(td.IterableDataset):
    def __init__(self, y):
        self.y = y

    def __iter__(self):
        return zip(X, self.y, strict=True)


class Jittered(td.Dataset):
    """No seed repeats its inputs."""

    def __init__(self, y):
        self.y, self.random = y, np.random.default_rng()

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row] + 0.01 * self.random.normal(), self.y[row]


def applying(function):
    class Activation(nn.Module):
        def forward(self, x):
            return function(x)

    return Activation


CHANGES = {
    "own code": lambda v: {"activation": applying((torch.relu, torch.tanh)[v])},
    "activation": lambda v: {"activation": (nn.ReLU, nn.Tanh)[v]},
    "activation's option": lambda v: {"activation": partial(nn.LeakyReLU, 0.1 + v)},
    "own layer": lambda v: {"activation": partial(Swish, 1.0 + v)},
    "depth": lambda v: {"kernel": degp.NNGPKernel(1 + v)},
    "variance": lambda v: {"kernel": degp.NNGPKernel(1, bias_variance=0.5 + v)},
    "kernel": lambda v: {"kernel": (RBFKernel, MaternKernel)[v]()},
    "smoothness": lambda v: {"kernel": MaternKernel(1.5 + v)},
    "frozen lengthscale": lambda v: {"kernel": frozen_rbf(1.0 + v)},
    "active_dims": lambda v: {"kernel": RBFKernel(active_dims=[v])},
    "freezing": lambda v: {"model": {"mean_module": ConstantMean().requires_grad_(bool(v))}},
    "jitter": lambda v: {"model": {"prior_jitter": 0.1 + v}},
    "bounds": lambda v: sampled(degp.UniformSampler(-1.0, 1.0 + v, num_points=2)),
    "points": lambda v: sampled(degp.UniformSampler(-1.0, 1.0, num_points=2 + v)),
    "unlabelled rows": lambda v: sampled(degp.DatasetSampler(X + v, num_points=2)),
    "sampling function": lambda v: sampled((torch.sin, torch.cos)[v]),
    "noise": lambda v: {"likelihood": FixedNoiseGaussianLikelihood(torch.full((32,), 1.0 + v))},
    "penalty": lambda v: {"regularizers": [degp.WeightPenalty(0.1, num_data=10 + v)]},
    "optimizer": lambda v: {"optimizer": partial((SGD, Adam)[v], lr=1e-3)},
    "optimizer's rate": lambda v: {"optimizer": (lambda p: SGD(p, 1e-3), lambda p: SGD(p, 1e-4))[v]},
    "scheduler": lambda v: {"scheduler": (lambda o, n: StepLR(o, 1), lambda o, n: StepLR(o, 2))[v]},
    "clipping": lambda v: {"max_grad_norm": 1.0 + v},
    "precision": lambda v: {"mixed_precision": bool(v)},
    "accumulation": lambda v: {"accumulate": 1 + v},
    "weights": lambda v: {"sample_weight": Y.abs() + v},
    "groups": lambda v: {"groups": torch.arange(32) // (2 + v), "validation": 0.2},
    "data set": lambda v: {"data": td.StackDataset(X, Y + v)},
    "stream": lambda v: {"data": Stream(Y + v)},
    "augmented data": lambda v: {"data": Jittered(Y + v)},
    "order": lambda v: loaded(shuffle=bool(v)),
    "sampler's weights": lambda v: loaded(sampler=td.WeightedRandomSampler(Y.abs() + v, 32)),
    "validation": lambda v: {"validation": td.StackDataset(X + 1, Y + v)},
}


@pytest.mark.parametrize("name", CHANGES)
def test_only_the_same_run_is_resumed(name, tmp_path):
    first = run(path := tmp_path / "run.pt", **CHANGES[name](0))
    assert_same_state(run(path, seed=1, **CHANGES[name](0)), first)
    with pytest.raises(degp.CheckpointError, match="different"):
        run(path, **CHANGES[name](1))


def test_renaming_the_packages_classes_changes_nothing(tmp_path):
    first = run(path := tmp_path / "run.pt")
    names = {type(m): type(m).__name__ for m in first.modules() if type(m).__module__.startswith("gpytorch_degp")}
    try:
        for kind, name in names.items():
            kind.__name__ = f"New{name}"
        assert_same_state(run(path, seed=1), first)
    finally:
        for kind, name in names.items():
            kind.__name__ = name


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))


def trained(seed):
    given = network(seed)
    optimizer = Adam(given.parameters(), 0.1)
    for _ in range(50):
        optimizer.zero_grad()
        (given(X)[:, 0] - Y).square().mean().backward()
        optimizer.step()
    return given


GIVEN = {
    "frozen": lambda seed: dict(networks=network(seed), seen=False),
    "new layer": lambda seed: dict(networks=network(seed)[:2], num_outputs=1, seen=False),
    "adapters": lambda seed: dict(networks=network(seed), adapter_rank=1, num_members=2, seen=False),
    "fine-tuned": lambda seed: dict(networks=[trained(seed), trained(seed + 2)]),
}


@pytest.mark.parametrize("name", GIVEN)
def test_other_given_networks_make_another_run(name, tmp_path):
    def run(networks, seed):
        options = GIVEN[name](networks)
        torch.manual_seed(seed)
        pair = degp.from_networks(options.pop("networks"), (X, Y), verbose=False, **options)
        degp.fit(*pair, (X, Y), epochs=1, calibrate=False, checkpoint=tmp_path / "run.pt", progress=False)
        return degp.predict(*pair, X).mean

    torch.testing.assert_close(run(0, seed=0), run(0, seed=1))
    with pytest.raises(degp.CheckpointError, match="different"):
        run(1, seed=0)


def test_an_unfinished_search_stores_no_inputs_or_targets(tmp_path):
    calls = []

    def stop_in_the_third_run(history):
        if calls.append(history) or len(calls) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "run.pt", kl_weight="auto", callback=stop_in_the_third_run)
    content = (tmp_path / "run.pt").read_bytes()
    assert not [value for value in (*X, *Y.double(), *Y) if value.numpy().tobytes() in content]


def stop(history):
    if len(history) == 2:
        raise KeyboardInterrupt


class Decay:
    def __init__(self):
        self.rates, self.helper = np.linspace(1, 0.1, 9), Decay

    def __call__(self, step):
        return self.rates[step]


def test_the_same_objects_resume_with_numpy_values_in_their_state(tmp_path):
    def attempts(path, *callbacks):
        torch.manual_seed(0)
        pair = degp.DeepEnsembleGP(degp.MLPEnsemble(2, (3,), 1, num_members=2), RBFKernel()), GaussianLikelihood()
        optimizer = Adam(pair[0].parameters(), np.float64(0.01))
        options = {"optimizer": optimizer, "scheduler": LambdaLR(optimizer, Decay()), "checkpoint": path, "seed": 0}
        for callback in callbacks:
            with pytest.raises(KeyboardInterrupt) if callback else torch.enable_grad():
                degp.fit(*pair, (X, Y), epochs=4, kl_weight=0.1, callback=callback, progress=False, **options)
        return nn.ModuleList(pair)

    assert_same_state(attempts(tmp_path / "run.pt", stop, None, None), attempts(None, None))


def test_a_path_in_use_is_refused_and_then_free_again(tmp_path):
    with pytest.raises(degp.CheckpointError, match="Another run"):
        run(path := tmp_path / "run.pt", callback=lambda _: run(path))
    run(path)
    assert list(tmp_path.iterdir()) == [path]


def test_an_unwritable_place_is_found_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(degp.CheckpointError, match="Cannot write"):
        run(tmp_path / "file" / "run.pt", regularizers=[lambda *_: pytest.fail("A step was taken.")])


def with_inducing_points():
    model = degp.DeepEnsembleGP(degp.MLPEnsemble(1, (4,), 1, num_members=4), degp.NNGPKernel(1), inducing_points=3)
    return torch.nn.ModuleList([model, GaussianLikelihood()])


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_unfinished_checkpoint_of_an_earlier_format_keeps_its_weights_and_completes(version, tmp_path):
    """Each is `train(kl_weight="auto")`, stopped at its 13th step, two epochs into a run."""
    path = shutil.copy(ROOT / f"test/fixtures/checkpoint_v{version}.pt", tmp_path)
    stored = torch.load(path)["progress"]["current"]
    for other in ({"epochs": 5}, {"members": 3}, {"data": (FIXTURE_X, FIXTURE_X[:, 0])}):
        with pytest.raises(degp.CheckpointError, match="different"):
            train(path, kl_weight="auto", **other)
    modules, history, _ = train(path, first_weights=1, kl_weight="auto")
    assert len(history) == 4 and history.loss[:2] == stored["history"]["loss"]
    for name, weight in modules[0].ensemble.named_parameters():  # Six small steps on.
        torch.testing.assert_close(
            weight, stored["weights"][f"model.variational_strategy.ensemble.{name}"], atol=0.03, rtol=0
        )
    assert_same_state(train(path, first_weights=2, kl_weight="auto")[0], modules)


def test_state_dicts_of_format_3_open():
    stored = torch.load(ROOT / "test/fixtures/state_dict_v3.pt", weights_only=True)
    (modules := with_inducing_points()).load_state_dict(stored["state_dict"])
    prediction = degp.predict(*modules, 2 * FIXTURE_X + 0.01)
    found = {name: getattr(prediction, name) for name in stored["prediction"]}
    torch.testing.assert_close(found, stored["prediction"], atol=1e-4, rtol=1e-4)


def test_state_dicts_of_format_2_open():
    stored = torch.load(ROOT / "test/fixtures/state_dict_v2.pt", weights_only=True)
    modules = train(epochs=1)[0]
    modules[0].variational_strategy.diagonal_factor = 3.0
    modules.load_state_dict(stored["state_dict"])
    prediction = degp.predict(*modules, FIXTURE_X)
    torch.testing.assert_close((prediction.mean, prediction.variance), (stored["mean"], stored["variance"]))
    assert modules[0].variational_strategy.record.share_seen(FIXTURE_X) == 1
