"""The swap and its peers on a large regression, each for a given number of processor seconds."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from unittest import mock

import gpytorch
import torch
from gpytorch import variational
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.utils.nearest_neighbors import NNUtil
from torch import Tensor

import gpytorch_degp as degp

from .tasks import Data

RATE, NATURAL_RATE = 0.03, 0.1
_TRIAL_ROWS = 10_000  # For each second of the run.
VNNGP_RATES = 0.1, 0.001
"""For its hyperparameters and its values at the rows, chosen on validation rows. A high rate spoils their start."""
Predict = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From inputs to the mean and the variance of their targets."""


def new_kernel(x: Tensor) -> gpytorch.kernels.Kernel:
    """With a lengthscale for each column, which starts at a fraction of the distance between two rows."""
    kernel = gpytorch.kernels.MaternKernel(2.5, ard_num_dims=x.shape[1])
    return gpytorch.kernels.ScaleKernel(kernel.initialize(lengthscale=x.shape[1] ** 0.5 if x.shape[1] > 3 else 0.2))


class Model(gpytorch.models.ApproximateGP):
    def __init__(self, x: Tensor, strategy: Callable[["Model"], variational._VariationalStrategy]) -> None:
        super().__init__(strategy(self))
        self.mean_module, self.covar_module = gpytorch.means.ConstantMean(), new_kernel(x)

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


def svgp(x: Tensor, points: int, natural: bool = False) -> Model:
    kind = variational.NaturalVariationalDistribution if natural else variational.CholeskyVariationalDistribution
    return Model(x, lambda model: variational.VariationalStrategy(model, x[:points].clone(), kind(points)))


def swap(x: Tensor, points: int, outputs: int = 1, varying: bool = False) -> Model:
    members = degp.FourierEnsemble(x, outputs * (1 + varying))
    options = {"inducing_points": x[:points].clone(), "noise_outputs": varying}
    return Model(x, lambda model: degp.EnsembleVariationalStrategy(model, members, **options))


def gaussian() -> GaussianLikelihood:
    """For the peers, which take too few steps to bring the noise down from GPyTorch's start."""
    return GaussianLikelihood().initialize(noise=0.1)


def _joined(parts: Iterator[MultivariateNormal]) -> tuple[Tensor, Tensor]:
    means, variances = zip(*((q.mean, q.variance) for q in parts), strict=True)
    return torch.cat(means), torch.cat(variances)


def predictor(model: gpytorch.models.GP, likelihood: gpytorch.likelihoods.Likelihood) -> Predict:
    @torch.no_grad()
    def predict(x: Tensor) -> tuple[Tensor, Tensor]:
        if training := model.training:
            model.eval(), likelihood.eval()
        result = _joined(likelihood(model(part)) for part in x.split(1024))
        if training:
            model.train(), likelihood.train()
        return result

    return predict


def scores(predict: Predict, x: Tensor, y: Tensor) -> dict[str, float]:
    """``ratio`` is the mean variance over the squared error. ``kurtosis`` is 3 for normal errors."""
    mean, variance = predict(x)
    squares = (mean - y).square()
    values = {
        "rmse": squares.mean().sqrt(),
        "nll": (squares / variance + (2 * math.pi * variance).log()).mean() / 2,
        "ratio": variance.mean() / squares.mean(),
        "cover80": (squares < 1.2816**2 * variance).float().mean(),
        "cover90": (squares < 1.6449**2 * variance).float().mean(),
        "kurtosis": (squares / variance).square().mean() / (squares / variance).mean().square(),
    }
    return {name: value.item() for name, value in values.items()}


def batches(count: int, size: int) -> Iterator[Tensor]:
    while True:
        yield from torch.randperm(count)[: count - count % size].split(size)


@dataclass
class Loop:
    """A tutorial's loop. The rates fall linearly to 0 over the last 40% of the time, unless they are ``constant``."""

    data: Data
    seconds: float
    batch_size: int
    constant: bool = False

    def run(self, loss: Callable[[Tensor], Tensor], optimizers: list, predict: Predict) -> dict:
        """Gives the final scores, and a ``trace`` of some test rows' scores on the way, whose time is not counted."""
        marks, trace, used, steps = [self.seconds / 2**k for k in (1, 2, 3, 4)], [], 0.0, 0
        groups = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
        for rows in batches(len(self.data.y), self.batch_size):
            start = time.process_time()
            for group, rate in groups:
                group["lr"] = rate * (1 if self.constant else min(1, (1 - used / self.seconds) / 0.4))
            for optimizer in optimizers:
                optimizer.zero_grad()
            loss(rows).backward()
            for optimizer in optimizers:
                optimizer.step()
            used, steps = used + time.process_time() - start, steps + 1
            if used >= self.seconds:
                break
            if marks and used >= marks[-1]:
                marks.pop()
                trace.append({"seconds": used, **scores(predict, self.data.test_x[:1500], self.data.test_y[:1500])})
        return {**scores(predict, self.data.test_x, self.data.test_y), "seconds": used, "steps": steps, "trace": trace}

    def train(self, model: Model, likelihood, objective: Callable = gpytorch.mlls.VariationalELBO) -> dict:
        x, y = self.data[:2]
        mll, parameters, optimizers = objective(likelihood, model, len(y)), model.parameters(), []
        if isinstance(model.variational_strategy._variational_distribution, variational.NaturalVariationalDistribution):
            parameters = model.hyperparameters()
            optimizers.append(gpytorch.optim.NGD(model.variational_parameters(), len(y), NATURAL_RATE))
        optimizers.append(torch.optim.Adam([*parameters, *likelihood.parameters()], RATE))
        return self.run(lambda rows: -mll(model(x[rows]), y[rows]), optimizers, predictor(model, likelihood))


