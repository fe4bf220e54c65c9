"""Small models of every kind that can be stored, built with documented names alone, for each release to run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gpytorch
import numpy as np
import torch
from gpytorch import kernels, likelihoods
from torch import nn

import gpytorch_degp as degp

PARTS = ("mean", "variance", "epistemic_variance", "probs", "mutual_information", "familiarity")


def normal(*shape, seed=0):
    """NumPy's legacy generator gives the same numbers in every version."""
    return torch.from_numpy(np.random.RandomState(seed).randn(*shape)).float()


def smooth(n=40):
    x = normal(n, 2)
    return x, x[:, 0].sin() + 0.1 * normal(n, seed=1)


def rough(n=240):
    x = normal(n, 2).erf()
    return x, x[:, 1] + (6 * x[:, 0]).sin() * (4 * x[:, 1]).cos() + 0.05 * normal(n, seed=1)


def two_outputs(n=40):
    x = normal(n, 2)
    return x, x.sin() + 0.1 * normal(n, 2, seed=1)


def classes(n=42):
    x = normal(n, 2)
    return x, (x > 0).sum(1)


def amounts(n=60):
    x, y = smooth(n)
    return x, 3000 * (y + 0.3 * normal(n, seed=2)).exp()


def counts(n=60):
    x, y = amounts(n)
    return x, (y / 1500).floor()


def with_targets(data, change):
    return data[0], change(data[1])


def fit(model, likelihood, data, **options):
    return degp.fit(model, likelihood, data, **{"epochs": 4, "seed": 0, "progress": False, **options})


def by_default(model, likelihood, data):
    fit(model, likelihood, data)


def one_run(model, likelihood, data):
    fit(model, likelihood, data, kl_weight=0.1)


def calibrated(model, likelihood, data):
    fit(model, likelihood, data, kl_weight=0.1, validation=0.3)


def untrained(model, likelihood, data):
    pass


def stock_loop(model, likelihood, data, steps=10):
    x, y = data
    mll = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=len(x))
    optimizer = torch.optim.Adam(mll.parameters(), lr=0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        (-mll(model(x), y).sum()).backward()
        optimizer.step()


def long_loop(model, likelihood, data):
    stock_loop(model, likelihood, data, steps=150)


def conditioned(train):
    def train_and_condition(model, likelihood, data):
        train(model, likelihood, data)
        x, y = data
        return model.eval().get_fantasy_model(x[:2] + 1, y[:2], noise=0.01)

    return train_and_condition


def new_rows(x):
    """Four rows near the training rows, and two far from them."""
    if isinstance(x, dict):
        return {name: new_rows(values) for name, values in x.items()}
    if not x.is_floating_point():
        return x[:6].flip(1)
    return torch.cat([0.9 * x[:4] + 0.1 * x[4:8], x[:2] + 4 * (x[:2] - x[2:4])])


@dataclass
class Case:
    """How to build a model from its data, and to train it.

    Attributes:
        since: The first release that had such a model.
        train: Trains in place, or returns another model.
        networks: For a model from `from_networks`, makes what that and `load` are given.
        pickled: Whether the whole model is stored too. It is left out where that would be large.
        plain: Whether `predict` takes the model. Otherwise it is called directly.
    """

    since: int
    data: tuple[Any, torch.Tensor]
    build: Callable[[Any], tuple[nn.Module, nn.Module]]
    train: Callable[..., Any] = one_run
    networks: Callable[[], Any] | None = None
    pickled: bool = True
    plain: bool = True

    def built(self, seed):
        torch.manual_seed(seed)
        return self.build(self.data)

    def predictions(self, model, likelihood):
        torch.manual_seed(0)
        x = new_rows(self.data[0])
        if self.plain:
            prediction = degp.predict(model, likelihood, x)
            parts = {name: getattr(prediction, name, None) for name in PARTS}
            if hasattr(prediction, "interval"):
                parts["interval"] = torch.stack(prediction.interval(0.8))
            return {name: value for name, value in parts.items() if value is not None}
        with torch.no_grad():
            q = likelihood.eval()(model.eval()(x))
            return {"mean": q.mean, "variance": q.variance}


class Stock(gpytorch.models.ApproximateGP):
    """A model as GPyTorch's tutorials write it."""

    def __init__(self, ensemble, batch=(), wrap=lambda strategy: strategy, tasks=None, **options):
        super().__init__(wrap(degp.EnsembleVariationalStrategy(self, ensemble, **options)))
        batch = torch.Size(batch)
        self.mean_module = gpytorch.means.ConstantMean(batch_shape=batch)
        self.covar_module = kernels.ScaleKernel(kernels.RBFKernel(batch_shape=batch), batch_shape=batch)
        self.tasks = tasks
        if tasks:
            self.mean_module = gpytorch.means.MultitaskMean(self.mean_module, tasks)
            self.covar_module = kernels.MultitaskKernel(self.covar_module, tasks)

    def forward(self, x):
        family = gpytorch.distributions
        kind = family.MultitaskMultivariateNormal if self.tasks else family.MultivariateNormal
        return kind(self.mean_module(x), self.covar_module(x))


def members(outputs=1, **options):
    return degp.MLPEnsemble(2, (4,), outputs, num_members=3, **options)


def waves(x, outputs=1):
    return degp.FourierEnsemble(x, outputs, num_members=5, width=8)


def network(outputs=1, inputs=2, width=4):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))


