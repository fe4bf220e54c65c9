"""Small models, data and checks that many tests use."""

import re
import socket
import subprocess
import sys
from pathlib import Path

import torch

import gpytorch_degp as degp

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def small_model(outputs=1, *, features=2, members=4, width=8, kernel=None, extra=4, **options):
    sampler = degp.UniformSampler(-2.0, 2.0, num_points=extra) if extra else None
    ensemble = degp.MLPEnsemble(features, (width,), outputs, num_members=members)
    return degp.DeepEnsembleGP(ensemble, kernel or degp.NNGPKernel(2), measurement_sampler=sampler, **options)


def regression_data(n=40, features=2, noise=0.1, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(n, features, generator=generator)
    return x, x[:, 0].sin() + noise * torch.randn(n, generator=generator)


def assert_same_state(first, second):
    first, second = first.state_dict(), second.state_dict()
    assert first.keys() == second.keys()
    for name in first:
        assert torch.equal(first[name], second[name]), name


def results_of_two_processes(worker, folder):
    """Run the module ``worker`` under torchrun, and load what each rank saved in ``folder``."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    subprocess.run([sys.executable, "-m", *launcher, "-m", worker, folder], cwd=ROOT, check=True, timeout=400)
    return [torch.load(folder / f"results-{rank}.pt") for rank in range(2)]


def python_blocks(page):
    """The code of a Markdown page's `python` blocks, in order. Blocks marked `py` are fragments."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)
