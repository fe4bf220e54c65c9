"""Running off the CPU. The first test needs no GPU; the others skip without one."""

import contextlib
import copy
import traceback
from functools import partial

import gpytorch
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gpytorch_degp as degp
from gpytorch_degp import FeatureKernel
from test.helpers import regression_data, small_model

SHAPE = (2, 6, 6)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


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
