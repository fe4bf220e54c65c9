"""The import paths of earlier releases, which programs and pickles still name."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

PACKAGE = __name__.partition(".")[0]

MOVED = {
    "_checks": "_internal.checks",
    "_layout": "_internal.layout",
    "_loaders": "data.samplers",
    "_modes": "_internal.modes",
    "_processes": "_internal.processes",
    "_random": "_internal.random",
    "_record": "_internal.record",
    "_rows": "data.rows",
    "_scaling": "_internal.scaling",
    "_settings": "_internal.settings",
    "_storage": "_internal.storage",
    "_streams": "_internal.streams",
    "sklearn._columns": "tabular.columns",
    "sklearn._distribution": "tabular.distribution",
    "sklearn._families": "likelihoods.families.family",
    "sklearn._laws": "likelihoods.families.laws",
    "sklearn._model": "tabular.model",
    "sklearn._prior": "tabular.prior",
    "sklearn._sample": "tabular.sample data.folds",
    "sklearn._scaling": "_internal.scaling",
    "training.fit": "tuning.fit",
    "training.graphs": "training.capture.graphs",
    "training.job": "tuning.job",
    "training.rehearsal": "training.capture.rehearsal",
    "training.rollback": "training.capture.rollback",
    "training.search": "_legacy.search tuning.search data.folds",
    "training.splits": "_legacy.splits tuning.splits data.folds",
    "variational.dense_moments": "distributions.dense_moments",
    "variational.diagnosis": "guidance.diagnosis",
    "variational.feedback": "guidance.feedback",
    "variational.guidance": "guidance.steps",
    "variational.moments": "distributions.moments",
    "variational.remainder": "prior_part.remainder",
    "variational.remainder_conditioning": "prior_part.observations",
    "variational.remainder_correction": "prior_part.remainder_correction",
    "variational.remainder_kernel": "prior_part.remainder_kernel",
    "variational.remainder_paths": "prior_part.paths",
    "variational.remainder_posterior": "prior_part.posterior _legacy.remainder_posterior",
    "variational.remainder_process": "prior_part.process",
    "variational.remainder_regression": "prior_part.regression",
    "variational.sites": "prior_part.sites",
}
"""For each module that is gone, the modules that now hold its contents, separated by spaces."""


class _Forwarder(MetaPathFinder, Loader):
    """Imports a module that is gone as one that looks each name up in its successors."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        return ModuleSpec(name, self) if package == PACKAGE and inner in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        names = MOVED[module.__name__.partition(".")[2]].split()
        successors = [importlib.import_module(f"{PACKAGE}.{name}") for name in names]
        contents: dict[str, Any] = {key: value for each in reversed(successors) for key, value in vars(each).items()}
        vars(module).update({key: value for key, value in contents.items() if not key.startswith("__")})


def keep_released_paths() -> None:
    """Make every released import path work. The package calls this once, after it has imported its parts."""
    sys.meta_path.append(_Forwarder())
    # `training.fit` names both a module and the function in it, and as an attribute it is the function.
    fit = importlib.import_module(f"{PACKAGE}.training.fit").fit
    vars(importlib.import_module(f"{PACKAGE}.training"))["fit"] = fit
