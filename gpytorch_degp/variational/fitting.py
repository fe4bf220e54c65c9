"""Fitting the prior's own part in closed form, from batches of rows."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._internal.checks import as_tensor, check_finite, check_rows
from .._internal.modes import evaluating
from ..data import rows as _rows
from ..distributions.moments import Moments
from .inducing import InducingPart
from .part_posterior import CHUNK_ROWS, WithPriorPart

_ROWS_FOR_EACH_STORED = 32
"""The stored rows summarise a sample of the training rows that is at most this many times as large."""


class FitsPriorPart(WithPriorPart):
    """The strategy's methods that set a part up."""

    _basis: Tensor
    posterior: Callable[..., Any]

    def _inducing(self) -> InducingPart:
        if self.inducing_part is None:
            raise ValueError("This strategy has no inducing points. Build it with inducing_points=.")
        if self.conditioning is not None:
            raise ValueError("This model comes from get_fantasy_model. Change the original instead.")
        return self.inducing_part

    @torch.no_grad()
    def choose_inducing_points(self, inputs: Any) -> None:
        """Choose the points from these training rows, if a number was given. Otherwise the first batches are used.

        It also gives the parameters their shapes, so call it before wrapping the model for several processes. Points
        that have been given or chosen stay as they are.
        """
        part, (inputs, _) = self._inducing(), self._without_tasks(self._checked("inputs", inputs))
        with evaluating(self.model):
            members = self.member_moments(_rows.take(inputs, slice(2)), rows_first=True)
            chunks = _rows.chunks(inputs, CHUNK_ROWS)
            rows = torch.cat([self._points(chunk, members) for chunk in chunks])
            part.prepare(rows.shape[-1], None)
            part.locations.choose(rows, last=not part.evidence.steps)
            part.prepare(None, members.mean.shape[-1])
            if self.model.variational_strategy is self:  # The prior's outputs decide the shape of q's covariance.
                self.posterior(_rows.take(inputs, slice(2)), rows_first=True)

    @torch.no_grad()
    def fit_inducing_values(self, batches: Iterable[tuple[Any, Tensor, Tensor | float]]) -> None:
        """Set q at the inducing points to its optimum under Gaussian noise, given the prior and the members.

        Args:
            batches: Of inputs, targets (n or n×C, with NaN where one is unknown), and noise variances that broadcast to
                the targets. If the points have not been chosen, they come from the first batch.
        """
        part = self._inducing()

        def chunks() -> Iterator[tuple[Tensor, Moments, Tensor, Tensor]]:
            for inputs, targets, noise in batches:
                inputs, targets, noise = (
                    self._checked("inputs", inputs),
                    _checked_targets(targets),
                    as_tensor("noise", noise),
                )
                check_finite("noise", noise)
                if len(targets) != _rows.count(inputs) or (noise < 0).any():
                    raise ValueError(
                        f"Expected targets, and noise of at least 0, for each of {_rows.count(inputs)} rows."
                    )
                if not part.locations.scaled:
                    self.choose_inducing_points(inputs)
                by_row = noise.dim() == 1 and len(noise) == len(targets)
                targets = targets.reshape(len(targets), -1)
                noise = (noise.unsqueeze(-1) if by_row else noise).double().expand(targets.shape)
                for start in range(0, len(targets), CHUNK_ROWS):
                    rows = slice(start, start + CHUNK_ROWS)
                    points, members, values = self._aligned(_rows.take(inputs, rows), targets[rows])
                    root = members.root / self.variance_scale.sqrt().to(members.root)
                    yield points, Moments(members.mean, root, members.diag, None), values, noise[rows].to(values)

        with evaluating(self.model):
            part.fit_values(self._prior(), chunks(), self._basis)

    @torch.no_grad()
    def fit_remainder(self, inputs: Any, targets: Tensor | None = None) -> None:
        """Set the remainder up for the members' current weights. `fit` does this, and a loop of your own should.

        Args:
            inputs: The n training rows.
            targets: Noisy values of f there, n or n×C, with NaN where one is unknown. Leave them out for labels,
                counts and any other targets that are not f plus noise. The members' mean then stands for them.
        """
        self.fit_remainder_in_parts([(inputs, targets)])

    @torch.no_grad()
    def fit_remainder_in_parts(self, parts: Iterable[tuple[Any, Tensor | None]]) -> None:
        """`fit_remainder` for batches of (inputs, targets), in bounded memory."""
        if self.remainder is None:
            raise ValueError("This strategy has no remainder to fit. Build it with remainder=Remainder().")
        if self.conditioning is not None:
            raise ValueError("This model comes from get_fantasy_model. Fit the remainder of the original first.")
        kernel, limit = self.remainder.kernel_for(self.model), _ROWS_FOR_EACH_STORED * self.remainder.max_rows
        found: list[list[Tensor]] = []
        count = 0
        with evaluating(self.model):
            for inputs, targets in parts:
                inputs = self._checked("inputs", inputs)
                targets = None if targets is None else _checked_targets(targets)
                if targets is not None and len(targets) != _rows.count(inputs):
                    raise ValueError(f"Expected targets for {_rows.count(inputs)} rows, got {len(targets)}.")
                for start in range(0, _rows.count(inputs), CHUNK_ROWS):
                    rows = slice(start, start + CHUNK_ROWS)
                    found.append(
                        self._remainder_data(_rows.take(inputs, rows), None if targets is None else targets[rows])
                    )
                    if (count := count + len(found[-1][0])) > 2 * limit:
                        found, count = [_sample(found, limit)], limit
        _, points, mean, values = _sample(found, limit)
        self.remainder.fit(kernel, points, mean, values, self.variance_scale)

    def _remainder_data(self, inputs: Any, targets: Tensor | None) -> list[Tensor]:
        """Each row's hash, what the prior reads of it, the members' mean and the targets."""
        rows, q, targets = self._aligned(inputs, targets)
        return [_rows.row_keys((rows, targets.nan_to_num())).to(rows.device), rows, q.mean.double(), targets]

    def _aligned(self, inputs: Any, targets: Tensor | None) -> tuple[Tensor, Moments, Tensor]:
        """What the prior reads, the members alone, and the targets as n×C. Without any, the members' mean."""
        inputs, tasks = self._without_tasks(inputs)
        q = self.member_moments(inputs, rows_first=True)
        if q.mean.dim() != 2 or q.output_shape is not None:
            raise ValueError(
                "The remainder needs one output vector for each row, not dense outputs or a batch of models. Build "
                "this model without it."
            )
        rows, mean = self.prior_rows(inputs), q.mean.double()
        if not rows.is_floating_point():
            raise ValueError("The remainder needs a prior that reads real numbers. Pass prior_inputs= an embedding.")
        if targets is None:
            targets = mean
        elif tasks is not None:
            targets = torch.full_like(mean, torch.nan).scatter(
                1, tasks.long().view(-1, 1), targets.view(-1, 1).to(mean)
            )
        if targets.numel() != mean.numel():
            raise ValueError(f"Expected {mean.shape[1]} target(s) a row, got {targets[0].numel()}.")
        return rows, q, targets.to(mean).reshape(mean.shape)


def _checked_targets(targets: Any) -> Tensor:
    values = as_tensor("targets", targets)
    check_rows("targets", values.where(values == values, 0))
    return values


def _sample(parts: list[list[Tensor]], size: int) -> list[Tensor]:
    """The rows with the lowest hashes: a uniform sample that does not depend on the order in which they came."""
    if any(part[1].shape[1:] != parts[0][1].shape[1:] for part in parts):
        raise ValueError("The remainder needs the prior to read rows of one length. Pad them alike, or pool them.")
    columns = [torch.cat(column) for column in zip(*parts, strict=True)]
    kept = columns[0].argsort(stable=True)[:size]
    return [column[kept] for column in columns]
