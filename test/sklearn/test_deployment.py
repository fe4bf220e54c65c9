import pickle
import pickletools
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from mapie.regression import SplitConformalRegressor
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torch.utils._pytree import tree_leaves

from gpytorch_degp import export
from gpytorch_degp.sklearn import DEGPClassifier, DEGPRegressor, crps_scorer, interval_scorer, nll_scorer
from test.sklearn.helpers import quick, shops

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("classes", [False, True])
def test_an_export_equals_predict_in_the_target_s_units(classes, tmp_path):
    x, y = shops(100)
    estimator = quick(DEGPClassifier).fit(x, y > 0) if classes else quick().fit(x, (y > 0) * 5000 * np.exp(y / 3))
    torch.export.save(estimator.export(x[:1]), tmp_path / "model.pt2")
    with pytest.raises(TypeError, match="estimator's own export"):
        export(estimator.model_, estimator.likelihood_, torch.zeros(2, 3))
    x.loc[0, "town"], x.loc[1, "size"] = "Ely", np.nan
    first, second = torch.export.load(tmp_path / "model.pt2").module()(torch.tensor(estimator.encode(x)))
    if classes:
        expected = estimator.predict_proba(x), estimator.mutual_information(x)
    else:
        expected, second = estimator.predict(x, return_std=True), second.sqrt()
    np.testing.assert_allclose(first, expected[0], rtol=1e-6)
    np.testing.assert_allclose(second, expected[1], rtol=1e-6, atol=1e-9)


def test_a_pickle_holds_rows_only_if_asked_and_names_no_other_class_of_ours():
    x, y = shops(100)
    estimator = quick(epochs=1).fit(x, y)
    bare, kept = pickle.dumps(estimator), pickle.dumps(estimator.set_params(keep_rows=True))
    assert sum(value.tobytes() in kept for value in y) == 100 and not any(value.tobytes() in bare for value in y)
    names = {text for _, text, _ in pickletools.genops(kept) if isinstance(text, str) and "torch" in text}
    assert names == {"gpytorch_degp.sklearn.regressor"}
    np.testing.assert_array_equal(pickle.loads(bare).predict(x), pickle.loads(kept).predict(x))


def test_no_stored_matrix_has_a_row_s_features_in_any_unit():
    x = np.random.default_rng(0).normal(size=(60, 5))
    estimator = quick(epochs=1, remainder=True).fit(x, x[:, 0])
    program, predictor = estimator.export(x, outputs=["mean", "familiarity"]), estimator._predictor
    features = predictor.features(torch.tensor(x))
    rows = torch.cat([torch.tensor(x), features, predictor.unfamiliar.familiarity.novelty.scaled(features)])
    stored = tree_leaves([estimator.__getstate__(), program.state_dict, program.constants, program.example_inputs])
    matrices = [torch.as_tensor(part).double() for part in stored if np.shape(part)[1:] == (5,) and len(part)]
    assert len(matrices) > 4 and torch.cdist(torch.cat(matrices), rows).min() > 0.01


def test_unpickling_draws_no_random_number_and_prediction_changes_nothing():
    x, y = shops(60)
    stored = pickle.dumps(quick(epochs=1).fit(x, y))
    with mock.patch("torch.random.fork_rng", side_effect=AssertionError):
        state, estimator = torch.get_rng_state(), pickle.loads(stored)
        before = pickle.dumps(estimator)
        estimator.predict_distribution(x.assign(town="Ely")).sample(3, seed=0), estimator.familiarity(x)
    assert torch.equal(torch.get_rng_state(), state) and pickle.dumps(estimator) == before


class Narrow(DEGPRegressor):
    def __init__(self, width):
        super().__init__(hidden_features=(width,))
        self.width = width


def test_a_subclass_may_have_required_arguments():
    assert pickle.loads(pickle.dumps(Narrow(8))).hidden_features == (8,)


def test_pickles_of_format_2_still_open():
    stored = pickle.loads((FIXTURES / "estimators_v2.pkl").read_bytes())
    x, y = shops(40)
    np.testing.assert_allclose(stored["regressor"].predict_interval(x), stored["interval"], rtol=1e-6)
    np.testing.assert_allclose(stored["classifier"].predict_proba(x), stored["probabilities"], atol=1e-3)
    assert stored["classifier"].partial_fit(x[:5], y[:5] > 0).n_samples_seen_ == 45


