import copy
import pickle

import numpy as np
import pandas as pd
import pytest

from gpytorch_degp.sklearn import DEGPClassifier
from gpytorch_degp.tabular.surprise import Surprise
from test.sklearn.helpers import quick, shops


def line(count, seed, noise=0.3):
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, 3))
    return x, x[:, 0] + noise * random.normal(size=count)


def coverage(estimator, x, y):
    lower, upper = estimator.predict_interval(x, 0.9).T
    return np.mean((lower <= y) & (y <= upper))


def reloaded(estimator):
    return pickle.loads(pickle.dumps(estimator))


def error(estimator, x, y):
    return np.sqrt(np.mean((estimator.predict(x) - y) ** 2))


def test_a_few_rows_that_contradict_the_calibration_renew_it():
    def far(count, seed):
        x, y = line(count, seed)
        return x + np.array([0, 6, 0]), y + 3 * x[:, 2]

    estimator = quick(calibrate=True).fit(*line(400, 0))
    assert coverage(estimator, *far(500, 2)) < 0.6
    assert coverage(estimator.partial_fit(*far(60, 1)), *far(500, 2)) > 0.8


def test_small_updates_leave_the_noise_and_the_coverage_as_they_were():
    estimator = quick(calibrate=True).fit(*line(300, 0, 0.05))
    (x, y), history = line(1000, 99, 0.05), estimator.history_
    noise, covered = estimator.predict_std(x)[1], coverage(estimator, x, y)
    for seed in range(1, 6):
        estimator.partial_fit(*line(10, seed, 0.05))
    assert estimator.history_ is history, "Rows like the others call for no fresh fit."
    np.testing.assert_allclose(estimator.predict_std(x)[1], noise, rtol=1e-3)
    assert coverage(estimator, x, y) == pytest.approx(covered, abs=0.02)


@pytest.mark.parametrize("carried", [copy.deepcopy, reloaded])
def test_a_small_update_moves_the_mean_about_as_far_as_least_squares_would(carried):
    (x, y), (new, _) = line(300, 0), line(30, 1)
    estimator = carried(quick(calibrate=True).fit(x, y))
    before, history = estimator.predict(x), estimator.history_
    mean, std = estimator.predict(new, return_std=True)
    errors = std * (0.4 + np.tile([-0.9, 0.9], 15))
    moved = np.mean(estimator.partial_fit(new, mean + errors).predict(x) - before)
    assert estimator.history_ is history and moved == pytest.approx(errors.sum() / 330, rel=0.4)


def test_exposure_and_censoring_are_no_surprise():
    random = np.random.default_rng(0)
    x, exposure = random.normal(size=(360, 2)), random.lognormal(size=360)
    counts, limits = random.poisson(20 * exposure), np.floor(20 * exposure)
    y, about = np.minimum(counts, limits), {"exposure": exposure, "censored": counts >= limits}
    first, later = ({name: values[rows] for name, values in about.items()} for rows in (slice(300), slice(300, None)))
    estimator = quick(distribution="count", calibrate=True).fit(x[:300], y[:300], **first)
    history = estimator.history_
    assert estimator.partial_fit(x[300:], y[300:], **later).history_ is history


def test_a_classifier_notices_labels_that_it_was_sure_would_not_come():
    (x, y), (new, _) = line(300, 0, 0.1), line(20, 1)
    estimator = quick(DEGPClassifier, calibrate=True, epochs=10).fit(x, y > 0)
    history = estimator.history_
    assert estimator.partial_fit(new, new[:, 0] > 0).history_ is history
    assert estimator.partial_fit(new, new[:, 0] < 0).history_ is not history


@pytest.mark.parametrize(("power", "share"), [(1, 0), (3, 1)])
def test_a_calibration_is_stale_only_when_ranks_are_not_uniform(power, share):
    ranks = np.random.default_rng(0).random((200, 60)) ** power
    edges = np.floor(ranks * 4) / 4  # Outcomes that tie, as counts and classes do.
    stale = [Surprise(1000).after(own, own + 0.25).is_stale(1060) for own in edges]
    assert np.mean(stale) == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize("first", [np.nan, 0.0])
@pytest.mark.filterwarnings("ignore:.*has no values")
def test_a_column_that_said_nothing_is_used_once_it_does(first):
    x, _ = line(400, 0)
    table, y = pd.DataFrame(x, columns=list("abc")), x[:, 0] + 3 * x[:, 1] * (np.arange(400) >= 250)
    estimator = quick(epochs=30).fit(table[:250].assign(b=first), y[:250]).partial_fit(table[250:300], y[250:300])
    assert estimator.score(table[300:], y[300:]) > 0.8


