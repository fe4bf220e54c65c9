"""The strategy with inducing points, beside an SVGP with as many."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import gpytorch_degp as degp

from .problems import count_of, exported, regression, rmse
from .steps import descend
from .svgp import SVGP
from .timing import Bench


def swapped(x: Tensor, count: int) -> SVGP:
    strategy = partial(degp.EnsembleVariationalStrategy, ensemble=degp.FourierEnsemble(x), inducing_points=x[:count])
    return SVGP(x[:count], strategy)


class _Arithmetic(torch.nn.Module):
    """An SVGP's mean and variance as plain products, since GPyTorch's own modules do not export."""

    def __init__(self, points: Tensor) -> None:
        super().__init__()
        self.points, self.weights, self.root = points, torch.randn(len(points)), torch.randn(len(points), len(points))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        squared = x.square().sum(-1, keepdim=True) + self.points.square().sum(-1) - 2 * x @ self.points.T
        distance = squared.clamp_min(0).sqrt()
        cross = (1 + distance + squared / 3) * (-distance).exp()
        return cross @ self.weights, 1 - (cross @ self.root).square().sum(-1)


def _fit(bench: Bench, data: tuple[Tensor, Tensor], count: int) -> SVGP:
    from ..decisions.bayesian_optimization import fit_exact_gp

    (x, y), test_x = data, torch.rand(1000, data[0].shape[1])
    options = bench.size({"epochs": bench.epochs()}, {"epochs": bench.epochs(3), "batch_size": 256})

    def ours() -> SVGP:
        model = swapped(x, count)
        degp.fit(model, model.likelihood, data, progress=False, **options)
        return model

    def error(model: Any) -> float:
        return rmse(model.predict(test_x)[0] if isinstance(model, SVGP) else model.posterior(test_x).mean, test_x)

    if bench.large:
        given, peer, theirs = ", 3 epochs", "SVGP", partial(SVGP(x[:count]).fit, data, **options)
    else:
        given, peer, theirs = "", "`SingleTaskGP`", partial(fit_exact_gp, x.double(), y.double()[:, None], None, None)
    return bench.build("`fit`", count_of(len(x)) + given, peer, ours, theirs, error)[0]


def measure(bench: Bench) -> None:
    (rows, columns), count, batch = bench.size((300, 3), (20_000, 8)), bench.size(32, 128), bench.size(256, 4096)
    x, y = data = regression(rows, columns)
    model, svgp = _fit(bench, data, count), SVGP(x[:count]).fit((x[:64], y[:64]), 1, 64)

    def compare(call: str, given: str, job: Any, peer: str = "SVGP") -> None:
        bench.compare(call, given, peer, partial(job, model), partial(job, svgp))

    pair = swapped(x, count), SVGP(x[:count])
    steps = (descend(each.parameters(), partial(each.loss(rows), x[:batch], y[:batch])) for each in pair)
    bench.compare("A step of a stock loop", f"{count_of(batch)}, {count} points", "SVGP", *steps)

    new = torch.rand(bench.size(1, 100_000), columns)
    compare("`likelihood(model(x))`", count_of(len(new)), lambda each: each.predict(new))
    predict = partial(degp.predict, model, model.likelihood, new)
    bench.compare("`predict`", count_of(len(new)), "SVGP", lambda: predict().variance, partial(svgp.predict, new))

    points = torch.rand(bench.size(100, 2000), columns)
    draws = f"16 draws at {count_of(len(points))}"
    rsample = torch.no_grad()(lambda each: each(points).rsample(torch.Size([16])))
    compare("`rsample`", draws, rsample)
    functions = torch.no_grad()(lambda: model.variational_strategy.sample_functions(16)(points))
    bench.compare("`sample_functions`", draws, "SVGP's `rsample`", functions, partial(rsample, svgp))

    more = regression(bench.size(4, 500), columns)
    condition = torch.no_grad()(lambda each: each.get_fantasy_model(*more)(new[:1]).variance)
    compare("`get_fantasy_model`", count_of(len(more[0])), condition)

    torch.save(model.state_dict(), "ours.pt")
    torch.save(svgp.state_dict(), "theirs.pt")

    def load(each: SVGP) -> None:
        each.load_state_dict(torch.load("ours.pt" if each is model else "theirs.pt"))
        each.predict(new[:1])

    compare("Load a state dict, and predict", count_of(count, "point"), load)

    if bench.large and bench.wants("`export`"):
        jobs = partial(degp.export, model, model.likelihood, x[:8]), partial(exported, _Arithmetic(x[:count]), x[:8])
        programs = bench.build("`export`", count_of(count, "point"), "SVGP's arithmetic", *jobs)
        for part in new[:1], new[:10_000]:
            runs = (torch.no_grad()(partial(program.module(), part)) for program in programs)
            bench.compare("Run the `export`", count_of(len(part)), "SVGP's arithmetic", *runs)