def without_kl(likelihood, model: Model, num_data: int) -> degp.FunctionalELBO:
    return degp.FunctionalELBO(likelihood, model, kl_weight=0)


def plain_ensemble(loop: Loop) -> dict:
    """The same members, each on its own squared error. The noise is their mean's error on 1,000 held-out rows."""
    x, y = loop.data.x[1000:], loop.data.y[1000:]
    members = degp.FourierEnsemble(x)

    @torch.no_grad()
    def predict(rows: Tensor) -> tuple[Tensor, Tensor]:
        noise = (members(loop.data.x[:1000]).mean(0)[:, 0] - loop.data.y[:1000]).square().mean()
        return members(rows).mean(0)[:, 0], noise.expand(len(rows))

    def loss(rows: Tensor) -> Tensor:
        return (members(x[rows % len(x)])[..., 0] - y[rows % len(x)]).square().mean().sqrt()

    return loop.run(loss, [torch.optim.Adam(members.parameters(), RATE)], predict)


def _earlier_neighbours(search: NNUtil, x: Tensor) -> Tensor:
    """Each row's nearest among the rows before it. Without faiss, GPyTorch would build a new tree for every row."""
    found = []
    for rows in torch.arange(search.k, len(x)).split(256):
        distances = torch.cdist(x[rows].double(), x[: rows[-1]].double())
        distances[:, rows[0] :].masked_fill_(rows[:-1] >= rows.unsqueeze(-1), torch.inf)
        found.append(distances.topk(search.k, largest=False).indices)
    return torch.cat(found)


def vnngp(loop: Loop, neighbours: int) -> dict:
    """GPyTorch's nearest-neighbour GP, with its mean started at the targets. Finding the neighbours is not timed."""
    x, y = loop.data[:2]
    distribution = variational.MeanFieldVariationalDistribution(len(x))
    options = {"k": neighbours, "training_batch_size": loop.batch_size}
    with mock.patch.object(NNUtil, "build_sequential_nn_idx", _earlier_neighbours):
        model = Model(x, lambda model: variational.NNVariationalStrategy(model, x, distribution, **options))
    strategy, likelihood = model.variational_strategy, gaussian()
    strategy.variational_params_initialized.fill_(1)
    distribution.variational_mean.data.copy_(y)
    distribution._variational_stddev.data.fill_(0.05)
    mll = gpytorch.mlls.VariationalELBO(likelihood, model, len(y))

    def loss(_: Tensor) -> Tensor:
        return -mll(strategy(None), y[strategy.current_training_indices])

    @torch.no_grad()
    def predict(rows: Tensor) -> tuple[Tensor, Tensor]:
        result = _joined(likelihood(strategy.eval()(part)) for part in rows.split(1024))
        strategy.train()
        return result

    groups = [{"params": [*model.hyperparameters(), *likelihood.parameters()]}]
    groups.append({"params": list(model.variational_parameters()), "lr": VNNGP_RATES[1]})
    return loop.run(loss, [torch.optim.Adam(groups, VNNGP_RATES[0])], predict)


def fitted(data: Data, seconds: float, points: int) -> dict:
    """`fit`, for as many epochs as will fill the time. A short trial says how long a late, quicker one takes."""

    def run(epochs: int) -> tuple[Predict, float, list[float]]:
        model, likelihood, ends, start = swap(data.x, points), GaussianLikelihood(), [], time.process_time()
        options = {"familiarity": False, "progress": False, "callback": lambda _: ends.append(time.process_time())}
        degp.fit(model, likelihood, data[:2], epochs=epochs, **options)
        return predictor(model, likelihood), time.process_time() - start, ends

    _, used, ends = run(trial := max(2, min(20, round(seconds * _TRIAL_ROWS / len(data.y)))))
    epochs = max(1, trial + int((seconds - used) / (ends[-1] - ends[-2])))
    predict, used, _ = run(epochs)
    return {**scores(predict, data.test_x, data.test_y), "seconds": used, "epochs": epochs}


def exact_gp(data: Data) -> dict:
    """Hyperparameters from 60 steps on subsets of 1,000 rows, then one Cholesky factor of all rows in float32."""
    x, y, start = data.x.double(), data.y, time.process_time()  # The kernel's distances need float64.
    kernel, likelihood = new_kernel(x).double(), gaussian()
    optimizer = torch.optim.Adam([*kernel.parameters(), *likelihood.parameters()], 0.15)
    for rows, _ in zip(batches(len(y), 1000), range(60), strict=False):
        optimizer.zero_grad()
        covariance = kernel(x[rows]).to_dense().float() + likelihood.noise * torch.eye(len(rows))
        marginal = torch.distributions.MultivariateNormal(torch.zeros(len(rows)), covariance, validate_args=False)
        (-marginal.log_prob(y[rows])).backward()
        optimizer.step()
    with torch.no_grad():
        matrix = torch.empty(len(x), len(x))
        for part, rows in zip(matrix.split(256), x.split(256), strict=True):
            part.copy_(kernel(rows, x).to_dense())
        noise = likelihood.noise.maximum(1e-4 * kernel.outputscale)  # Float32 cannot factor it with less.
        matrix.diagonal().add_(noise)
        factor = torch.linalg.cholesky(matrix)
        whitened = torch.linalg.solve_triangular(factor, y.unsqueeze(-1), upper=False)
        used = time.process_time() - start

        def predict(rows: Tensor) -> tuple[Tensor, Tensor]:
            features = torch.linalg.solve_triangular(factor, kernel(x, rows.double()).to_dense().float(), upper=False)
            return (features.T @ whitened)[:, 0], (kernel.outputscale - features.square().sum(0)).clamp_min(0) + noise

        return {**scores(predict, data.test_x[:1500], data.test_y[:1500]), "seconds": used}
