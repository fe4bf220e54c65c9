"""The DE-GP of one output, on transformed inputs and outcomes."""

from collections.abc import Iterator
from copy import deepcopy

import torch
from botorch.models.utils.gpytorch_modules import get_covar_module_with_dim_scaled_prior
from gpytorch.kernels import Kernel
from gpytorch.means import ConstantMean
from torch import Tensor, nn

from ..ensembles import BaseEnsemble
from ..gp.adaptive_kernel import AdaptiveKernel
from ..models import DeepEnsembleGP
from ._remainder import CorrectingRemainder

_CHUNK_ROWS = 512
_STORED_ROWS = 512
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


class OutputGP(DeepEnsembleGP):
    """A DE-GP with a constant prior mean and a noise variance.

    Outside `fit_degp_model` nothing requires gradients, so acquisition functions pay only for those of the inputs.
    """

    noise: Tensor

    def __init__(self, members: BaseEnsemble, covar_module: Kernel | None, num_features: int, remainder: bool) -> None:
        if not isinstance(members, BaseEnsemble):
            raise TypeError(f"Expected ensemble to build an Ensemble or an MLPEnsemble, got {type(members).__name__}.")
        # The members are held to a Matérn prior. The exact GP beside them may be smoother, and has its own scale.
        kernel = AdaptiveKernel(num_features, _CUBE_SPREAD) if covar_module is None else deepcopy(covar_module)
        if covar_module is None:
            covar_module = get_covar_module_with_dim_scaled_prior(num_features, use_rbf_kernel=False)
        super().__init__(_CubeEnsemble(members), covar_module, mean_module=ConstantMean(), prior_jitter=1e-2)
        if remainder:
            self.variational_strategy.remainder = CorrectingRemainder(kernel, max_rows=_STORED_ROWS)
            self.untrained = [deepcopy(self.ensemble)]  # For cross-validation. In a list, it is not part of the state.
        self.register_buffer("noise", torch.tensor(1e-2))
        self.trainable = frozenset(name for name, parameter in self.named_parameters() if parameter.requires_grad)
        self.requires_grad_(False)

    @property
    def uses_members(self) -> bool:
        """False if the fit chose the exact GP, and so did not train the members."""
        strategy = self.variational_strategy
        return not strategy.has_remainder or bool(strategy.remainder.member_weight)

    def unfreeze(self, *parts: str) -> None:
        """Require gradients for the parameters of these submodules that came with them, and no others."""
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name in self.trainable and name.startswith(parts))
