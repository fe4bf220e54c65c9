"""Thompson sampling on Mushroom, Covertype and the wheel with DE-GP and its baselines (Section 5.4 of the paper).

    python -m examples.benchmarks.decisions.bandits --data-dir DATA/bandits

All neural agents are `ThompsonSampling` with the same networks and training, and differ in its model. Each method
first chooses its main setting and then its learning rate, the same for all tasks, from runs of half the length on
two seeds that are not reported.
"""

from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch import nn

from gpytorch_degp import DeepEnsembleGP, MLPEnsemble, NNGPKernel
from gpytorch_degp.bandits import ThompsonSampling
from gpytorch_degp.baselines import AnchoredEnsemble, DeepEnsemble, MCDropout, WeightPrior

from ..common import benchmark_parser, markdown_table, start, summarize, timed
from .bandit_tasks import TASKS, Task, play
from .plots import plot_curves

REFIT_EVERY = 50
TUNING_SEEDS = (1000, 1001)

# Each method's main setting, and the five values that it gets to choose from.
CANDIDATES = {
    "DE-GP": [{"kl_weight": value} for value in (0.1, 0.3, 1.0, 3.0, 10.0)],
    "DE-GP, defaults": [{}],
    "DE-GP with the remainder": [{"remainder": True}],
    "Plain ensemble": [{}],
    "Regularised ensemble": [{"kl_weight": value} for value in (0.01, 0.03, 0.1, 0.3, 1.0)],
    "Anchored ensemble": [{"kl_weight": value} for value in (0.0001, 0.001, 0.01, 0.1, 1.0)],
    "MC dropout": [{"rate": value} for value in (0.05, 0.2, 0.35, 0.5, 0.7)],
    "Linear Thompson sampling": [{"precision": value} for value in (0.25, 2.5, 7.5, 25.0, 75.0)],
    "Uniform": [{}],
}
ABLATIONS = {
    "DE-GP with inducing points": [{"inducing_points": 50}],
    "α = 0": [{"kl_weight": 0.0}],
    "Plain ensemble, lower rate": [{"lr": 0.001}],
}
"""Run only when named with --methods."""
NO_RATE_TO_CHOOSE = ("DE-GP, defaults", "Linear Thompson sampling", "Uniform")
OTHER_RATES = (0.0003, 0.001, 0.003, 0.03)
"""The learning rates to try beside the agent's default, which is about 0.01."""


