"""Imports point down the layers of docs/contributing.md, and never go round in a circle."""

import ast
import graphlib
from importlib.util import resolve_name
from itertools import pairwise

import pytest

from test.helpers import ROOT

PACKAGE = "gpytorch_degp"
LAYERS = [
    "distributions data formats _internal _version",
    "ensembles kernels likelihoods measurement",
    "gp",
    "variational",
    "models mlls",
    "prediction",
    "training",
    "recipes tabular baselines metrics",
    "sklearn botorch bandits lightning plotting",
]
LAYER = {name: number for number, names in enumerate(LAYERS) for name in names.split()}
STRANGERS = (1, 8)
"""The layers whose packages know nothing of each other."""


def imports(root):
    """For each module under ``root``, those that it imports anywhere: in functions and for type checking too."""
    files = {".".join(path.relative_to(root.parent).with_suffix("").parts): path for path in root.rglob("*.py")}
    modules = {name.removesuffix(".__init__"): (path, name.rpartition(".")[0]) for name, path in files.items()}
    graph = {}
    for module, (path, package) in modules.items():
        named = []
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                named += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                parts = (f"{source}.{alias.name}" for alias in node.names)
                named += [part if part in modules else source for part in parts]
        graph[module] = set(named) & modules.keys()
    return graph


def package_of(module):
    return module.partition(".")[2].partition(".")[0]


def upward(graph):
    """The imports that break the layers. The top-level module is above them all."""
    found = []
    for module, imported in sorted(graph.items()):
        for other in sorted(imported) if (own := package_of(module)) else ():
            layer = LAYER.get(package_of(other), len(LAYERS))
            if package_of(other) != own and (layer > LAYER[own] or layer == LAYER[own] in STRANGERS):
                found.append(f"{module} imports {other}")
    return found


def circles(graph):
    """Circles that share no import, until none is left."""
    graph, found = {module: set(imported) for module, imported in graph.items()}, []
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
            return found
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
        found.append(" imports ".join(circle))
        for module, other in pairwise(circle):
            graph[module].discard(other)


@pytest.fixture(scope="module")
def graph():
    return imports(ROOT / PACKAGE)


def test_every_package_has_its_layer_here_and_in_the_guide(graph):
    assert {package_of(module) for module in graph} - {""} == LAYER.keys()
    guide = (ROOT / "docs/contributing.md").read_text(encoding="utf-8")
    rows = [line.split("|")[2] for line in guide.splitlines() if line[:3].strip("| ").isdigit()]
    assert [{name.strip(" `") for name in row.split(",")} for row in rows] == [set(n.split()) for n in LAYERS[::-1]]


def test_imports_point_down(graph):
    assert upward(graph) == []


def test_no_modules_form_a_circle(graph):
    assert circles(graph) == []


def test_no_packages_form_a_circle(graph):
    packages = {package_of(module): set() for module in graph}
    for module, imported in graph.items():
        packages[package_of(module)] |= {package_of(other) for other in imported} - {package_of(module)}
    assert circles(packages) == []


def test_an_import_in_a_function_is_seen(tmp_path):
    sources = {"gp/a.py": "def f():\n    from ..models import b", "models/b.py": "import package.gp.a"}
    for name, source in sources.items():
        (path := tmp_path / "package" / name).parent.mkdir(parents=True)
        path.write_text(source)
    found = imports(tmp_path / "package")
    assert upward(found) == ["package.gp.a imports package.models.b"] and len(circles(found)) == 1
