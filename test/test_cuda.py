"""Running off the CPU. Every route runs on a pretend device, and the last tests skip without a real one."""

import contextlib
import copy
import traceback
from functools import partial

import gpytorch
import pytest
import torch
from gpytorch.kernels import RBFKernel
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, TensorDataset

import gpytorch_degp as degp
from gpytorch_degp import FeatureKernel
from test import routes
from test.helpers import regression_data, small_model
from test.pretend_cuda import pretend_cuda
from test.routes import ROUTES, gaussian

SHAPE = (2, 6, 6)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def cuda():
    with pretend_cuda() as device:
        yield device


def refused(device):
    return "\n".join(device.faults)


def test_the_pretend_device_notices_a_tensor_that_was_left_behind(cuda):
    assert (torch.ones(2).cuda() + torch.ones(())).is_cuda and not refused(cuda)
    torch.ones(2).cuda() + torch.ones(2)
    assert "mixes devices" in refused(cuda)


def read(prediction, y):
    """All that a prediction gives, with targets that are still on the CPU."""
    conformal = degp.SplitConformal(prediction, y)
    results = [prediction.log_prob(y), getattr(prediction, "familiarity", None)]
    degp.metrics.nll(prediction, y)
    if isinstance(prediction, degp.RegressionPrediction):
        degp.metrics.crps(prediction, y)
        results += [prediction.variance, prediction.cdf(y), prediction.sample(2, seed=0), *prediction.interval(0.8)]
        return [*results, *conformal.interval(prediction, 0.8)]
    return [*results, prediction.probs, prediction.mutual_information, conformal.sets(prediction, 0.8)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ROUTES)
def test_a_route_trains_and_predicts_on_the_device(name, cuda, tmp_path):
    route = ROUTES[name]
    data, (x, y) = route.data(), (part[:30] for part in route.data(seed=1))
    model, likelihood = route.build(data)
    weights = {} if name in ("exact", "laplace") else {"sample_weight": torch.rand(routes.ROWS) + 0.5}
    route.fit(model, likelihood, data, device="cuda", checkpoint=tmp_path / "run.pt", **weights)
    if name != "exact":
        degp.calibrate(model, likelihood, x, y)
    results = read(degp.predict(model, likelihood, x), y)
    assert (results[1] is None) == (name == "exact")  # A stock `ExactGP` has nowhere to keep a familiarity.
    assert len(degp.select_batch(model, likelihood, x, 2)) == 2
    model.load_state_dict({key: cpu(value) for key, value in model.state_dict().items()})
    degp.predict(model, likelihood, x.cuda())
    assert not refused(cuda)
    assert all(result.is_cuda for result in results if result is not None)


@pytest.mark.parametrize("name", ["new networks", "new networks for text", "one network for images"])
def test_a_student_learns_and_predicts_on_the_device(name, cuda):
    route = ROUTES[name]
    data, (x, y) = route.data(), (part[:30] for part in route.data(seed=1))
    route.fit(*(teacher := route.build(data)), data, device="cuda")
    student = degp.distill(*teacher, data, epochs=1, sample_weight=torch.rand(routes.ROWS) + 0.5, progress=False)
    assert all(result.is_cuda for result in read(degp.predict(*student, x), y)) and not refused(cuda)


@pytest.mark.parametrize("forecasts", [False, True])
def test_grids_and_a_forecast_in_large_units_run_on_the_device(forecasts, cuda):
    time = torch.arange(float(routes.ROWS))
    x = time.unsqueeze(-1) if forecasts else torch.stack([time, time % 3, routes.inputs()[:, 0]], 1)
    y = 900 * (time / 9).sin() + 50 * routes.targets()
    cuda.by_default = not forecasts
    model, likelihood = (
        degp.DeepEnsembleGP(routes.waves(x, depth=2, grids=True), RBFKernel(), inducing_points=8),
        gaussian(),
    )
    degp.fit(model, likelihood, (x, y), times=time if forecasts else None, epochs=2, device="cuda", progress=False)
    assert all(result.is_cuda for result in read(degp.predict(model, likelihood, x + 9), y)) and not refused(cuda)


