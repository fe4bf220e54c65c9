import torch
from torch.distributions import Normal
from torch.testing import assert_close

from gpytorch_degp.bandits._likelihood import ChosenActionLikelihood
from gpytorch_degp.distributions import ensemble_normal

TARGETS = torch.tensor([[2.0, 0.5], [0.0, -1.0], [1.0, 0.0], [2.0, 2.0]])
ROWS, ACTIONS, REWARDS = torch.arange(4), TARGETS[:, 0].long(), TARGETS[:, 1]


def test_scores_the_chosen_action_only():
    f = torch.randn(5, 4, 3)
    expected = Normal(f[:, ROWS, ACTIONS], 0.5).log_prob(REWARDS)
    assert_close(ChosenActionLikelihood(3, noise=0.25).forward(f).log_prob(TARGETS), expected)


def test_the_expectation_matches_sampling_and_spares_other_actions():
    mean = torch.randn(4, 3, requires_grad=True)
    q = ensemble_normal(mean, 0.3 * torch.randn(4, 3, 2), torch.tensor(0.05))
    value = ChosenActionLikelihood(3, noise=4.0).expected_log_prob(TARGETS, q)
    samples = q.sample(torch.Size([200_000]))[:, ROWS, ACTIONS]
    assert_close(value, Normal(samples, 2.0).log_prob(REWARDS).mean(0), atol=4e-3, rtol=0)
    value.sum().backward()
    assert torch.equal(mean.grad != 0, torch.eye(3, dtype=torch.bool)[ACTIONS])
