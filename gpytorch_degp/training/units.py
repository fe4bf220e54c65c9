"""Training on targets of any scale and offset.

GPyTorch's first values, and any optimiser's steps, suit targets of mean 0 and variance 1. For others, the parameters
that are in the targets' units start at the values that correspond to those, and are stepped in standard units. The
data stay as they are, so each parameter means what it means in GPyTorch.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from gpytorch import kernels, means, variational
from gpytorch.likelihoods import Likelihood
from gpytorch.models import ExactGP
from gpytorch.utils.transforms import inv_softplus
from torch import Tensor, nn
from torch.nn.functional import softplus

from .._internal.modes import device_of, evaluating
from .._internal.random import seeded
from .._internal.scaling import Scaling
from ..data.rows import Inputs
from ..data.sampling import sample_rows
from ..distributions.normal import variance_of
from ..likelihoods import as_observation_model
from ..likelihoods.protocol import AdditiveObservations
from ..likelihoods.stock import DEFAULT_NOISE_FLOOR
from ..models import as_method
from ..models.ensemble_gp import EnsembleGPMethod
from ..variational.diagnosis import interim
from .targets import Sample

_STANDARD = 4.0
"""Targets count as standard if their mean is at most this, and their spread is within this factor of 1."""
_IMPLAUSIBLE = 10.0
"""A prior that has no scale to set is rescaled if its spread misses the targets' by this factor."""
_FLOAT32_OFFSET, _FLOAT32_SPREAD = 1e3, 1e7
"""Float32 would round f beyond this many spreads from 0, and its fourth power beyond this factor from 1."""
_MAX_VALUES = 10_000
_VARIANCES = {
    kernels.ScaleKernel: "raw_outputscale",
    kernels.LinearKernel: "raw_variance",
    kernels.ConstantKernel: "raw_constant",
    kernels.SpectralMixtureKernel: "raw_mixture_weights",
}


@dataclass
class Scaled:
    """A parameter whose value would be (value − ``center``)/``scale`` if the targets were standardised.

    Attributes:
        random: Whether GPyTorch draws its first value, in place of a raw value of 0.
    """

    owner: Any
    name: str
    scale: Tensor
    center: Tensor | float = 0.0
    random: bool = False

    def __post_init__(self) -> None:
        self.parameter = getattr(self.owner, self.name)
        self.constraint = self.owner._constraints.get(f"{self.name}_constraint")
        self.scale, self.center = (torch.as_tensor(part).to(self.parameter) for part in (self.scale, self.center))

    @property
    def is_plain(self) -> bool:
        """Whether it is trained, and is either its own value or goes through a softplus."""
        if self.constraint is None or not self.parameter.requires_grad:
            return self.parameter.requires_grad
        large = torch.full_like(self.parameter, 100.0)
        return self.constraint.enforced and torch.allclose(
            self.constraint.transform(large), self.constraint.lower_bound + large
        )

    @property
    def value(self) -> Tensor:
        """Above any lower bound."""
        return self.parameter.detach() if self.constraint is None else softplus(self.parameter.detach())

    def set(self, value: Tensor) -> None:
        self.parameter.data.copy_(value if self.constraint is None else inv_softplus(value))

    @property
    def is_unset(self) -> bool:
        """Whether the user has neither set it, nor frozen it, nor given it a prior or a constraint of another kind."""
        if not self.is_plain or self.owner._priors:
            return False
        if self.random:  # Then its size is nearer to 1 than to the targets'.
            size = self.value.abs() + 1e-30
            return bool(size.log().abs().sum() <= (size / self.scale).log().abs().sum())
        return not self.parameter.any()

    def start(self) -> None:
        self.set(self.center + self.scale * self.value)


def standardize_gradients(parts: Sequence[Scaled]) -> None:
    """Make each gradient that of the value which `in_standard_units` shows."""
    for part in parts:
        if (gradient := part.parameter.grad) is not None:
            gradient.mul_(part.scale if part.constraint is None else part.value / part.parameter.detach().sigmoid())


@contextmanager
def in_standard_units(parts: Sequence[Scaled]) -> Iterator[None]:
    """For an optimiser's step, each parameter holds its standard value, or if that is positive, its logarithm."""
    moved = []
    for part in (part for part in parts if part.parameter.grad is not None):
        standard = (part.value - part.center) / part.scale
        standard = standard if part.constraint is None else standard.log()
        moved.append((part, part.parameter.detach().clone(), standard))
        part.parameter.data.copy_(standard)
    try:
        yield
    finally:
        for part, raw, before in moved:
            change = part.parameter.detach() - before
            if part.constraint is None:
                part.parameter.data.copy_(raw + part.scale * change)
            else:
                part.parameter.data.copy_(raw.where(change == 0, inv_softplus(softplus(raw) * change.exp())))


