"""Other libraries' training steps on the speed benchmark's workloads."""

import contextlib
import io
from collections.abc import Callable, Iterator
from types import SimpleNamespace

import gpytorch
import torch
from gpytorch import variational
from torch import Tensor

from .steps import NUM_CLASSES, Step, Work, descend

_FEATURES, _INDUCING_POINTS = 10, 128


class _SVGP(gpytorch.models.ApproximateGP):
    def __init__(self, outputs: int) -> None:
        batch = torch.Size([outputs] if outputs > 1 else [])
        inducing = variational.CholeskyVariationalDistribution(_INDUCING_POINTS, batch_shape=batch)
        strategy = variational.VariationalStrategy(self, torch.randn(_INDUCING_POINTS, _FEATURES), inducing)
        super().__init__(variational.IndependentMultitaskVariationalStrategy(strategy, outputs) if batch else strategy)
        self.mean_module = gpytorch.means.ZeroMean()
        self.covar_module = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def deep_kernel_step(work: Work, x: Tensor, y: Tensor) -> Step:
    """GPyTorch's deep kernel learning: an SVGP on the features of one network, where an ensemble has M."""
    likelihood = gpytorch.likelihoods.GaussianLikelihood()
    if work.images:
        likelihood = gpytorch.likelihoods.SoftmaxLikelihood(num_classes=NUM_CLASSES, mixing_weights=False)
    network, model = work.member(_FEATURES, x.device), _SVGP(work.outputs)
    elbo = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=10 * len(x)).to(x.device)
    return descend(work, [*network.parameters(), *elbo.parameters()], lambda: -elbo(model(network(x)), y))


def time_torchensemble(work: Work, x: Tensor, y: Tensor, steps: int, clock: Callable[[], float]) -> float:
    """Seconds for one step of every member of torchensemble's voting ensemble.

    Its ``fit`` builds the members and then trains them one after another. The loader reads the
    clock, so that neither the building nor each member's first step is counted.
    """
    from torchensemble import VotingClassifier, VotingRegressor

    targets, seconds = y if work.images else y.unsqueeze(-1), []

    class Loader:
        dataset = SimpleNamespace(classes=range(NUM_CLASSES))

        def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
            yield x, targets
            start = clock()
            yield from [(x, targets)] * steps
            seconds.append(clock() - start)

    kind = VotingClassifier if work.images else VotingRegressor
    ensemble = kind(estimator=work.member(work.outputs, x.device), n_estimators=work.members, cuda=x.is_cuda)
    name, options = work.optimizer()
    ensemble.set_optimizer(name, **options)
    with contextlib.redirect_stdout(io.StringIO()):
        ensemble.fit(Loader(), epochs=1, log_interval=steps + 1, save_model=False)
    return sum(seconds[-work.members :]) / steps
