"""One kernel shared by independent outputs."""

from typing import Any

from gpytorch.kernels import Kernel
from linear_operator import to_linear_operator
from linear_operator.operators import IdentityLinearOperator, KroneckerProductLinearOperator, LinearOperator
from torch import Tensor

from .._internal.checks import check_count


class IndependentOutputKernel(Kernel):
    """K ⊗ I, interleaved (Eq. 16). GPyTorch's ``MultitaskKernel(rank=0)`` learns a variance per output instead.

    Args:
        base_kernel: K.
        num_outputs: C.

    Example:
        >>> IndependentOutputKernel(gpytorch.kernels.RBFKernel(), 3)(torch.randn(4, 2)).to_dense().shape
        torch.Size([12, 12])
    """

    def __init__(self, base_kernel: Kernel, num_outputs: int) -> None:
        super().__init__()
        if not isinstance(base_kernel, Kernel):
            raise TypeError(f"Expected base_kernel to be a GPyTorch kernel, got {type(base_kernel).__name__}.")
        self.base_kernel = base_kernel
        self.num_outputs = check_count("num_outputs", num_outputs)

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        return self.num_outputs

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor | LinearOperator:
        covariance = self.base_kernel(x1, x2, diag=diag, **params)
        if diag:
            return covariance.repeat_interleave(self.num_outputs, -1)
        covariance = to_linear_operator(covariance).evaluate_kernel()
        identity = IdentityLinearOperator(
            self.num_outputs, covariance.batch_shape, dtype=covariance.dtype, device=covariance.device
        )
        return KroneckerProductLinearOperator(covariance, identity)
