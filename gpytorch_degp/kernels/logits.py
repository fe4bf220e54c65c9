"""A prior over the logits of a softmax."""

import math
from typing import Any

import torch
from gpytorch.kernels import Kernel, MultitaskKernel
from torch import Tensor

from .._internal.checks import check_count, check_number


class LogitKernel(MultitaskKernel):
    """K ⊗ B, where B is ``scale``·I except that a shift of all logits at once has less variance.

    The softmax ignores such a shift. Under K ⊗ I the members can therefore satisfy the KL by
    disagreeing about the shift alone, which adds nothing to the mutual information. This prior makes
    them disagree about the classes. B is fixed. The KL stays exact, and factors B at a cost of C³.

    Args:
        base_kernel: K, with one output.
        num_classes: C.
        scale: The variance of a logit over K's. A confident classifier's logits are far larger
            than those of a network with random weights.
        shift_variance: The variance along the common shift, relative to the other directions.

    Example:
        >>> prior = LogitKernel(NNGPKernel(depth=1), num_classes=10)
    """

    def __init__(
        self, base_kernel: Kernel, num_classes: int, *, scale: float = 500.0, shift_variance: float = 0.01
    ) -> None:
        if not isinstance(base_kernel, Kernel):
            raise TypeError(f"Expected base_kernel to be a GPyTorch kernel, got {type(base_kernel).__name__}.")
        classes = check_count("num_classes", num_classes, minimum=2)
        scale = check_number("scale", scale, allow_zero=False)
        if check_number("shift_variance", shift_variance, allow_zero=False) > 1:
            raise ValueError(f"Expected shift_variance to be at most 1, got {shift_variance}.")
        super().__init__(base_kernel, classes, rank=classes)
        between = self.task_covar_module.requires_grad_(False)
        between.covar_factor.copy_(math.sqrt(scale * (1 - shift_variance)) * (torch.eye(classes) - 1 / classes))
        between.var = torch.full((classes,), scale * shift_variance)

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> Any:
        # The parent calls the base kernel's forward, which leaves choosing its active_dims to the caller.
        if (dims := self.data_covar_module.active_dims) is not None:
            x1, x2 = x1.index_select(-1, dims), x2.index_select(-1, dims)
        return super().forward(x1, x2, diag=diag, last_dim_is_batch=last_dim_is_batch, **params)
