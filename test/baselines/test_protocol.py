"""What every baseline promises to `fit` and `predict`."""

import io
import pickle

import pytest
import torch
from gpytorch import likelihoods
from torch import nn

import gpytorch_degp as degp
from gpytorch_degp import baselines

pytestmark = pytest.mark.filterwarnings("ignore:HMC has not converged")


def members(outputs):
    return degp.MLPEnsemble(2, (16,), outputs, num_members=4)


def network(outputs, *layers):
    return nn.Sequential(nn.Linear(2, 16), *layers, nn.Tanh(), nn.Linear(16, outputs))


METHODS = {
    "MAP": lambda c, **options: baselines.MAP(network(c), **options),
    "deep ensemble": lambda c, **options: baselines.DeepEnsemble(members(c), **options),
    "anchored": lambda c, **options: baselines.AnchoredEnsemble(members(c), **options),
    "bootstrap": lambda c, **options: baselines.BootstrapEnsemble(members(c), **options),
    "dropout": lambda c, **options: baselines.MCDropout(network(c, nn.Dropout(0.1)), num_samples=8, **options),
    "mean field": lambda c, **options: baselines.MeanFieldVI(network(c), num_samples=8, **options),
    "HMC": lambda c, **options: baselines.HMC(network(c), num_samples=8, warmup_steps=12, max_tree_depth=3, **options),
    "NTKGP": lambda c: baselines.NTKGPEnsemble(members(c)),
    "Laplace": lambda c: baselines.Laplace(network(c, nn.BatchNorm1d(16))),
    "Laplace, Kronecker": lambda c: baselines.Laplace(network(c, nn.LayerNorm(16)), curvature="kron"),
    "deep GP": lambda c: baselines.RandomFeatureDeepGP(2, (2,), c, num_features=32, num_samples=8),
    "deep GP, arc-cosine": lambda c: baselines.RandomFeatureDeepGP(2, (2, 2), c, kernel="arccos", num_features=32),
}
X = torch.randn(48, 2, generator=torch.Generator().manual_seed(0))
TASKS = {
    "regression": (1, likelihoods.GaussianLikelihood, X[:, :1]),  # n×1 targets must not broadcast.
    "two targets": (2, lambda: likelihoods.MultitaskGaussianLikelihood(2), X),
    "classes": (3, lambda: degp.TemperedSoftmaxLikelihood(3), (X[:, 0] > -0.5).long() + (X[:, 0] > 0.5)),
}
every_method = pytest.mark.parametrize("name", METHODS)


def fit(model, likelihood, y, **options):
    return degp.fit(model, likelihood, (X, y), **{"epochs": 40, "lr": 0.05, "progress": False, "seed": 0, **options})


def log_probs(model, likelihood, y):
    return degp.predict(model, likelihood, X).log_prob(y)


@every_method
@pytest.mark.parametrize("task", TASKS)
def test_it_learns_predicts_each_row_alone_and_can_be_saved(name, task):
    outputs, new_likelihood, y = TASKS[task]
    model, likelihood = METHODS[name](outputs), new_likelihood()
    fit(model, likelihood, y, kl_weight=0.1)
    state = torch.get_rng_state()
    prediction = degp.predict(model, likelihood, X)
    assert torch.equal(state, torch.get_rng_state())
    if task == "classes":
        assert degp.metrics.accuracy(prediction, y) > 0.7
    else:
        assert degp.metrics.rmse(prediction, y) < 0.5
    epistemic = prediction.mutual_information if task == "classes" else prediction.epistemic_variance
    assert (epistemic.mean() > 1e-5) == (name != "MAP")

    expected = prediction.log_prob(y)
    alone = degp.predict(model, likelihood, X[[7, 3]].double(), batch_size=1).log_prob(y[[7, 3]])
    torch.testing.assert_close(alone, expected[[7, 3]], rtol=1e-3, atol=1e-3)

    file, fresh = io.BytesIO(), nn.ModuleList([METHODS[name](outputs), new_likelihood()])
    torch.save(nn.ModuleList([model, likelihood]).state_dict(), file)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for restored in (fresh, pickle.loads(pickle.dumps((model, likelihood)))):
        torch.testing.assert_close(log_probs(*restored, y), expected)


