"""Every public way to build and train a model, on small data. `test_cuda` and `test_privacy` run them all."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gpytorch
import numpy as np
import torch
from gpytorch import kernels, likelihoods
from torch import nn

import gpytorch_degp as degp
from gpytorch_degp import baselines

ROWS, COLUMNS, FEATURES = 120, 16, 24
"""With this many columns, no mean of rows comes close to a row."""


def inputs(kind="vectors", seed=0):
    generator = np.random.default_rng(seed)  # From torch's, the rows could be a network's first weights.
    if kind == "text":
        return torch.from_numpy(generator.integers(1, 200, (ROWS, COLUMNS)))
    x = torch.from_numpy(generator.normal(size=(ROWS, COLUMNS))).float()
    if kind == "odd units":
        return x * torch.linspace(1, 30, COLUMNS) + torch.linspace(-90, 400, COLUMNS)
    return x.view(ROWS, *{"vectors": (-1,), "images": (1, 4, 4), "sequences": (8, 2)}[kind])


def targets(kind="values", seed=0):
    x = inputs(seed=seed)
    y = x[:, 0].sin() + 0.2 * torch.randn(ROWS, generator=torch.Generator().manual_seed(seed + 100))
    return {
        "values": y,
        "two values": torch.stack([y, x[:, 1]], 1),
        "classes": (y > -0.4).long() + (y > 0.4),
        "labels": (x[:, :2] > 0).float(),
        "amounts": 900 * y.exp(),
        "counts": (2 * y.exp()).floor(),
        "claims": (y > 0) * y.exp(),
    }[kind]


@dataclass
class Route:
    """A model and its data.

    Attributes:
        build: From the data to the model and its likelihood.
        options: For `fit`.
        trunk: The part of a pretrained network that gives its features.
        saves: Whether `save` takes the model.
        exports: Whether `export` does.
        holds_rows: Whether the user has asked for a model that is made of its rows.
    """

    build: Callable[[tuple[Any, Any]], tuple[nn.Module, nn.Module]]
    inputs: str = "vectors"
    targets: str = "values"
    options: dict[str, Any] = field(default_factory=dict)
    trunk: nn.Module | None = None
    saves: bool = False
    exports: bool = True
    holds_rows: bool = False

    def data(self, seed=0):
        return inputs(self.inputs, seed), targets(self.targets, seed)

    def fit(self, model, likelihood, data, **options):
        return degp.fit(model, likelihood, data, epochs=2, seed=0, progress=False, **self.options, **options)


def members(outputs=1):
    return degp.MLPEnsemble(COLUMNS, (6,), outputs, num_members=3)


def network(outputs=1, *layers):
    return nn.Sequential(nn.Flatten(), nn.Linear(COLUMNS, FEATURES), nn.Tanh(), *layers, nn.Linear(FEATURES, outputs))


def convolutions(outputs=3):
    layers = nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(FEATURES, outputs))


def embeddings():
    return nn.Sequential(nn.Embedding(200, 1), *network(3))


def waves(x, outputs=1, **options):
    return degp.FourierEnsemble(x, outputs, num_members=5, width=4, **options)


def softmax(_=None):
    return degp.TemperedSoftmaxLikelihood(3)


def gaussian(_=None):
    return likelihoods.GaussianLikelihood()


CALIBRATED = {"kl_weight": 0.1, "validation": 0.25}


def observed(targets, likelihood, outputs=1, **options):
    def build(data):
        own = likelihood(data[1])
        ensemble = members(own.num_outputs if outputs is None else outputs)
        return degp.DeepEnsembleGP(ensemble, degp.NNGPKernel(1), **options), own

    return Route(build, targets=targets, options=CALIBRATED, holds_rows="remainder" in options)


def inducing(targets="values", likelihood=gaussian, outputs=1, kind="vectors", points=8, **options):
    def build(data):
        kernel = kernels.ScaleKernel(kernels.MaternKernel().initialize(lengthscale=4 * data[0].std().item()))
        ensemble = waves(data[0], outputs, **options)
        return degp.DeepEnsembleGP(ensemble, kernel, inducing_points=points), likelihood(data[1])

    return Route(build, kind, targets)


def with_prior(kernel, sampler):
    def build(_):
        ensemble = degp.Ensemble(convolutions, 2)
        return degp.DeepEnsembleGP(ensemble, degp.LogitKernel(kernel(), 3), measurement_sampler=sampler), softmax()

    return Route(build, "images", "classes", {"kl_weight": 0.1})


def baseline(build, exports=True):
    return Route(lambda _: (build(), gaussian()), options=CALIBRATED, exports=exports)


def from_networks(networks, kind="vectors", targets="classes", **options):
    def build(data):
        return degp.from_networks(networks, data, num_members=2, verbose=False, **options)

    return Route(build, kind, targets, trunk=networks[:-1] if isinstance(networks, nn.Module) else None, saves=True)


def pretrained(build, *arguments):
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(1)
        return build(*arguments).eval()


class Exact(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gaussian())
        self.covar_module = degp.NNGPKernel(1, learn_variances=True)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.covar_module(x))


IMAGE = {"input_shape": (1, 4, 4)}
ROUTES = {
    "members": Route(
        observed("values", gaussian, measurement_sampler=degp.UniformSampler(-3.0, 3.0, num_points=4)).build
    ),
    "waves": Route(lambda data: (degp.DeepEnsembleGP(waves(data[0]), kernels.RBFKernel()), gaussian())),
    "inducing points": inducing(kind="odd units", depth=2),
    "inducing points for classes": inducing("classes", softmax, 3),
    "more inducing points than rows": inducing(points=200),
    "remainder": observed("values", gaussian, remainder=degp.Remainder(max_rows=16)),
    "two targets": observed("two values", lambda _: likelihoods.MultitaskGaussianLikelihood(2), 2),
    "student": observed("values", lambda _: likelihoods.StudentTLikelihood()),
    "heteroscedastic": observed("amounts", lambda _: degp.HeteroscedasticLikelihood(), 2, noise_outputs=True),
    "gamma": observed("amounts", lambda _: degp.GammaLikelihood()),
    "zero inflated": observed("counts", lambda _: degp.ZeroInflatedLikelihood(degp.CountLikelihood()), 2),
    "ordinal": observed("classes", lambda _: degp.OrdinalLikelihood(3)),
    "labels": observed("labels", lambda _: degp.MultiLabelLikelihood(2), 2),
    "raw counts": observed("counts", degp.TargetLikelihood, None),
    "raw claims": observed("claims", degp.TargetLikelihood, None),
    "monte carlo prior": with_prior(
        lambda: degp.MonteCarloNNGPKernel(lambda: convolutions()[:-1], num_samples=2, **IMAGE), degp.BlendSampler(4)
    ),
    "convolutional prior": with_prior(lambda: degp.ConvNNGPKernel(1, **IMAGE), None),
    "feature prior": with_prior(
        lambda: degp.FeatureKernel(degp.NeuralTangentKernel(1), convolutions()[:-1], **IMAGE), degp.ShuffleSampler(4)
    ),
    "exact": Route(lambda data: ((model := Exact(*data)), model.likelihood), exports=False, holds_rows=True),
    "deep ensemble": baseline(lambda: baselines.DeepEnsemble(members())),
    "bootstrap": baseline(lambda: baselines.BootstrapEnsemble(members())),
    "ntkgp": baseline(lambda: baselines.NTKGPEnsemble(members()), False),
    "dropout": baseline(lambda: baselines.MCDropout(network(1, nn.Dropout()), num_samples=4), False),
    "mean field": baseline(lambda: baselines.MeanFieldVI(network(), num_samples=4), False),
    "laplace": baseline(lambda: baselines.Laplace(network(), last_layer=True), False),
    "hmc": baseline(lambda: baselines.HMC(network(), num_samples=4, warmup_steps=2, max_tree_depth=1), False),
    "deep gp": baseline(lambda: baselines.RandomFeatureDeepGP(COLUMNS, (2,), 1, num_features=4, num_samples=4), False),
    "new networks": from_networks(network, "odd units", "amounts", task="regression"),
    "new networks for images": from_networks(convolutions, "images"),
    "new networks for sequences": from_networks(lambda: network(3), "sequences"),
    "new networks for text": from_networks(embeddings, "text"),
    "trained networks": from_networks([pretrained(network, 2), network(2)], targets="labels"),
    "one network": from_networks(pretrained(network), targets="values"),
    "one network for images": from_networks(pretrained(convolutions, 10), "images", num_outputs=3),
    "one network for text": from_networks(pretrained(embeddings), "text"),
    "features": from_networks(nn.Sequential(nn.Identity()), num_outputs=3),
    "adapters": from_networks(pretrained(network, 3), adapter_rank=1),
}


def stock_loop(model, likelihood, x, y, steps=4):
    mll = gpytorch.mlls.VariationalELBO(likelihood, model, len(y))
    optimizer = torch.optim.Adam(mll.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        (-mll(model(x), y)).backward()
        optimizer.step()


def table(seed=0):
    """The columns of ``inputs("odd units")``, and a category, a date, an ID and free text."""
    import pandas as pd

    x, rows = inputs("odd units", seed).double().numpy(), range(seed * ROWS, (seed + 1) * ROWS)
    return pd.DataFrame(x, columns=[f"x{column}" for column in range(COLUMNS)]).assign(
        shop=[f"shop {row % 10}" for row in rows],
        day=pd.date_range("2024-01-01", periods=ROWS),
        patient=[f"P-{7919 * (row + 13)}" for row in rows],
        note=[f"caller {104729 * (row + 1):x} was {'pleased' if row % 3 else 'upset'} that day" for row in rows],
    )


def estimator(name, **options):
    """An estimator that is not fitted, and its targets."""
    from gpytorch_degp.sklearn import DEGPClassifier, DEGPRegressor

    options |= {"num_members": 2, "hidden_features": (4,), "epochs": 2, "random_state": 0}
    if name == "classifier":
        return DEGPClassifier(**options), targets("classes").numpy()
    kind = "claims" if name == "regressor of claims" else "values"
    return DEGPRegressor(remainder=name == "regressor with a remainder", **options), targets(kind).numpy()


ESTIMATORS = ("regressor", "regressor of claims", "regressor with a remainder", "classifier")
