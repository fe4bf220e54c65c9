import ast
import functools
import unittest

import gpytorch
import torch
from gpytorch import likelihoods
from gpytorch.distributions import MultitaskMultivariateNormal
from gpytorch.test.base_likelihood_test_case import BaseLikelihoodTestCase
from torch import distributions, nn

import gpytorch_degp as degp
from test.helpers import ROOT
from test.likelihoods.contract import TRAIN, LikelihoodContract, X


def contract(create, **attributes):
    return type("Contract", (LikelihoodContract,), {"create_likelihood": staticmethod(create), **attributes})


NO_BATCH = torch.Size()
CLASSES = {"prediction_type": degp.ClassificationPrediction}

# GPyTorch's own.
TestGaussian = contract(likelihoods.GaussianLikelihood)
TestStudentT = contract(likelihoods.StudentTLikelihood)
TestLaplace = contract(likelihoods.LaplaceLikelihood)
TestBeta = contract(lambda: likelihoods.BetaLikelihood().initialize(scale=8.0))
TestPoisson = contract(likelihoods.PoissonLikelihood)
TestNegativeBinomial = contract(likelihoods.NegativeBinomialLikelihood)
TestBernoulli = contract(likelihoods.BernoulliLikelihood, **CLASSES)
TestSoftmax = contract(lambda: likelihoods.SoftmaxLikelihood(2, 3), num_outputs=2, **CLASSES)


class TestMultitaskGaussian(LikelihoodContract):
    num_outputs = 2

    def create_likelihood(self):
        return likelihoods.MultitaskGaussianLikelihood(2)

    def conditional(self, likelihood, f, rows):
        return distributions.Normal(f, (likelihood.noise + likelihood.task_noises).sqrt())


class TestFixedNoise(LikelihoodContract):
    noise = 0.05 + X[:, 1].sigmoid() / 2

    def create_likelihood(self):
        return likelihoods.FixedNoiseGaussianLikelihood(self.noise[TRAIN], learn_additional_noise=True)

    def known_noise(self, rows):
        return {"noise": self.noise[rows]}

    def conditional(self, likelihood, f, rows):
        return distributions.Normal(f.squeeze(-1), (self.noise[rows] + likelihood.second_noise).sqrt())


# Ours.
TestTemperedSoftmax = contract(lambda: degp.TemperedSoftmaxLikelihood(3), num_outputs=3, **CLASSES)
TestMultiLabel = contract(
    lambda: degp.MultiLabelLikelihood(3), num_outputs=3, prediction_type=degp.MultiLabelPrediction
)
TestOrdinal = contract(lambda: degp.OrdinalLikelihood(4), prediction_type=degp.OrdinalPrediction)
TestCounts = contract(degp.CountLikelihood, num_outputs=2, noise_outputs=True)
TestPoissonCounts = contract(lambda: degp.CountLikelihood(overdispersed=False))
TestLogNormal = contract(degp.LogNormalLikelihood)
TestGamma = contract(degp.GammaLikelihood)
TestZeroInflatedAmounts = contract(degp.ZeroInflatedLikelihood, num_outputs=2)
TestZeroInflatedCounts = contract(lambda: degp.ZeroInflatedLikelihood(degp.CountLikelihood()), num_outputs=2)
TestHeteroscedastic = contract(degp.HeteroscedasticLikelihood, noise_outputs=True)


class TestHeavyTails(LikelihoodContract):
    noise_outputs = True

    def create_likelihood(self):
        return degp.HeteroscedasticLikelihood(heavy_tails=True)

    def check_objective(self, found, expected):
        """It is Jensen's lower bound."""
        assert (found < expected + 0.01).all() and (found > expected - 0.3).all()


class TestTargets(TestHeavyTails):
    noise_outputs = False

    def create_likelihood(self):
        targets = torch.linspace(-2, 2, 50)  # Its objective is in units of their spread, so that is made 1.
        return degp.TargetLikelihood(targets / targets.std(correction=0), "symmetric")


