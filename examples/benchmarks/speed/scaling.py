"""The parts of DE-GP whose cost should be linear in the classes or the rows, and the dense KL."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import gpytorch_degp as degp

ROWS, MEMBERS, FEATURES = 128, 10, 16
Job = Callable[[], object]


def classifier(classes: int, device: torch.device) -> tuple[degp.DeepEnsembleGP, degp.TemperedSoftmaxLikelihood]:
    ensemble = degp.MLPEnsemble(FEATURES, (64,), classes, num_members=MEMBERS)
    model = degp.DeepEnsembleGP(ensemble, degp.NNGPKernel(2))
    return model.to(device), degp.TemperedSoftmaxLikelihood(classes).to(device)


def _batch(classes: int, rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.randn(rows, FEATURES, device=device), torch.randint(classes, (rows,), device=device)


def kl(classes: int, rows: int, device: torch.device) -> Job:
    """The prior and the KL, and the gradient back to the members' weights."""
    model, _ = classifier(classes, device)
    model(_batch(classes, rows, device)[0])
    return lambda: model.variational_strategy.kl_divergence().backward(retain_graph=True)


def softmax(classes: int, rows: int, device: torch.device) -> Job:
    (model, likelihood), (x, y) = classifier(classes, device), _batch(classes, rows, device)
    q = model(x)
    return lambda: likelihood.expected_log_prob(y, q).sum().backward(retain_graph=True)


def whole_step(classes: int, rows: int, device: torch.device) -> Job:
    (model, likelihood), (x, y) = classifier(classes, device), _batch(classes, rows, device)
    elbo, optimizer = degp.FunctionalELBO(likelihood, model), torch.optim.Adam(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        (-elbo(model(x), y)).backward()
        optimizer.step()

    return step


def prediction(classes: int, rows: int, device: torch.device) -> Job:
    (model, likelihood), (x, _) = classifier(classes, device), _batch(classes, rows, device)
    return lambda: degp.predict(model, likelihood, x)


def dense_kl(model: degp.DeepEnsembleGP, x: Tensor) -> Tensor:
    """The KL through nC×nC matrices. It leaves its gradient in the members' weights.

    It has every advantage that a dense form can have: the model's own precision, a prior inverted
    at size n, and a gradient worked out by hand, so that q's covariance is factored only once.
    """
    q, strategy = model(x), model.variational_strategy
    covariance = q.lazy_covariance_matrix.to_dense()
    with torch.no_grad():
        kernel, classes = model.covar_module(x.double()).to_dense(), q.event_shape[1]
        kernel.diagonal().add_(strategy.prior_jitter * kernel.diagonal().mean())
        precision = torch.kron(kernel.inverse().contiguous().to(x), torch.eye(classes).to(x))
        cholesky, pull = torch.linalg.cholesky(covariance), precision @ q.loc
        logdets = classes * kernel.logdet() - 2 * cholesky.diagonal().log().sum()
        value = 0.5 * (precision.flatten() @ covariance.flatten() + pull @ q.loc - len(pull) + logdets)
        slope = precision.sub_(torch.cholesky_inverse(cholesky)).mul_(0.5)
    torch.autograd.backward([q.loc, covariance], [pull, slope])
    return value


def peak_bytes(job: Job, device: torch.device) -> int:
    """The most memory that the tensors made by ``job`` hold at one time."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        job()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        job()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())
