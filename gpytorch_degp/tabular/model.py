"""The DE-GP that the estimators train on encoded rows."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from ..ensembles import MLPEnsemble
from ..ensembles.mlp import BatchedLinear
from ..measurement.samplers import NearDataSampler
from ..models import DeepEnsembleGP, as_method
from ..models.ensemble_gp import EnsembleGPMethod
from .prior import RelevanceKernel, forest_relevance

# Standard deviations of the sine features' first frequencies, from smooth to fine, by the most features they
# are used for. On wide tables they cost more than they give.
_FREQUENCY_SCALES = {32: (0.4, 1.0, 2.4, 6.0), 64: (1.0, 4.0)}
_EXTRA_POINTS = 8  # More blur a table with little noise. The prior part's far field sees to gaps and tails.
# A prior wider than the fitted one lets α stay large, which spreads the members in gaps, without flattening the mean.
_PRIOR_WIDENING = 5.0


class PeriodicMLPEnsemble(MLPEnsemble):
    """SiLU networks that read each feature with a learned gain, and a few sines of the first ``num_continuous``.

    A plain MLP is slow to learn sharp changes along one feature, which tables are full of.

    Attributes:
        linear: The weights of a linear model, with its intercepts in the last row.
        linear_share: How far each output's mean is moved to the linear model's. The members' spread stays.
        noise_limit: For each output, the log noise past which the members have given up on a row, and its mean moves
            further to the linear model's.
        correction: What `partial_fit` has added to the mean, as weights on `last_hidden`, M×k×C.
    """

    linear: Tensor
    linear_share: Tensor
    noise_limit: Tensor
    correction: Tensor

    def __init__(
        self, num_features: int, hidden_features: Sequence[int], num_outputs: int, num_members: int, num_continuous: int
    ) -> None:
        super().__init__(num_features, hidden_features, num_outputs, num_members=num_members, activation=nn.SiLU)
        scales = next((s for most, s in _FREQUENCY_SCALES.items() if num_continuous <= most), ())
        shape = (num_members, 1, len(scales), num_continuous)
        self.frequency = nn.Parameter(torch.empty(shape))
        self.phase = nn.Parameter(torch.empty(shape).uniform_(0, 2 * torch.pi))
        if not self.frequency.is_meta:  # There, torch would first import its compiler, for seconds.
            self.frequency.data.normal_().mul_(torch.tensor(scales).unsqueeze(-1))
        self.gain = nn.Parameter(torch.ones(num_members, 1, 1, num_features))
        width = (*hidden_features, num_outputs)[0]
        self.layers[0] = BatchedLinear(num_features + len(scales) * num_continuous, width, num_members)
        self.register_buffer("linear", torch.zeros(num_features + 1, num_outputs))
        self.register_buffer("linear_share", torch.zeros(num_outputs))
        self.register_buffer("noise_limit", torch.full((num_outputs,), torch.inf))
        self.register_buffer("correction", torch.zeros(num_members, self.columns()[-2].shape[-1] + 1, num_outputs))

    def columns(self) -> list[Tensor]:
        """Views of the parameters in the order and the shapes that `run_members` takes."""
        waves = (part.squeeze(1).unsqueeze(-1) for part in (self.frequency, self.phase))
        return [self.gain.squeeze(1).mT, *waves, *(part.mT for part in self.layers.parameters())]

    def evaluate_members(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        hidden, (*_, weight, bias) = self.last_hidden(rows), self.columns()
        outputs = hidden.mT @ torch.cat([weight, bias], -1).mT
        mean = outputs.mean(0)
        log_noise = mean.roll(mean.shape[-1] // 2, -1)  # A regressor's noise outputs follow its others.
        share = 1 - (1 - self.linear_share) * (self.noise_limit - log_noise).clamp_max(0).exp()
        outputs = outputs + share * (self.linear_outputs(rows) - mean)
        outputs = outputs + (hidden.mT @ self.correction).mean(0)
        return outputs if x.dim() == 2 else outputs.unflatten(1, x.shape[:-1])

    def last_hidden(self, x: Tensor) -> Tensor:
        """What each member's last layer reads of n rows, and a 1, M×k×n."""
        return pad(_last_hidden(self.columns(), x.T.expand(self.num_members, -1, -1)), (0, 0, 0, 1), value=1)

    def linear_outputs(self, x: Tensor) -> Tensor:
        return x @ self.linear[:-1] + self.linear[-1]


def run_members(weights: Sequence[Tensor], x: Tensor) -> Tensor:
    """The outputs, M×C×n, of members on their own inputs, M×d×n. With the rows last, a step is a third faster."""
    return torch.baddbmm(weights[-1], weights[-2], _last_hidden(weights, x))


def _last_hidden(weights: Sequence[Tensor], x: Tensor) -> Tensor:
    gain, frequency, phase, *layers = weights[:-2]
    continuous = frequency.shape[2]
    sines = torch.addcmul(phase, x[:, None, :continuous], frequency).sin() * gain[:, None, :continuous]
    hidden = torch.cat([x * gain, sines.flatten(1, 2)], 1)
    for weight, bias in zip(layers[::2], layers[1::2], strict=True):
        hidden = silu(torch.baddbmm(bias, weight, hidden))
    return hidden


class TabularModel(DeepEnsembleGP):
    """Regression has a noise output for each of its ``num_outputs``.

    With ``blank``, no random number is drawn: the members' weights are left for ``load_state_dict`` to assign.
    """

    ensemble: Any

    def __init__(
        self,
        num_features: int,
        hidden_features: Sequence[int],
        num_outputs: int,
        num_members: int,
        regression: bool,
        num_continuous: int | None = None,
        *,
        blank: bool = False,
    ) -> None:
        continuous, outputs = num_features if num_continuous is None else num_continuous, num_outputs * (1 + regression)
        with torch.device("meta") if blank else nullcontext():
            ensemble = PeriodicMLPEnsemble(num_features, hidden_features, outputs, num_members, continuous)
        super().__init__(
            ensemble,
            RelevanceKernel(num_features),
            measurement_sampler=NearDataSampler(
                -torch.ones(num_features), torch.ones(num_features), num_points=_EXTRA_POINTS
            ),
            diagonal_factor=0.01,
            prior_jitter=1e-3,
            noise_outputs=regression,
        )
        self.num_outputs, self.regression = num_outputs, regression
        self.architecture = num_features, tuple(hidden_features), num_outputs, num_members, regression, continuous

    @torch.no_grad()
    def span(self, x: Tensor) -> None:
        """Draw extra points over the range of these rows."""
        sampler = self.variational_strategy.measurement_sampler
        sampler.low.copy_(x.amin(0))
        sampler.high.copy_(x.amax(0))

    @torch.no_grad()
    def adapt(self, x: Tensor, y: Tensor) -> None:
        """Fit the prior, and the members' first gains, to standardised targets or class indicators, n×T."""
        kernel = self.covar_module
        if not self.regression:  # A few hundred labels say too little about which features matter.
            kernel.relevance.copy_(first := forest_relevance(x, y))
        kernel.fit(x, y.clamp(-6, 6))
        kernel.scale.mul_(_PRIOR_WIDENING)
        gain = kernel.relevance.sqrt() if self.regression else first
        self.ensemble.get_parameter("gain").copy_(gain / gain.square().mean().sqrt())


@as_method.register(TabularModel)
class _TabularMethod(EnsembleGPMethod):
    export_advice = (
        "an estimator's model_ reads encoded rows and predicts scaled targets. Call the estimator's own export "
        "method, which includes the encoding and the scaling."
    )