# Those that the package has never heard of.
class Weibull(likelihoods.Likelihood):
    def __init__(self):
        super().__init__()
        self.log_shape = nn.Parameter(torch.tensor(0.7))

    def forward(self, function_samples, *args, **kwargs):
        return distributions.Weibull(function_samples.exp(), self.log_shape.exp())


class OutOfTen(likelihoods.Likelihood):
    def forward(self, function_samples, *args, **kwargs):
        return distributions.Binomial(10, logits=function_samples)


class LocationAndScale(likelihoods.Likelihood):
    def forward(self, function_samples, *args, **kwargs):
        return distributions.Normal(function_samples[..., 0], 0.3 + function_samples[..., 1].sigmoid())


class FixedMixing(likelihoods.Likelihood):
    """Its matrix stays in float32 when the likelihood is converted."""

    def forward(self, function_samples, *args, **kwargs):
        return distributions.Categorical(logits=function_samples @ torch.tensor([[1.0, 0, -1], [0, 1, 0]]))


class Shifted(likelihoods.GaussianLikelihood):
    def forward(self, function_samples, *args, **kwargs):
        return super().forward(2 * function_samples + 5, *args, **kwargs)


class Reversed(degp.TemperedSoftmaxLikelihood):
    def forward(self, function_samples, *args, **kwargs):
        return super().forward(-function_samples)


TestWeibull = contract(Weibull)
TestBinomial = contract(OutOfTen)
TestTwoValuesForOneTarget = contract(LocationAndScale, num_outputs=2)
TestConstantMatrix = contract(FixedMixing, num_outputs=2, **CLASSES)
TestSubclassOfGaussian = contract(Shifted)
TestSubclassOfSoftmax = contract(lambda: Reversed(3), num_outputs=3, **CLASSES)


def test_every_likelihood_of_ours_has_a_contract():
    contracts = [kind for kind in globals().values() if isinstance(kind, type) and issubclass(kind, LikelihoodContract)]
    tested = {type(kind().create_likelihood()).__name__ for kind in contracts if kind is not LikelihoodContract}
    assert {name for name in degp.likelihoods.__all__ if name.endswith("Likelihood")} <= tested


def class_tests(source):
    """The lines that ask whether something is of a particular likelihood's class."""

    def names_a_kind(node):
        names = (getattr(part, "id", getattr(part, "attr", "")) for part in ast.walk(node))
        return any("Likelihood" in name and name.strip("_") != "Likelihood" for name in names)

    def calls(node, *functions):
        return isinstance(node, ast.Call) and getattr(node.func, "id", getattr(node.func, "attr", "")) in functions

    return [
        node.lineno
        for node in ast.walk(ast.parse(source))
        if (calls(node, "isinstance", "issubclass") and names_a_kind(node.args[1]))
        or (isinstance(node, ast.Compare) and calls(node.left, "type") and names_a_kind(node))
        or (isinstance(node, ast.MatchClass) and names_a_kind(node.cls))
    ]


def test_no_other_module_tests_a_likelihoods_class():
    assert class_tests("isinstance(a, b.GaussianLikelihood)\ntype(a) in (BetaLikelihood,)\nisinstance(a, int)") == [
        1,
        2,
    ]
    paths = [path for path in (ROOT / "gpytorch_degp").rglob("*.py") if path.parent.name != "likelihoods"]
    found = {str(path.relative_to(ROOT)): class_tests(path.read_text(encoding="utf-8")) for path in paths}
    assert {path: lines for path, lines in found.items() if lines} == {}


class OneOutput(BaseLikelihoodTestCase):
    """GPyTorch's own checks. Its wide normals are narrowed, or its Monte Carlo oracle could not average exp f."""

    seed = 0

    def _create_marginal_input(self, batch_shape=NO_BATCH):
        return super()._create_marginal_input(batch_shape) * 0.15

    def _create_targets(self, batch_shape=NO_BATCH):
        return self.create_likelihood()(torch.zeros(*batch_shape, 5)).sample()

    def _test_marginal(self, batch_shape):
        """As with GPyTorch's own count likelihoods, the marginal is one distribution for each sample of f."""
        q, likelihood = self._create_marginal_input(batch_shape), self.create_likelihood()
        with gpytorch.settings.num_likelihood_samples(2000):
            found = likelihood(q)
        expected = likelihood.forward(q.rsample(torch.Size([2000])))
        name = "probs" if isinstance(found, distributions.Categorical) else "mean"
        self.assertAllClose(getattr(found, name).mean(0), getattr(expected, name).mean(0), rtol=0.1)


