"""Telling the user when training has plainly failed, and why."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ..gp.site_posterior import SitePosterior
from ..gp.sites import Sites

INTERVAL = 10
"""Steps from one look at the sites to the next."""

_LOOKS = 4
_STALLED = 0.7  # The share of the misfit that is left after those looks.
_WORSE_THAN_EXACT = 3.0
_UNEXPLAINED = 0.1
_UNRELATED = 0.02


class TrainingWarning(UserWarning):
    """Training has plainly failed, or has lost what the kernel knows. The message says what to change.

    It is raised when a model is switched to evaluation mode.

    Example:
        >>> warnings.simplefilter("error", TrainingWarning)  # Stop at a failed run.
    """


_INTERIM = ContextVar("interim", default=False)


@contextmanager
def interim() -> Iterator[None]:
    """For a block in which a model is evaluated before its training is over, and so has not failed yet."""
    token = _INTERIM.set(True)
    try:
        yield
    finally:
        _INTERIM.reset(token)


class Diagnosis:
    """Keeps the last few looks at the sites. The costly comparison is made once, when asked for."""

    def __init__(self) -> None:
        self._misfits: deque[Tensor] = deque(maxlen=_LOOKS)
        self._latest: tuple[Sites, Callable[[], SitePosterior | None]] | None = None
        self._told = self._told_structure = False

    def look(self, sites: Sites, condition: Callable[[], SitePosterior | None]) -> None:
        self._misfits.append(sites.misfit())
        self._latest = sites, condition

    @torch.no_grad()
    def report(self, advice: str) -> None:
        """Warn, at most once. ``advice`` says what to change if the members are at fault."""
        latest, self._latest = self._latest, None
        if self._told or _INTERIM.get() or latest is None or len(self._misfits) < _LOOKS:
            return
        if cause := _cause(*latest, bool(self._misfits[-1] > _STALLED * self._misfits[0]), advice):
            self._told = True
            warnings.warn(f"Training has failed: {cause}", TrainingWarning, stacklevel=4)

    def report_structure(self, find: Callable[[], str | None]) -> None:
        """Warn, at most once, of what ``find`` says that the kernel knows and the members do not."""
        if self._told_structure:
            return
        try:
            lost = find()
        except (RuntimeError, ValueError, IndexError):  # The model is defined only at its data, as for task numbers.
            return
        if lost is not None:
            self._told_structure = True
            warnings.warn(
                f"The kernel describes {lost}, which the members do not follow beyond the data. Their predictions "
                "there are wrong, and too sure. Pass inducing_points= to the strategy, such as inducing_points=64, so "
                "that the kernel itself makes them.",
                TrainingWarning,
                stacklevel=5,
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # What it holds is about one run, and has a graph.


def _cause(sites: Sites, condition: Callable[[], SitePosterior | None], stalled: bool, advice: str) -> str | None:
    if sites.noisy.any() or (posterior := condition()) is None:
        return None
    misfit, exact = sites.misfit(), posterior.misfit()
    if posterior.correlation() < _UNRELATED:
        return (
            "the prior treats the rows of a batch as unrelated, so it cannot learn from them. Its lengthscale is far "
            "below the distances between them. Standardise the inputs, start the lengthscale near their spread, or "
            "use larger batches."
        )
    if stalled and misfit > _WORSE_THAN_EXACT * exact and misfit > _UNEXPLAINED * sites.spread():
        return (
            f"the members have stopped improving at a root mean squared error of {misfit.sqrt():.2g} on the last "
            f"batch, where an exact GP with the same prior has {exact.sqrt():.2g} on rows left out. {advice}"
        )
    return None
