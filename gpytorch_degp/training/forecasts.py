"""Finding the time among a model's inputs, and how fast its variance should grow past the data."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import scipy
import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn

from .._internal.modes import evaluating
from .._internal.random import seeded
from ..data.batches import Rows
from ..data.rows import Batch, Inputs
from ..data.sampling import sample_batches
from ..distributions import Marginals
from ..distributions.normal import ensemble_normal
from ..gp.drift import Forecasts, forecast_errors, growth_rate
from ..gp.reader import PriorValues
from ..gp.sites import Sites
from ..likelihoods import as_observation_model
from ..models import as_method
from ..models.ensemble_gp import EnsembleGPMethod
from ..prediction.calibration import HeldOut
from ..variational.diagnosis import interim
from ..variational.drift import Drift
from .targets import Sample

_MAX_ROWS, _LEAST_ROWS = 600, 10
_FOLLOWS_TIME = 0.99
"""The rank correlation from which a column counts as the time."""


class Timeline:
    """The column of a model's inputs that orders its rows. `find` builds it.

    Attributes:
        sign: −1 if the column falls as time goes on.
    """

    def __init__(self, method: EnsembleGPMethod, likelihood: Likelihood, column: int, sign: int) -> None:
        self._method, self._strategy, self._likelihood = method, method.strategy, likelihood
        self.column, self.sign, self._earlier = column, sign, self._strategy.record.drift
        self._rate: Tensor | None = None

    @classmethod
    @torch.no_grad()
    def find(cls, model: nn.Module, likelihood: Likelihood, rows: Rows, sample: Sample) -> "Timeline | None":
        """The only column of the inputs, or the one that follows the rows' ``times``."""
        method, times = as_method(model), rows.columns.get("times")
        if not isinstance(method, EnsembleGPMethod) or method.has_own_call:
            return None
        if not as_observation_model(likelihood).predicts_values:
            return None
        if isinstance(x := sample.x, dict) and "task_indices" in x:
            return None
        timeline = cls(method, likelihood, 0, 1)
        with timeline._reading():
            if times is None:
                single = isinstance(x, Tensor) and x[0].numel() == 1
                single = single and (table := timeline._rows(x)).shape[1] == 1 and table.is_floating_point()
                return timeline if single else None
            batch, *others = sample_batches(rows.sample(_MAX_ROWS), _MAX_ROWS)
            table = timeline._rows(batch.x)
        if others or batch.index is None or not table.is_floating_point():
            return None
        columns = torch.cat([times[batch.index].double().unsqueeze(-1), table.double().cpu()], 1)
        ranks = torch.from_numpy(scipy.stats.rankdata(columns, axis=0))
        ranks = nn.functional.normalize(ranks - ranks.mean(0), dim=0)
        correlations = ranks[:, 0] @ ranks[:, 1:]
        best = int(correlations.abs().argmax())
        timeline.column, timeline.sign = best, int(correlations[best].sign())
        return timeline if correlations[best].abs() >= _FOLLOWS_TIME else None

    @torch.no_grad()
    def explain(self, held_out: HeldOut, rows: Rows, training: Rows, final: Rows) -> None:
        """Give a fold's held-out ``rows`` the drift past its ``training`` rows, so that no noise has to stand for it.

        If most lie past them, they are forecasts by the model itself, and may show a faster drift than its prior's do.
        """
        with self._reading():
            if (rate := self._backtest(final)) is None or (drift := self._drift(training, rate)) is None:
                return
            table = torch.cat([self._rows(batch.x) for batch in rows])
            distances = drift.distances(table).sum(-1)
            if (distances > 0).double().mean() > 0.5:
                q = Marginals(**held_out["marginals"])
                sites = self._sites(q, Batch(table, held_out["y"]).carrying(held_out["weight"], held_out["noise"]))
                forecasts = Forecasts(sites.observed - sites.mean, sites.variance + 1 / sites.precision, distances)
                self._rate = rate = rate.maximum(growth_rate(forecasts))
        held_out["added"] = drift._replace(rate=rate).variance(table)

    @torch.no_grad()
    def store(self, rows: Rows) -> None:
        """Give the model its drift past these training rows, and any that it was trained on before."""
        record = self._strategy.record
        with self._reading():
            if (rate := self._backtest(rows)) is not None:
                drift = self._drift(rows, rate / record.variance_scale)  # That multiplies all of q's covariance.
                record.drift = None if drift is None else torch.cat(list(drift))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with seeded(0), interim(), evaluating(self._method, self._likelihood):
            yield

    def _rows(self, x: Inputs) -> Tensor:
        return self._strategy.prior_rows(self._strategy.ensemble.cast(x))

    def _drift(self, rows: Rows, rate: Tensor) -> Drift | None:
        times = [self._rows(batch.x)[:, self.column].double().aminmax() for batch in rows]
        ends = torch.stack([end for pair in times for end in pair])
        if self._earlier is not None and self._earlier[0] == self.column:
            ends = torch.cat([ends, self._earlier[1:3].to(ends)])
        low, high = ends.aminmax(dim=0, keepdim=True)
        return Drift(torch.full_like(low, self.column), low, high, rate) if low < high else None

    def _backtest(self, rows: Rows) -> Tensor | None:
        """r from an exact GP's forecasts, with the model's prior and the likelihood's sites. It is found once."""
        if self._rate is not None or rows.num_rows < _LEAST_ROWS:
            return self._rate
        batch = sample_batches(rows.sample(_MAX_ROWS), _MAX_ROWS)[0]
        q, table = self._method.marginals(batch.x), self._rows(batch.x)
        if q.output_shape is not None or as_observation_model(self._likelihood).kind(q.loc, q.log_noise) != "values":
            return None
        sites, prior = self._sites(q, batch), PriorValues(self._strategy.prior_forward, table)
        covariance = prior.block(every := slice(None), every)
        if prior.tasks > 1:
            covariance = torch.stack([covariance[0, c :: prior.tasks, c :: prior.tasks] for c in range(prior.tasks)])
        residuals, times = sites.observed - prior.mean, self.sign * table[:, self.column]
        spread = (sites.precision * (residuals - residuals.median(0).values).square()).sum(0) / sites.precision.sum(0)
        self._rate = growth_rate(forecast_errors(covariance, residuals, 1 / sites.precision, times), spread)
        return self._rate

    def _sites(self, q: Marginals, batch: Batch) -> Sites:
        observations, log_noise = (
            as_observation_model(self._likelihood),
            None if q.log_noise is None else q.log_noise[0],
        )
        known: dict[str, Any] = {} if batch.noise is None else {"noise": batch.noise}
        if not observations.reads_log_noise:
            log_noise = None

        def expected_log_prob(mean: Tensor, variance: Tensor) -> Tensor:
            normal = ensemble_normal(mean, mean.new_zeros(*mean.shape, 1), variance, log_noise)
            log_probs = observations.expected_log_prob(batch.y, normal, **known)
            return log_probs if batch.weight is None else log_probs * batch.weight.to(log_probs)

        return Sites.of(expected_log_prob, q.loc[0].double(), q.component_variance.double()).bounded()