def gpytorch_case(create, base=OneOutput):
    return type("Case", (base, unittest.TestCase), {"create_likelihood": staticmethod(create)})


class SeveralOutputs(OneOutput):
    """A row has several function values, so the shapes are checked as GPyTorch does for its softmax."""

    width = 3

    def _create_conditional_input(self, batch_shape=NO_BATCH):
        return torch.randn(*batch_shape, 5, self.width)

    def _create_marginal_input(self, batch_shape=NO_BATCH):
        root = 0.1 * torch.randn(*batch_shape, 5 * self.width, 5 * self.width)
        covariance = root @ root.mT + 0.05 * torch.eye(5 * self.width)
        return MultitaskMultivariateNormal(0.3 * self._create_conditional_input(batch_shape), covariance)

    def _create_targets(self, batch_shape=NO_BATCH):
        return self.create_likelihood()(self._create_conditional_input(batch_shape)).sample()

    def _draws(self, q):
        """GPyTorch's default would draw a row's function values independently."""
        return self.create_likelihood().forward(q.rsample(torch.Size([2000])))

    def _test_conditional(self, batch_shape):
        assert self._create_targets(batch_shape).shape[: len(batch_shape) + 1] == (*batch_shape, 5)

    def _compare(self, method, average, batch_shape):
        q, y = self._create_marginal_input(batch_shape), self._create_targets(batch_shape)
        log_probs = self._draws(q).log_prob(y).reshape(2000, *batch_shape, 5, -1).sum(-1)
        with gpytorch.settings.num_likelihood_samples(512):
            self.assertAllClose(getattr(self.create_likelihood(), method)(y, q), average(log_probs), rtol=0.25)

    def _test_log_prob(self, batch_shape):
        self._compare("expected_log_prob", lambda log_probs: log_probs.mean(0), batch_shape)

    def _test_log_marginal(self, batch_shape):
        self._compare("log_marginal", lambda log_probs: log_probs.exp().mean(0).log(), batch_shape)

    def _test_marginal(self, batch_shape):
        q = self._create_marginal_input(batch_shape)
        assert self.create_likelihood()(q).sample().shape[1:] == self._create_targets(batch_shape).shape


class TwoOutputs(SeveralOutputs):
    width = 2


class NoiseOutput(OneOutput):
    """The noise comes with q, and `forward` takes it as a keyword."""

    _test_marginal = BaseLikelihoodTestCase._test_marginal

    def create_likelihood(self):
        likelihood = degp.HeteroscedasticLikelihood()
        likelihood.forward = functools.partial(likelihood.forward, log_noise=torch.tensor(0.5))
        return likelihood

    def _create_marginal_input(self, batch_shape=NO_BATCH):
        q = super()._create_marginal_input(batch_shape)
        q.log_noise = torch.full_like(q.mean, 0.5)
        return q


TestCountsInGPyTorch = gpytorch_case(degp.CountLikelihood)
TestLogNormalInGPyTorch = gpytorch_case(degp.LogNormalLikelihood)
TestGammaInGPyTorch = gpytorch_case(degp.GammaLikelihood)
TestOneLabelInGPyTorch = gpytorch_case(lambda: degp.MultiLabelLikelihood(1))
TestOrdinalInGPyTorch = gpytorch_case(lambda: degp.OrdinalLikelihood(4))
TestMultiLabelInGPyTorch = gpytorch_case(lambda: degp.MultiLabelLikelihood(3), SeveralOutputs)
TestTemperedSoftmaxInGPyTorch = gpytorch_case(lambda: degp.TemperedSoftmaxLikelihood(3), SeveralOutputs)
TestZeroInflatedInGPyTorch = gpytorch_case(degp.ZeroInflatedLikelihood, TwoOutputs)


class TestHeteroscedasticInGPyTorch(NoiseOutput, unittest.TestCase):
    pass
