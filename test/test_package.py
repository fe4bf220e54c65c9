"""The package as others install and import it."""

import ast
import os
import shutil
import subprocess
import sys

import pytest

from test.helpers import ROOT, python_blocks

PACKAGE = ROOT / "gpytorch_degp"


def run(*command, cwd, **variables):
    process = subprocess.run(command, cwd=cwd, env={**os.environ, **variables}, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_readme_runs_on_an_installed_copy(route, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(PACKAGE, source / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip, offline = (sys.executable, "-m", "pip"), ("--no-deps", "--no-index", "--no-build-isolation")
    if route == "wheel":
        run(*pip, "wheel", *offline, source, cwd=tmp_path)
        requirement = next(tmp_path.glob("*.whl"))
    else:
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Add the package"]):
            run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *step, cwd=source)
        requirement = f"git+{source.as_uri()}"
    run(*pip, "install", *offline, "--target", site, requirement, cwd=tmp_path)

    def files(folder):
        return {path.relative_to(folder) for pattern in ("*.py", "py.typed") for path in folder.rglob(pattern)}

    assert files(site / PACKAGE.name) == files(PACKAGE)
    example = python_blocks(ROOT / "README.md")[-1] + f"assert degp.__file__.startswith({str(site)!r})"
    run(sys.executable, "-c", example, cwd=tmp_path, PYTHONPATH=str(site))


WITHOUT_EXTRAS = """
import sys
extras = "ax botorch laplace lightning matplotlib onnx pandas pyro torchvision transformers"
sys.modules.update(dict.fromkeys(extras.split()))
import gpytorch_degp as degp
degp.baselines, degp.bandits, degp.formats, degp.metrics, degp.plotting
for extra in ("sklearn", "botorch", "lightning"):
    try:
        getattr(degp, extra)
    except ImportError as error:
        assert f"[{extra}]" in str(error), error
    else:
        raise AssertionError(extra)
"""


def test_the_core_needs_no_extra_and_an_adapter_names_its_own():
    run(sys.executable, "-c", WITHOUT_EXTRAS, cwd=ROOT)


PROCESS_STATE = """
import builtins, copyreg, logging, os, pkgutil, random, signal, sys, threading, warnings
import gpytorch, linear_operator, numpy, torch
for host in sys.argv[1:]:
    __import__(host)

def state():
    settings = [(name, vars(kind).copy()) for name, kind in vars(gpytorch.settings).items() if isinstance(kind, type)]
    hosts = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer, gpytorch.Module, gpytorch.models.ApproximateGP,
             gpytorch.kernels.Kernel, gpytorch.distributions.MultivariateNormal, linear_operator.LinearOperator)
    hooks = torch.nn.modules.module, sys.modules["torch.optim.optimizer"]
    return {
        "import hooks": (*sys.meta_path, *sys.path_hooks, *sys.path, builtins.__import__),
        "environment": dict(os.environ),
        "warnings": (*warnings.filters, warnings.showwarning),
        "logging": (logging.root.level, *logging.root.handlers),
        "threads": (threading.active_count(), torch.get_num_threads()),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "generators": (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "torch": (torch.get_default_dtype(), torch.is_grad_enabled(), torch.distributions.Distribution._validate_args),
        "safe globals": set(torch.serialization.get_safe_globals()),
        "global hooks": [len(value) for each in hooks for name, value in vars(each).items() if name.endswith("_hooks")],
        "GPyTorch's settings": settings,
        "the hosts' classes": [vars(kind).copy() for kind in hosts],
        "pickling": dict(copyreg.dispatch_table),
    }

before = state()
import gpytorch_degp as degp
for module in pkgutil.walk_packages(degp.__path__, "gpytorch_degp."):
    __import__(module.name)
assert "ax" not in sys.modules
assert not (changed := [name for name, value in state().items() if value != before[name]]), changed
"""


def hosts():
    """The other packages' modules that any of ours imports at its top."""
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py"))
    for node in (node for tree in trees for node in tree.body):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


def test_importing_changes_nothing_for_the_rest_of_the_process():
    """What another package does when it is imported is its own affair, so those are imported first."""
    run(sys.executable, "-c", PROCESS_STATE, *sorted(set(hosts())), cwd=ROOT)