def cpu(value):
    return value.cpu() if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("name", ["members", "waves", "inducing points", "remainder"])
@pytest.mark.parametrize("by_default", [False, True], ids=["moved", "default device"])
def test_a_loop_of_ones_own_and_conditioning_run_on_the_device(name, by_default, cuda):
    x, y = (part.cuda() for part in ROUTES[name].data())
    cuda.by_default = by_default
    model, likelihood = (part.cuda() for part in ROUTES[name].build((x, y)))
    routes.stock_loop(model, likelihood, x, y, steps=2)
    if name == "remainder":
        model.variational_strategy.fit_remainder(x, y)
    updated = model.eval().get_fantasy_model(x[:2], y[:2], likelihood=likelihood)
    strategy = updated.variational_strategy
    draws = updated(x[:5]).rsample(), strategy.sample_functions(2)(x[:5]), strategy.joint_distribution(x[:5]).rsample()
    assert not refused(cuda) and all(draw.is_cuda for draw in draws)


@pytest.mark.parametrize("name", ["inducing points", "new networks", "one network for images"])
def test_the_data_may_be_a_loader_of_rows_on_the_device(name, cuda):
    loader = DataLoader(TensorDataset(*(part.cuda() for part in ROUTES[name].data())), 40, shuffle=True)
    model, likelihood = ROUTES[name].build(loader if ROUTES[name].saves else loader.dataset.tensors)
    ROUTES[name].fit(model, likelihood, loader, device="cuda")
    assert degp.predict(model, likelihood, loader.dataset).familiarity.is_cuda and not refused(cuda)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", routes.ESTIMATORS)
def test_an_estimator_runs_on_the_device(name, cuda):
    (estimator, y), table, later = routes.estimator(name, device="cuda"), routes.table(), routes.table(seed=1)[:30]
    estimator.fit(table, y, sample_weight=torch.rand(len(y)).numpy() + 0.5).partial_fit(later[:5], y[:5])
    results = estimator.predict(later), estimator.familiarity(later), estimator.log_predictive_density(later, y[:30])
    if name != "classifier":
        estimator.predict_interval(later), estimator.predict_distribution(later).sample(2, seed=0)
    assert not refused(cuda) and all(len(result) == 30 for result in results)


@pytest.mark.parametrize("remainder", [True, False])
def test_a_botorch_model_runs_on_the_device(remainder, cuda):
    x, y = routes.inputs()[:20, :2].double().cuda(), routes.targets()[:20, None].double().cuda()
    model = degp.botorch.DEGPModel(x, y, num_members=3, remainder=remainder)
    model = degp.botorch.fit_degp_model(model, steps=2).condition_on_observations(x[:1] + 1, y[:1])
    draws = model.posterior(x[:3], observation_noise=True).rsample(), model.sample_functions(2)(x[:3])
    assert not refused(cuda) and all(draw.is_cuda for draw in draws)


def test_a_bandit_runs_with_a_model_on_the_device(cuda):
    agent = degp.bandits.ThompsonSampling(2, 2, model=small_model(2).cuda(), refit_every=4, refit_steps=2)
    for context in torch.randn(9, 2).numpy():
        agent.update(context, agent.select(context), context[0])
    assert len(agent.expected_rewards([0.0, 1.0])[0]) == 2 and not refused(cuda)


def trunk():
    return nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten())


def regression():
    return small_model(), gpytorch.likelihoods.GaussianLikelihood(), *regression_data(120)


