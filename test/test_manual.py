"""The README, the manual and the notebooks run as written."""

import re
import subprocess
import sys

import jupytext
import matplotlib.pyplot as plt
import pytest
import torch

import gpytorch_degp as degp
from test.helpers import ROOT, python_blocks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.fixture
def run_cells(tmp_path, monkeypatch):
    """Runs pieces of code in one namespace and an empty folder, and undoes what they do to global state."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEGP_SMOKE_TEST", "1")

    def run(path, cells):
        assert cells
        namespace = {"__name__": "__main__"}
        for number, cell in enumerate(cells, 1):
            exec(compile(cell, f"{path.name}, block {number}", "exec"), namespace)

    yield run
    torch.set_default_dtype(torch.float32)
    torch.set_num_threads(1)
    plt.close("all")


@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=lambda path: path.name)
def test_the_snippets_of_a_page_run(page, run_cells):
    run_cells(page, python_blocks(page))


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("[0-9]*.py")), ids=lambda path: path.stem)
def test_a_notebook_runs_in_its_short_mode(path, run_cells):
    assert path.stem in (ROOT / "docs/index.md").read_text(encoding="utf-8")
    run_cells(path, [cell.source for cell in jupytext.read(path).cells if cell.cell_type == "code"])


def test_the_manual_builds_without_warnings(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "-q", "-d", tmp_path], cwd=ROOT, check=True)
    assert "kl_weight" in (tmp_path / "reference/fit/index.html").read_text(encoding="utf-8")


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