def test_a_pickle_of_format_1_can_be_updated_and_stored_again():
    stored = pickle.loads((FIXTURES / "estimators_v1.pkl").read_bytes())
    x, regressor, classifier = stored["x"], stored["regressor"], stored["classifier"]
    assert regressor.distribution == regressor.distribution_ == "symmetric"
    np.testing.assert_allclose(pickle.loads(pickle.dumps(regressor)).predict_interval(x), stored["interval"], rtol=1e-6)
    assert np.isfinite(classifier.partial_fit(x, classifier.predict(x)).predict_proba(x)).all()


def test_conformal_intervals_and_sets_cover_and_outlast_a_refit():
    (x, y), calibration, (new, truth) = shops(100), shops(300, seed=1), shops(1000, seed=2)
    regressor = quick(epochs=3).fit(x, y)
    conformal = regressor.conformalize(*calibration)
    regressor.fit(x, y + 50)
    lower, upper = conformal.predict_interval(new, 0.8).T
    assert np.mean((lower <= truth) & (truth <= upper)) == pytest.approx(0.8, abs=0.06)
    labels = np.array(["high", "low"])
    classifier = quick(DEGPClassifier, epochs=2).fit(x, labels[(y < 0) * 1])
    sets = classifier.conformalize(calibration[0], labels[(calibration[1] < 0) * 1]).predict_set(new, 0.9)
    assert sets[np.arange(1000), (truth < 0) * 1].mean() == pytest.approx(0.9, abs=0.05)


def test_training_rows_are_refused_for_conformal_intervals_unless_rows_recur():
    x = np.random.default_rng(0).normal(size=(160, 8))
    y = x[:, 0] + np.random.default_rng(1).normal(size=160)
    regressor = quick(epochs=1).fit(x[:80], y[:80])
    with pytest.raises(ValueError, match="trained it on 100%"):
        regressor.conformalize(x[:80], y[:80])
    assert regressor.conformalize(x[80:], y[80:]).predict_interval(x).shape == (160, 2)
    assert regressor.conformalize(x[:80], y[:80], seen=False).predict_interval(x).shape == (160, 2)
    coins = 1.0 * (x[:, :2] > 0)
    assert quick(epochs=1).fit(coins[:80], y[:80]).conformalize(coins[80:], y[80:]).predict_interval(coins).all()


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_mapie_takes_a_fitted_regressor():
    mapie = SplitConformalRegressor(quick().fit(*shops(100)), confidence_level=0.8).conformalize(*shops(300, seed=1))
    x, y = shops(500, seed=2)
    lower, upper = mapie.predict_interval(x)[1][..., 0].T
    assert np.mean((lower <= y) & (y <= upper)) == pytest.approx(0.8, abs=0.07)


def test_scorers_work_through_a_searched_pipeline():
    x, y = shops(100)
    pipeline = make_pipeline(FunctionTransformer(lambda table: table[["town", "size"]]), quick())
    scoring = {"nll": nll_scorer, "crps": crps_scorer, "interval": interval_scorer(0.8)}
    search = GridSearchCV(pipeline, {"degpregressor__epochs": [1, 40]}, scoring=scoring, refit="crps", cv=2).fit(x, y)
    assert all(list(search.cv_results_[f"rank_test_{name}"]) == [2, 1] for name in scoring)
    errors = y[:, None] - search.best_estimator_[-1].predict_quantiles(x[["town", "size"]], [0.1, 0.9])
    pinball = np.maximum(errors * [0.1, 0.9], errors * [-0.9, -0.1]).sum(1).mean()
    assert scoring["interval"](search, x, y) == pytest.approx(-10 * pinball)
    classifier = quick(DEGPClassifier, epochs=2).fit(x, y > 0)
    assert nll_scorer(classifier, x, y > 0) == pytest.approx(-log_loss(y > 0, classifier.predict_proba(x)))
    with pytest.raises(TypeError, match="use nll_scorer"):
        crps_scorer(classifier, x, y > 0)
