"""The DE-GP that the estimators train on encoded rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from ..ensembles import MLPEnsemble
from ..ensembles.mlp import BatchedLinear
from ..measurement.samplers import NearDataSampler
from ..models import DeepEnsembleGP
from .prior import RelevanceKernel, forest_relevance

# Standard deviations of the sine features' first frequencies, from smooth to fine, by the most features they
# are used for. On wide tables they cost more than they give.
_FREQUENCY_SCALES = {32: (0.4, 1.0, 2.4, 6.0), 64: (1.0, 4.0)}
_EXTRA_POINTS = 8  # Few are enough, since the prior's own part sees to the spread away from the rows.
# A prior wider than the fitted one lets α stay large, which spreads the members in gaps, without flattening the mean.
_PRIOR_WIDENING = 5.0


class PeriodicMLPEnsemble(MLPEnsemble):
    """SiLU networks that read each feature with a learned gain, and a few sines of the first ``num_continuous``.

    A plain MLP is slow to learn sharp changes along one feature, which tables are full of.

    Attributes:
        linear: The weights of a linear model, with its intercepts in the last row.
        linear_share: How far each output's mean is moved to the linear model's. The members' spread stays.
    """

    linear: Tensor
    linear_share: Tensor

    def __init__(
        self, num_features: int, hidden_features: Sequence[int], num_outputs: int, num_members: int, num_continuous: int
    ) -> None:
        super().__init__(num_features, hidden_features, num_outputs, num_members=num_members, activation=nn.SiLU)
        scales = torch.tensor(next((s for most, s in _FREQUENCY_SCALES.items() if num_continuous <= most), ()))
        shape = (num_members, 1, len(scales), num_continuous)
        self.frequency = nn.Parameter(torch.randn(shape) * scales.unsqueeze(-1))
        self.phase = nn.Parameter(torch.rand(shape) * 2 * torch.pi)
        self.gain = nn.Parameter(torch.ones(num_members, 1, 1, num_features))
        width = (*hidden_features, num_outputs)[0]
        self.layers[0] = BatchedLinear(num_features + len(scales) * num_continuous, width, num_members)
        self.register_buffer("linear", torch.zeros(num_features + 1, num_outputs))
        self.register_buffer("linear_share", torch.zeros(num_outputs))

    def columns(self) -> list[Tensor]:
        """Views of the parameters in the order and the shapes that `run_members` takes."""
        waves = (part.squeeze(1).unsqueeze(-1) for part in (self.frequency, self.phase))
        return [self.gain.squeeze(1).mT, *waves, *(part.mT for part in self.layers.parameters())]

    def evaluate_members(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        outputs = run_members(self.columns(), rows.T.expand(self.num_members, -1, -1)).mT
        outputs = outputs + self.linear_share * (self.linear_outputs(rows) - outputs.mean(0))
        return outputs if x.dim() == 2 else outputs.unflatten(1, x.shape[:-1])

    def linear_outputs(self, x: Tensor) -> Tensor:
        return x @ self.linear[:-1] + self.linear[-1]


def run_members(weights: Sequence[Tensor], x: Tensor) -> Tensor:
    """The outputs, M×C×n, of members on their own inputs, M×d×n. With the rows last, a step is a third faster."""
    gain, frequency, phase, first, bias, *others = weights
    continuous = frequency.shape[2]
    sines = torch.addcmul(phase, x[:, None, :continuous], frequency).sin() * gain[:, None, :continuous]
    hidden = torch.baddbmm(bias, first, torch.cat([x * gain, sines.flatten(1, 2)], 1))
    for weight, bias in zip(others[::2], others[1::2], strict=True):
        hidden = torch.baddbmm(bias, weight, silu(hidden))
    return hidden


class TabularModel(DeepEnsembleGP):
    """Regression has a noise output for each of its ``num_outputs``."""

    ensemble: Any
    export_advice = (
        "an estimator's model_ reads encoded rows and predicts scaled targets. Call the estimator's own export "
        "method, which includes the encoding and the scaling."
    )

    def __init__(
        self,
        num_features: int,
        hidden_features: Sequence[int],
        num_outputs: int,
        num_members: int,
        regression: bool,
        num_continuous: int | None = None,
    ) -> None:
        continuous = num_features if num_continuous is None else num_continuous
        super().__init__(
            PeriodicMLPEnsemble(num_features, hidden_features, num_outputs * (1 + regression), num_members, continuous),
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
