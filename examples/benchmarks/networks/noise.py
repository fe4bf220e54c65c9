"""Regressions from `from_networks`, against a deep ensemble whose members give a mean and a variance.

python -m examples.benchmarks.networks.noise --data-dir DIR

DIR has the folders ``uci`` and ``large``. Every method has the same members, steps, batches and learning rate.
"""

import math
import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Normal

import gpytorch_degp as degp

from ..common import benchmark_parser, markdown_table, start, timed

TABLES = ("uci/concrete", "uci/power", "large/pol", "large/protein", "uci/kin8nm", "uci/energy", "large/elevators")
"""The last three were set aside: no choice in the package was made on them."""
METHODS = {"means": "DE-GP, means", "variances": "DE-GP, variances", "no-prior": "α = 0", "heads": "Variance heads"}
_TEST_ROWS = 2000
Rows = tuple[Tensor, Tensor]


def load(path: Path, rows: int, seed: int, tune: bool) -> tuple[Rows, Rows]:
    """Standardised training and test rows. With ``tune``, other rows take the place of the test rows."""
    with np.load(path) as arrays:
        x, y = torch.tensor(arrays["x"]).float(), torch.tensor(arrays["y"]).float().flatten()
    count = min(len(y) // 5, _TEST_ROWS)
    test, rest = torch.randperm(len(y), generator=torch.Generator().manual_seed(0)).tensor_split([count])
    rest = rest[torch.randperm(len(rest), generator=torch.Generator().manual_seed(seed))]
    test, rest = rest.tensor_split([count]) if tune else (test, rest)
    train = rest[:rows]
    x, y = ((part - part[train].mean(0)) / part[train].std(0).clamp_min(1e-6) for part in (x, y))
    return (x[train], y[train]), (x[test], y[test])


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


def variance_heads(train: Rows, asked: Tensor, num_members: int, settings: degp.FitDefaults) -> tuple[Tensor, Tensor]:
    """The members' means and variances, M×n, after training on all rows as Lakshminarayanan et al. (2017) do."""
    (x, y), size = train, settings["batch_size"]
    members = nn.ModuleList(network(x.shape[1], 2) for _ in range(num_members))
    optimizer = torch.optim.Adam(members.parameters(), settings["lr"], fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, settings["epochs"] * math.ceil(len(y) / size))

    def moments(rows: Tensor) -> tuple[Tensor, Tensor]:
        mean, spread = torch.stack([member(rows) for member in members]).unbind(-1)
        return mean, F.softplus(spread) + 1e-6

    for _ in range(settings["epochs"]):
        for rows in torch.randperm(len(y)).split(size):
            mean, variance = moments(x[rows])
            optimizer.zero_grad()
            F.gaussian_nll_loss(mean, y[rows].expand_as(mean), variance).backward()
            nn.utils.clip_grad_norm_(members.parameters(), 1.0, foreach=True)
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        return moments(asked)


def run(method: str, train: Rows, test: Rows, num_members: int, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    (x, y), factory = test, partial(network, train[0].shape[1], 2 if method == "variances" else 1)
    model, likelihood = degp.from_networks(factory, train, num_members=num_members, task="regression", verbose=False)
    if method == "heads":
        (means, variances), seconds = timed(partial(variance_heads, train, x, num_members, model.fit_defaults))
        mixture = Normal(means, variances.sqrt()).log_prob(y).logsumexp(0) - math.log(num_members)
        normal = Normal(means.mean(0), (variances.mean(0) + means.var(0, correction=0)).sqrt())
        nll = -max(mixture.mean(), normal.log_prob(y).mean()).item()  # Whichever suits the test rows better.
    else:
        options = {"kl_weight": 0.0} if method == "no-prior" else {}
        seconds = timed(partial(degp.fit, model, likelihood, train, seed=seed, progress=False, **options))[1]
        prediction = degp.predict(model, likelihood, x)
        normal, nll = Normal(prediction.mean, prediction.stddev), degp.metrics.nll(prediction, y)
    covered = ((normal.cdf(y) - 0.5).abs() < 0.45).float().mean().item()
    return dict(nll=nll, rmse=(normal.loc - y).square().mean().sqrt().item(), covered=covered, seconds=seconds)


def main(argv: Sequence[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, "varying-noise", data=True, methods=METHODS, seeds=1)
    parser.add_argument("--tables", nargs="+", default=list(TABLES))
    parser.add_argument("--rows", type=int, default=2000, help="the most training rows")
    parser.add_argument("--members", type=int, default=5, help="M")
    parser.add_argument("--tune", action="store_true", help="score further training rows, not test rows")
    arguments = parser.parse_args(argv)
    saved, runs = start(arguments), {}
    settings = {name: getattr(arguments, name) for name in ("rows", "members", "tune")}
    for table in arguments.tables:
        for seed in range(arguments.seeds):
            train, test = load(arguments.data_dir / f"{table}.npz", arguments.rows, seed, arguments.tune)
            for method in arguments.methods:
                key = dict(table=table, seed=seed, method=method, **settings)
                scores = saved.get(key, partial(run, method, train, test, arguments.members, seed))
                runs.setdefault((table, method), []).append(scores)
    for score in ("nll", "rmse", "covered", "seconds"):
        means = {
            table: [statistics.fmean(run[score] for run in runs[table, method]) for method in arguments.methods]
            for table in arguments.tables
        }
        means["mean"] = list(map(statistics.fmean, zip(*means.values(), strict=True)))
        rows = ([Path(table).name, *(f"{value:.3f}" for value in values)] for table, values in means.items())
        print(f"\n{score}\n\n{markdown_table(['Table', *(METHODS[method] for method in arguments.methods)], rows)}")


if __name__ == "__main__":
    main()
