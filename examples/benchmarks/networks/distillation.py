"""`distill` beside its teacher, one network with a temperature, a plain ensemble and a student of that ensemble.

All have the same network, rows, validation rows and schedule. Nearest neighbours read the one network's features.
"""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gpytorch_degp as degp
from gpytorch_degp import metrics
from gpytorch_degp.recipes.student import like_a_member

from ..common import benchmark_parser, markdown_table, start, summarize, timed
from . import distillation_tasks as tasks

_MEMBERS, _NEIGHBORS, _TIMED_ROWS = 5, 5, 256
_SCORES = ("NLL", "Corrupted NLL", "AUROC, held out", "AUROC, other", "Rejected", "Blank rejected", "Seconds")


class OneNetwork(degp.Method):
    def __init__(self, ensemble: degp.BaseEnsemble) -> None:
        super().__init__()
        self.ensemble = like_a_member(ensemble)

    def marginals(self, x: Tensor) -> degp.Marginals:
        return degp.Marginals(self.ensemble(x))


def train_all(problem: tasks.Problem, seed: int, steps: int) -> dict[str, tuple[Any, float]]:
    """Each method's model and likelihood, with the seconds that it took."""
    options: Any = dict(validation=problem.validation, progress=False, seed=seed)
    teacher = degp.from_networks(problem.factory, problem.train, num_members=_MEMBERS, verbose=False)
    teacher[0].fit_defaults["epochs"] = math.ceil(steps * teacher[0].plan.batch_size / len(problem.train[1]))
    plain = degp.baselines.DeepEnsemble(copy.deepcopy(teacher[0].ensemble)), copy.deepcopy(teacher[1])
    plain[0].fit_defaults = {name: value for name, value in teacher[0].fit_defaults.items() if name != "kl_weight"}
    seconds, plain_seconds = (timed(partial(degp.fit, *pair, problem.train, **options))[1] for pair in (teacher, plain))
    one = OneNetwork(plain[0].ensemble).eval(), copy.deepcopy(plain[1])
    degp.calibrate(*one, *problem.validation, seen=False)
    options |= {"epochs": 1} if steps == 1 else {}
    return {
        "One network": (one, plain_seconds / _MEMBERS),
        "Plain ensemble": (plain, plain_seconds),
        "Its student": timed(partial(degp.distill, *plain, problem.train, **options)),
        "DE-GP": (teacher, seconds),
        "DE-GP's student": timed(partial(degp.distill, *teacher, problem.train, **options)),
    }


@torch.no_grad()
def neighbor_distance(one: OneNetwork, training: Tensor) -> Callable[[Tensor], Tensor]:
    """To the fifth nearest training row, between the network's features of unit length."""

    def features(x: Tensor) -> Tensor:
        found: list[Tensor] = []
        with one.ensemble.feature_layer.register_forward_pre_hook(lambda _, inputs: found.append(inputs[0])):
            one.ensemble(x)
        return F.normalize(found[0].detach())

    known = features(training)
    return lambda x: torch.cdist(features(x), known).topk(_NEIGHBORS, largest=False).values[:, -1]


def score(pair: Any, problem: tasks.Problem) -> dict[str, float]:
    predict, (x, y) = partial(degp.predict, *pair, num_samples=128), problem.test
    corrupted = [metrics.nll(predict(inputs), y) for inputs in problem.corrupted]
    scores = {"NLL": metrics.nll(predict(x), y), "Corrupted NLL": sum(corrupted) / len(corrupted)}
    if isinstance(pair[0], OneNetwork):
        novelty = neighbor_distance(pair[0], problem.train[0])
        threshold = novelty(problem.validation[0]).quantile(0.95)
    else:
        novelty, threshold = lambda rows: -predict(rows).familiarity, torch.tensor(-0.05)
    usual = novelty(x)
    scores |= {f"AUROC, {name}": metrics.auroc(usual, novelty(rows)) for name, rows in problem.unfamiliar.items()}
    scores["Rejected"] = (usual > threshold).double().mean().item()
    return scores | ({} if problem.blank is None else {"Blank rejected": float(novelty(problem.blank) > threshold)})


