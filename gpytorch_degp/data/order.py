"""An order of rows that follows from their values alone."""

import torch
from torch import Tensor


def order_by_value(*columns: Tensor) -> Tensor:
    """The positions that sort standardised rows, given as tensors of shape n or n×d, along one fixed direction.

    Samples, folds and batches are drawn by position. In this order they do not depend on how the rows came.
    """
    table = torch.column_stack([part.double() for part in columns])
    direction = torch.rand(table.shape[1], dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return (table @ (1 + direction.to(table.device))).argsort(stable=True)
