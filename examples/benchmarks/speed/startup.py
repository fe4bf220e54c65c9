"""What a new process pays: the imports, and the first fit and prediction."""

import json
import subprocess
import sys
from pathlib import Path

from .timing import Bench

_ROOT = Path(__file__).resolve().parents[3]
_DATA = "import torch; torch.set_num_threads(1); x = torch.rand(64, 2); y = x.sum(-1).sin()\n"
_OURS = """import gpytorch, gpytorch_degp as degp
model = degp.DeepEnsembleGP(degp.FourierEnsemble(x), gpytorch.kernels.RBFKernel(), inducing_points=16)
likelihood = gpytorch.likelihoods.GaussianLikelihood()
degp.fit(model, likelihood, (x, y), epochs=2, progress=False)
degp.predict(model, likelihood, x).interval()
"""
_THEIRS = """import gpytorch
from examples.benchmarks.speed.svgp import SVGP
model = SVGP(x[:16]).fit((x, y), epochs=2, batch_size=64)
model.predict(x)
"""
_REPORT = "\nimport psutil, time; print([time.process_time(), psutil.Process().memory_info().rss])"
_SMALL = {
    "`import gpytorch_degp`": ("`import gpytorch`", "import gpytorch_degp", "import gpytorch"),
    "Import, `fit` and `predict`": ("The same with SVGP", _DATA + _OURS, _DATA + _THEIRS),
}
_LARGE = {
    "`import gpytorch_degp.sklearn`": (
        "GPyTorch and scikit-learn",
        "import gpytorch_degp.sklearn",
        "import gpytorch, sklearn.linear_model",
    ),
    "`import gpytorch_degp.botorch`": ("`import botorch`", "import gpytorch_degp.botorch", "import botorch"),
}


def _cost(program: str) -> list[float]:
    command = [sys.executable, "-c", program + _REPORT]
    return json.loads(subprocess.run(command, cwd=_ROOT, capture_output=True, check=True).stdout.splitlines()[-1])


def measure(bench: Bench) -> None:
    for call, (peer, *programs) in bench.size(_SMALL, _LARGE).items():
        if bench.wants(call):
            seconds, memory = zip(*map(_cost, programs), strict=True)
            names = {"call": call, "input": "a new process", "peer": peer}
            bench.rows.append(names | {"seconds": seconds, "first": seconds[0], "bytes": memory})