def test_new_words_are_learned_and_no_text_is_stored_without_keep_rows():
    def notes(words):
        return pd.DataFrame({"note": [f"order {row} was {words[row % 2]}" for row in range(60)]})

    labels = np.arange(60) % 2
    estimator = reloaded(quick(DEGPClassifier, keep_rows=True).fit(notes(["fine", "broken"]), labels))
    estimator.partial_fit(notes(["superb", "mouldy"])[:14], labels[:14])
    assert (
        estimator.score(notes(["superb", "mouldy"]), labels) == estimator.score(notes(["fine", "broken"]), labels) == 1
    )
    assert b"mouldy" in pickle.dumps(estimator) and b"mouldy" not in pickle.dumps(estimator.set_params(keep_rows=False))


def test_rows_that_are_left_out_are_not_counted():
    x, y = shops(60)
    estimator = quick(epochs=1).fit(x.reindex(range(63)), pd.Series(y).reindex(range(63)), np.arange(63) < 50)
    assert estimator.n_samples_seen_ == 50
    before = estimator.predict(x)
    assert estimator.partial_fit(x, y, np.zeros(60)).n_samples_seen_ == 50
    np.testing.assert_array_equal(estimator.predict(x), before)


def sales(sellers, seed):
    size, noise = np.random.default_rng(seed).normal(size=(2, len(sellers)))
    effects = 2 * np.random.default_rng(0).normal(size=400)
    return pd.DataFrame({"seller": [f"s{i}" for i in sellers], "size": size}), effects[sellers] + size + 0.3 * noise


@pytest.mark.parametrize("carried", [copy.deepcopy, reloaded])
def test_new_levels_are_learned_and_rare_old_ones_are_not_forgotten(carried):
    old, new = np.arange(900) % 300, 300 + np.arange(60) % 20
    estimator = carried(quick(calibrate=True, epochs=8).fit(*sales(old, 1)))
    before, history = error(estimator, *sales(old, 2)), estimator.history_
    assert error(estimator, *sales(new, 2)) > 1.3
    assert estimator.partial_fit(*sales(new, 3)).history_ is history
    assert error(estimator, *sales(old, 2)) < 1.02 * before and error(reloaded(estimator), *sales(new, 2)) < 0.6


def test_a_stream_through_pickles_learns_and_keeps_its_intervals_true():
    def curve(count, seed):
        x, y = line(count, seed, 0.1)
        return x, y + np.sin(2 * x[:, 1])

    estimator, test = quick(calibrate=True, hidden_features=(48,)).fit(*curve(50, 0)), curve(2000, 99)
    before, width = error(estimator, *test), np.ptp(estimator.predict_interval(test[0]), axis=1).mean()
    for seed in range(1, 4):
        estimator = reloaded(estimator).partial_fit(*curve(500, seed))
    assert estimator.n_samples_seen_ == 1550 and error(estimator, *test) < 0.5 * before
    assert np.ptp(estimator.predict_interval(test[0]), axis=1).mean() < 0.8 * width
    assert 0.85 < coverage(estimator, *test) < 0.99


def test_without_its_rows_a_classifier_learns_a_new_class_and_keeps_its_weights():
    labels = np.arange(450) // 150
    x = np.eye(3)[labels] * 4 + np.random.default_rng(0).normal(size=(450, 3))
    estimator = quick(DEGPClassifier, epochs=10).partial_fit(x[:300], labels[:300], classes=[0, 1, 2])
    assert reloaded(estimator).partial_fit(x[300:], labels[300:]).score(x, labels) > 0.9
    x, labels = line(900, 0)[0], np.arange(900) % 5 == 0
    balanced = reloaded(quick(DEGPClassifier, epochs=5, class_weight="balanced").fit(x[:200], labels[:200]))
    assert balanced.partial_fit(x[200:], labels[200:]).predict_proba(x)[:, 1].mean() == pytest.approx(0.5, abs=0.05)


def test_rows_that_need_a_fresh_fit_are_refused_once_the_earlier_ones_are_gone():
    x, y = shops(100)
    kept, bare = (reloaded(quick(epochs=1, keep_rows=keep).fit(x, y)) for keep in (True, False))
    before = bare.predict(x)
    with pytest.raises(ValueError, match="set keep_rows=True"):
        bare.partial_fit(x[:10].assign(town="Ely"), y[:10])
    np.testing.assert_array_equal(bare.predict(x), before)
    assert bare.n_samples_seen_ == 100 and "ely" not in bare.categories_["town"]
    assert kept.partial_fit(x[:10].assign(town="Ely"), y[:10]).n_samples_seen_ == 110
