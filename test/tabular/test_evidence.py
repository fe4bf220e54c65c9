"""Linear and level effects against dense Gaussian conditioning."""

import pytest
import torch

from gpytorch_degp.tabular.evidence import level_effects, linear_root, prior_variance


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
    root = linear_root(x, x.sum(1), information)
    design = torch.cat([x, torch.ones(rows, 1)], 1)
    prior = torch.linalg.inv(root @ root.T) - design.T * information @ design
    torch.testing.assert_close(prior, prior[0, 0] * torch.tensor([1.0] * 12 + [0]).double().diag(), atol=1e-6, rtol=0)
    assert 0.2 < prior[0, 0] < 3


def test_level_effects_are_the_best_linear_predictions_and_are_not_learned_twice():
    level = torch.arange(30).repeat_interleave(torch.arange(30) % 5 + 1)
    y, noise = 5 + normal(30, 1)[level] / 2 + normal(len(level), 1, seed=1) / 2, 0.25

    def fitted(learned):
        def linearized(shift):
            return (y - learned[level] - shift) / noise, torch.full_like(y, 1 / noise)

        return level_effects([level], [learned], linearized, y.shape)[0]

    means, variance, prior = fitted(torch.zeros(30, 1).double())
    design = torch.cat([torch.eye(30)[level], torch.ones(len(y), 1)], 1).double()
    precision = design.T @ design / noise + torch.cat([prior.expand(30) ** -1, torch.zeros(1)]).diag()
    torch.testing.assert_close(means, torch.linalg.solve(precision, design.T @ y / noise)[:30], atol=2e-3, rtol=0)
    torch.testing.assert_close(variance[:, 0], 1 / precision.diagonal()[:30])
    again, same, _ = fitted(means)
    assert again.abs().max() < 0.02
    torch.testing.assert_close(same, variance)
