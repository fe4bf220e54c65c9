"""What dense outputs cost in memory, and what calibrating many targets costs in time."""

import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor

import torch
from gpytorch.likelihoods import MultitaskGaussianLikelihood
from torch import nn

import gpytorch_degp as degp
from examples.benchmarks.common import added_memory, benchmark_parser, markdown_table, start, timed, use_one_core
from examples.worked.segmentation import network

NUM_IMAGES, NUM_CLASSES, NUM_STEPS = 8, 21, 3


def segmentation_steps(method: str, num_members: int, size: int) -> dict[str, float]:
    """The resident memory that a few steps add to a process, once a tiny run has loaded the libraries."""
    use_one_core()
    torch.manual_seed(0)
    members = degp.Ensemble(lambda: network(NUM_CLASSES, width=16), num_members)
    model = degp.DeepEnsembleGP(members, degp.LogitKernel(degp.NNGPKernel(depth=2), NUM_CLASSES))
    likelihood, optimizer = degp.TemperedSoftmaxLikelihood(NUM_CLASSES, 1), torch.optim.Adam(members.parameters())

    def steps(size: int) -> None:
        x, y = torch.randn(NUM_IMAGES, 3, size, size), torch.randint(NUM_CLASSES, (NUM_IMAGES, size, size))
        if method == "DE-GP":
            degp.fit(model, likelihood, (x, y), epochs=NUM_STEPS, kl_weight=0.1, progress=False)
            return
        for _ in range(NUM_STEPS):
            optimizer.zero_grad()
            sum(nn.functional.cross_entropy(member(x), y) for member in members.members).backward()
            optimizer.step()

    steps(4)
    (_, seconds), added = added_memory(lambda: timed(lambda: steps(size)))
    return {"MB": added / 1e6, "seconds": seconds / NUM_STEPS}


def in_own_process(*arguments) -> dict[str, float]:
    """Memory that an earlier measurement has freed would hide some of the next one's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(segmentation_steps, *arguments).result()


def calibration_time(num_targets: int, num_rows: int, epochs: int, repeats: int) -> dict[str, float]:
    """The median seconds of a fit with held-out rows, without and with calibration."""
    torch.manual_seed(0)
    x = torch.randn(num_rows, 8)
    y = (x @ torch.randn(8, num_targets) / 3).sin() + torch.linspace(0.1, 0.5, num_targets) * torch.randn(
        num_rows, num_targets
    )
    split = num_rows * 4 // 5

    def seconds(calibrate: bool) -> float:
        model = degp.DeepEnsembleGP(degp.MLPEnsemble(8, (64,), num_targets, num_members=10), degp.NNGPKernel(1))
        likelihood, validation = MultitaskGaussianLikelihood(num_targets), (x[split:], y[split:])
        options = {"epochs": epochs, "kl_weight": 0.1, "calibrate": calibrate, "seed": 0, "progress": False}
        return timed(lambda: degp.fit(model, likelihood, (x[:split], y[:split]), validation=validation, **options))[1]

    without, calibrated = zip(*((seconds(False), seconds(True)) for _ in range(repeats)), strict=True)
    return {"without": statistics.median(without), "with": statistics.median(calibrated)}


def main() -> None:
    arguments = benchmark_parser(__doc__, "targets").parse_args()
    results, rows = start(arguments), []
    for count in (5, 10):
        plain, ours = (
            results.get({"method": name, "members": count}, lambda n=name, c=count: in_own_process(n, c, 128))
            for name in ("plain", "DE-GP")
        )
        sizes = (f"{size:,.0f}" for size in (plain["MB"], ours["MB"], ours["MB"] - plain["MB"]))
        rows.append([count, *sizes, f"{ours['seconds'] / plain['seconds']:.1f}"])
    print(
        markdown_table(["Members", "Plain ensemble, MB", "DE-GP, MB", "Added, MB", "Time over plain"], rows), end="\n\n"
    )
    rows = []
    for count in (2, 16, 64):
        found = results.get({"targets": count}, lambda c=count: calibration_time(c, 1000, epochs=10, repeats=3))
        rows.append(
            [count, f"{found['without']:.2f}", f"{found['with']:.2f}", f"{found['with'] / found['without']:.2f}"]
        )
    print(markdown_table(["Targets", "Without, s", "With, s", "Ratio"], rows))


if __name__ == "__main__":
    main()
