"""An order of rows that follows from their values alone."""

import torch
from torch import Tensor

from .folds import ranks


def order_by_value(*parts: Tensor) -> Tensor:
    """The positions that sort the rows of these tensors in dictionary order, on the CPU.

    Samples, folds and batches are drawn by position. In this order they do not depend on how the rows came.
    """
    tables = (part.detach().reshape(len(part), -1).cpu() for part in parts)
    arrays = ((table.float() if table.dtype == torch.bfloat16 else table).numpy() for table in tables)
    return torch.from_numpy(ranks(column for array in arrays for column in array.T)).argsort(stable=True)
