"""A network's Jacobian in its parameters, for each row on its own."""

from contextlib import suppress

import torch
from torch import Tensor, nn


def row_jacobians(module: nn.Module, weights: dict[str, Tensor], rows: Tensor) -> dict[str, Tensor]:
    """For each named parameter, the derivatives of the module's outputs, n×C×(the parameter's shape)."""

    def outputs(values: dict[str, Tensor], row: Tensor) -> Tensor:
        return torch.func.functional_call(module, values, (row.unsqueeze(0),)).flatten()

    def of_row(row: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.functional.jacobian(
            lambda *values: outputs(dict(zip(weights, values, strict=True)), row),
            tuple(weights.values()),
            create_graph=rows.requires_grad and torch.is_grad_enabled(),
        )

    if not any(isinstance(layer, nn.RNNBase) for layer in module.modules()):
        # vmap also fails on control flow that depends on the data. A real fault recurs in the loop.
        with suppress(RuntimeError):
            return torch.vmap(torch.func.jacrev(outputs), (None, 0))(weights, rows)
    return dict(zip(weights, map(torch.stack, zip(*map(of_row, rows), strict=True)), strict=True))