@every_method
def test_a_calibrated_run_resumes_from_its_checkpoint(name, tmp_path):
    def run(checkpoint, **options):
        model, likelihood = METHODS[name](1), likelihoods.GaussianLikelihood()
        fit(model, likelihood, X[:, 0], epochs=4, validation=0.25, checkpoint=tmp_path / checkpoint, **options)
        assert model.variance_scale != 1 or name == "MAP"
        return log_probs(model, likelihood, X[:, 0])

    def interrupt(history):
        if len(history) == 2:
            raise KeyboardInterrupt

    with torch.random.fork_rng():
        expected = run("whole.pt")
    with pytest.raises(KeyboardInterrupt):
        run("cut.pt", callback=interrupt)
    for _ in ("unfinished", "finished"):
        torch.testing.assert_close(run("cut.pt"), expected)


@pytest.mark.parametrize("name", list(METHODS)[:7])
def test_variance_heads_follow_the_noise(name):
    y = torch.randn(48) * torch.where(X[:, 0] > 0, 2.0, 0.2)
    model, likelihood = METHODS[name](2, noise_outputs=True), degp.HeteroscedasticLikelihood(noise_weighting=0)
    fit(model, likelihood, y, kl_weight=0.3)
    quiet, noisy = degp.predict(model, likelihood, [[-1.0, 0], [1.0, 0]]).aleatoric_variance
    assert noisy > 4 * quiet


@every_method
def test_mismatched_targets_and_outputs_are_refused(name):
    with pytest.raises(ValueError, match="targets of shape"):
        fit(METHODS[name](1), likelihoods.GaussianLikelihood(), X)
    with pytest.raises(ValueError, match="expects 1 output"):
        fit(METHODS[name](2), likelihoods.GaussianLikelihood(), X[:, 0])


def test_wrong_arguments_are_refused():
    with pytest.raises(TypeError, match="from_modules"):
        baselines.DeepEnsemble(network(1))
    with pytest.raises(TypeError, match="one network"):
        baselines.MAP(members(1))
    with pytest.raises(TypeError, match="WeightPrior"):
        baselines.AnchoredEnsemble(members(1), prior=None)
    with pytest.raises(ValueError, match="bias_variance"):
        baselines.WeightPrior(bias_variance=0)
    with pytest.raises(ValueError, match="HeteroscedasticLikelihood"):
        fit(METHODS["MAP"](2, noise_outputs=True), likelihoods.GaussianLikelihood(), X[:, 0])
    with pytest.raises(ValueError, match="needs a DE-GP"):
        fit(METHODS["MAP"](1), likelihoods.GaussianLikelihood(), X[:, 0], regularizers=[degp.PosteriorConstraint(max)])
    for name in ("HMC", "Laplace", "deep GP"):
        with pytest.raises(ValueError, match="kl_weight above 0"):
            fit(METHODS[name](1), likelihoods.GaussianLikelihood(), X[:, 0], kl_weight=0)
    for name in ("HMC", "Laplace"):
        with pytest.raises(RuntimeError, match="no posterior yet"):
            degp.predict(METHODS[name](1), likelihoods.GaussianLikelihood(), X)


@pytest.mark.parametrize("name", ["dropout", "mean field", "HMC", "NTKGP", "Laplace"])
def test_a_prediction_leaves_the_network_alone_while_it_runs(name):
    """Otherwise two threads that predict at once would each restore the other's weights."""
    model, likelihood, seen = METHODS[name](1), likelihoods.GaussianLikelihood(), set()
    degp.fit(model, likelihood, (X, X[:, 0]), epochs=1, progress=False)

    def state():
        return *map(id, model.parameters()), *(len(layer._forward_hooks) for layer in model.modules())

    model.ensemble.register_forward_pre_hook(lambda *_: seen.add(state()))
    degp.predict(model, likelihood, X[:3])
    assert seen == {state()}
