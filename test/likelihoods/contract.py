"""What every likelihood promises, as a mixin in the style of GPyTorch's.

The oracle is Monte Carlo: dense draws of each row's f, passed through the likelihood's own ``forward``.
"""

import copy
import io
import math

import pytest
import torch
from torch import nn
from torch.distributions import Bernoulli, Categorical, MultivariateNormal

import gpytorch_degp as degp
from gpytorch_degp import metrics
from test.helpers import small_model

DRAWS = 20_000
X = torch.randn(240, 2, generator=torch.Generator().manual_seed(0))
TRAIN, HELD_OUT, NEW = slice(64), slice(64, 236), slice(236, None)


def assert_mean_of(draws, found):
    """Within four standard errors."""
    assert ((found - draws.mean(0)).abs() <= 4 * draws.std(0) / math.sqrt(len(draws)) + 1e-4 * found.abs()).all()


class LikelihoodContract:
    """A subclass gives `create_likelihood`, and says what its members return and what `predict` should."""

    num_outputs = 1
    noise_outputs = False
    prediction_type = degp.RegressionPrediction

    def create_likelihood(self):
        raise NotImplementedError

    def known_noise(self, rows):
        """The keyword with these rows' variances, for a likelihood that takes one."""
        return {}

    def conditional(self, likelihood, f, rows, **kwargs):
        """p(y | f) for f of shape S×n×C."""
        return likelihood.forward(f.squeeze(-1), **kwargs, **self.known_noise(rows))

    def create_pair(self):
        width = self.num_outputs * (1 + self.noise_outputs)
        return small_model(width, extra=0, noise_outputs=self.noise_outputs), self.create_likelihood()

    @pytest.fixture(scope="class")
    @classmethod
    def problem(cls):
        """Targets drawn from the likelihood, and a model before and after training on them."""
        self = cls()
        torch.manual_seed(0)
        untrained = self.create_pair()
        f = 1.5 * (X @ torch.tensor([[1.0, -1, 0.5, 0], [0, 0.5, -1, 1]]))[:, : self.num_outputs].tanh()
        noise = {"log_noise": torch.full_like(f, -1.0).squeeze(-1)} if self.noise_outputs else {}
        y = self.conditional(untrained[1], f.unsqueeze(0), slice(None), **noise).sample()[0]
        trained = copy.deepcopy(untrained)
        degp.fit(*trained, (X[TRAIN], y[TRAIN]), epochs=20, lr=0.03, kl_weight=0.05, seed=0, progress=False)
        return untrained, trained, y

    def predict(self, pair, rows):
        return degp.predict(*pair, X[rows], **self.known_noise(rows))

    @torch.no_grad()
    def simulate(self, pair, rows):
        """q(f) at these rows, and p(y | f) at many draws from it."""
        model, likelihood = (copy.deepcopy(part).eval() for part in pair)
        q = model(X[rows])
        f = MultivariateNormal(q.loc, q.covariance_matrix).sample((DRAWS,)).view(DRAWS, len(q.mean), -1)
        noise = {"log_noise": q.log_noise} if self.noise_outputs else {}
        return q, self.conditional(likelihood, f, rows, **noise)

    def test_fit_learns(self, problem):
        untrained, trained, y = problem
        before, after = (metrics.nll(self.predict(pair, HELD_OUT), y[HELD_OUT]) for pair in (untrained, trained))
        assert after < before

    def test_log_probabilities_match_monte_carlo(self, problem):
        _, pair, y = problem
        prediction, (_, outcome) = self.predict(pair, NEW), self.simulate(pair, NEW)
        assert type(prediction) is self.prediction_type
        expected = (outcome.log_prob(y[NEW]).logsumexp(0) - math.log(DRAWS)).view(4, -1).sum(-1)
        torch.testing.assert_close(prediction.log_prob(y[NEW]), expected, atol=0.04, rtol=0.02)

    def test_the_training_objective_matches_monte_carlo(self, problem):
        _, pair, y = problem
        q, outcome = self.simulate(pair, NEW)
        observations = degp.likelihoods.as_observation_model(copy.deepcopy(pair[1]).eval())
        found = torch.stack([observations.expected_log_prob(y[NEW], q, **self.known_noise(NEW)) for _ in range(30)])
        self.check_objective(found.mean(0).detach(), outcome.log_prob(y[NEW]).mean(0).view(4, -1).sum(-1))

    def check_objective(self, found, expected):
        torch.testing.assert_close(found, expected, atol=0.05, rtol=0.04)

    def test_moments_and_quantiles_match_monte_carlo(self, problem):
        prediction, (_, outcome) = self.predict(problem[1], NEW), self.simulate(problem[1], NEW)
        if isinstance(prediction, degp.ClassificationPrediction):
            probs = outcome.probs
            if isinstance(outcome, Bernoulli):
                probs = torch.stack([1 - probs, probs], -1)
            torch.testing.assert_close(prediction.outcome_log_probs.exp(), probs.mean(0), atol=0.01, rtol=0)
            information = Categorical(probs.mean(0)).entropy() - Categorical(probs).entropy().mean(0)
            torch.testing.assert_close(prediction.mutual_information, information, atol=0.003, rtol=0.1)
        else:
            assert_mean_of((outcome.mean - outcome.mean.mean(0)).square(), prediction.epistemic_variance)
            assert_mean_of(outcome.variance, prediction.aleatoric_variance)
        if not hasattr(prediction, "quantile"):
            return
        draws = outcome.sample().float()
        assert_mean_of(draws, prediction.mean)
        for level in (0.05, 0.5, 0.9):
            quantile = prediction.quantile(level)
            below, up_to = (draws < quantile).float().mean(0), (draws <= quantile).float().mean(0)
            assert (below < level + 0.015).all() and (up_to > level - 0.015).all()
            torch.testing.assert_close(prediction.cdf(quantile), up_to, atol=0.015, rtol=0)
            assert outcome.support.check(quantile).all()

    def test_calibration_raises_the_held_out_density(self, problem):
        pair, y = copy.deepcopy(problem[1]), problem[2][HELD_OUT]
        pair[0].variational_strategy.variance_scale.fill_(30.0)
        weights, before = copy.deepcopy(list(pair[0].parameters())), metrics.nll(self.predict(pair, HELD_OUT), y)
        degp.calibrate(*pair, X[HELD_OUT], y, **self.known_noise(HELD_OUT))
        after = metrics.nll(self.predict(pair, HELD_OUT), y)
        assert after < before and after < metrics.nll(self.predict(problem[1], HELD_OUT), y) + 1e-3
        assert all(map(torch.equal, weights, pair[0].parameters()))

    def test_conformal_methods_cover_their_own_rows(self, problem):
        prediction, y = self.predict(problem[1], HELD_OUT), problem[2][HELD_OUT]
        conformal = degp.SplitConformal(prediction, y)
        if hasattr(prediction, "interval"):
            lower, upper = conformal.interval(prediction, 0.8)
            assert ((lower <= y) & (y <= upper)).float().mean() >= 0.8
            assert not prediction.support.whole or torch.equal(upper, upper.round())
        if isinstance(prediction, degp.ClassificationPrediction):
            assert 0.8 <= conformal.sets(prediction, 0.8).gather(-1, y.long().unsqueeze(-1)).float().mean() < 0.83

    def test_a_state_dict_restores_the_predictions(self, problem):
        _, pair, y = problem
        file, fresh = io.BytesIO(), nn.ModuleList(self.create_pair())
        torch.save(nn.ModuleList(pair).state_dict(), file)
        fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert torch.equal(self.predict(fresh, NEW).log_prob(y[NEW]), self.predict(pair, NEW).log_prob(y[NEW]))

    @pytest.mark.filterwarnings("ignore:No noise= was given")
    def test_an_export_equals_predict(self, problem):
        program, prediction = degp.export(*problem[1], X[:2]).module(), degp.predict(*problem[1], X[-7:])
        names = ("probs", "mutual_information") if hasattr(prediction, "probs") else ("mean", "variance")
        expected = tuple(getattr(prediction, name) for name in names)
        torch.testing.assert_close(program(X[-7:]), expected, rtol=1e-3, atol=1e-5)