def programs_for(trained: dict[str, Any], problem: tasks.Problem) -> dict[str, torch.export.ExportedProgram]:
    x, student = problem.train[0][:_TIMED_ROWS].clone(), trained["DE-GP's student"][0]
    network: nn.Module = trained["One network"][0][0].ensemble.members[0].requires_grad_(False)
    outputs = ["mean", "variance"] if problem.train[1].is_floating_point() else ["probs", "mutual_information"]
    return {
        "One network": torch.export.export(network, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)),
        "Student": degp.export(*student, x),
        "Student with familiarity": degp.export(*student, x, outputs=[*outputs, "familiarity"]),
    }


@torch.no_grad()
def serving_costs(programs: dict[str, Any], x: Tensor, repeats: int) -> dict[str, list[float]]:
    """Each program's least milliseconds in PyTorch and in ONNX Runtime, taken in turns, and its ONNX file's kB."""
    settings, runs, costs = onnxruntime.SessionOptions(), {}, {}
    settings.intra_op_num_threads = 1
    for name, program in programs.items():
        content = torch.onnx.export(program, verbose=False).model_proto.SerializeToString()
        session = onnxruntime.InferenceSession(content, settings)
        runs[name, 0] = partial(program.module(), x)
        runs[name, 1] = partial(session.run, None, {session.get_inputs()[0].name: x.numpy()})
        costs[name] = [math.inf, math.inf, len(content) / 1000]
    for _ in range(repeats):
        for (name, runtime), run in runs.items():
            costs[name][runtime] = min(costs[name][runtime], *(1000 * timed(run)[1] for _ in range(5)))
    return costs


def main(command: Sequence[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, "distillation", seeds=3, smoke=True)
    parser.add_argument("--data-dir", type=Path, nargs="+", default=[], help="the folders that hold the data")
    parser.add_argument("--tasks", nargs="+", choices=tasks.TASKS, default=tasks.TASKS)
    parser.add_argument("--steps", type=int, default=600, help="of each ensemble's training")
    parser.add_argument("--tune", action="store_true", help="score on rows that are not the test rows")
    parser.add_argument("--no-export", action="store_true", help="leave out the times and sizes of the exports")
    arguments = parser.parse_args(command)
    results, steps = start(arguments), 1 if arguments.smoke else arguments.steps

    def measure(task: str, seed: int) -> dict[str, Any]:
        problem = tasks.load(task, arguments.data_dir, seed, arguments.tune)
        trained = train_all(problem, seed, steps)
        scores = {name: score(pair, problem) | {"Seconds": seconds} for name, (pair, seconds) in trained.items()}
        programs = programs_for(trained, problem) if seed == 0 and not arguments.no_export else {}
        costs = serving_costs(programs, problem.train[0][:_TIMED_ROWS], 1 if arguments.smoke else 20)
        return {"scores": scores, "costs": costs}

    quality, cost = [], []
    for task in arguments.tasks:
        key = {"task": task, "steps": steps, "tune": arguments.tune}
        runs = [results.get(key | {"seed": seed}, partial(measure, task, seed)) for seed in range(arguments.seeds)]
        for method in runs[0]["scores"]:
            own = [run["scores"][method] for run in runs]
            cells = [summarize([s[name] for s in own if name in s], ".3f") for name in _SCORES]
            quality.append([task, method, *cells[:2], *(cell.partition(" ±")[0] for cell in cells[2:])])
        cost += [[task, name, *(f"{v:.2f}" for v in values)] for name, values in runs[0]["costs"].items()]
    print(markdown_table(["Task", "Method", *_SCORES], quality), end="\n\n")
    print(markdown_table(["Task", "Program", "PyTorch, ms", "ONNX Runtime, ms", "ONNX file, kB"], cost))


if __name__ == "__main__":
    main()
