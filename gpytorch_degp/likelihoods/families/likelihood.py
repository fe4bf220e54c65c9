"""The families as a likelihood."""

import json
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints

from ..._internal.checks import check_rows
from ..._internal.settings import PREFIX
from ...distributions import AdditiveNoise, Marginals
from ...distributions.outcomes import Support
from .._base import ForwardLikelihood
from ..packed import Observed, each_target, is_exposed
from .checks import described
from .choice import candidates
from .family import BINARY_NOISE, Family
from .laws import Law, Outputs, draw, law
from .linearized import Linearized

_LOG_NOISE_RANGE = (-16.0, 16.0)
_FIRST_RAW_DEG_FREE = math.log(6.0)
_STORED_BYTES = 1280  # For each family, so that the state dict's shapes do not change with what is fitted.


class TargetLikelihood(ForwardLikelihood):
    """Real numbers, amounts or counts on their raw scale, with limits, censoring and exposure.

    It takes each target's family and unit from the training targets, so the members model values of unit size. They
    need `num_outputs` outputs. With ``noise_outputs=True`` on the model, and twice as many, the noise depends on the
    input. Pass exposures and censoring with the targets, through `pack_targets`.

    Args:
        y: The training targets: n, n×C, or packed.
        distribution: ``"auto"``, ``"symmetric"``, ``"skewed"``, ``"positive"``, ``"count"``, ``"zero_inflated"``,
            ``"binary"`` or ``"multimodal"``, or a list with one for each target.
        bounds: (low, high), of which either may be None, or a list with a pair for each target. A target at a limit
            stands for one at or beyond it, and predictions are of the limited value. By default ``"auto"`` takes a
            pile of targets at either end for a limit.
        sample_weight: Those that `fit` will get. Rows of weight 0 then set no scale.

    Attributes:
        num_outputs: The function values that one row needs.

    Example:
        >>> likelihood = TargetLikelihood([120.0, 0.0, 4500.0, 0.0, 830.0], "zero_inflated")
        >>> likelihood.num_outputs, likelihood.names
        (2, ['zero_inflated'])
    """

    reads_log_noise = True

    def __init__(
        self, y: Any, distribution: str | Sequence[str] = "auto", *, bounds: Any = None, sample_weight: Any = None
    ) -> None:
        observed = Observed.of(y := check_rows("targets", y, missing=True))
        if sample_weight is not None:
            observed = observed._replace(
                exposure=observed.exposure * (each_target("sample_weight", sample_weight, observed.low) > 0)
            )
        about = described(observed.low.shape[1], distribution, bounds)
        self._build(
            [candidates(observed.column(c), *each, exposed=is_exposed(y))[0] for c, each in enumerate(about)], None
        )

    @classmethod
    def of(cls, families: Sequence[Family], num_outputs: int | None = None) -> Self:
        """For families that are already chosen. Outputs beyond those that they need are ignored."""
        likelihood = cls.__new__(cls)
        likelihood._build(families, num_outputs)
        return likelihood

    def _build(self, families: Sequence[Family], num_outputs: int | None) -> None:
        super().__init__()
        self.families = list(families)
        self.num_outputs = num_outputs or len(families) * max(family.slots for family in families)
        self.log_scale = nn.Parameter(torch.zeros(self.num_outputs))
        self.log_offset = nn.Parameter(torch.full((self.num_outputs,), _LOG_NOISE_RANGE[0]))
        self.raw_deg_free = nn.Parameter(torch.tensor(_FIRST_RAW_DEG_FREE))

    @property
    def names(self) -> list[str]:
        """The name of each target's family."""
        return [family.name for family in self.families]

    @property
    def bounds(self) -> list[tuple[float | None, float | None]]:
        """Each target's limits, whether they were given or noticed."""
        ends = ((family.lower, family.upper) for family in self.families)
        return [(low if low > -math.inf else None, high if high < math.inf else None) for low, high in ends]

    @property
    def has_exposure(self) -> bool:
        return any(family.exposure is not None for family in self.families)

    @property
    def support(self) -> Support:
        """The smallest that holds all targets."""
        lower, upper = min(f.least for f in self.families), max(f.upper for f in self.families)
        return Support(lower, upper, whole=all(family.whole for family in self.families))

    @property
    def deg_free(self) -> Tensor:
        """The Student-t's degrees of freedom in predictions. Above 2, so that a variance exists."""
        return 2.5 + self.raw_deg_free.clamp_max(5).exp()

    def noise(self, log_noise: Tensor | None) -> Tensor:
        """Each output's squared scale of noise, or its dispersion: b·exp s(x) + c, for the members' noise output s.

        `calibrate` fits b and c. Training learns b only if there is no such output.
        """
        if log_noise is not None and self.training:
            return self.raw_noise(log_noise)
        raw = self.raw_noise(torch.zeros_like(self.log_scale) if log_noise is None else log_noise)
        return self.log_scale.exp() * raw + self.log_offset.exp()

    def raw_noise(self, log_noise: Tensor) -> Tensor:
        noise = log_noise.clamp(*_LOG_NOISE_RANGE).exp()
        binary = [family.base == "binary" for family in self.families] * (self.num_outputs // len(self.families))
        return noise.masked_fill(noise.new_tensor(binary) > 0, BINARY_NOISE) if any(binary) else noise

    @torch.no_grad()
    def reset_calibration(self) -> None:
        first = (self.log_scale, 0), (self.log_offset, _LOG_NOISE_RANGE[0]), (self.raw_deg_free, _FIRST_RAW_DEG_FREE)
        for parameter, value in first:
            if parameter.requires_grad:
                parameter.data.fill_(value)
        self.families = [family._replace(skew=None, stretch=1.0, widest=math.inf) for family in self.families]

    def outputs(self, marginals: Marginals, column: int) -> Outputs:
        """One target's part of the posterior."""
        parts = marginals.loc, marginals.component_variance, self.noise(marginals.log_noise).expand_as(marginals.loc)
        return Outputs(*(part[..., column :: len(self.families)] for part in parts))

    def law(self, marginals: Marginals, exposure: Tensor, column: int, family: Family | None = None) -> Law:
        """One target's predictive distribution, at exposures n×C. Everything must be in float64."""
        mixing = AdditiveNoise(self.deg_free, self.deg_free).mixing()
        return law(family or self.families[column], self.outputs(marginals, column), mixing, exposure[:, column])

    def draw(
        self,
        marginals: Marginals,
        values: Tensor,
        log_noise: Tensor | None,
        exposure: Tensor,
        random: np.random.Generator,
    ) -> Tensor:
        """Targets, D×n×C, for D functions from this posterior, D×n×O."""
        noise, count, columns = self.noise(log_noise).expand_as(values), len(self.families), []
        for c, family in enumerate(self.families):
            own = self.outputs(marginals, c), values[..., c::count], noise[..., c::count]
            columns.append(draw(family, *own, self.deg_free.item(), exposure[:, c], random))
        return torch.stack(columns, -1).where(exposure > 0, 0)

    def linearized(self, y: Any, loc: Tensor, log_noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each row's score, d log p(y | f) / df, and its information about f, at these outputs. All are n×O."""
        noise = self.noise(log_noise).detach().double().expand_as(loc)
        return Linearized(self.families, torch.as_tensor(y, device=loc.device))(loc.double(), noise)

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Distribution:
        """p(y | f) at an exposure of 1, given the keyword ``log_noise`` if the members have that output."""
        values, log_noise = function_samples, kwargs.get("log_noise")
        if self.num_outputs == 1:
            values, log_noise = values.unsqueeze(-1), None if log_noise is None else log_noise.unsqueeze(-1)
        return _Outcome(self, values, log_noise)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:  # As with the other settings.
            texts = [list(json.dumps(family._asdict()).encode().ljust(_STORED_BYTES)) for family in self.families]
            destination[f"{prefix}{PREFIX}families"] = torch.tensor(texts, dtype=torch.float32, device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if (stored := state_dict.pop(f"{prefix}{PREFIX}families", None)) is not None:
            self.families = [Family(**json.loads(bytes(text))) for text in stored.round().long().tolist()]
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class _Outcome(Distribution):
    """The laws at known function values, in the shape that GPyTorch expects: …×n for one target, and else …×n×C."""

    def __init__(self, likelihood: TargetLikelihood, values: Tensor, log_noise: Tensor | None) -> None:
        self._likelihood, self._dtype, count = likelihood, values.dtype, len(likelihood.families)
        rows = [None if v is None else v.expand_as(values).double().flatten(0, -2)[None] for v in (values, log_noise)]
        assert rows[0] is not None
        self._marginals = Marginals(rows[0], log_noise=rows[1])
        self._ones = rows[0].new_ones(rows[0].shape[1], count)
        super().__init__(values.shape[:-1] + ((count,) if count > 1 else ()), validate_args=False)

    def _each(self, function: Any, value: Tensor | None = None) -> Tensor:
        columns = self._ones if value is None else value.expand(self.batch_shape).double().reshape(self._ones.shape)
        laws = (self._likelihood.law(self._marginals, self._ones, c) for c in range(columns.shape[1]))
        results = [function(law, column) for law, column in zip(laws, columns.T, strict=True)]
        return torch.stack(results, -1).reshape(self.batch_shape).to(self._dtype)

    @property
    def support(self) -> Any:
        own = self._likelihood.support
        return (constraints.integer_interval if own.whole else constraints.interval)(own.lower, own.upper)

    @property
    def mean(self) -> Tensor:
        return self._each(lambda law, _: law.moments()[0])

    @property
    def variance(self) -> Tensor:
        return self._each(lambda law, _: sum(law.moments()[1:]))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._each(lambda law, y: law.log_prob(Observed(y, y, torch.ones_like(y))), value)

    def cdf(self, value: Tensor) -> Tensor:
        return self._each(lambda law, y: law.cdf(y), value)

    def icdf(self, value: Tensor) -> Tensor:
        return self._each(lambda law, probability: law.quantile(probability), value)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        marginals, random = self._marginals, np.random.default_rng(int(torch.randint(2**62, ())))
        values = marginals.loc.expand(math.prod(sample_shape), -1, -1)
        draws = self._likelihood.draw(marginals, values, marginals.log_noise, self._ones, random)
        return draws.reshape((*sample_shape, *self.batch_shape)).to(self._dtype)
