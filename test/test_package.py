"""The package as others install and import it."""

import ast
import os
import shutil
import subprocess
import sys

import pytest

from test.helpers import ROOT, python_blocks

PACKAGE = ROOT / "gpytorch_degp"
LAYERS = [
    "operators distributions data",
    "ensembles kernels likelihoods measurement blending",
    "variational prior_part guidance",
    "models mlls",
    "training prediction",
    "tuning",
    "baselines metrics recipes tabular",
    "sklearn botorch bandits lightning plotting",
]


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
sys.modules.update(dict.fromkeys(["sklearn", "matplotlib", "botorch", "pyro", "laplace", "torchvision", "pandas"]))
import gpytorch_degp as degp
degp.baselines, degp.bandits, degp.metrics, degp.plotting
sys.modules["lightning"] = None
for extra in ("sklearn", "botorch", "lightning"):
    try:
        getattr(degp, extra)
    except ImportError as error:
        assert f"[{extra}]" in str(error), error
    else:
        raise AssertionError(extra)
"""


def test_the_core_needs_no_extra_and_an_adapter_names_its_own():
    # GPyTorch itself imports scikit-learn.
    run(sys.executable, "-c", "import gpytorch" + WITHOUT_EXTRAS, cwd=ROOT)


def test_imports_point_down_the_layers():
    layers = {name: number for number, names in enumerate(LAYERS) for name in names.split()}

    def layer(name):
        return 0 if name.startswith("_") else layers[name]

    upward = []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        if parts[0] == "_legacy":  # What serves old formats belongs to every layer.
            continue
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                names = [node.module.split(".")[0]] if node.module else [alias.name for alias in node.names]
                upward += [(parts, name) for name in names if layer(name) > layer(parts[0])]
    assert upward == []
