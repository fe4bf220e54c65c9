"""Running the members on a training batch and its extra points."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..data import rows as _rows
from ..data.rows import Inputs
from ..distributions.moments import Moments
from ..measurement.samplers import MeasurementSampler, NearDataSampler
from .inducing import Prior
from .measurement import Measurement
from .posterior import EnsemblePosterior
from .step import LEARNING_ROWS, sampled_outputs, training_call

_DEFAULT_EXTRA_POINTS = 16


class MeasuresBatches(EnsemblePosterior):
    """The part of `EnsembleVariationalStrategy` that turns a training batch into a `Measurement`."""

    measurement_sampler: MeasurementSampler | None

    def _measure(self, x: Inputs, prior_options: dict[str, Any], rows_first: bool) -> Measurement:
        if self.conditioning is not None:
            raise RuntimeError(
                "This model comes from get_fantasy_model, and training would invalidate its update. To predict, call "
                "eval(). To refit, train the original model on the old and the new data together."
            )
        extra = self._extra_points(x)
        row_dim, num_rows = self.ensemble.row_dim(x) if isinstance(x, Tensor) else 0, None
        if row_dim > 0 and isinstance(x, Tensor) and isinstance(extra, Tensor):
            # Every entry of a batch of inputs gets the same extra points.
            num_rows, x, extra = x.shape[row_dim], torch.cat([x, extra.expand(*x.shape[:row_dim], -1, -1)], -2), None
        outputs = self._run_members(x, extra)
        moments = self._moments(outputs, x, per_row=False, rows_first=rows_first)
        seed = 0 if moments.output_shape is None else int(torch.randint(2**31, (), device="cpu"))
        return Measurement(x, extra, moments, prior_options, seed, num_rows)

    def _run_members(self, x: Inputs, extra: Inputs | None) -> Tensor:
        # With inducing points the members learn from a loss of their own, which must not move what made their inputs.
        outputs = self.ensemble(_rows.apply(Tensor.detach, x) if self.has_inducing_points else x, extra)
        noted = self.trained and not self.calibrated and self.seen_rows is None and not self.has_remainder
        if not noted and outputs.requires_grad and not torch.compiler.is_compiling():
            outputs.register_hook(lambda _: self.note_training())
        return outputs

    def _extra_points(self, x: Any) -> Inputs | None:
        sampler = self.measurement_sampler
        bounds = None if self.has_inducing_points else getattr(self.ensemble, "measurement_box", None)
        if sampler is None and bounds is not None and isinstance(x, Tensor):
            low, high = bounds
            if x.shape[-1] == len(low):  # If not, the ensemble says so.
                sampler, x = NearDataSampler(low, high, num_points=_DEFAULT_EXTRA_POINTS, move="line"), x.detach()
        if sampler is None:
            return None
        if isinstance(x, Tensor):
            x = x.flatten(0, self.ensemble.row_dim(x))
        extra: Any = sampler(x)
        if isinstance(extra, Tensor | dict | tuple) and _rows.first(extra).numel() == 0:
            return None
        extra = self._checked("extra measurement points", extra)
        own, given = _rows.row_shapes(x), _rows.row_shapes(extra)
        if isinstance(x, Tensor):  # Only tokens can be of another length.
            alike = own == given or (isinstance(extra, Tensor) and not x.is_floating_point() and len(own) == len(given))
        else:
            alike = not isinstance(extra, Tensor) and own.keys() == given.keys()
        if not alike:
            raise ValueError(f"Expected extra measurement points shaped like a row of the inputs, {own}, got {given}.")
        return extra

    def _with_inducing_points(self, measurement: Measurement, prior: Prior) -> Measurement:
        assert self.inducing_part is not None
        members, extra = measurement.moments, measurement.extra
        rows = torch.cat([self._points(x, members) for x in (measurement.batch, extra) if x is not None], -2)
        num_rows = measurement.scored.mean.shape[-2]
        moments, kl = training_call(self.inducing_part, prior, rows, members, self._basis, num_rows)
        return replace(measurement, moments=moments, own_kl=kl)

    def _is_large(self, x: Inputs, rows_first: bool) -> bool:
        """Whether the members should learn from a sample of these rows. A GPU takes all in about the same time."""
        if self.inducing_part is None or self.measurement_sampler is not None or self.conditioning is not None:
            return False
        plain = not isinstance(x, Tensor) or x.dim() == 2 or (rows_first and self.ensemble.row_dim(x) == 0)
        return plain and _rows.count(x) > 2 * LEARNING_ROWS and _rows.first(x).is_cpu and torch.is_grad_enabled()

    def _measure_large(self, x: Inputs, prior_options: dict[str, Any]) -> Measurement:
        assert self.inducing_part is not None

        def members(hidden: Tensor, chosen: Tensor) -> Moments:
            outputs = sampled_outputs(self.ensemble, x, hidden, chosen, self._run_members(_rows.take(x, chosen), None))
            return self._not_dense(self._moments(outputs, x, per_row=False, rows_first=True))

        prior, rows = self._prior(prior_options), self._real_rows(x)
        moments, kl = training_call(self.inducing_part, prior, rows, members, self._basis, len(rows))
        return Measurement(x, None, moments, prior_options, own_kl=kl)
