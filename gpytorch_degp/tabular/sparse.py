"""A sparse matrix that is too large to make dense, as scores, principal components and its fullest columns."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypedDict

import numpy as np
import scipy.sparse
from sklearn.linear_model import Ridge
from sklearn.utils import check_array
from sklearn.utils.sparsefuncs import mean_variance_axis

from .frames import Table
from .scores import cross_fit, inner_folds, principal_components

_DENSE_COLUMNS, _DENSE_CELLS = 1024, 10**7
_COMPONENTS, _FULL_COLUMNS, _FULL = 32, 64, 0.05
_RIDGES = [Ridge(penalty, solver="sparse_cg", tol=1e-3) for penalty in (0.1, 1, 10, 100)]
_ENTRY = np.dtype([("column", "<i8"), ("value", "<f8")])


class SparseModel(TypedDict):
    """The columns that are used, and each output's weights. The first ``scores`` outputs are ridge regressions."""

    used: np.ndarray
    projection: np.ndarray
    scores: int


def is_too_wide(table: Table) -> bool:
    rows, width = table.shape
    return scipy.sparse.issparse(table.native) and width > _DENSE_COLUMNS and rows * width > _DENSE_CELLS


def packed_rows(table: Table) -> list[bytes]:
    """Each row's entries. Equal rows give equal bytes."""
    matrix = scipy.sparse.csr_matrix(check_array(table.native, accept_sparse="csr", dtype=np.float64), copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    entries = np.empty(matrix.nnz, _ENTRY)
    entries["column"], entries["value"] = matrix.indices, matrix.data
    return [entries[start:end].tobytes() for start, end in pairwise(matrix.indptr)]


def learn_sparse(
    rows: Sequence[bytes], codes: np.ndarray, signal: np.ndarray, weight: np.ndarray, units: np.ndarray
) -> tuple[list[SparseModel], np.ndarray]:
    """A model of some rows, and their features. The arguments are those of `learn_text`."""
    matrix = _unpacked(rows)[codes]
    filled = matrix.getnnz(0)
    used = np.flatnonzero(filled >= min(2, filled.max()))  # A column with one entry says nothing of other rows.
    matrix, share = matrix[:, used], filled[used] / len(codes)
    # A typical entry becomes 1, whatever its column's unit, and a full column is standardised.
    variance = mean_variance_axis(matrix, 0)[1]
    gain = np.sqrt(np.divide(share, variance, out=np.zeros_like(share), where=variance > 0))
    scaled = matrix @ scipy.sparse.diags(gain)
    weights, scores = cross_fit(_RIDGES, scaled, signal, weight, inner_folds(units))
    fullest = np.argsort(-share, kind="stable")[: min(_FULL_COLUMNS, np.count_nonzero(share >= _FULL))]
    others = np.vstack([principal_components(scaled, _COMPONENTS) * gain, fullest[:, None] == np.arange(len(used))])
    projection = np.vstack([weights * gain, others]).astype(np.float32)
    model = SparseModel(used=used, projection=projection, scores=len(weights))
    return [model], np.column_stack([scores, matrix @ projection[len(weights) :].T])


def read_sparse(models: Sequence[SparseModel], rows: Sequence[bytes]) -> np.ndarray:
    (model,) = models
    return _unpacked(rows, model["used"][-1] + 1)[:, model["used"]] @ model["projection"].T


def _unpacked(rows: Sequence[bytes], least_width: int = 1) -> Any:
    entries = np.frombuffer(b"".join(rows), _ENTRY)
    starts = np.cumsum([0, *map(len, rows)]) // _ENTRY.itemsize
    shape = len(rows), max(least_width, entries["column"].max(initial=0) + 1)
    return scipy.sparse.csr_matrix((entries["value"].copy(), entries["column"].copy(), starts), shape)
