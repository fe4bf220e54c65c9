"""How the prior reaches a prediction: a `PriorPart` turns the members' moments at some rows into a `Process`.

Marginals, joint distributions, conditioning and sampled functions all come from that process, whichever part made it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from ..distributions.moments import Moments
from ..gp.paths import PathFeatures, anchor_count, rows_around
from ..gp.process import Process
from ..gp.reader import Forward

CHUNK_ROWS = 1024


@dataclass(frozen=True)
class Prior:
    """The model's prior, as a call needs it.

    Attributes:
        forward: The model's.
        lead: The shape of the batch of GPs, which the rows have before their last two dimensions.
        trainable: The parameters of ``forward`` that need a gradient.
    """

    forward: Forward
    lead: torch.Size
    trainable: Sequence[Tensor]


class PriorPart(Protocol):
    """Inducing points, or a `Remainder`."""

    @property
    def landmarks(self) -> Tensor:
        """Points among the data, m×d."""

    @property
    def num_outputs(self) -> int:
        """0 until it is known."""

    @property
    def token(self) -> object:
        """Another object whenever the part has been trained or fitted."""

    def process(self, prior: Prior, rows: Tensor, members: Moments, variance_scale: Tensor) -> Process:
        """q at ``rows`` (…×n×d), where the members alone give the calibrated ``members``."""


def in_chunks(rows: Tensor, members: Moments) -> Iterator[tuple[Tensor, Moments]]:
    """A few rows at a time, as each has a covariance with every landmark."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing() or members.mean.shape[-2] <= CHUNK_ROWS:
        yield rows, members
        return
    parts = rows, members.mean, members.root, members.diag.expand(members.mean.shape)
    for piece, mean, root, diag in zip(*(part.split(CHUNK_ROWS, rows.dim() - 2) for part in parts), strict=True):
        yield piece, Moments(mean, root, diag, None)


def marginals(processes: Iterable[Process], members: Moments) -> Moments:
    """Each value's exact mean and variance, from the processes at consecutive chunks of the ``members``' rows."""
    q, *others = parts = [process.moments(members.mean.dtype) for process in processes]
    if others:
        mean, diag = torch.cat([q.mean for q in parts], -2), torch.cat([q.diag for q in parts], -2)
        q = Moments(mean, torch.cat([q.root for q in parts], -3), diag, None)
    return q if members.log_noise is None else replace(q, log_noise=members.log_noise.expand(q.mean.shape))


def silent_members(rows: Tensor, outputs: int, rank: int, dtype: torch.dtype | None = None) -> Moments:
    """The moments of members that are all 0 at …×n×d rows."""
    root = rows.new_zeros(
        *rows.shape[:-1], outputs, rank, dtype=torch.promote_types(dtype or rows.dtype, torch.float32)
    )
    return Moments(root[..., 0], root, root[..., 0], None)


class Paths:
    """From inputs and …×size×S normal weights to the values of S functions drawn from q, S×…×n×C.

    Args:
        part: The strategy's.
        at_rows: Gives the process at rows of the prior, for members that are 0 there.
        at_inputs: Gives the process at each chunk of the model's inputs.
        condition: Adds any later observations to a process.
        dtype: That of the values.
    """

    @torch.no_grad()
    def __init__(
        self,
        part: PriorPart,
        at_rows: Callable[[Tensor], Process],
        at_inputs: Callable[[Any], Iterable[Process]],
        condition: Callable[[Process], Process],
        dtype: torch.dtype,
    ) -> None:
        self._part, self._token, self._at_inputs, self._dtype = part, part.token, at_inputs, dtype
        if not part.num_outputs or part.landmarks.dim() != 2 or not part.landmarks.numel():
            raise ValueError("Expected one GP that has seen its inputs. Train it, or call choose_inducing_points.")
        # The members may read more than the prior does, so the anchors are values of the prior's part alone.
        q = at_rows(rows_around(part.landmarks, anchor_count(part.num_outputs)))
        self._features = PathFeatures(condition(replace(q, gate=torch.ones_like(q.gate))))
        self.size = self._features.size

    def __call__(self, x: Any, weights: Tensor, centred: bool = False) -> Tensor:
        if self._part.token is not self._token:
            raise RuntimeError("The model has changed since these functions were drawn from it. Draw them again.")
        parts = []
        for q in self._at_inputs(x):
            features = self._features(q)
            values = (features @ weights.to(features)).unflatten(-2, q.mean.shape[-2:])
            parts.append((values if centred else values + q.mean.unsqueeze(-1)).to(self._dtype))
        return torch.cat(parts, -3).movedim(-1, 0)
