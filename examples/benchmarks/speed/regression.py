"""Time this checkout's training step against another checkout's, taking turns in one process.

git worktree add ../other COMMIT
python -m examples.benchmarks.speed.regression ../other
"""

import importlib.util
import statistics
import sys
from pathlib import Path

import gpytorch
import torch

import gpytorch_degp
from examples.benchmarks.common import benchmark_parser, start, timed

BATCH, STEPS, EPOCHS = 64, 32, 5
WORKS = {"1 target": 1, "4 targets": 4, "10 classes": 10}


def package_at(checkout: Path):
    """The package of another checkout, under another name. Its imports are all relative."""
    spec = importlib.util.spec_from_file_location("other_degp", checkout / "gpytorch_degp" / "__init__.py")
    sys.modules[spec.name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package


def training(degp, work: str):
    """A run of `fit` on small members, where the package's own overhead shows most."""
    torch.manual_seed(0)
    outputs, x = WORKS[work], torch.randn(BATCH * STEPS, 8)
    if "classes" in work:
        y, likelihood = torch.arange(len(x)) % outputs, degp.TemperedSoftmaxLikelihood(outputs)
    elif outputs > 1:
        y, likelihood = x[:, :outputs], gpytorch.likelihoods.MultitaskGaussianLikelihood(outputs)
    else:
        y, likelihood = x[:, 0], gpytorch.likelihoods.GaussianLikelihood()
    members, sampler = degp.MLPEnsemble(8, (64, 64), outputs, num_members=10), degp.UniformSampler(-3, 3, num_points=32)
    model = degp.DeepEnsembleGP(members, degp.NNGPKernel(2), measurement_sampler=sampler)
    return lambda: degp.fit(model, likelihood, (x, y), epochs=EPOCHS, batch_size=BATCH, kl_weight=0.1, progress=False)


def main(argv=None) -> None:
    parser = benchmark_parser(__doc__, "regression", smoke=True)
    parser.add_argument("checkout", type=Path, help="the root of the checkout to compare with")
    arguments = parser.parse_args(argv)
    results, other = start(arguments), package_at(arguments.checkout)

    def measure(work: str) -> dict[str, float]:
        runs = [training(package, work) for package in (gpytorch_degp, other)]
        turns = [[timed(run)[1] for run in runs] for _ in range(1 if arguments.smoke else 15)]
        return {"ratio": statistics.median(own / max(theirs, 1e-9) for own, theirs in turns)}

    for work in WORKS:
        key = {"work": work, "checkout": str(arguments.checkout), "smoke": arguments.smoke}
        print(f"{work}: {results.get(key, lambda work=work: measure(work))['ratio']:.2f} times the other's time")


if __name__ == "__main__":
    main()
