"""Batches of inputs and targets, as the closed forms of inducing points and of a remainder read them."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._internal.checks import as_tensor, check_finite, check_rows
from ..data import rows as _rows
from ..data.rows import Batch
from ..data.sampling import sample_batches
from . import inputs
from .members import refuse_dense
from .prior_part import CHUNK_ROWS


class Observed(NamedTuple):
    """A few rows.

    Attributes:
        rows: What the prior reads, n×d.
        outputs: The members', n×C×M.
        targets: n×C, with NaN where one is unknown. For rows that came without any, the members' mean.
        noise: Their variances, n×C.
        row_ids: Whole numbers that say which rows these are, if that is known.
    """

    rows: Tensor
    outputs: Tensor
    targets: Tensor
    noise: Tensor
    row_ids: Tensor | None


def observed(
    strategy: Any, x: Any, targets: Any, noise: Any = 0.0, row_ids: Tensor | None = None
) -> Iterator[Observed]:
    """One batch, checked and in chunks."""
    (x, tasks), noise = inputs.checked(strategy.ensemble, x), as_tensor("noise", noise).double()
    check_finite("noise", noise)
    count = _rows.count(x)
    if targets is not None:
        targets = as_tensor("targets", targets)
        check_rows("targets", targets.where(targets == targets, 0))
        if len(targets) != count:
            raise ValueError(f"Expected targets for {count} rows, got {len(targets)}.")
    if (noise < 0).any():
        raise ValueError(f"Expected noise variances of at least 0, got {noise.min().item():g}.")
    noise = noise.unsqueeze(-1) if noise.shape == (count,) else torch.atleast_2d(noise)
    for start in range(0, count, CHUNK_ROWS):
        chunk = slice(start, start + CHUNK_ROWS)
        members = strategy.member_outputs(own := _rows.take(x, chunk), rows_first=True)
        refuse_dense(members.dense or members.values.dim() != 3)
        outputs = members.values.movedim(0, -1).double()
        values = mean = outputs.mean(-1)
        if targets is not None:
            values = targets[chunk].to(mean).reshape(len(mean), -1)
        if targets is not None and tasks is not None:
            values = torch.full_like(mean, torch.nan).scatter(1, tasks[chunk].long().view(-1, 1), values)
        if values.shape != mean.shape:
            raise ValueError(f"Expected {mean.shape[1]} target(s) a row, got {values.shape[1]}.")
        variances = noise.expand(count, -1)[chunk].to(mean).expand(mean.shape)
        rows = inputs.real_rows(strategy.prior_rows(own))
        yield Observed(rows, outputs, values, variances, None if row_ids is None else row_ids[chunk])


def sample_for_remainder(parts: Iterable[Observed], size: int) -> tuple[Tensor, Tensor, Tensor]:
    """At most ``size`` rows: what the prior reads of them, the members' mean, and the targets."""
    found = sample_batches((Batch((part.rows, part.outputs.mean(-1)), part.targets) for part in parts), size)
    if len(found) != 1:
        raise ValueError("The remainder needs the prior to read rows of one length. Pad them alike, or pool them.")
    (rows, mean), targets, _ = found[0]
    return rows, mean, targets
