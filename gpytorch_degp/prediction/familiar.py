"""What `fit` remembers of ordinary rows, and how a prediction's familiarity is read from that."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn

from .._internal.modes import evaluating
from .._internal.random import seeded
from .._internal.record import OrdinaryRows
from ..data import rows as _rows
from ..data.rows import Inputs
from ..distributions import Marginals
from ..likelihoods import as_observation_model
from ..models import Method
from .familiarity import Familiarity
from .novelty import Novelty
from .unusualness import WIDTH, doubt, sketch, summary_of

_MAX_ROWS, _FEWEST_HELD_OUT = 1024, 100


class HasFamiliarity:
    """The part of a prediction that says how ordinary its rows are."""

    @property
    def familiarity(self) -> Tensor:
        """For each row, the share of held-out or left-out rows that were at least as unusual, in (0, 1].

        Rejecting the rows under 0.05 loses about 5% of those that come from the training distribution.
        """
        found = self.__dict__.get("_familiarity")
        if found is None:
            raise AttributeError(
                "This model has no familiarity, which degp.fit learns at its end and further training ends. Train it "
                "with degp.fit, or after a loop of your own, call degp.calibrate on rows that it has not seen."
            )
        if isinstance(found, Evidence):
            found = self.__dict__["_familiarity"] = found.familiarity()
        return found


class Evidence:
    """The little that is kept of predicted rows, so that their familiarity costs next to nothing until it is read."""

    def __init__(self, ordinary: OrdinaryRows) -> None:
        self._ordinary, self._rows, self._scores = ordinary, [], []  # type: ignore[var-annotated]
        self._dtype, self._problem = torch.float32, ""

    def note_inputs(self, method: Method, x: Inputs) -> None:
        if (width := self._ordinary.get("width")) is not None:
            summary, expected = summary_of(method, x), width.shape[1]
            if summary is None or summary.shape[1] != expected:
                got = 0 if summary is None else summary.shape[1]
                self._problem = f"Expected rows of {expected} real values, as in fit, to judge familiarity, got {got}."
            else:
                self._rows.append(_standardised(sketch(summary), self._ordinary))

    def note_marginals(self, method: Method, scaled: Marginals) -> None:
        self._dtype = scaled.loc.dtype
        if (scores := self._ordinary.get("scores")) is not None:
            marginals = scaled.scale_variance(1 / method.variance_scale)
            self._scores.append(doubt(marginals, softmax=scores.shape[1] == 2))

    def familiarity(self, judge: "Judge | None" = None) -> Tensor:
        if self._problem:
            raise ValueError(f"{self._problem} Give the rows their size in training.")
        rows, scores = (torch.cat(parts) if parts else None for parts in (self._rows, self._scores))
        if judge is None:
            judge = Judge.of(self._ordinary, (self._rows or self._scores)[0].device)
        return judge(rows, scores).to(self._dtype)

    def attach(self, prediction: HasFamiliarity) -> None:
        prediction.__dict__["_familiarity"] = self


class Judge(nn.Module):
    """From rows' summaries and the posterior's doubts to their familiarity. It can be exported."""

    def __init__(self, ordinary: Any) -> None:
        super().__init__()
        self.novelty, scores = Novelty(), ordinary.get("scores")
        if "rows" not in ordinary:
            reference = self._joined(None, scores)
        else:
            left_out = self.novelty.fit(ordinary["rows"])
            reference = left_out if scores is None else self._joined(ordinary["held_out_rows"], scores)
        self.familiarity = Familiarity().fit(reference)

    @classmethod
    def of(cls, ordinary: OrdinaryRows, device: torch.device) -> "Judge":
        if ordinary.judge is None:
            with torch.no_grad(), torch.inference_mode(False):
                ordinary.judge = cls(ordinary)
        return ordinary.judge.to(device)

    def _joined(self, rows: Tensor | None, scores: Tensor | None) -> Tensor:
        if rows is None:
            assert scores is not None
            return scores
        novelty = self.novelty(rows).unsqueeze(-1)
        return novelty if scores is None else torch.cat([novelty, scores[:, :1]], 1)

    def read(self, method: Method, x: Inputs, scaled: Marginals) -> Tensor:
        """The familiarity of the rows ``x``, at which the method that this was made for has these marginals."""
        assert method.record.ordinary_rows is not None
        evidence = Evidence(method.record.ordinary_rows)
        evidence.note_inputs(method, x)
        evidence.note_marginals(method, scaled)
        return evidence.familiarity(self)

    def forward(self, rows: Tensor | None, scores: Tensor | None) -> Tensor:
        return self.familiarity(self._joined(rows, scores))


def _standardised(rows: Tensor, ordinary: OrdinaryRows) -> Tensor:
    centre, scale = (ordinary[name].to(rows.device) for name in ("centre", "scale"))
    return ((rows.double() - centre) / scale).clamp(-1e15, 1e15).float()


@torch.no_grad()
def learn_familiarity(method: Method, likelihood: Likelihood, training: Any, held_out: Any = None) -> None:
    """Remember what ordinary rows look like to the model as it now is.

    A row is judged by its novelty among the training rows, and by the posterior's doubt about it. The doubt needs rows
    that the weights have not seen: ``held_out``, or the ``left_out`` marginals that a method may declare.

    Args:
        method: The trained model.
        likelihood: The one it was trained with.
        training: Batches of its training rows, as `fit` holds them.
        held_out: Batches of other rows.
    """
    ordinary, observations = OrdinaryRows(), as_observation_model(likelihood)

    def doubts(parts: Iterable[Marginals]) -> Tensor:
        found = []
        for part in parts:
            row = part[:1]
            classes = part.output_shape is None and observations.kind(row.loc, row.log_noise) == "classes"
            found.append(doubt(part, softmax=classes and part.loc.shape[-1] > 1))
        return torch.cat(found).cpu()

    with seeded(0), evaluating(method, likelihood):
        held = [] if held_out is None else list(_sample(held_out))
        enough = sum(map(_rows.count, held)) >= _FEWEST_HELD_OUT
        if (left_out := getattr(method, "left_out", None)) is not None and not enough:
            ordinary["scores"] = doubts(left_out[rows] for rows in torch.arange(left_out.loc.shape[1]).split(256))
        else:
            rows = _summaries(method, _sample(training), ordinary)
            if rows is not None:
                ordinary["rows"] = rows
            if rows is None or enough:
                held_rows = None if rows is None else _summaries(method, held, ordinary)
                # The doubt about dense outputs would change with a row's padding.
                if rows is None or (held_rows is not None and method.marginals(held[0]).output_shape is None):
                    ordinary["scores"] = doubts(map(method.marginals, held or _sample(training)))
                    ordinary.update({} if held_rows is None else {"held_out_rows": held_rows})
    usable = not any(values.isnan().any() for values in ordinary.values())
    method.record.ordinary_rows = ordinary if usable else None


def _sample(rows: Any) -> Iterator[Inputs]:
    if getattr(rows, "size", None) is not None and rows.num_rows > _MAX_ROWS:
        rows = rows.subset(torch.randperm(rows.num_rows, generator=torch.Generator().manual_seed(0))[:_MAX_ROWS])
    count = 0
    for batch in rows:
        x = batch.x if batch.weight is None else _rows.take(batch.x, batch.weight > 0)
        yield from _rows.chunks(x, 64)
        if (count := count + _rows.count(x)) >= _MAX_ROWS:
            return


def _summaries(method: Method, batches: Iterable[Inputs], ordinary: OrdinaryRows) -> Tensor | None:
    """The rows' summaries, if they all have one of the same width. The first call sets the columns' scales."""
    parts, width = [], ordinary.get("width")
    for x in batches:
        summary = summary_of(method, x)
        if summary is None or summary.shape[1] != (width := summary[:0] if width is None else width).shape[1]:
            return None
        parts.append(sketch(summary).cpu().double())
    rows = torch.cat(parts)
    if "width" not in ordinary:
        assert width is not None
        scale, centre = torch.std_mean(rows, 0, correction=0)
        scale = scale.where(scale > 1e-12 * centre.abs(), centre.abs().where(centre != 0, 1))
        # Only raw columns can differ in their units.
        alike = width.shape[1] > WIDTH or hasattr(method.record, "row_summary")
        scale = rows.var(0, correction=0).mean().sqrt().clamp_min(1e-300).expand_as(scale).clone() if alike else scale
        # The width is a shape, which an exported graph can read.
        ordinary.update(width=torch.empty(width.shape), centre=centre, scale=scale)
    return _standardised(rows, ordinary)