class Uniform:
    def __init__(self, num_actions: int, seed: int) -> None:
        self.num_actions, self.random = num_actions, np.random.default_rng([seed, 1])

    def select(self, contexts: np.ndarray) -> np.ndarray:
        return self.random.integers(self.num_actions, size=len(contexts))

    def update(self, contexts: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> None:
        """It learns nothing."""


class LinearThompsonSampling:
    """Bayesian linear regression for each action: σ² ~ InvGamma(1, 1) and weights ~ N(0, σ²/precision)."""

    def __init__(self, num_features: int, num_actions: int, seed: int, precision: float) -> None:
        self.random = np.random.default_rng([seed, 1])
        self.gram = np.tile(precision * np.eye(num_features + 1), (num_actions, 1, 1))
        self.moment = np.zeros((num_actions, num_features + 1))
        self.squares, self.counts = np.zeros(num_actions), np.zeros(num_actions)

    def select(self, contexts: np.ndarray) -> np.ndarray:
        x = np.column_stack([contexts, np.ones(len(contexts))])
        solved = np.linalg.solve(self.gram, x.T)
        mean, leverage = np.einsum("adn,ad->na", solved, self.moment), np.einsum("adn,nd->na", solved, x)
        explained = (self.moment * np.linalg.solve(self.gram, self.moment[..., None])[..., 0]).sum(-1)
        noise = (1 + (self.squares - explained) / 2) / self.random.gamma(1 + self.counts / 2, size=mean.shape)
        return self.random.normal(mean, np.sqrt(noise * leverage)).argmax(-1)

    def update(self, contexts: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> None:
        for context, action, reward in zip(contexts, actions, rewards, strict=True):
            x = np.append(context, 1.0)
            self.gram[action] += np.outer(x, x)
            self.moment[action] += reward * x
            self.squares[action] += reward**2
            self.counts[action] += 1


def make_agent(method: str, task: Task, seed: int, options: dict, *, width: int, steps: int, batch_size: int):
    d, actions, options = task.contexts.shape[1], task.rewards.shape[1], dict(options)
    if method == "Uniform":
        return Uniform(actions, seed)
    if method == "Linear Thompson sampling":
        return LinearThompsonSampling(d, actions, seed, **options)
    torch.manual_seed(seed)
    members = MLPEnsemble(d, (width, width), actions, num_members=10, activation=nn.SiLU)
    model = None  # The agent's default is DE-GP, with members like these.
    if method == "DE-GP with inducing points":
        kernel = NNGPKernel(2, weight_variance=1.5, bias_variance=0.05)
        model = DeepEnsembleGP(members, kernel, inducing_points=options.pop("inducing_points"))
    elif method.startswith("Plain ensemble"):
        model = DeepEnsemble(members)
    elif method == "Regularised ensemble":
        model = DeepEnsemble(members, prior=WeightPrior())
    elif method == "Anchored ensemble":
        model = AnchoredEnsemble(members)
    elif method == "MC dropout":
        rate = options.pop("rate")
        hidden = [part for size in (d, width) for part in (nn.Linear(size, width), nn.SiLU(), nn.Dropout(rate))]
        model = MCDropout(nn.Sequential(*hidden, nn.Linear(width, actions)))
    training = {"refit_every": REFIT_EVERY, "refit_steps": steps, "batch_size": batch_size}
    return ThompsonSampling(d, actions, seed=seed, model=model, hidden_features=(width, width), **training, **options)


def main(argv: list[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, "bandits", data=True, methods=CANDIDATES | ABLATIONS, seeds=20)
    parser.set_defaults(methods=list(CANDIDATES))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), help="report only these")
    parser.add_argument("--untuned", action="store_true", help="give each method its middle setting and default rate")
    parser.add_argument("--rounds", type=int, default=2000)
    parser.add_argument("--width", type=int, default=64, help="the paper has 256")
    parser.add_argument("--steps", type=int, default=32, help="in a refit; the paper has 100 epochs")
    parser.add_argument("--batch-size", type=int, default=128, help="the paper has 512")
    args = parser.parse_args(argv)
    results = start(args)
    size = {"width": args.width, "steps": args.steps, "batch_size": args.batch_size}

    def run(name: str, method: str, options: dict, seed: int, rounds: int) -> dict:
        def measure() -> dict:
            task = TASKS[name](args.data_dir, rounds, seed)
            # No agent learns between refits, so a block of contexts at once is the same as one by one.
            actions, seconds = timed(lambda: play(make_agent(method, task, seed, options, **size), task, REFIT_EVERY))
            rewards, regret = task.earned(actions), task.regret(actions).sum()
            print(f"{name}, {method} {options}, seed {seed}: reward {rewards.sum():.0f}, regret {regret:.0f}")
            return {
                "rewards": rewards.tolist(),
                "total": rewards.sum(),
                "oracle": task.earned(task.expected.argmax(-1)).sum(),
                "relative_regret": regret / (task.expected.max(-1) - task.expected.mean(-1)).sum(),
                "seconds": seconds,
            }

        key = {"task": name, "method": method, "seed": seed, "rounds": rounds, **size, "options": options}
        return results.get(key, measure)

    def tuning_regret(method: str, options: dict) -> float:
        records = (run(name, method, options, seed, args.rounds // 2) for name in TASKS for seed in TUNING_SEEDS)
        return np.mean([record["relative_regret"] for record in records])

    def choose(method: str) -> dict:
        candidates = (CANDIDATES | ABLATIONS)[method]
        if args.untuned:
            return candidates[len(candidates) // 2]
        regret = partial(tuning_regret, method)
        best = min(candidates, key=regret)
        rates = () if method in NO_RATE_TO_CHOOSE else OTHER_RATES
        return min([best, *({**best, "lr": rate} for rate in rates)], key=regret)

    chosen = {method: choose(method) for method in args.methods}
    runs = {name: {method: [] for method in args.methods} for name in args.tasks}
    for seed, name, method in product(range(args.seeds), args.tasks, args.methods):
        runs[name][method].append(run(name, method, chosen[method], seed, args.rounds))
    report(runs, chosen, args.out)


def report(runs: dict[str, dict[str, list[dict]]], chosen: dict[str, dict], out: Path) -> None:
    """Each method's cumulative reward, and DE-GP's lead over it on the same seeds."""
    header, oracle = ["Method", "Setting"], ["Oracle", ""]
    rows = {m: [m, ", ".join(f"{name}={value:g}" for name, value in options.items())] for m, options in chosen.items()}
    for name, methods in runs.items():
        header += [name.capitalize(), "DE-GP's lead"]
        for method, records in methods.items():
            pairs = () if method == "DE-GP" else zip(methods.get("DE-GP", ()), records, strict=False)
            lead = summarize((ours["total"] - theirs["total"] for ours, theirs in pairs), ".0f")
            rows[method] += [summarize((r["total"] for r in records), ".0f"), lead]
        oracle += [summarize((r["oracle"] for r in records), ".0f"), "–"]
    for method, row in rows.items():
        row.append(f"{np.mean([r['seconds'] for methods in runs.values() for r in methods[method]]):.0f}")
    print(markdown_table([*header, "Seconds a run"], [*rows.values(), [*oracle, "–"]]))
    curves = {
        name.capitalize(): {m: np.cumsum([r["rewards"] for r in rs], 1) for m, rs in methods.items() if m != "Uniform"}
        for name, methods in runs.items()
    }
    plot_curves(curves, "Round", "Cumulative reward", out / "bandits.png")


if __name__ == "__main__":
    main()