def gaussian(outputs=1):
    return likelihoods.GaussianLikelihood() if outputs == 1 else likelihoods.MultitaskGaussianLikelihood(outputs)


def ready_made(ensemble=None, kernel=None, **options):
    return degp.DeepEnsembleGP(ensemble or members(), kernel or degp.NNGPKernel(1), **options)


def lmc(strategy):
    return gpytorch.variational.LMCVariationalStrategy(strategy, num_tasks=2, num_latents=2)


def independent(strategy):
    return gpytorch.variational.IndependentMultitaskVariationalStrategy(strategy, num_tasks=2)


def inducing(data, train=stock_loop, outputs=1, points=None, plain=True, **options):
    def build(data):
        given = data[0][:4] + 0.1 if points is None else points
        likelihood = gaussian(outputs if data[1].shape[-1] == outputs else 1)
        return Stock(waves(data[0], outputs), inducing_points=given, **options), likelihood

    return Case(3, data, build, train, plain=plain)


def observed(since, data, likelihood, outputs=1, **options):
    return Case(since, data, lambda data: (ready_made(members(outputs), **options), likelihood(data[1])), calibrated)


def family(name, data, **options):
    def build(data):
        likelihood = degp.TargetLikelihood(data[1], name, **options)
        return ready_made(members(likelihood.num_outputs)), likelihood

    return Case(3, data, build, calibrated)


def baseline(build, data=None, likelihood=gaussian, train=calibrated):
    return Case(1, data or smooth(), lambda _: (build(degp.baselines), likelihood()), train)


def pretrained(build, count=None):
    """Networks whose weights do not depend on the seed."""

    def networks():
        with torch.random.fork_rng():
            torch.manual_seed(7)
            return build() if count is None else [build() for _ in range(count)]

    return networks


def recipe(data, networks, since=2, likelihood=None, pickled=True, **options):
    def build(data):
        model, own = degp.from_networks(networks(), data, verbose=False, **{"num_members": 3, **options})
        return model, own if likelihood is None else likelihood()

    return Case(since, data, build, by_default, networks, pickled)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(12, 3, padding_idx=0), nn.Linear(3, 3)

    def forward(self, tokens):
        return self.head(self.embedding(tokens).mean(1))


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network(1, 3)

    def forward(self, size, place):
        return self.layers(torch.cat([size, place], 1))


def convolutions():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3))


def flattening():
    return nn.Sequential(nn.Flatten(), network(3, 8))


def labelled(x):
    return x, torch.arange(len(x)) % 3


def by_name():
    x, y = smooth()
    return {"size": x, "place": normal(len(x), 1, seed=3)}, y


def in_odd_units(n=40):
    x, y = smooth(n)
    return 50 + 30 * x, 3000 + 100 * y


def softmax(*_):
    return degp.TemperedSoftmaxLikelihood(3)


def monte_carlo(_):
    kernel = degp.MonteCarloNNGPKernel(lambda: nn.Sequential(nn.Linear(2, 4), nn.ReLU()), num_samples=2)
    ensemble = degp.Ensemble(lambda: nn.Sequential(network(4), nn.BatchNorm1d(4), nn.Linear(4, 3)), 3)
    return ready_made(ensemble, degp.LogitKernel(kernel, 3)), softmax()


def heads(_):
    trunk = network(3)
    ensemble = degp.MultiHeadEnsemble(trunk, lambda: nn.Linear(3, 1), num_members=3)
    return ready_made(ensemble, degp.FeatureKernel(degp.NeuralTangentKernel(1, activation="erf"), trunk)), gaussian()


