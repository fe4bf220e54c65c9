"""Which rows may be held out from a model that has been trained before.

Rows that its weights have seen would make it look better than it is, and its intervals too narrow.
"""

import warnings
from itertools import islice

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor

from .._internal.random import seeded
from ..data.batches import Rows
from ..data.folds import MIN_ROWS
from ..data.rows import mostly_distinct
from ..data.splits import unseen
from ..models import Method
from ..prediction.seen import SeenRowsError, check_unseen
from ..variational.diagnosis import interim

_CHECKED_ROWS = 128
_REMEDY = "pass validation rows that are new, or for one run without calibration, kl_weight and calibrate=False"


def new_rows(method: Method, likelihood: Likelihood, rows: Rows) -> Tensor | None:
    """Which rows the weights have not seen, or None if too few are known to be new to hold some out.

    Old rows with other values, as after a new standardisation, give themselves away by how well they are fitted.
    """
    new = unseen(rows, method.record.seen_rows)
    if new is None or not (new.all() or new.sum() >= 2 * MIN_ROWS):
        return None
    return None if _seem_seen(method, likelihood, rows.subset(new.nonzero()[:, 0])) else new


def knows_other_rows(method: Method, rows: Rows) -> bool:
    """Whether the weights are known to have learned from rows that are not among these."""
    seen, keys = method.record.seen_rows, rows.keys()
    return seen is not None and keys is not None and not torch.isin(seen, keys).all()


def restart(method: Method, *, warn: bool) -> None:
    """Go back to the first weights, from which any row can be held out."""
    record = method.record
    problem = (
        f"The model {'may have' if record.seen_rows is None else 'has'} been trained on these rows, so none can be "
        "held out from its weights."
    )
    if not record.has_first_weights:
        raise ValueError(f"{problem} Its first weights are not known either. Build it afresh, or {_REMEDY}.")
    if warn:
        warnings.warn(f"{problem} It starts again from its first weights. To go on instead, {_REMEDY}.", stacklevel=5)
    record.restart()


def check_validation_rows(method: Method, rows: Rows, validation: Rows) -> None:
    """Refuse to calibrate on rows that are trained on, now or earlier, unless inputs often recur in these data."""
    keys, given = rows.keys(), validation.keys()
    if keys is None or given is None or not mostly_distinct(keys):
        return
    seen = keys if method.record.seen_rows is None else torch.cat([keys, method.record.seen_rows])
    if (share := torch.isin(given, seen).double().mean().item()) > 0.5:
        raise ValueError(
            f"Expected validation rows that the model is not trained on, but {share:.0%} of them are among its "
            "training rows. Calibrating on them would make its intervals too narrow. Pass others, or calibrate=False."
        )


def check_first_weights(method: Method, likelihood: Likelihood, rows: Rows) -> None:
    """Refuse to hold out rows that the members have memorised elsewhere, which no record shows."""
    if _seem_seen(method, likelihood, rows):
        raise ValueError(
            "The members seem to have been trained on these rows, so none can be held out from them. To go on, "
            f"{_REMEDY}."
        )


def _seem_seen(method: Method, likelihood: Likelihood, rows: Rows) -> bool:
    try:
        with seeded(0), interim():
            for batch in islice(rows.sample(_CHECKED_ROWS), 1):
                check_unseen(method, likelihood, batch)
    except SeenRowsError:
        return True
    return False
