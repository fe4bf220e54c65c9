"""A step of `from_networks`' model over a plain ensemble's Python loop, eagerly and from a CUDA graph.

python -m examples.benchmarks.speed.capture
python -m examples.benchmarks.speed.capture --device cuda

Every contender has a fused optimiser, and images in the channels-last layout. The captured ones need a GPU.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import gpytorch
import torch
from torch import Tensor, nn

import gpytorch_degp as degp

from ..common import benchmark_parser, markdown_table, start
from .cost import _clock, _seconds
from .steps import WORKS, Step, Work, descend, looped_step

CASES = {
    "wide": replace(WORKS["wide-extra"], tuned=True),
    "lenet": replace(WORKS["lenet"], tuned=True),
    "resnet": replace(WORKS["heads"], title="10 ResNet-20s, batch 128", tuned=True),
}
_WARM_UP = 4
"""A captured step replays from its fourth call at the latest."""


def _degp(work: Work, x: Tensor, y: Tensor, kl_weight: float = 0.1) -> tuple[nn.Module, Callable[..., Tensor]]:
    if work.images:
        data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x.cpu(), y.cpu()), len(x))
        factory = partial(work.network, work.outputs)
        model, likelihood = degp.from_networks(factory, data, num_members=work.members, verbose=False)
    else:
        sampler = degp.UniformSampler(-3.0, 3.0, num_points=work.extra_points)
        model = degp.DeepEnsembleGP(work.ensemble(work.members), work.prior(), measurement_sampler=sampler)
        likelihood = gpytorch.likelihoods.GaussianLikelihood()
    elbo = degp.FunctionalELBO(likelihood, model, kl_weight=kl_weight).to(x.device, memory_format=work.layout)
    return elbo, lambda x, y: -elbo(model(x), y)


def _plain(work: Work, x: Tensor, y: Tensor) -> tuple[nn.Module, Callable[..., Tensor]]:
    build = partial(degp.Ensemble, partial(work.network, work.outputs)) if work.images else work.ensemble
    ensemble = build(work.members).to(x.device, memory_format=work.layout)
    return ensemble, lambda x, y: work.loss(ensemble(x).flatten(0, 1), y.repeat(work.members))


def _eager(build: Callable, work: Work, x: Tensor, y: Tensor) -> Step:
    module, loss = build(work, x, y)
    return descend(work, module.parameters(), partial(loss, x, y))


def _captured(build: Callable, work: Work, x: Tensor, y: Tensor) -> Step:
    (module, loss), (name, options) = build(work, x, y), work.optimizer()
    optimizer = getattr(torch.optim, name)([p for p in module.parameters() if p.requires_grad], **options)
    step = degp.CapturedStep(loss, module, optimizer)
    for _ in range(_WARM_UP):
        step(x, y)
    if not step.replays:
        raise RuntimeError("The step was not captured, so its time would mislead. See the warning above.")
    return partial(step, x, y)


CONTENDERS = {
    "Loop": looped_step,
    "DE-GP": partial(_eager, _degp),
    "Floor": partial(_eager, partial(_degp, kl_weight=0)),
}
ON_A_GPU = {"DE-GP, captured": partial(_captured, _degp), "Plain ensemble, captured": partial(_captured, _plain)}


def time_steps(work: Work, device: torch.device, seconds: float) -> dict[str, float]:
    """Each contender's median seconds a step. They take turns, so that a busy spell slows them all alike."""
    torch.manual_seed(0)
    clock, (x, y), on_gpu = _clock(device), work.batch(device), device.type == "cuda"
    steps = {name: build(work, x, y) for name, build in (CONTENDERS | ON_A_GPU if on_gpu else CONTENDERS).items()}
    for step in steps.values():
        step()
    estimate = _seconds(steps["Loop"], clock)
    repeats = 32 if on_gpu else math.ceil(min(0.1, seconds) / estimate)  # A captured step is checked once in 32.
    turns = range(max(3, round(seconds / (repeats * estimate))))
    times = [[_seconds(step, clock, repeats) for step in steps.values()] for _ in turns]
    return dict(zip(steps, map(statistics.median, zip(*times, strict=True)), strict=True))


def main(argv: Sequence[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, "capture", device=True)
    parser.add_argument("--works", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--members", type=int, default=10, help="M")
    parser.add_argument("--seconds", type=float, default=3.0, help="to time each loop for, in at least 3 turns")
    arguments = parser.parse_args(argv)
    results, table, others = start(arguments), [], [*CONTENDERS, *ON_A_GPU][1:]
    for name in arguments.works:
        work = replace(CASES[name], members=arguments.members)
        key = dict(work=name, members=work.members, device=str(arguments.device), budget=arguments.seconds)
        times = results.get(key, partial(time_steps, work, arguments.device, arguments.seconds))
        ratios = (f"{times[other] / times['Loop']:.2f}" if other in times else "–" for other in others)
        table.append([work.title.replace("10", str(work.members), 1), f"{1e3 * times['Loop']:,.1f}", *ratios])
    print(markdown_table(["Step ÷ loop", "Loop, ms", *others], table))


if __name__ == "__main__":
    main()
