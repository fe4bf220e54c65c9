"""The DE-GP that the estimators train on standardised rows."""

from collections.abc import Sequence
from copy import deepcopy

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn

from ..ensembles import MLPEnsemble
from ..ensembles.mlp import BatchedLinear
from ..mlls import Regularizer
from ..models import DeepEnsembleGP, Objective, TrainingSet, as_method
from ..models.ensemble_gp import EnsembleGPMethod
from ._prior import RelevanceKernel

# Standard deviations of the sine features' first frequencies, from smooth to fine, by the most features they
# are used for. On wide tables they cost more than they give.
_FREQUENCY_SCALES = {32: (0.4, 1.0, 2.4, 6.0), 64: (1.0, 4.0)}
_EXTRA_POINTS = 32
_PRIOR_ROWS = 256
_LOGIT_VARIANCE = 16.0
# A prior wider than the fitted one lets α stay large, which spreads the members in gaps, without flattening the mean.
_PRIOR_WIDENING = 5.0


class PeriodicMLPEnsemble(MLPEnsemble):
    """SiLU networks that read each feature and a few sines of it, at learned frequencies and with a learned gain.

    A plain MLP is slow to learn sharp changes along one feature, which tables are full of.
    """

    def __init__(self, num_features: int, hidden_features: Sequence[int], num_outputs: int, num_members: int) -> None:
        super().__init__(num_features, hidden_features, num_outputs, num_members=num_members, activation=nn.SiLU)
        scales = torch.tensor(next((s for most, s in _FREQUENCY_SCALES.items() if num_features <= most), ()))
        shape = (num_members, 1, len(scales), num_features)
        self.frequency = nn.Parameter(torch.randn(shape) * scales.unsqueeze(-1))
        self.phase = nn.Parameter(torch.rand(shape) * 2 * torch.pi)
        self.gain = nn.Parameter(torch.ones(num_members, 1, 1, num_features))
        width = (*hidden_features, num_outputs)[0]
        self.layers[0] = BatchedLinear(num_features * (1 + len(scales)), width, num_members)

    def embed(self, x: Tensor) -> Tensor:
        x = x.unsqueeze(1).expand(self.num_members, -1, -1, -1)
        return (torch.cat([x, torch.addcmul(self.phase, x, self.frequency).sin()], 2) * self.gain).flatten(2)


class FeatureResampler(nn.Module):
    """Training rows with a random share of their features redrawn over the features' range.

    In many dimensions, uniform points are all far from the data. These also fill the gaps beside it.
    """

    low: Tensor
    high: Tensor

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.register_buffer("low", -torch.ones(num_features))
        self.register_buffer("high", torch.ones(num_features))

    def forward(self, x: Tensor) -> Tensor:
        rows = x[torch.randint(len(x), (_EXTRA_POINTS,), device=x.device)]
        redrawn = torch.rand_like(rows) < torch.rand_like(rows[:, :1])
        return torch.where(redrawn, torch.lerp(self.low, self.high, torch.rand_like(rows)), rows)


class TabularModel(DeepEnsembleGP):
    """Fits its prior to the rows of its first training run. Regression has a noise output for each target."""

    adapted: Tensor

    def __init__(
        self, num_features: int, hidden_features: Sequence[int], num_outputs: int, num_members: int, regression: bool
    ) -> None:
        super().__init__(
            PeriodicMLPEnsemble(num_features, hidden_features, num_outputs * (1 + regression), num_members),
            RelevanceKernel(num_features),
            measurement_sampler=FeatureResampler(num_features),
            diagonal_factor=0.01,
            prior_jitter=1e-3,
            noise_outputs=regression,
        )
        self.num_outputs, self.regression = num_outputs, regression
        self.register_buffer("adapted", torch.tensor(False))

    @torch.no_grad()
    def span(self, x: Tensor) -> None:
        """Draw extra points over the range of these rows."""
        sampler = self.variational_strategy.measurement_sampler
        sampler.low.copy_(x.amin(0))
        sampler.high.copy_(x.amax(0))

    @torch.no_grad()
    def adapt(self, x: Tensor, y: Tensor) -> None:
        kernel = self.covar_module
        rows = torch.randperm(len(x))[:_PRIOR_ROWS]
        if self.regression:
            kernel.fit(x[rows], y[rows].clamp(-6, 6))
            kernel.scale.mul_(_PRIOR_WIDENING)
        else:  # Regression on the labels finds the relevant features, and logits need a wider range.
            labels = nn.functional.one_hot(y[rows], self.num_outputs).to(x.dtype)
            labels = labels - labels.mean(0)
            kernel.fit(x[rows], labels / labels.square().mean().sqrt().clamp_min(1e-3))
            kernel.scale.mul_(_LOGIT_VARIANCE)
        gain = kernel.relevance.sqrt()
        self.ensemble.get_parameter("gain").copy_(gain / gain.square().mean().sqrt())
        self.adapted.fill_(True)


@as_method.register(TabularModel)
class _TabularMethod(EnsembleGPMethod):
    _last_adaptation: tuple[TrainingSet, dict[str, Tensor]] | None = None

    def objective(
        self, likelihood: Likelihood, data: TrainingSet, kl_weight: float, regularizers: Sequence[Regularizer]
    ) -> Objective:
        # Done in each run, on that run's rows, so that the prior never sees the rows held out from it.
        if not self.model.adapted:
            self._adapt(data)
        return super().objective(likelihood, data, kl_weight, regularizers)

    def _adapt(self, data: TrainingSet) -> None:
        """Runs start from the same weights and seed, so those on the same rows can share the result.

        The final run on all rows keeps the last fold's prior too. Another sample of rows can give a very
        different one, which the fold's calibration would not suit.
        """
        batches, last = list(data), self._last_adaptation
        x = torch.cat([batch.x for batch in batches])
        if last is not None and (last[0] is data or last[0].num_rows < data.num_rows):
            self.model.load_state_dict(last[1])
        else:
            self.model.adapt(x, torch.cat([batch.y for batch in batches]))
            self._last_adaptation = data, deepcopy(self.model.state_dict())
        self.model.span(x)