def images(shared):
    if shared:
        ensemble = degp.MultiHeadEnsemble(trunk(), partial(nn.Linear, 48, 3), 3)
        prior = gpytorch.kernels.MultitaskKernel(FeatureKernel(degp.NNGPKernel(1), trunk(), input_shape=SHAPE), 3)
    else:
        ensemble = degp.Ensemble(lambda: nn.Sequential(trunk(), nn.Linear(48, 3)), 3)
        prior = degp.MonteCarloNNGPKernel(trunk, num_samples=2, input_shape=SHAPE)
    model = degp.DeepEnsembleGP(ensemble, prior, measurement_sampler=degp.UniformSampler(-1.0, 1.0, num_points=2))
    return model, degp.TemperedSoftmaxLikelihood(3), torch.randn(24, *SHAPE), torch.arange(24) % 3


problems = pytest.mark.parametrize(
    "problem", [regression, partial(images, False), partial(images, True)], ids=["mlp", "cnn", "heads"]
)


class HostTraffic(TorchDispatchMode):
    """Notes which of the package's functions read a value back or use a tensor that is on the CPU."""

    def __init__(self):
        super().__init__()
        self.readers, self.cpu_users = set(), set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        def caller():
            return [frame.name for frame in traceback.extract_stack() if "/gpytorch_degp/" in frame.filename][-1]

        if function is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            self.readers.add(caller())
            return False if args[0].dtype == torch.bool else 0.0
        result = function(*args, **(kwargs or {}))
        if any(isinstance(t, torch.Tensor) and t.is_cpu and t.dim() for t in tree_leaves((args, kwargs, result))):
            self.cpu_users.add(caller())
        return result


@problems
def test_a_step_reads_back_only_the_input_checks_and_the_cholesky_status(problem, monkeypatch):
    # Tensors on the meta device have no data, so any other copy to the host raises.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # It rejects this device.
    model, likelihood, x, y = (part.to("meta") for part in problem())
    elbo = degp.FunctionalELBO(likelihood, model, regularizers=[degp.WeightPenalty(0.1, num_data=100)])
    for _ in range(2):  # The first step moves a constant to the device.
        with HostTraffic() as traffic:
            elbo(model(x), y).backward()
    assert (
        {"check_finite", "_inverse_cholesky"}
        <= traffic.readers
        <= {"check_finite", "match_labels", "_inverse_cholesky"}
    )
    assert not traffic.cpu_users


@needs_cuda
@problems
def test_the_kl_and_its_gradients_match_the_cpu(problem):
    model, _, x, _ = problem()
    model.variational_strategy.measurement_sampler = None  # Its draws differ between devices.
    results = []
    for device in ("cpu", "cuda"):
        moved = copy.deepcopy(model).double().to(device)
        moved(x.double().to(device))
        kl = moved.variational_strategy.kl_divergence()
        results.append([kl, *torch.autograd.grad(kl, list(moved.variational_parameters()))])
    torch.testing.assert_close(*results, check_device=False, rtol=1e-6, atol=1e-6)


@needs_cuda
@problems
@pytest.mark.parametrize("mixed_precision", [False, True])
def test_a_model_fitted_on_the_gpu_predicts_the_same_on_the_cpu(problem, mixed_precision, tmp_path):
    model, likelihood, x, y = problem()
    options = dict(epochs=2, kl_weight=0.1, validation=0.25, mixed_precision=mixed_precision, progress=False)
    degp.fit(model, likelihood, (x, y), device="cuda", checkpoint=tmp_path / "run.pt", **options)
    on_gpu = degp.predict(model, likelihood, x).log_prob(y)
    assert on_gpu.is_cuda
    on_cpu = degp.predict(model.cpu(), likelihood.cpu(), x).log_prob(y)
    torch.testing.assert_close(on_gpu.cpu(), on_cpu, rtol=1e-2, atol=1e-2)


@needs_cuda
def test_unlabelled_inputs_stay_on_the_host_and_precompute_refuses():
    sampler = degp.DatasetSampler(torch.randn(5, *SHAPE), num_points=2).cuda()
    assert sampler(torch.randn(3, *SHAPE, device="cuda")).is_cuda and sampler.inputs.is_cpu
    with pytest.raises(ValueError, match="on the CPU"):
        degp.MonteCarloNNGPKernel(trunk, input_shape=SHAPE).cuda().precompute(sampler.inputs)
