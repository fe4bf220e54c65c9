"""Which rows may be held out from a model that has been trained before.

Rows that its weights have seen would make it look better than it is, and its intervals too narrow.
"""

import warnings

import torch
from torch import Tensor

from ..data.batches import Rows
from ..data.folds import MIN_ROWS
from ..data.splits import unseen
from ..models import Method

_REMEDY = "pass validation data that it has not seen, or for one run without calibration, kl_weight and calibrate=False"


def new_rows(method: Method, rows: Rows) -> Tensor | None:
    """Which rows the weights have not seen, or None if too few are known to be new to hold some out."""
    new = unseen(rows, method.record.seen_rows)
    return new if new is not None and (new.all() or new.sum() >= 2 * MIN_ROWS) else None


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


def check_validation_rows(method: Method, validation: Rows) -> None:
    new = unseen(validation, method.record.seen_rows)
    if new is not None and new.double().mean() < 0.5:
        warnings.warn(
            "The model has been trained on most of the validation rows, so calibrating on them makes its "
            "intervals too narrow. Pass rows that it has not seen.",
            stacklevel=5,
        )
