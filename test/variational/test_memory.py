"""With many classes, a step's memory grows linearly. The tensors are counted, so other jobs play no part."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import gpytorch_degp as degp


def peak_bytes(job):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        job()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


def step(classes, rows, term):
    model = degp.DeepEnsembleGP(degp.MLPEnsemble(16, (64,), classes, num_members=10), degp.NNGPKernel(2))
    elbo = degp.FunctionalELBO(degp.TemperedSoftmaxLikelihood(classes), model)
    x, y = torch.randn(rows, 16), torch.randint(classes, (rows,))
    if term == "both":
        return lambda: elbo(model(x), y).backward()
    q = model(x)
    if term == "KL":
        return lambda: model.variational_strategy.kl_divergence().backward()
    return lambda: elbo.likelihood.expected_log_prob(y, q).sum().backward()


def test_peak_bytes_counts_what_is_alive_at_once():
    assert peak_bytes(lambda: [torch.empty(1000).clone().numel() for _ in range(3)]) == 8000


@pytest.mark.parametrize("term", ["KL", "likelihood"])
def test_memory_is_linear_in_the_classes(term):
    few, many = (peak_bytes(step(classes, 16, term)) for classes in (100, 1000))
    assert many < 10.5 * few


def test_a_step_with_1000_classes_adds_under_a_gigabyte():
    assert peak_bytes(step(1000, 128, "both")) < 1e9