def with_remainder(_):
    return ready_made(remainder=degp.Remainder(max_rows=8)), gaussian()


def with_sampler(_):
    return ready_made(measurement_sampler=degp.UniformSampler(-3.0, 3.0, num_points=4)), gaussian()


MODELS = {
    "members": Case(1, smooth(), with_sampler, calibrated),
    "members, searched": Case(1, smooth(), with_sampler, by_default),
    "members, many held out": Case(1, smooth(340), with_sampler, calibrated),
    "members, conditioned": Case(1, smooth(), with_sampler, conditioned(one_run)),
    "members in a stock loop": Case(1, smooth(), lambda _: (Stock(members()), gaussian()), stock_loop),
    "members of several inputs": Case(2, by_name(), lambda _: (ready_made(degp.Ensemble(TwoInputs, 3)), gaussian())),
    "heads on a trunk": Case(1, smooth(), heads),
    "monte carlo prior": Case(1, classes(), monte_carlo, calibrated),
    "remainder": Case(2, smooth(), with_remainder, calibrated),
    "remainder, conditioned": Case(2, smooth(), with_remainder, conditioned(one_run)),
    "remainder for classes": Case(
        2, classes(), lambda _: (ready_made(members(3), remainder=degp.Remainder()), softmax()), calibrated
    ),
    "default waves, completed variance": Case(
        2, smooth(12), lambda data: (Stock(degp.FourierEnsemble(data[0])), gaussian()), stock_loop
    ),
    "default waves, inducing": Case(
        3, rough(), lambda data: (Stock(degp.FourierEnsemble(data[0]), inducing_points=3), gaussian()), long_loop
    ),
    "completed variance": Case(
        2, smooth(12), lambda _: (Stock(members(), complete_variance=True), gaussian()), stock_loop
    ),
    "inducing, given": inducing(smooth()),
    "inducing, chosen in a loop": inducing(smooth(), points=5),
    "inducing, chosen by fit": inducing(smooth(), by_default, points=5),
    "inducing, calibrated": inducing(smooth(), calibrated),
    "inducing, fixed": inducing(smooth(), learn_inducing_locations=False),
    "inducing, untrained": inducing(smooth(), untrained),
    "inducing, not yet chosen": inducing(smooth(), untrained, points=5),
    "inducing, members count": inducing(rough(), long_loop),
    "inducing, conditioned": inducing(rough(), conditioned(long_loop)),
    "inducing, two outputs": inducing(two_outputs(), outputs=2),
    "inducing, two outputs that count": inducing(
        with_targets(rough(), lambda y: torch.stack([y, 0.5 - y], 1)), long_loop, outputs=2
    ),
    "inducing, multitask kernel": inducing(two_outputs(), outputs=2, tasks=2),
    "inducing, batch": inducing(
        with_targets(two_outputs(), torch.t), outputs=2, plain=False, batch=[2], batch_shape=torch.Size([2])
    ),
    "inducing, lmc": inducing(two_outputs(), outputs=2, points=normal(2, 4, 2), plain=False, batch=[2], wrap=lmc),
    "inducing, independent": inducing(two_outputs(), outputs=2, plain=False, batch=[2], wrap=independent),
    "inducing, classes": Case(3, classes(), lambda data: (ready_made(waves(data[0], 3), inducing_points=4), softmax())),
    "lmc": Case(2, two_outputs(), lambda _: (Stock(members(2), [2], lmc), gaussian(2)), stock_loop, plain=False),
    "student": observed(1, smooth(), lambda _: likelihoods.StudentTLikelihood()),
    "softmax": observed(1, classes(), softmax, 3),
    "heteroscedastic": observed(
        1, with_targets(smooth(), lambda y: 1e3 * y), lambda _: degp.HeteroscedasticLikelihood(), 2, noise_outputs=True
    ),
    "count": observed(2, counts(), lambda _: degp.CountLikelihood()),
    "poisson": observed(2, counts(), lambda _: degp.CountLikelihood(overdispersed=False)),
    "gamma": observed(2, amounts(), lambda _: degp.GammaLikelihood()),
    "log normal": observed(2, amounts(), lambda _: degp.LogNormalLikelihood()),
    "zero inflated": observed(2, counts(), lambda _: degp.ZeroInflatedLikelihood(degp.CountLikelihood()), 2),
    "ordinal": observed(2, classes(), lambda _: degp.OrdinalLikelihood(3)),
    "labels": observed(
        2, with_targets(two_outputs(), lambda y: (y > 0).float()), lambda _: degp.MultiLabelLikelihood(2), 2
    ),
    "map": baseline(lambda baselines: baselines.MAP(network())),
    "deep ensemble": baseline(lambda baselines: baselines.DeepEnsemble(members(3)), classes(), softmax),
    "anchored": baseline(lambda baselines: baselines.AnchoredEnsemble(members())),
    "bootstrap": baseline(lambda baselines: baselines.BootstrapEnsemble(members())),
    "ntkgp": baseline(lambda baselines: baselines.NTKGPEnsemble(members())),
    "dropout": baseline(
        lambda baselines: baselines.MCDropout(nn.Sequential(network(4), nn.Dropout(), nn.Linear(4, 1)))
    ),
    "mean field": baseline(lambda baselines: baselines.MeanFieldVI(network())),
    "laplace": baseline(lambda baselines: baselines.Laplace(network())),
    "hmc": baseline(lambda baselines: baselines.HMC(network(), num_samples=6, warmup_steps=6, max_tree_depth=2)),
    "deep gp": baseline(lambda baselines: baselines.RandomFeatureDeepGP(2, (2,), 1, num_features=4)),
    "factory": recipe(classes(), lambda: lambda: network(3)),
    "factory, calibrated": recipe(in_odd_units(200), lambda: network),
    "factory, labels": recipe(with_targets(two_outputs(), lambda y: (y > 0).float()), lambda: lambda: network(2)),
    "factory, images": recipe(labelled(100 + 40 * normal(24, 1, 4, 4)), lambda: convolutions),
    "factory, sequences": recipe(labelled(normal(24, 4, 2)), lambda: flattening),
    "factory, text": recipe(labelled((4 * normal(24, 5).abs()).long().clamp_max(11)), lambda: Tokens, pickled=False),
    "factory, several inputs": recipe(by_name(), lambda: TwoInputs),
    "list": recipe(smooth(), pretrained(network, 3)),
    "single": recipe(classes(), pretrained(lambda: network(3))),
    "single, regression": recipe(in_odd_units(), pretrained(network)),
    "single, new layer": recipe(classes(), pretrained(lambda: network(5, width=32)), 3, num_outputs=3),
    "single, images": recipe(labelled(normal(24, 1, 4, 4)), pretrained(convolutions)),
    "single, features": recipe(classes(), lambda: nn.Identity(), 3, num_outputs=3),
    "single, heads": recipe(rough(4700), pretrained(network), 3),
    "single, other likelihood": recipe(smooth(), pretrained(network), likelihood=likelihoods.StudentTLikelihood),
    "adapters": recipe(classes(60), pretrained(lambda: network(3)), adapter_rank=1),
}

