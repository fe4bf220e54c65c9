"""Linear and level effects against dense Gaussian conditioning."""

import pytest
import torch
from torch.nn.functional import pad

from gpytorch_degp.gp.sites import Sites
from gpytorch_degp.tabular.effects import LevelEffects, fit_levels, linear_root, prior_variance


def normal(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def test_the_prior_variance_is_that_of_the_effects_without_their_noise():
    precision = normal(4000, 3).exp() * torch.tensor([1, 1, 0])
    effects = normal(4000, 3, seed=1) * torch.tensor([1.0, 0, 1])
    found = prior_variance(precision, precision * effects + precision.sqrt() * normal(4000, 3, seed=2))
    assert found.tolist() == pytest.approx([1, 0, 0], abs=0.03)


@pytest.mark.parametrize("rows", [8, 200])
def test_the_linear_covariance_is_a_posterior_s_under_one_prior_variance(rows):
    x, information = normal(rows, 12) + 3, normal(rows, seed=1).exp()
    root = linear_root(x, information, information * x.sum(1))
    design = torch.cat([x, torch.ones(rows, 1)], 1)
    prior = torch.linalg.inv(root @ root.T) - design.T * information @ design
    torch.testing.assert_close(prior, prior[0, 0] * torch.tensor([1.0] * 12 + [0]).double().diag(), atol=1e-6, rtol=0)
    assert 0.2 < prior[0, 0] < 3


def test_level_effects_are_the_best_linear_predictions_and_are_not_learned_twice():
    level = torch.arange(30).repeat_interleave(torch.arange(30) % 5 + 1)
    y, noise = 5 + normal(30, 1)[level] / 2 + normal(len(level), 1, seed=1) / 2, 0.25

    def sites_at(f):
        return Sites.of(lambda mean, variance: -((y - mean) ** 2 + variance) / (2 * noise), f, torch.ones_like(f))

    def fitted(learned):
        effects = LevelEffects.zeros(torch.tensor(0), torch.arange(32) >= 2, 1)
        fit_levels([effects], level[:, None].double(), learned[level], [pad(learned, (0, 0, 2, 0))], sites_at)
        return effects.mean[2:], effects.variance[2:], effects.variance[1]

    means, variance, prior = fitted(torch.zeros(30, 1).double())
    design = torch.cat([torch.eye(30)[level], torch.ones(len(y), 1)], 1).double()
    precision = design.T @ design / noise + torch.cat([prior.expand(30) ** -1, torch.zeros(1)]).diag()
    torch.testing.assert_close(means, torch.linalg.solve(precision, design.T @ y / noise)[:30], atol=2e-3, rtol=0)
    torch.testing.assert_close(variance[:, 0], 1 / precision.diagonal()[:30])
    again, same, _ = fitted(means)
    assert again.abs().max() < 0.02
    torch.testing.assert_close(same, variance)


@pytest.mark.parametrize("classes", [2, 5])
def test_a_softmax_s_sites_have_its_gradient_and_take_a_whole_newton_step_from_equal_logits(classes):
    labels, temperature = torch.tensor([1]), torch.tensor(2.0)

    def log_likelihood(logits):
        return 3 * (logits / temperature).log_softmax(-1)[1]

    for logits in (normal(classes), torch.zeros(classes).double()):
        sites = Sites.of_softmax(logits[None], labels, temperature, torch.tensor([[3.0]]))
        torch.testing.assert_close(sites.gradient[0], torch.func.grad(log_likelihood)(logits))
    step = -torch.linalg.pinv(torch.func.hessian(log_likelihood)(logits), rtol=1e-9) @ sites.gradient[0]
    torch.testing.assert_close(sites.observed[0], step)
