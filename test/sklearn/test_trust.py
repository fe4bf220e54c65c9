"""What the prior part gives a table: familiarity, doubt about odd rows and rare levels, and coherent draws."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

from gpytorch_degp.distributions import Marginals
from gpytorch_degp.sklearn import DEGPClassifier
from gpytorch_degp.tabular.functions import Functions
from test.sklearn.helpers import quick

EFFECTS = np.random.default_rng(1).normal(0, 0.7, 200)


def sales(sellers, seed=0, noise=0.1):
    size, other, error = np.random.default_rng(seed).normal(size=(3, len(sellers)))
    table = pd.DataFrame({"seller": [f"s{i}" for i in sellers], "size": size, "weight": size + other / 10})
    table["day"] = np.array(["Mon", "Tue", "Wed"])[np.arange(len(sellers)) % 3]
    return table, size + EFFECTS[sellers] + noise * error


def spoilt(table):
    return table.assign(weight=-table["weight"] + 2 * np.sign(-table["weight"]))


TRAINING, ORDINARY = sales(np.append(np.arange(450) % 30, np.arange(30, 60))), sales(np.arange(1000) % 30, 1)


@pytest.fixture(scope="module")
def regressor():
    return quick(calibrate=True, distribution="symmetric").fit(*TRAINING)


def test_familiarity_flags_few_ordinary_rows_and_most_odd_ones(regressor):
    table = ORDINARY[0]
    assert (
        0.01
        < np.mean(regressor.familiarity(sales(np.append(np.arange(900) % 30, np.arange(60, 120)), 2)[0]) < 0.05)
        < 0.09
    )
    for odd in (spoilt(table), table.assign(size=np.nan, day="Sun")):
        assert np.mean(regressor.familiarity(odd) < 0.05) > 0.9
    assert regressor.familiarity(table[7:8]) == regressor.familiarity(table)[7]


def test_new_groups_are_ordinary_where_groups_were_held_out():
    centres, groups = np.random.default_rng(0).normal(size=(400, 6)), np.arange(400).repeat(4)
    x = centres[groups] + np.random.default_rng(1).normal(0, 0.01, (1600, 6))
    for given, low, high in ((groups[:600], 0.01, 0.12), (None, 0.2, 1)):
        estimator = quick(DEGPClassifier, epochs=1, kl_weight=0, calibrate=True).fit(
            x[:600], x[:600, 0] > 0, groups=given
        )
        assert low <= np.mean(estimator.familiarity(x[600:]) < 0.05) <= high


def test_the_epistemic_spread_grows_where_columns_do_not_go_together(regressor):
    table = ORDINARY[0]
    assert np.median(regressor.predict_std(spoilt(table))[0]) > 4 * np.median(regressor.predict_std(table)[0])


def test_so_does_a_classifier_s_but_not_a_plain_ensemble_s():
    x = np.random.default_rng(0).normal(size=(600, 1)) + np.random.default_rng(1).normal(0, 0.1, (600, 6))
    x[:, 0] = np.random.default_rng(2).normal(size=600)
    rows, found = np.vstack([x[300:], np.random.default_rng(3).permuted(x[300:], axis=0)]), []
    for kl_weight in (0.05, 0):
        doubt = quick(DEGPClassifier, kl_weight=kl_weight).fit(x[:300], x[:300, 0] > 0).mutual_information(rows)
        found.append(roc_auc_score(np.arange(600) >= 300, doubt))
    assert found[0] > max(0.85, found[1] + 0.1)


def test_a_level_seen_once_is_learned_and_doubted(regressor):
    (common, _), (once, y), (new, _) = (sales(np.arange(300) % 30 + first, 2) for first in (0, 30, 60))
    lower, upper = regressor.predict_interval(once, 0.9).T
    assert np.mean((lower <= y) & (y <= upper)) > 0.8
    assert np.sqrt(np.mean((regressor.predict(once) - y) ** 2)) < 0.3
    spreads = [np.median(regressor.predict_std(table)[0]) for table in (common, once, new)]
    assert spreads == sorted(spreads) and spreads[2] == pytest.approx(EFFECTS[:60].std(), rel=0.35)


def test_draws_follow_each_row_s_posterior(regressor):
    table = sales(np.array([0, 0, 1, 31, 70, 70, 71, 2, 3]))[0]
    table = pd.concat([table, spoilt(table[:2]), table[:2].assign(day="Sun"), table[:2].assign(size=np.nan)])
    x, predictor = regressor._encode(table), regressor._predictor
    draws, q = (
        Functions(predictor, x)(20_000, np.random.default_rng(0)),
        Marginals.concatenate(list(predictor.in_chunks(x))),
    )
    assert ((draws.mean(0) - q.loc[0]).abs() < 0.03 * q.component_variance.sqrt()).all()
    torch.testing.assert_close(draws.var(0), q.component_variance, rtol=0.04, atol=0)


def test_rows_of_one_new_level_share_its_effect(regressor):
    table = sales(np.array([70, 70, 71, 0, 1]))[0].assign(day=["Mon"] * 3 + ["Sun"] * 2)
    correlations = np.corrcoef(regressor.predict_distribution(table).sample(2000, seed=0).T)
    assert correlations[0, 1] > 0.8 and abs(correlations[0, 2]) < 0.15
    draws = Functions(regressor._predictor, regressor._encode(table))(2000, np.random.default_rng(0))
    assert np.corrcoef(draws[..., 0].T)[3, 4] > 0.1


def test_a_total_is_known_no_better_than_the_training_rows_mean():
    """For 100 rows with noise 1, the variance of the total of 1,000 new ones is 1,000 + 1,000² / 100."""
    table, y = sales(np.arange(1100) % 10, noise=1)
    distribution = (
        quick(calibrate=True, distribution="symmetric").fit(table[:100], y[:100]).predict_distribution(table[100:])
    )
    assert 0.6 < distribution.sample(1000, seed=0).sum(1).var() / 11_000 < 2


def test_a_wide_table_is_covered():
    x = np.random.default_rng(2).normal(size=(540, 100))
    y = x[:, :3].sum(1) + np.random.default_rng(3).normal(size=540)
    lower, upper = quick(calibrate=True).fit(x[:40], y[:40]).predict_interval(x[40:], 0.9).T
    assert np.mean((lower <= y[40:]) & (y[40:] <= upper)) > 0.85


def test_intervals_hold_in_a_tail_where_the_target_turns():
    x, noise = np.random.default_rng(0).uniform(-1, 1, (500, 2)), np.random.default_rng(1).normal(0, 0.1, 500)
    y, tail = x[:, 1] + np.minimum(x[:, 0], 1 - x[:, 0]) + noise, x[:, 0] > 0.5
    covered = []
    for kl_weight in (0.05, 0):
        regressor = quick(calibrate=True, kl_weight=kl_weight, distribution="symmetric").fit(x[~tail], y[~tail])
        lower, upper = regressor.predict_interval(x[tail], 0.9).T
        covered.append(np.mean((lower <= y[tail]) & (y[tail] <= upper)))
    assert covered[0] > 0.8 and covered[1] < 0.6


def test_it_is_pickled_updated_and_exported(regressor):
    table = pd.concat([sales(np.array([0, 31, 70]))[0], spoilt(ORDINARY[0][:3])])
    expected = [
        regressor.predict(table),
        regressor.predict(table, return_std=True)[1] ** 2,
        regressor.familiarity(table),
    ]
    copy = pickle.loads(pickle.dumps(regressor))
    program = copy.export(table, outputs=["mean", "variance", "familiarity"]).module()
    np.testing.assert_allclose(list(program(torch.tensor(copy.encode(table))).values()), expected, rtol=1e-3)
    copy.partial_fit(*sales(np.arange(5), 3))
    assert (copy.familiarity(table)[3:] < 0.05).all()
    np.testing.assert_allclose(copy.predict_std(table)[0][2:], regressor.predict_std(table)[0][2:], rtol=0.05)
