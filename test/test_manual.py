"""The README, the manual, the docstrings and the notebooks run as written."""

import doctest
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys

import gpytorch
import nbformat
import numpy as np
import pytest
import torch

import gpytorch_degp as degp
from test.helpers import PAGES, ROOT, python_blocks

NOTEBOOKS = sorted((ROOT / "examples").glob("[0-9]*.ipynb"))
MODULES = [module.name for module in pkgutil.walk_packages(degp.__path__, "gpytorch_degp.")]


@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=lambda path: path.name)
def test_the_snippets_of_a_page_run(page, run_cells):
    run_cells(page.name, python_blocks(page))


@pytest.mark.filterwarnings("ignore:.*non-interactive")
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_in_its_short_mode(path, run_cells, monkeypatch):
    for name in {"examples", "test", *sys.modules}:  # As if it had been copied out of the repository.
        if name.split(".")[0] in ("examples", "test"):
            monkeypatch.setitem(sys.modules, name, None)
    run_cells(path.name, [cell.source for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"])


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_listed_small_and_saved_with_its_plots(path):
    assert path.name in (ROOT / "docs/index.md").read_text(encoding="utf-8") and path.stat().st_size < 300_000
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in output.get("data", {}) for cell in cells for output in cell.outputs)


def test_the_docstrings_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"torch": torch, "nn": torch.nn, "gpytorch": gpytorch, "np": np, "degp": degp}
    names |= {name: getattr(degp, name) for name in degp.__all__}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for module in map(importlib.import_module, MODULES):
        for example in doctest.DocTestFinder().find(module, globs=names | vars(module)):
            torch.manual_seed(0)
            runner.run(example)
    assert runner.tries > 0 and runner.failures == 0


def test_every_top_level_class_has_an_example():
    classes = [value for name in degp.__all__ if inspect.isclass(value := getattr(degp, name))]
    assert [kind.__name__ for kind in classes if not issubclass(kind, Exception) and ">>>" not in kind.__doc__] == []


def test_the_manual_builds_without_warnings(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "-q", "-d", tmp_path], cwd=ROOT, check=True)
    assert "kl_weight" in (tmp_path / "reference/fit/index.html").read_text(encoding="utf-8")
    plots = re.findall(r'<img [^>]*src="([^"]+)"', (tmp_path / "notebooks/index.html").read_text(encoding="utf-8"))
    assert len(plots) == len(NOTEBOOKS) and all((tmp_path / "notebooks" / plot).exists() for plot in plots)


def test_the_readmes_links_exist():
    links = re.findall(r"\]\((?!http)([^)#]+)", PAGES[0].read_text(encoding="utf-8"))
    assert links and [link for link in links if not (ROOT / link).exists()] == []


def test_the_reference_has_every_top_level_name():
    documented = set(
        re.findall(
            r"^::: \S*?(\w+)$", "\n".join(page.read_text(encoding="utf-8") for page in PAGES), flags=re.MULTILINE
        )
    )
    assert set(degp.__all__) - documented == {"__version__"}
