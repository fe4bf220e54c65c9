"""The BoTorch surrogate beside `SingleTaskGP`, and the bandit beside one with a plain ensemble."""

from functools import partial
from typing import Any

import torch
from botorch.acquisition.logei import qLogExpectedImprovement
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.sampling.pathwise import draw_matheron_paths
from torch import nn

import gpytorch_degp as degp
from gpytorch_degp.bandits import ThompsonSampling
from gpytorch_degp.baselines import DeepEnsemble
from gpytorch_degp.botorch import DEGPModel, fit_degp_model

from ..decisions.bayesian_optimization import fit_exact_gp
from .problems import count_of, regression, rmse, smooth
from .timing import Bench

_EXACT = "`SingleTaskGP`"


def _fit_surrogates(bench: Bench, rows: int, columns: int) -> tuple[DEGPModel, SingleTaskGP]:
    (X, y), test_X = (part.double() for part in regression(rows, columns, 0.01)), torch.rand(1000, columns).double()
    bounds, Y = torch.stack([X.new_zeros(columns), X.new_ones(columns)]), y.unsqueeze(-1)
    return bench.build(
        *("`fit_degp_model`", f"{count_of(rows)} of {columns}", _EXACT),
        lambda: fit_degp_model(DEGPModel(X, Y, bounds=bounds), steps=bench.epochs()),
        partial(fit_exact_gp, X, Y, bounds, None),
        lambda model: rmse(model.posterior(test_X).mean, test_X),
    )


def measure_surrogate(bench: Bench) -> None:
    _fit_surrogates(Bench(False, bench.device), 8, 1)  # For the imports of both.
    for size in bench.size([(20, 2), (30, 3), (40, 5)], [(500, 6)]):
        models = _fit_surrogates(bench, *size)
    X, Y = models[0].train_X, models[0].train_Y
    points, new = (torch.rand(count, X.shape[1]).to(X) for count in bench.size((10, 2), (2000, 100)))

    def compare(call: str, given: str, job: Any) -> None:
        jobs = (torch.no_grad()(partial(job, model)) for model in models)
        bench.compare(call, f"{given}, given {len(X):,}", _EXACT, *jobs)

    @torch.enable_grad()
    def gradient(model: Any) -> None:
        acquisitions[model](batches).sum().backward(inputs=batches)

    def load(model: Any) -> None:
        transform = Normalize(X.shape[1], bounds=models[0].bounds)
        fresh = type(model)(X, Y, input_transform=transform)
        fresh.load_state_dict(model.state_dict())
        fresh.posterior(new).variance  # noqa: B018

    given, batches = count_of(len(points), "point"), torch.rand(10, 4, X.shape[1]).to(X).requires_grad_()
    acquisitions = {model: qLogExpectedImprovement(model, Y.max()) for model in models}
    compare("`posterior`", given, lambda model: model.posterior(points.unsqueeze(-2)).variance)
    compare("`rsample`", given, lambda model: model.posterior(points).rsample(torch.Size([16])))
    compare("`draw_matheron_paths`", given, lambda model: draw_matheron_paths(model, torch.Size([16]))(points))
    compare("A gradient of `qLogEI`", "10 batches of 4", gradient)
    condition = lambda model: model.condition_on_observations(new, smooth(new)[:, None]).posterior(new).variance  # noqa: E731
    compare("`condition_on_observations`", count_of(len(new)), condition)
    compare("Load a state dict, and predict", count_of(len(new), "point"), load)


def measure_bandit(bench: Bench) -> None:
    rounds, features, actions = bench.size((100, 4, 3), (20_000, 50, 10))
    x, rewards = regression(rounds, features)

    def plain() -> DeepEnsemble:
        return DeepEnsemble(degp.MLPEnsemble(features, (64, 64), actions, num_members=10, activation=nn.SiLU))

    agents = [ThompsonSampling(features, actions, model=model, refit_every=None) for model in (None, plain())]
    for agent in agents:
        agent.update(x, torch.arange(rounds) % actions, rewards)
        agent.refit(1)

    def compare(call: str, given: str, job: Any) -> None:
        bench.compare(call, given, "With a plain ensemble", *(partial(job, agent) for agent in agents))

    def reload(agent: ThompsonSampling) -> None:
        agent.save("agent.pt")
        ThompsonSampling.load("agent.pt", model=None if agent is agents[0] else plain())

    contexts = x[: bench.size(1, 10_000)]
    compare("`refit`", count_of(rounds, "round"), lambda agent: agent.refit(bench.epochs()))
    compare("`select`", count_of(len(contexts), "context"), lambda agent: agent.select(contexts))
    compare("`save` and `load`", count_of(rounds, "round"), reload)