class TargetUnits:
    """The units of some real targets, and what in a model and its likelihood has to follow them.

    Building it turns both to float64 if float32 could not hold f.

    Args:
        model: Any. Only one with our strategy or an `ExactGP` is changed.
        likelihood: Nothing is changed unless its noise adds to f.
        sample: Some of the training rows.
    """

    def __init__(self, model: nn.Module, likelihood: Likelihood, sample: Sample) -> None:
        self._model, self._likelihood, self._method = model, likelihood, as_method(model)
        self._sample = sample
        several = (as_observation_model(likelihood).num_outputs or 1) > 1
        columns = sample.y.shape[-1] if several and sample.y.dim() == 2 else 1
        y = sample.y.reshape(-1, columns)
        y = y[sample_rows(len(y), _MAX_VALUES)].to(device_of(model), torch.float64)
        center, spread = Scaling.of(y, constant_spread=0).tensors(y)
        self.center, self.spread = center, spread.where(spread > 0, 1)
        self.is_standard = bool((center.abs() <= _STANDARD).all()) and _within(self.spread, _STANDARD)
        if (center.abs() > _FLOAT32_OFFSET * self.spread).any() or not _within(self.spread, _FLOAT32_SPREAD):
            model.double(), likelihood.double()

    @staticmethod
    def apply_to(model: nn.Module, likelihood: Likelihood) -> bool:
        known = isinstance(as_method(model), EnsembleGPMethod) or isinstance(model, ExactGP)
        additive = isinstance(as_observation_model(likelihood), AdditiveObservations)
        return known and additive and not getattr(model, "has_target_units", False)

    def stepped(self) -> list[Scaled]:
        """The parameters that an optimiser should step in standard units."""
        if self.is_standard:
            return []
        prior = [*self._means(), *self._variances()[0]] if self._prior_inputs() is not None else self._mixing()
        return list({part.parameter: part for part in (*self._noises(), *prior) if part.is_plain}.values())

    @torch.no_grad()
    def start(self, *, again: bool = False) -> None:
        """Set the first values of an untrained model. ``again`` says that the noise is left from an earlier fit."""
        strategy: Any = getattr(self._method, "strategy", None)
        if strategy is not None:
            strategy.record.prior_units = strategy.record.member_units = None
        for noise in self._noises():
            if again and noise.is_plain and not noise.random and (noise.value > _IMPLAUSIBLE**2 * noise.scale).any():
                noise.parameter.zero_()
            if not self.is_standard and noise.is_plain:
                _start_noise(noise, self.spread.min().item() ** 2)
        if self.is_standard:
            return
        for part in self._mixing():
            if (self.center.abs() > _IMPLAUSIBLE * self.spread).any() or self.spread.min() < 1 / _IMPLAUSIBLE:
                raise ValueError(
                    "Expected targets with means near 0 and spreads over 0.1, as an LMCVariationalStrategy has no mean "
                    f"for each task and adds a fixed jitter, got the means {self.center.tolist()} and the spreads "
                    f"{self.spread.tolist()}. Standardise the targets."
                )
            if part.is_unset:
                part.start()
        if (x := self._prior_inputs()) is None:
            return
        variances, covers = self._variances()
        is_set = not all(part.is_unset for part in variances)
        offsets = all(part.is_unset for part in self._means())
        for part in (*self._means(), *variances):
            if part.is_unset:
                part.start()
        if strategy is None:
            return
        with seeded(0), interim(), evaluating(self._model):
            shared = any(part.scale.numel() < len(self.spread) for part in variances)
            relative = self.spread / _typical(self.spread) if shared else torch.ones_like(self.spread)
            scale = torch.ones_like(self.spread) if is_set else relative if covers else None
            strategy.record.prior_units = self._units_of_prior(strategy(x, prior=True), offsets, scale)
            if not strategy.has_inducing_points:  # With them, the members work in the units of the residuals.
                strategy.record.member_units = self._units_of_members(
                    strategy.member_outputs(x, rows_first=True).values
                )

    @torch.no_grad()
    def _prior_inputs(self) -> Inputs | None:
        """Some inputs of the strategy, unless a ``__call__`` of the model's own puts f in other units."""
        if not isinstance(self._method, EnsembleGPMethod):
            return self._sample.x
        strategy = self._method.strategy
        outer = self._method.model.variational_strategy
        plain = type(self._model).__call__ in self._method.plain_calls
        if plain and (outer is strategy or isinstance(outer, variational.IndependentMultitaskVariationalStrategy)):
            return strategy.ensemble.cast(self._sample.x)
        with seeded(0), interim(), evaluating(self._model):
            q = self._model(self._sample.x)
            inner: Any = strategy(x := strategy.measurement_points) if outer is strategy else None
        same = inner is not None and q.mean.shape == inner.mean.shape and torch.allclose(q.mean, inner.mean)
        return x if same and torch.allclose(q.variance, inner.variance) else None

    def _mixing(self) -> list[Scaled]:
        """Under a linear model of coregionalisation, the latent functions keep their unit size."""
        outer = getattr(self._model, "variational_strategy", None)
        mixes = isinstance(outer, variational.LMCVariationalStrategy)
        return [Scaled(outer, "lmc_coefficients", self.spread, random=True)] if mixes else []

    def _per_output(self, values: Tensor, parameter: Tensor, shared: Tensor) -> Tensor:
        """``values`` along the parameter's first dimension if that counts the outputs, and otherwise ``shared``."""
        if len(values) > 1 and parameter.shape[:1] == values.shape:
            return values.view(-1, *[1] * (parameter.dim() - 1))
        return shared

    def _noises(self) -> Iterator[Scaled]:
        least = self.spread.min()
        for owner in self._likelihood.modules():
            for name, parameter in owner.named_parameters(recurse=False):
                spread = self._per_output(self.spread, parameter, least)
                if name in ("raw_noise", "raw_task_noises"):
                    yield Scaled(owner, name, spread.square())
                elif name == "task_noise_covar_factor":
                    yield Scaled(owner, name, spread, random=True)

    def _means(self) -> Iterator[Scaled]:
        finest = int(self.spread.argmin())  # A mean that the outputs share must not upset this one.
        for module in self._model.children():
            parts = module.base_means if isinstance(module, means.MultitaskMean) else [module]
            for position, mean in enumerate(parts):
                own = position if len(parts) == len(self.spread) else finest
                for name, parameter in mean.named_parameters() if isinstance(mean, means.Mean) else ():
                    center, spread = (self._per_output(v, parameter, v[own]) for v in (self.center, self.spread))
                    if isinstance(mean, means.ConstantMean) and not mean._constraints:
                        yield Scaled(mean, name, spread, center)
                    elif isinstance(mean, means.LinearMean):
                        yield Scaled(mean, name, spread, center * (name == "bias"), random=True)

    def _variances(self) -> tuple[list[Scaled], bool]:
        """Parameters that multiply terms of the prior's covariance, and whether each term has one."""
        found = [self._variances_of(part) for part in self._model.children() if isinstance(part, kernels.Kernel)]
        return [part for parts, _ in found for part in parts], bool(found) and all(covers for _, covers in found)

    def _variances_of(self, kernel: Any) -> tuple[list[Scaled], bool]:
        if name := next((name for kind, name in _VARIANCES.items() if isinstance(kernel, kind)), None):
            spread = self._per_output(self.spread, getattr(kernel, name), _typical(self.spread))
            return [Scaled(kernel, name, spread.square() if kernel.batch_shape else _typical(self.spread) ** 2)], True
        if isinstance(kernel, kernels.MultitaskKernel):
            tasks = kernel.task_covar_module
            spread = self._per_output(self.spread, tasks.raw_var, _typical(self.spread))
            factor = Scaled(tasks, "covar_factor", spread.reshape(-1, 1), random=True)
            return [factor, Scaled(tasks, "raw_var", spread.square(), random=True)], True
        terms = getattr(kernel, "kernels", getattr(kernel, "covar_module_list", None))
        found = [self._variances_of(term) for term in terms or ()]
        if isinstance(kernel, kernels.ProductKernel):
            return next((each for each in found if each[1]), ([], False))
        if found and all(covers for _, covers in found):
            return [part for parts, _ in found for part in parts], True
        return [part for parts, _ in found for part in parts if not part.is_unset], False

    def _units_of_prior(self, prior: Any, offsets: bool, scale: Tensor | None) -> Tensor | None:
        """What is left to do when the mean and the kernel have been started. A ``scale`` of None is to be measured."""
        rows = 0 if len(prior.event_shape) > 1 else -1
        mean, variance = (self._by_output(values.double().mean(rows)) for values in (prior.mean, variance_of(prior)))
        scale = self.spread / variance.sqrt() if scale is None else scale
        scale = torch.ones_like(scale) if _within(scale, _IMPLAUSIBLE) else scale
        offset = self.center - mean
        offset = offset * (offsets and bool((offset.abs() > _STANDARD * self.spread).any()))
        return torch.stack([offset, scale]).to(prior.mean) if offset.any() or (scale != 1).any() else None

    def _by_output(self, values: Tensor) -> Tensor:
        return values.flatten() if values.numel() == len(self.spread) else values.mean()

    def _units_of_members(self, values: Tensor) -> Tensor:
        """Members that were built or trained for these targets keep their outputs."""
        table = values.double().reshape(-1, len(self.spread))
        size, mean = table.std(0), table.mean(0)
        has_unit = (size > self.spread / 20) & (size < 2 * self.spread)
        scale = self.spread.where(~has_unit, 1)
        offset = self.center - scale * mean
        return torch.stack([offset * (~has_unit | (offset.abs() > self.spread)), scale]).to(values)


def _start_noise(noise: Scaled, least_variance: float) -> None:
    """GPyTorch's floor on the noise is lowered with the targets' variance. A value that was set stays as it is."""
    if unset := noise.is_unset:
        noise.start()
    floor = None if noise.constraint is None else noise.constraint.lower_bound
    if floor is not None and least_variance < 1 and math.isclose(floor.max(), DEFAULT_NOISE_FLOOR, rel_tol=1e-6):
        if not unset:
            noise.set(noise.value + floor * (1 - least_variance))
        floor.mul_(least_variance)


def _typical(spreads: Tensor) -> Tensor:
    return spreads.log().mean().exp()


def _within(ratios: Tensor, factor: float) -> bool:
    return bool((ratios.log().abs() <= math.log(factor)).all())
