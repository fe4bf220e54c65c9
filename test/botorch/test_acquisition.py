"""BoTorch's own acquisition functions and optimiser, unchanged."""

import pytest
import torch
from botorch.acquisition import LogExpectedImprovement, UpperConfidenceBound, qKnowledgeGradient
from botorch.acquisition.logei import qLogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
from botorch.generation import MaxPosteriorSampling
from botorch.models import ModelList
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.utils.multi_objective import Hypervolume, is_non_dominated
from scipy import stats
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

from test.botorch.problems import BOUNDS, fitted, objectives, observations, points

REFERENCE = torch.tensor([970.0, 0.0], dtype=torch.float64)


def sobol(count):
    return SobolQMCNormalSampler(torch.Size([count]), seed=0)


def dense_samples(model, X, count):
    posterior = model.posterior(X)
    normal = MultivariateNormal(posterior.mean.flatten(), posterior.distribution.covariance_matrix)
    return normal.sample([count]).view(count, len(X), -1)


def propose(acquisition, q):
    options = {"options": {"maxiter": 20}, "retry_on_optimization_warning": False}
    return optimize_acqf(acquisition, BOUNDS, q, num_restarts=2, raw_samples=32, **options)


ACQUISITIONS = {
    "LogEI": (lambda m: LogExpectedImprovement(m, m.train_Y.max()), 1),
    "UCB": (lambda m: UpperConfidenceBound(m, beta=1.0), 1),
    "qLogEI": (lambda m: qLogExpectedImprovement(m, m.train_Y.max(), sampler=sobol(64)), 3),
    "qLogNEI": (lambda m: qLogNoisyExpectedImprovement(m, m.train_X, sampler=sobol(64)), 3),
}


@pytest.mark.filterwarnings("error::botorch.exceptions.BotorchWarning")
@pytest.mark.parametrize("name", ACQUISITIONS)
def test_optimize_acqf_finds_the_peak(name, single):
    build, q = ACQUISITIONS[name]
    acquisition = build(single)
    candidates, value = propose(acquisition, q)
    assert candidates.shape == (q, 2)
    assert objectives(candidates)[:, 0].max() > 999.5  # The mean over the box is 989.
    assert value > acquisition(points(100, q)).quantile(0.95)


@pytest.mark.filterwarnings("error::botorch.exceptions.BotorchWarning")
def test_optimize_acqf_widens_the_pareto_front(double):
    acquisition = qLogNoisyExpectedHypervolumeImprovement(double, REFERENCE, double.train_X, sampler=sobol(16))
    after = torch.cat([double.train_Y, objectives(propose(acquisition, 2)[0])])
    gains = [volume(torch.cat([double.train_Y, objectives(points(2))])) for _ in range(20)]
    assert volume(after) > torch.tensor(gains).quantile(0.8)


def volume(Y):
    return Hypervolume(REFERENCE).compute(Y[is_non_dominated(Y)])


def test_expected_improvement_matches_its_formula(single):
    X, best = points(6, 1), 990.0
    posterior = single.posterior(X)
    deviation = posterior.variance.sqrt().flatten()
    z = (posterior.mean.flatten() - best) / deviation
    expected = deviation * (z * torch.tensor(stats.norm.cdf(z)) + torch.tensor(stats.norm.pdf(z)))
    for acquisition in LogExpectedImprovement(single, best), qLogExpectedImprovement(single, best, sobol(2048)):
        assert_close(acquisition(X).exp(), expected, rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("cache_root", [None, False])
def test_noisy_improvement_matches_dense_joint_sampling(cache_root):
    model, X = fitted(*observations(4), steps=30), points(3)
    samples = dense_samples(model, torch.cat([model.train_X, X]), 100_000)[..., 0]
    expected = (samples[:, 4:].amax(1) - samples[:, :4].amax(1)).clamp_min(0).mean()
    acquisition = qLogNoisyExpectedImprovement(model, model.train_X, sobol(4096), cache_root=cache_root)
    assert expected > 0.01
    assert acquisition(X).exp().item() == pytest.approx(expected.item(), rel=0.05)


def test_noisy_hypervolume_improvement_matches_dense_joint_sampling(double):
    baseline, X = double.train_X[:3], torch.tensor([[0.0, 250.0]]).double()
    gains = torch.tensor([volume(Y) - volume(Y[:3]) for Y in dense_samples(double, torch.cat([baseline, X]), 500)])
    acquisition = qLogNoisyExpectedHypervolumeImprovement(double, REFERENCE, baseline, sobol(128), tau_relu=1e-9)
    assert gains.mean() > 1e-3
    assert acquisition(X).exp().item() == pytest.approx(gains.mean().item(), rel=0.05)


def test_repeated_candidates_have_finite_values_and_gradients(single, double):
    hypervolume = qLogNoisyExpectedHypervolumeImprovement(double, REFERENCE, double.train_X, sampler=sobol(8))
    for acquisition in hypervolume, ACQUISITIONS["qLogEI"][0](single), ACQUISITIONS["qLogNEI"][0](single):
        X = single.train_X[:4, None].repeat(1, 3, 1).requires_grad_()
        values = acquisition(X)
        assert values.isfinite().all() and torch.autograd.grad(values.sum(), X)[0].isfinite().all()


def test_knowledge_gradient_looks_ahead_through_fantasies(single):
    acquisition = qKnowledgeGradient(single, num_fantasies=4)
    X = points(3, 1 + 4).requires_grad_()
    assert (torch.autograd.grad(acquisition(X).sum(), X)[0][:, 0] != 0).all()


def test_a_model_list_holds_it(single):
    X = points(2, 3)
    assert_close(ModelList(single, single).posterior(X).mean, single.posterior(X).mean.expand(2, 3, 2))


def test_thompson_sampling_over_100_000_candidates(single):
    """Their dense covariance would take 80 GB."""
    candidates = points(100_000)
    by_function = candidates[single.sample_functions(4)(candidates).argmax(1).flatten()]
    by_botorch = MaxPosteriorSampling(single, replacement=False)(candidates, 4)
    for chosen in by_function, by_botorch:
        assert len(chosen.unique(dim=0)) > 1
        assert objectives(chosen)[:, 0].min() > 997
