"""The prior's remainder: what the members' M − 1 directions leave out of q."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from typing import Any, Self

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from .._internal.checks import check_count
from .._internal.state import Float64State
from ..distributions.moments import Moments
from ..gp.grid import descend, left_out_loss
from ..gp.process import JITTER, KernelCovariance, Process
from ..gp.regression import Basis, Regression, cross_covariance, frozen_copy

_USUAL_NOISE, _NOISE_POWERS = -2, (-5, 0)
"""The noise variance is the kernel's times a power of ten: the first that is tried, and the limits."""
_FEW_ROWS = 5
_FAR_SHARE = 0.03
"""The least weight of distance. The rest comes only as the training rows stop explaining the prior."""


class ConditionedPrior(Float64State, ABC):
    """A prior part that holds a kernel's regression on stored rows. A subclass fits it, and joins it to the members.

    Args:
        kernel: The kernel to copy, in place of the model's ``covar_module``.
        max_rows: The most rows to store.
        own_state: The names of the subclass's buffers.
    """

    rows: Tensor
    explained: Tensor  # U of `Regression.explained`: 1×Z×Z, or C×Z×Z if the outputs were seen at different rows.
    weights: Tensor  # Z×C.
    offset: Tensor  # The prior's constant mean, C.
    amplitude: Tensor  # A factor on the kernel, C.
    usual_variance: Tensor  # The upper quartile of the training rows' leave-one-out variances, 1 or C.
    member_scale: Tensor  # The strategy's variance_scale when this was fitted.

    def __init__(self, kernel: Kernel | None, max_rows: int, *own_state: str) -> None:
        shared = ("rows", "explained", "weights", "offset", "amplitude", "usual_variance", "member_scale")
        super().__init__(*shared, *own_state)
        if not isinstance(kernel, Kernel | None):
            raise TypeError(f"Expected kernel to be a GPyTorch kernel, got {type(kernel).__name__}.")
        self.max_rows = check_count("max_rows", max_rows)
        # Neither is a submodule. Weight averaging needs the model's parameters to be the same before and after a fit.
        self._given = [kernel]
        self._copies: list[Kernel] = []

    @property
    def kernel(self) -> Any:
        """The fitted copy, or None."""
        return self._copies[0] if self._copies else None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._copies = [kernel.to(self.rows.device) for kernel in self._copies]
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._copies and not keep_vars:  # Tracing and export ask for the variables, and expect only registered ones.
            self.kernel.state_dict(destination=destination, prefix=f"{prefix}kernel.")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if keys := [key for key in state_dict if key.startswith(f"{prefix}kernel.") and self._copies]:
            self.kernel.load_state_dict({key.removeprefix(f"{prefix}kernel."): state_dict.pop(key) for key in keys})
        super()._load_from_state_dict(state_dict, prefix, *args)

    @property
    def is_fitted(self) -> bool:
        return self.rows is not None

    @property
    def landmarks(self) -> Tensor:
        return self.rows

    @property
    def num_outputs(self) -> int:
        return len(self.offset)

    @property
    def token(self) -> object:
        """Another object after each fit."""
        return self.rows

    def process(self, prior: object, rows: Tensor, members: Moments, variance_scale: Tensor) -> Process:
        """It has its own copy of the prior's kernel."""
        return self(rows, members, variance_scale)

    def kernel_for(self, model: nn.Module) -> Kernel:
        """The kernel to copy."""
        kernel = getattr(model, "covar_module", None) if self._given[0] is None else self._given[0]
        if not isinstance(kernel, Kernel):
            raise ValueError(
                f"Expected {type(model).__name__} to have a kernel named covar_module. Name it so, or give the "
                "remainder one: Remainder(kernel)."
            )
        return kernel

    def clear(self) -> None:
        """Forget the stored rows, which belong to the members' weights that they were fitted with."""
        self._copies = []
        self._buffers.update(dict.fromkeys(self._buffers))

    def prepare_to_load(self, model: nn.Module, state_dict: dict[str, Any], prefix: str, device: torch.device) -> None:
        self._copies = [frozen_copy(self.kernel_for(model)).to(device)]
        self.make_room(state_dict, prefix, device)

    def _store(self, basis: Basis, variance_scale: Tensor, parts: list[dict[str, Tensor]]) -> None:
        """Keep the results for each group of outputs."""
        self._copies = [basis.kernel]
        self.rows, self.member_scale = basis.rows, variance_scale.to(basis.rows, copy=True)
        for name in parts[0]:
            setattr(self, name, torch.cat([part[name] for part in parts], int(name.endswith("weights"))))

    def forward(self, rows: Tensor, q: Moments, variance_scale: Tensor) -> Process:
        """The process at ``rows`` (…×n×d), where the members alone give the calibrated ``q``."""
        rows, scale = rows.double(), variance_scale.double() / self.member_scale
        cross, prior_variance, explained = self.prior_terms(rows)
        variance = (prior_variance.unsqueeze(-1) - _squared_norms(explained).mT).clamp_min(0)
        variance = variance + JITTER * prior_variance.unsqueeze(-1)
        novelty = (1 - self.usual_variance / variance).clamp_min(0).square()
        members = Moments(q.mean.double(), q.root.double() / scale.sqrt(), q.diag.double() / scale, None)
        mean, root, own = self._combine(members, cross, variance, novelty, variance / prior_variance.unsqueeze(-1))
        gate = (own / variance).sqrt()
        kernel = KernelCovariance(self.kernel)
        return Process(kernel, rows, mean, root, prior_variance.sqrt(), explained, gate, own, scale)

    def prior_terms(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """k(x, Z), k(x, x) and `Process.explained`."""
        cross = cross_covariance(self.kernel, rows, self.rows)
        prior_variance = cross_covariance(self.kernel, rows, rows, diag=True).clamp_min(1e-200)
        if len(self.explained) == 1:
            return cross, prior_variance, (cross @ self.explained[0]).unsqueeze(-3)
        return cross, prior_variance, torch.einsum("...nz,czr->...cnr", cross, self.explained)

    @abstractmethod
    def _combine(
        self, members: Moments, cross: Tensor, variance: Tensor, novelty: Tensor, unexplained: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """q's mean, the members' root and this part's variance.

        Args:
            members: Their moments.
            cross: k(x, Z).
            variance: The prior's conditional variance.
            novelty: 0 where that is as small as among the training rows, and towards 1 far from them.
            unexplained: ``variance`` as a share of the prior's.
        """


class Remainder(ConditionedPrior):
    """Adds the prior's own conditional, given the training rows, to the members' q.

    With N(m, u) the members' distribution of f(x), and N(μ, v) that conditional, q has the mean and variance of their
    mixture: m + s(μ − m) and (1 − s)u + sv + s(1 − s)(μ − m)². The share s is at most ½. It grows where the members
    are the less certain of the two, and where x is further from the training rows than they are from each other.

    `fit` sets it up after training. After a loop of your own, call `fit_remainder`. Until then it does nothing.

    Args:
        kernel: A kernel with one output. By default, the model's ``covar_module``. A float64 copy is kept.
        max_rows: The most training rows to store. Memory, and the time to predict a row, grow with its square.

    Attributes:
        rows: The stored rows, as the prior reads them. They are training data, and part of the state dict.

    Example:
        >>> members = degp.MLPEnsemble(1, (16,), 1, num_members=5)
        >>> model = degp.DeepEnsembleGP(members, degp.NNGPKernel(depth=1), remainder=Remainder())
    """

    misfit: Tensor  # How far the conditional's squared error exceeds the members' and its own variance, C.

    def __init__(self, kernel: Kernel | None = None, *, max_rows: int = 128) -> None:
        super().__init__(kernel, max_rows, "misfit")

    def fit(
        self,
        kernel: Kernel,
        rows: Tensor,
        mean: Tensor,
        targets: Tensor,
        variance_scale: Tensor,
        *,
        points: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> None:
        """Regress the targets on the rows, and store the result.

        Args:
            kernel: It is copied.
            rows: What the prior reads, n×d.
            mean: The members' mean there, n×C.
            targets: n×C, NaN where unknown.
            variance_scale: The strategy's calibration.
            points: Points to store in place of rows, m×d.
            weight: Each row's, above 0. Its noise variance is divided by it, after scaling to a mean of 1.
        """
        basis = Basis(kernel, rows, self.max_rows, points=points)
        weight = torch.ones_like(basis.left_out) if weight is None else (weight / weight.mean()).to(basis.left_out)
        # One wild target would otherwise set the amplitude and the noise for all the others.
        reach = 6 * (targets - mean).abs().nanquantile(0.9, dim=0).nan_to_num()
        targets = mean + (targets - mean).clamp(-reach, reach)
        parts = [_fit_columns(basis, targets[:, c], mean[:, c], weight, seen) for c, seen in _observed_groups(targets)]
        self._store(basis, variance_scale, parts)

    def _combine(
        self, members: Moments, cross: Tensor, variance: Tensor, novelty: Tensor, unexplained: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        gap, variance = self.offset + cross @ self.weights - members.mean, self.amplitude * variance
        spread = members.root.square().sum(-1) + members.diag
        by_precision = spread / (spread + variance + self.misfit)
        by_distance = novelty * (_FAR_SHARE + (1 - _FAR_SHARE) * unexplained.clamp_max(1).square())
        share = (by_precision + by_distance - by_precision * by_distance) / 2
        own = (1 - share) * (members.diag + share * gap.square()) + share * variance
        return members.mean + share * gap, members.root * (1 - share).sqrt().unsqueeze(-1), own


def _squared_norms(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=-1).square()


def _observed_groups(targets: Tensor) -> list[tuple[slice, Tensor]]:
    """Columns with the mask of their known rows: all together if they share it, else each alone."""
    seen = ~targets.isnan()
    if (seen == seen[:, :1]).all():
        return [(slice(None), seen[:, 0])]
    return [(slice(column, column + 1), mask) for column, mask in enumerate(seen.T)]


def usual_variance(variances: Tensor) -> Tensor:
    return variances.quantile(0.75).reshape(1) if len(variances) > 1 else variances.new_zeros(1)


def _fit_columns(basis: Basis, targets: Tensor, mean: Tensor, weight: Tensor, seen: Tensor) -> dict[str, Tensor]:
    """The noise and each column's amplitude that best predict each row from the others."""
    offset, enough = targets.nanmean(0).nan_to_num(), seen.sum() >= _FEW_ROWS

    @cache
    def solve(power: int) -> tuple[float, Regression, Tensor, Tensor, Tensor]:
        noise = 10.0**power * basis.variance / weight
        regression = Regression(basis, targets - offset, noise, seen)
        residuals, variances = regression.leave_one_out()
        total = variances + noise[seen]
        amplitude = (residuals.square() / total.unsqueeze(-1)).mean(0).clamp_min(1e-30)
        amplitude = amplitude if enough else torch.ones_like(offset)
        return left_out_loss(residuals, total, amplitude), regression, residuals, variances, amplitude

    best = descend(lambda power: solve(power)[0], _USUAL_NOISE, limits=_NOISE_POWERS) if enough else _USUAL_NOISE
    _, regression, residuals, variances, amplitude = solve(best)
    excess = residuals.square() - (targets - mean)[seen].square() - amplitude * variances.unsqueeze(-1)
    return {
        "explained": regression.explained().unsqueeze(0),
        "weights": regression.weights(),
        "offset": offset,
        "amplitude": amplitude,
        "usual_variance": usual_variance(variances),
        "misfit": excess.mean(0).nan_to_num().clamp_min(0),
    }