FAMILIES = {
    "symmetric": in_odd_units(60),
    "skewed": with_targets(amounts(), lambda y: y - 2000),
    "positive": amounts(),
    "count": counts(),
    "zero_inflated": with_targets(amounts(), lambda y: y * (y > 2000)),
    "binary": with_targets(smooth(60), lambda y: (y > 0).float()),
    "multimodal": with_targets(smooth(60), lambda y: y + 12 * (normal(60, seed=4) > 0)),
}
MODELS |= {f"family {name}": family(name, data) for name, data in FAMILIES.items()}
MODELS["family with a guessed limit"] = family("auto", with_targets(smooth(60), lambda y: y.clamp_max(0.4)))
MODELS["family with skewed noise"] = family(
    "auto", with_targets(smooth(600), lambda y: 0.1 * y - normal(600, seed=5).abs())
)


def sized(data, train=stock_loop, likelihood=gaussian, distribution=None, **sizes):
    def build(data):
        ensemble = degp.FourierEnsemble(data[0], num_members=5, width=4, **sizes)
        options = {} if distribution is None else {"variational_distribution": distribution(4)}
        return Stock(ensemble, inducing_points=4, **options), likelihood()

    return Case(4, data, build, train)


def stations(n=150):
    """The time at each of two stations."""
    x = torch.stack([torch.arange(n) // 2, torch.arange(n) % 2], 1).float()
    return x, (x[:, 0] / 3).sin() + x[:, 1] + 0.05 * normal(n)


def series(n=60):
    time = torch.linspace(0, 1, n)
    return time.unsqueeze(-1), 3000 + 100 * (normal(n).cumsum(0) + 5 * (9 * time).sin())


def student(data, networks):
    def build(data):
        one_run(*(teacher := recipe(data, networks).build(data)), data)
        return degp.distill(*teacher, data, epochs=2, seed=0, progress=False)

    return Case(4, data, build, untrained, networks)


MODELS |= {
    "deep members": sized(rough(), long_loop, depth=3),
    "grids": sized(stations(), long_loop, depth=2, grids=True),
    "mean-field values": sized(smooth(), distribution=gpytorch.variational.MeanFieldVariationalDistribution),
    "natural values": sized(smooth(), by_default, distribution=gpytorch.variational.NaturalVariationalDistribution),
    "forecast in its own units": sized(series(), by_default),
    "factory, variances": recipe(smooth(60), lambda: lambda: network(2), 4, variance="log variance"),
    "shared trunk": recipe(
        classes(), pretrained(lambda: degp.MultiHeadEnsemble(network(4), lambda: nn.Linear(4, 3), num_members=3)), 4
    ),
    "student for classes": student(classes(), lambda: lambda: network(3)),
    "student for values": student(in_odd_units(), lambda: network),
}


@dataclass
class Run:
    """A call of `fit` on one of the models.

    Attributes:
        interrupted: The epoch in which it was interrupted to leave an unfinished checkpoint.
        left: The most epochs that remain then, those of a last run on all rows included.
    """

    model: str
    interrupted: int
    options: dict[str, Any] = field(default_factory=dict)
    left: int = 1


RUNS = {
    "one run": Run("members", 6, {"epochs": 6, "kl_weight": 0.1}),
    "validated": Run("softmax", 6, {"epochs": 6, "kl_weight": 0.1, "validation": 0.3}, left=7),
    "search": Run("members", 10, {"epochs": 6}),
    "remainder": Run("remainder", 6, {"epochs": 6, "kl_weight": 0.1}),
    "completed variance": Run("completed variance", 6, {"epochs": 6}),
    "inducing, given": Run("inducing, given", 6, {"epochs": 6}),
    "inducing, chosen": Run("inducing, chosen by fit", 6, {"epochs": 6}),
    "inducing, classes": Run("inducing, classes", 6, {"epochs": 6}),
    "family": Run("family positive", 6, {"epochs": 6, "kl_weight": 0.1}),
    "baseline": Run("anchored", 6, {"epochs": 6}),
    "factory": Run("factory", 6, {"epochs": 6}),
    "single": Run("single", 1, left=3),
    "adapters": Run("adapters", 6, {"epochs": 6}, left=7),
}


def awkward_table(n=60, shift=0):
    """A frame with a column of each kind, and of each spelling that a release has read in a way of its own."""
    import pandas as pd

    row = np.arange(n) + shift
    size = normal(n, seed=shift).double().numpy()
    return pd.DataFrame(
        {
            "size": np.where(row % 11 == 0, np.nan, size),
            "skewed": np.exp(2 * size),
            "coded gap": np.where(row % 6 == 0, -999.0, size[::-1]),
            "price": [f"${1000 + 37 * (r % 17):,}" for r in row],
            "weight": [f"{r % 7} kg" for r in row],
            "mixed units": [f"{r % 3 + 1} {'kg' if r % 2 else 'g'}" for r in row],
            "clock": [f"{r % 24:02}:{7 * r % 60:02}" for r in row],
            "lap": [f"{30 + r % 29}:{7 * r % 60:02}" for r in row],
            "wait": pd.to_timedelta(row % 9, "h"),
            "genotype": np.array(["AA", "Aa", "aa", "ab ", "NA", "none"])[row % 6],
            "shop": [f"shop {r % 12}" for r in row],
            "declared": pd.Categorical(np.array(["x", "X", "y"])[row % 3]),
            "member": row % 2 == 0,
            "day": [f"2024-{r % 12 + 1:02}-{r % 28 + 1:02}" for r in row],
            "spelled": [f"{r % 28 + 1} Mar {2019 + r % 4}" for r in row],
            "quarter": [f"{2020 + r % 3}Q{r % 4 + 1}" for r in row],
            "at": pd.date_range("2023-03-20", periods=n, freq="7h", tz="Europe/Berlin"),
            "id": [f"id{7919 * r}" for r in row],
            "note": [f"order {r} was {'fine' if r % 3 else 'late'} again" for r in row],
            "constant": 7.0,
        }
    )


def estimators(release):
    """For each name, an estimator that is not fitted, its rows, its targets, new rows, and the other arguments."""
    from gpytorch_degp.sklearn import DEGPClassifier, DEGPRegressor

    quick = {"num_members": 2, "hidden_features": (4,), "epochs": 2, "kl_weight": 0.1, "random_state": 0}
    x, y = (part.double().numpy() for part in smooth(60))
    new, table = new_rows(torch.from_numpy(x)).numpy(), awkward_table()
    later = awkward_table(6, shift=70).assign(shop=["shop 1", "SHOP 2", "new shop", None, "shop 3", "shop 3"])
    if release >= 4:  # It refuses these as ambiguous.
        table, later = (frame.drop(columns=["lap", "mixed units"]) for frame in (table, later))
    labels = np.array(["yes", "YES ", "no"])[np.arange(60) % 3]
    result = {
        name: (DEGPRegressor(distribution=name, **quick), x, data[1].double().numpy(), new, {})
        for name, data in FAMILIES.items()
    }
    return result | {
        "awkward regressor": (DEGPRegressor(**quick), table, y + np.arange(60) % 12, later, {}),
        "awkward classifier": (DEGPClassifier(**quick), table, labels, later, {}),
        "two targets": (DEGPRegressor(**quick), x, np.column_stack([y, np.exp(y)]), new, {}),
        "guessed limit": (DEGPRegressor(**quick), x, np.minimum(y, 0.4), new, {}),
        "censored": (DEGPRegressor(**quick), x, np.exp(y), new, {"censored": np.arange(60) % 4 == 0}),
        "times": (DEGPRegressor(**quick), x, y + np.arange(60) / 20, new, {"times": np.arange(60)}),
        "remainder": (DEGPRegressor(remainder=True, **quick), x, y, new, {}),
        "without rows": (DEGPRegressor(keep_rows=False, **quick), x, y, new, {}),
        "without a prior": (DEGPRegressor(**quick | {"kl_weight": 0.0}), x, y, new, {}),
    }


def estimates(estimator, x):
    parts = {"familiarity": estimator.familiarity(x)}
    if hasattr(estimator, "predict_proba"):
        parts |= {"probs": estimator.predict_proba(x), "mutual_information": estimator.mutual_information(x)}
    else:
        parts |= {"mean": estimator.predict(x), "deviations": np.stack(estimator.predict_std(x))}
        parts["interval"] = estimator.predict_interval(x, 0.8)
    return {name: torch.as_tensor(np.array(values)) for name, values in parts.items()}


SURROGATES = {"plain": 1, "two outcomes": 1, "known noise": 1, "members alone": 2, "members count": 2}
"""Each kind of BoTorch model, and the first release that had it."""


def surrogate(name):
    from gpytorch_degp.botorch import DEGPModel

    x = normal(*(150, 4) if name == "members count" else (14, 2)).double().sigmoid()
    y = 50 + 10 * (3 * x).sin()[:, : 2 if name == "two outcomes" else 1]
    if name == "members count":
        y = (x.mean(1, keepdim=True) > 0.5).double()
    options = {"remainder": False} if name == "members alone" else {}
    noise = torch.full_like(y, 0.04) if name == "known noise" else None
    return DEGPModel(x, y, noise, ensemble=lambda d: degp.MLPEnsemble(d, (8, 8), 1, num_members=3), **options)


def posterior(name, model):
    inputs = 4 if name == "members count" else 2
    with torch.no_grad():
        q = model.posterior(normal(5, inputs, seed=1).double().sigmoid(), observation_noise=True)
        return {"mean": q.mean, "variance": q.variance}


AGENTS = {"plain": 1, "remainder": 2, "inducing": 3}
"""Each kind of bandit agent, and the first release that had it."""


def agent_model(name):
    return ready_made(members(2), inducing_points=4) if name == "inducing" else None


def played(name):
    options = {"hidden_features": (4,), "num_members": 3} if name != "inducing" else {"model": agent_model(name)}
    options |= {"remainder": True} if name == "remainder" else {}
    agent = degp.bandits.ThompsonSampling(2, 2, seed=0, refit_every=10, refit_steps=4, **options)
    for context in normal(24, 2).numpy():
        action = agent.select(context)
        agent.update(context, action, math.sin(context[action]))
    return agent


def rewards(agent):
    mean, deviation = agent.expected_rewards(normal(4, 2, seed=1).numpy())
    return {"mean": torch.as_tensor(mean), "deviation": torch.as_tensor(deviation)}
