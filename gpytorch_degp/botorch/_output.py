"""The DE-GP of one output, on transformed inputs and outcomes."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import ConstantMean
from torch import Tensor, nn

from ..data.sampling import sample_rows
from ..ensembles import BaseEnsemble
from ..gp.adaptive_kernel import AdaptiveKernel
from ..gp.regression import Basis
from ..models import DeepEnsembleGP
from ._remainder import CorrectingRemainder, Correction

_CHUNK_ROWS = 512
_BASIS_ROWS = 512
_CUBE_SPREAD = 12**-0.5


class _CubeEnsemble(BaseEnsemble):
    """Gives any ensemble BoTorch's inputs: b×q×d, in the unit cube, and often very many."""

    def __init__(self, members: BaseEnsemble) -> None:
        super().__init__(members.num_members)
        self.members = members

    def row_dim(self, x: Tensor) -> int:
        return x.dim() - 2

    def evaluate_members(self, x: Tensor) -> Tensor:
        rows = (x.flatten(0, -2) - 0.5) * 12**0.5  # A uniform point gets mean 0 and variance 1.
        if len(rows) <= _CHUNK_ROWS:
            outputs = self._evaluate(rows)
        else:  # Into one buffer: small results kept between the large temporaries would fragment the heap.
            outputs = rows.new_empty(self.num_members, len(rows), 1)
            for start in range(0, len(rows), _CHUNK_ROWS):
                outputs[:, start : start + _CHUNK_ROWS] = self._evaluate(rows[start : start + _CHUNK_ROWS])
        return outputs.unflatten(1, x.shape[:-1])

    def _evaluate(self, rows: Tensor) -> Tensor:
        outputs = self.members.evaluate_members(rows)
        if outputs.shape[-1] != 1:
            raise ValueError(f"Expected members with 1 output, got {outputs.shape[-1]}. Each outcome gets its own.")
        return outputs

    def parameters_with_fan_in(self) -> Iterator[tuple[nn.Parameter, int | None]]:
        return self.members.parameters_with_fan_in()


class _Untrained(NamedTuple):
    """The modules as they were built. They never change, so copies of a model share them."""

    members: BaseEnsemble
    kernel: Kernel

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Untrained":
        return self


class OutputGP(DeepEnsembleGP):
    """The members, the prior, and the settings that join the two. It holds no rows: `given` makes the posterior.

    Attributes:
        noise: The variance of a new observation.
        wants_remainder: Whether a fit should join the members to the exact GP.
    """

    noise: Tensor

    def __init__(self, members: BaseEnsemble, covar_module: Kernel | None, num_features: int, remainder: bool) -> None:
        if not isinstance(members, BaseEnsemble):
            raise TypeError(f"Expected ensemble to build an Ensemble or an MLPEnsemble, got {type(members).__name__}.")
        kernel = AdaptiveKernel(num_features, _CUBE_SPREAD) if covar_module is None else covar_module
        super().__init__(_CubeEnsemble(members), kernel, mean_module=ConstantMean(), prior_jitter=1e-2)
        self.variational_strategy.remainder = CorrectingRemainder(_BASIS_ROWS)
        self.register_buffer("noise", torch.tensor(1e-2))
        self.correction, self.wants_remainder = Correction(), remainder
        self.untrained = _Untrained(deepcopy(self.ensemble), deepcopy(kernel))

    @property
    def uses_members(self) -> bool:
        """False for the exact GP, whose members need not have been trained."""
        return bool(self.correction.member_weight)

    def basis(self, X: Tensor, y: Tensor) -> Basis:
        """Of many rows, those that the others explain least, with a preference for extreme outcomes."""
        if len(y) <= _BASIS_ROWS:
            return Basis(self.covar_module, X, _BASIS_ROWS)
        extremes = [y.topk(_BASIS_ROWS // 4, largest=largest).indices.cpu() for largest in (True, False)]
        candidates = torch.cat([sample_rows(len(y), 2 * _BASIS_ROWS).cpu(), *extremes]).unique()
        return Basis(self.covar_module, X, _BASIS_ROWS, candidates, importance(y))

    @torch.no_grad()
    def given(self, X: Tensor, y: Tensor, noise: Tensor | None) -> "OutputGP":
        """A copy whose q is the posterior given these rows, in closed form.

        It is frozen, so that acquisition functions pay only for the gradients of their inputs.
        """
        posterior = deepcopy(self).requires_grad_(False).eval()
        strategy = posterior.variational_strategy
        if self.correction.active and not strategy.has_remainder:  # A state dict may have brought one with it.
            q, offset = strategy.member_moments(X), self.mean_module.constant
            strategy.remainder.correct(self.basis(X, y), q, y, noise, offset, self.correction)
        return posterior

    def forget_posterior(self) -> None:
        """Drop the rows and observations that a state dict brought with it."""
        self.variational_strategy.remainder.clear()
        self.variational_strategy.conditioning = None

    def reset_members(self) -> None:
        """Go back to untrained members, and so to the exact GP."""
        self.ensemble.load_state_dict(self.untrained.members.state_dict())
        if self.uses_members:
            self.correction.set(noise=self.correction.noise.item())

    @torch.no_grad()
    def reset_prior(self) -> None:
        self.mean_module.raw_constant.zero_()
        for own, first in zip(self.covar_module.parameters(), self.untrained.kernel.parameters(), strict=True):
            if own.requires_grad:
                own.copy_(first)


def importance(y: Tensor) -> Tensor:
    """An optimiser looks at the peaks and troughs, of which an even sample of many rows holds next to none."""
    return 1 + ((y - y.mean()) / y.std().clamp_min(1e-12)).square()


def conditioned(posteriors: list[OutputGP], X: Tensor, Y: Tensor, noise: Tensor) -> list[OutputGP]:
    """Each outcome's posterior after further observations, whose outcomes and noise are …×n×m."""
    return [gp.get_fantasy_model(X, Y[..., i], noise=noise[..., i]) for i, gp in enumerate(posteriors)]
