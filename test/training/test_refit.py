"""A model that has been trained before is never calibrated on rows that it has seen."""

import io
import pickle
import threading
import warnings
from copy import deepcopy

import gpytorch
import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import gpytorch_degp as degp
from gpytorch_degp._internal.random import seeded
from gpytorch_degp.training import runs
from test.helpers import assert_same_state, regression_data, small_model

X, Y = regression_data(60)


def build(seed=0, **options):
    torch.manual_seed(seed)
    return torch.nn.ModuleList([small_model(**options), GaussianLikelihood()])


def fit(pair, data=(X, Y), **options):
    return degp.fit(*pair, data, **{"epochs": 2, "progress": False, "seed": 0, **options})


def reloaded(pair, into):
    torch.save(pair.state_dict(), file := io.BytesIO())
    into.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return into


def step_by_hand(pair):
    model, likelihood = pair.train()
    optimizer = torch.optim.SGD(pair.parameters(), 1e-4)
    optimizer.zero_grad()
    (-degp.FunctionalELBO(likelihood, model)(model(X), Y)).backward()
    optimizer.step()
    pair.eval()


def by_hand(pair):
    step_by_hand(pair)
    return pair


ROUTES = {
    "fit": lambda pair: (fit(pair), pair)[1],
    "loaded": lambda pair: (fit(pair), reloaded(pair, build()))[1],
    "pickled": lambda pair: (fit(pair), pickle.loads(pickle.dumps(pair)))[1],
    "own loop": by_hand,
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_second_default_fit_on_the_same_rows_starts_again(route):
    pair, expected = ROUTES[route](build()), build()
    fit(expected, seed=1)
    pair[1].load_state_dict(GaussianLikelihood().state_dict())
    with pytest.warns(UserWarning, match="starts again from its first weights"):
        fit(pair, seed=1)
    assert_same_state(pair, expected)


@pytest.mark.parametrize("old", [0, 60])
def test_new_rows_go_on_from_the_trained_weights_and_only_they_are_held_out(old, monkeypatch):
    fit(trained := build())
    pair, (new_x, new_y), held_out, starts = reloaded(trained, build(1)), regression_data(80, seed=1), [], []
    hold_out = runs.hold_out
    monkeypatch.setattr(runs, "hold_out", lambda *args: (held_out.extend(b.y for b in args[2]), hold_out(*args))[1])

    def watch(model, _):
        starts.append(model.ensemble.layers[0].weight.detach().clone())
        return torch.zeros(())

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        fit(pair, (torch.cat([X[:old], new_x]), torch.cat([Y[:old], new_y])), regularizers=[watch])
    assert torch.equal(starts[0], trained[0].ensemble.layers[0].weight)
    assert torch.isin(torch.cat(held_out), new_y).all()


def test_a_fit_on_some_of_the_old_rows_keeps_what_the_others_taught():
    fit(pair := build(), epochs=20)
    trained = pair[0].ensemble.layers[0].weight.detach().clone()
    fit(pair, (X[:30], Y[:30]), lr=1e-6)
    torch.testing.assert_close(pair[0].ensemble.layers[0].weight, trained, atol=1e-4, rtol=0)


def test_seen_rows_are_noticed_among_validation_and_calibration_rows():
    fit(pair := build())
    with pytest.raises(ValueError, match="trained"):
        degp.calibrate(*pair, X, Y)
    for trained, data in ((pair, regression_data(seed=1)), (build(), (X, Y))):
        with pytest.raises(ValueError, match="among its training rows"):
            fit(trained, data, validation=(X, Y))
    fit(build(), (X.sign(), Y), validation=(X[:9].sign(), -Y[:9]))  # Such inputs recur in use too.


def test_old_rows_are_noticed_after_a_new_standardisation():
    (x, y), (new_x, new_y) = (regression_data(count, features=8, noise=1.0, seed=count) for count in (60, 500))
    fit(pair := build(features=8, width=64), (x, y), kl_weight=0, epochs=300)
    fit(pair, (1.01 * x + 0.01, y), kl_weight=0.1, calibrate=True, epochs=10)
    assert degp.metrics.coverage(degp.predict(*pair, 1.01 * new_x + 0.01), new_y, 0.9) > 0.75


def test_members_that_have_memorised_the_rows_elsewhere_are_refused():
    x, y = regression_data(60, features=8, noise=1.0)
    fit(elsewhere := build(features=8, width=64), (x, y), kl_weight=0, epochs=300)
    model = degp.DeepEnsembleGP(elsewhere[0].ensemble, degp.NNGPKernel(1))
    with pytest.raises(ValueError, match="seem to have been trained"):
        fit([model, GaussianLikelihood()], (x, y))


@pytest.mark.parametrize("train", [step_by_hand, lambda pair: fit(pair, kl_weight=0.1)])
def test_a_calibration_lapses_with_the_weights(train):
    pair = build(outputs=2, noise_outputs=True)
    pair[1] = degp.HeteroscedasticLikelihood()
    degp.calibrate(*pair, X, 20 * Y)
    assert pair[0].variational_strategy.variance_scale != 1 and pair[1].log_scale.abs() > 0.5
    train(pair)
    assert pair[0].variational_strategy.variance_scale == 1 and pair[1].log_scale.abs() < 0.2


def interrupt(history):
    raise KeyboardInterrupt


class Lifecycle(RuleBasedStateMachine):
    """The subject is also saved, copied, converted, scored and interrupted. None of that may show."""

    def __init__(self):
        super().__init__()
        self.subject, self.reference = build(diagonal_factor=0.3), build(diagonal_factor=0.3)

    @rule(rows=st.integers(0, 1), kl_weight=st.sampled_from(["auto", 0.1]))
    def train(self, rows, kl_weight):
        for pair in (self.subject, self.reference):
            fit(pair, regression_data(30, seed=rows), kl_weight=kl_weight, epochs=1)

    @rule()
    def train_by_hand(self):
        for pair in (self.subject, self.reference):
            torch.manual_seed(0)
            step_by_hand(pair)

    @rule()
    def calibrate(self):
        for pair in (self.subject, self.reference):
            degp.calibrate(*pair, *regression_data(20, seed=5))

    @rule(rows=st.integers(0, 1))
    def interrupt_a_search(self, rows):
        with pytest.raises(KeyboardInterrupt):
            fit(self.subject, regression_data(30, seed=rows), callback=interrupt)

    @rule()
    def save_and_load(self):
        self.subject = reloaded(self.subject, build())

    @rule(copy=st.sampled_from([deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))]))
    def copy(self, copy):
        self.subject = copy(self.subject)

    @rule()
    def convert(self):
        self.subject.double().float()

    @rule(training=st.booleans())
    def score(self, training):
        model, likelihood = self.subject.train(training)
        degp.FunctionalELBO(likelihood, model)(model(X), Y)

    @invariant()
    def predictions_are_the_references(self):
        found, expected = (degp.predict(*pair, X) for pair in (self.subject, self.reference))
        torch.testing.assert_close((found.mean, found.variance), (expected.mean, expected.variance))


TestLifecycle = pytest.mark.filterwarnings("ignore:The model")(Lifecycle.TestCase)
TestLifecycle.settings = settings(max_examples=12, stateful_step_count=10)


@pytest.mark.parametrize(("seed", "pauses_in"), [(None, "regularizers"), (0, "callback")])
def test_other_threads_need_not_wait_for_a_fit(seed, pauses_in):
    finished = []

    def draw():
        with seeded(0):
            torch.rand(())

    def pause(*_):
        (thread := threading.Thread(target=draw)).start()
        thread.join(20)
        finished.append(not thread.is_alive())
        return torch.zeros(())

    fit(build(), epochs=1, kl_weight=0.1, seed=seed, **{pauses_in: pause if pauses_in == "callback" else [pause]})
    assert finished == [True]


def test_seeded_fits_in_threads_repeat_and_leave_the_settings_alone():
    pairs = [build() for _ in range(3)]
    fit(pairs[0])
    threads = [threading.Thread(target=fit, args=(pair,)) for pair in pairs[1:]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for pair in pairs[1:]:
        assert_same_state(pair, pairs[0])
    assert gpytorch.settings.lazily_evaluate_kernels.on()
