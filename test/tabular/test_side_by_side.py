from copy import deepcopy

import numpy as np
import pytest
import torch

from gpytorch_degp.data.folds import Fold
from gpytorch_degp.distributions import FactoredPrior
from gpytorch_degp.tabular.model import TabularModel
from gpytorch_degp.tabular.side_by_side import Pace, Run, Stack, train
from gpytorch_degp.training.loop import Plan

ROWS, LABELS = np.arange(40), np.arange(40) % 2


def runs_at(*kl_weights):
    torch.manual_seed(0)
    model, features = TabularModel(3, (4,), 2, 4, False), torch.randn(40, 3)
    base = Run(model, None, features, Fold(ROWS[:30], ROWS[30:]), [], 0.0)
    return [Run(deepcopy(model), None, features, base.fold, [], kl_weight, base) for kl_weight in kl_weights]


@pytest.mark.parametrize("shared", [False, True])
def test_the_kl_and_its_gradient_are_those_of_the_dense_normals(shared):
    stack = Stack(runs_at(1, 1), LABELS, np.ones(40))
    points, values = torch.randn(2, 7, 3), torch.randn(2, 4, 7, 2).double().requires_grad_()
    kernels = stack.runs[0].model.covar_module.forward(points, points).double()
    prior = FactoredPrior.centred(kernels, jitter=1e-3)
    q = stack.moments(values.transpose(0, 1))
    found = (prior[0] if shared else prior).kl_from(q.mean, q.root, q.diag)
    for run in range(2):
        flat, kernel = values[run].flatten(1), kernels[0 if shared else run]
        covariance = torch.kron(kernel + 1e-3 * kernel.diag().mean() * torch.eye(7), torch.eye(2))
        spread = flat.T.cov(correction=0)
        q = torch.distributions.MultivariateNormal(
            flat.mean(0), spread + 0.01 * spread.diag().mean().detach() * torch.eye(14)
        )
        expected = torch.distributions.kl_divergence(q, torch.distributions.MultivariateNormal(0 * q.mean, covariance))
        torch.testing.assert_close(found[run], expected, rtol=1e-5, atol=1e-5)
        slopes = (torch.autograd.grad(value, values, retain_graph=True)[0] for value in (found[run], expected))
        torch.testing.assert_close(*slopes, rtol=1e-4, atol=1e-4)


def test_a_run_depends_neither_on_its_neighbours_nor_on_its_held_out_labels():
    def trained(kl_weights, labels):
        train(runs := runs_at(*kl_weights), labels, np.ones(40), Plan(0.1, 3), Pace(16, 2, 0.01, None))
        return list(runs[0].model.ensemble.parameters())

    alone = trained([0.1], LABELS)
    torch.testing.assert_close(trained([0.1, 50.0], np.where(ROWS < 30, LABELS, 1 - LABELS)), alone)
    assert not torch.allclose(trained([50.0], LABELS)[0], alone[0])
