"""The part of the strategy that joins the members' q to the prior's remainder."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from .._internal.checks import as_tensor, check_rows
from .._internal.modes import evaluating
from .._internal.record import RemembersTraining
from ..data import rows as _rows
from ..distributions.moments import Moments
from .remainder import Remainder
from .remainder_conditioning import Observations, check_room, observe
from .remainder_paths import PathFeatures
from .remainder_process import Process, dense_normal

_CHUNK_ROWS = 1024
_ROWS_FOR_EACH_STORED = 32
"""The stored rows summarise a sample of the training rows that is at most this many times as large."""


class WithRemainder(RemembersTraining):
    """Holds an optional `Remainder`, and the observations that have been added through it."""

    model: Any
    conditioning: Any
    variance_scale: Tensor
    remainder: Remainder | None

    # These come from `EnsemblePosterior`.
    moments: Callable[..., Moments]
    member_moments: Callable[..., Moments]
    prior_rows: Callable[..., Tensor]
    _checked: Callable[..., Any]
    _without_tasks: Callable[..., tuple[Any, Tensor | None]]

    @property
    def has_remainder(self) -> bool:
        """Whether predictions include the prior's remainder."""
        return self.remainder is not None and self.remainder.is_fitted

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
                for start in range(0, _rows.count(inputs), _CHUNK_ROWS):
                    rows = slice(start, start + _CHUNK_ROWS)
                    found.append(
                        self._remainder_data(_rows.take(inputs, rows), None if targets is None else targets[rows])
                    )
                    if (count := count + len(found[-1][0])) > 2 * limit:
                        found, count = [_sample(found, limit)], limit
        _, points, mean, values = _sample(found, limit)
        self.remainder.fit(kernel, points, mean, values, self.variance_scale)

    def _remainder_data(self, inputs: Any, targets: Tensor | None) -> list[Tensor]:
        """Each row's hash, what the prior reads of it, the members' mean and the targets."""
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
        targets = targets.to(mean).reshape(mean.shape)
        return [_rows.row_keys((rows, targets.nan_to_num())).to(rows.device), rows, mean, targets]

    def note_training(self) -> None:
        super().note_training()
        if self.remainder is not None:
            self.remainder.clear()

    def restart(self) -> None:
        if self.remainder is not None:
            self.remainder.clear()
        super().restart()

    def process(self, x: Any) -> Process:
        """The terms of q's joint covariance at ``x``, with the remainder and any later observations."""
        members = self._members(x)
        return self._process(self._points(x, members), members)

    def _members(self, x: Any) -> Moments:
        if self._without_tasks(x)[1] is not None:
            raise ValueError("With a remainder, task_indices works only for means and variances. Leave it out.")
        return self.member_moments(x)

    def _points(self, x: Any, members: Moments) -> Tensor:
        return self.prior_rows(x, members.mean.dim() - 2)

    def joint_distribution(self, x: Any) -> MultivariateNormal:
        """q at ``x`` with all its covariances. With a remainder these are dense, and in float64.

        Calling the model gives each value the same mean and variance, at a linear cost, but takes the remainder for
        independent between rows.
        """
        x = self._checked("inputs", x)
        if not self.has_remainder:
            return self.moments(x).distribution()
        q = self.process(x)
        return dense_normal(q.mean, q.covariance() * q.scale)

    def _process(self, rows: Tensor, members: Moments) -> Process:
        assert self.remainder is not None
        q = self.remainder(rows, members, self.variance_scale)
        return q if self.conditioning is None else self.conditioning(q)

    def _processes(self, x: Any, members: Moments) -> Iterator[Process]:
        """A few rows at a time, as each has a covariance with every stored row."""
        rows = self._points(x, members)
        diag = members.diag.expand(members.mean.shape)
        parts = rows, members.mean, members.root, diag
        for piece, *moments in zip(*(part.split(_CHUNK_ROWS, rows.dim() - 2) for part in parts), strict=True):
            yield self._process(piece, Moments(moments[0], moments[1], moments[2], None))

    def _add_remainder(self, x: Any, members: Moments) -> Moments:
        if torch.compiler.is_exporting() or members.mean.shape[-2] <= _CHUNK_ROWS:
            return self._process(self._points(x, members), members).moments(members)
        parts = [q.moments(replace(members, log_noise=None)) for q in self._processes(x, members)]
        mean, diag = torch.cat([q.mean for q in parts], -2), torch.cat([q.diag for q in parts], -2)
        log_noise = None if members.log_noise is None else members.log_noise.expand(mean.shape)
        return replace(members, mean=mean, root=torch.cat([q.root for q in parts], -3), diag=diag, log_noise=log_noise)

    def _observe(self, x: Any, noisy_targets: Callable[[Moments], tuple[Tensor, Tensor, Tensor | None]]) -> None:
        """Condition in place. ``noisy_targets`` gives the targets, the noise's variance and any C×C part of it."""
        members = self._members(x)
        check_room(self.conditioning, members.mean.shape[-2:].numel())
        q = self._process(self._points(x, members), members)
        targets, variance, shared = noisy_targets(q.moments(members))
        shape = members.mean.shape[-2:]
        noise = (variance + variance.new_zeros(shape)).flatten(-2).diag_embed()
        if shared is not None:
            noise = noise + torch.kron(torch.eye(shape[0]).to(noise), shared.contiguous())
        self.conditioning = observe(q, self.conditioning, targets, noise)

    def paths(self) -> "Paths":
        """The map from normal weights to functions drawn from q with its remainder."""
        return Paths(self)

    def _full_rank_functions(self, count: int) -> Callable[[Any], Tensor]:
        with evaluating(self.model):
            paths = self.paths()
        weights = torch.randn(paths.size, count)

        def functions(x: Any) -> Tensor:
            with evaluating(self.model):
                return paths(self._checked("inputs", x), weights)

        return functions

    def _load_remainder(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Give the remainder and its observations the shapes in ``state_dict``. They come and go with the weights."""
        device = self.variance_scale.device
        if f"{prefix}remainder.rows" not in state_dict:
            if self.remainder is not None and any(key.startswith(f"{prefix}ensemble.") for key in state_dict):
                self.remainder.clear()
            return
        if self.remainder is None:
            raise ValueError("This state was saved with a remainder. Build the model with one, as it was built then.")
        self.remainder.prepare_to_load(self.model, state_dict, f"{prefix}remainder.", device)
        if f"{prefix}conditioning.cholesky" in state_dict:
            self.conditioning = Observations()
            self.conditioning.make_room(state_dict, f"{prefix}conditioning.", device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "remainder" not in self._modules:  # Version 1 had none.
            self.__dict__.setdefault("remainder", None)


class Paths:
    """From inputs and …×size×S normal weights to the values of S functions, S×…×n×C."""

    def __init__(self, strategy: Any) -> None:
        self._strategy, self._remainder = strategy, strategy.remainder.rows
        self._features = PathFeatures(strategy.remainder, strategy.conditioning, strategy.ensemble.num_members - 1)
        self.size = self._features.size

    def __call__(self, x: Any, weights: Tensor, centred: bool = False) -> Tensor:
        if self._strategy.remainder is None or self._strategy.remainder.rows is not self._remainder:
            raise RuntimeError("The model has changed since these functions were drawn from it. Draw them again.")
        members, parts = self._strategy._members(x), []
        for q in self._strategy._processes(x, members):
            features = self._features(q)
            values = (features @ weights.to(features)).unflatten(-2, q.mean.shape[-2:])
            parts.append((values if centred else values + q.mean.unsqueeze(-1)).to(members.mean.dtype))
        return torch.cat(parts, -3).movedim(-1, 0)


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
