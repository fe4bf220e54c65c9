import os
from contextlib import ExitStack

import gpytorch
import pytest
import torch
from hypothesis import settings

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _gpytorch_defaults(request):
    """Importing BoTorch changes these for the whole process, which would hide GPyTorch's iterative solvers."""
    with ExitStack() as stack:
        if request.path.parent.name != "botorch":
            stack.enter_context(gpytorch.settings.fast_computations(True, True, True))
            stack.enter_context(gpytorch.settings.max_cholesky_size(800))
            stack.enter_context(gpytorch.settings.cholesky_max_tries(3))
            stack.enter_context(gpytorch.settings.max_eager_kernel_size(512))
        yield


@pytest.fixture
def run_cells(tmp_path, monkeypatch):
    """Runs pieces of code in one namespace and an empty folder, and undoes what they do to global state."""
    import matplotlib.pyplot as plt

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEGP_SMOKE_TEST", "1")

    def run(name, cells):
        assert cells
        namespace = {"__name__": "__main__"}
        for number, cell in enumerate(cells, 1):
            exec(compile(cell, f"{name}, block {number}", "exec"), namespace)

    yield run
    torch.set_default_dtype(torch.float32)
    torch.set_num_threads(1)
    plt.close("all")
