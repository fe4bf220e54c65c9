"""What must not change an estimator's answer."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpytorch_degp.sklearn import DEGPClassifier, DEGPRegressor
from test.sklearn.helpers import quick, shops

KINDS = pytest.mark.parametrize("kind", [DEGPRegressor, DEGPClassifier])
SEEDED = settings(max_examples=2, deadline=None, derandomize=True, database=None)
UNITS = st.floats(-9, 9).map(lambda power: 10**power)
NUMBERS = ["size", "amount", "flag", "constant", "coded"]


def rows(count=72, seed=0):
    """A column of each kind, a target and weights. Some rows are copies."""
    (table, y), random = shops(count, seed), np.random.default_rng(seed + 10)
    table["amount"], table["flag"] = random.lognormal(0, 2, count), 1.0 * (random.random(count) < 0.5)
    table["constant"], table["coded"] = 0.0, np.where(random.random(count) < 0.3, -999, random.random(count))
    table["note"] = [f"order {row} was {'fine' if value > 0 else 'late'}" for row, value in enumerate(y)]
    table.loc[::7, "size"] = np.nan
    copies = np.r_[:count, :4]
    return table.iloc[copies].reset_index(drop=True), np.asarray(y)[copies], random.uniform(0.5, 2, count)[copies]


NEW = rows(12, seed=1)[0].assign(constant=[0.0, 3.0] * 8, town=["Ayr", "Ely"] * 8)


def answer(kind, table, y, weight, new=NEW, **options):
    estimator = quick(kind, epochs=3, calibrate=True)
    if kind is DEGPClassifier:
        return estimator.fit(table, y > 0, weight, **options).predict_proba(new)
    return np.column_stack(estimator.fit(table, y, weight, **options).predict(new, return_std=True))


@cache
def plain(kind):
    return answer(kind, *rows())


@KINDS
@SEEDED
@given(st.tuples(*[UNITS] * len(NUMBERS)), UNITS, st.floats(-1e4, 1e4), st.integers(-5000, 5000))
@example((1e-9, 1e9, 1e-9, 1e9, 1e9), 1e-9, 1e4, 1)
def test_units_and_origins(kind, units, target_unit, shift, days):
    def moved(table):
        table = table.assign(day=table["day"] + pd.Timedelta(days=days))
        return table.assign(**{name: (table[name] + shift) * unit for name, unit in zip(NUMBERS, units, strict=True)})

    table, y, weight = rows()
    found = answer(kind, moved(table), y * target_unit, weight, moved(NEW))
    np.testing.assert_allclose(found / (target_unit if kind is DEGPRegressor else 1), plain(kind), atol=2e-3)


@KINDS
@SEEDED
@given(st.randoms(use_true_random=True), UNITS)
def test_the_order_of_rows_and_the_unit_of_the_weights(kind, random, unit):
    table, y, weight = rows()
    order = random.sample(range(len(y)), len(y))
    np.testing.assert_allclose(answer(kind, table.iloc[order], y[order], unit * weight[order]), plain(kind), atol=1e-4)


@KINDS
def test_rows_of_weight_zero_are_absent_whatever_they_hold(kind):
    table, y, weight = rows()
    junk = pd.DataFrame({name: ["oops", 1e30, None] for name in table})
    found = answer(kind, pd.concat([junk, table]), np.r_[np.nan, -1e30, 5, y], np.r_[0, 0, 0, weight])
    np.testing.assert_array_equal(found, plain(kind))


@KINDS
def test_the_units_of_training_and_validation_weights_are_their_own(kind):
    (table, y, weight), held_out = rows(), np.arange(76) % 3 == 0
    found = (answer(kind, table, y, weight * np.where(held_out, 1, unit), validation=held_out) for unit in (1, 1e-6))
    np.testing.assert_allclose(*found, atol=1e-4)


@KINDS
def test_the_batch_that_a_row_is_predicted_in(kind):
    table, y, _ = rows()
    estimator = quick(kind, epochs=2).fit(table, y > 0 if kind is DEGPClassifier else y)
    predict = estimator.predict_proba if kind is DEGPClassifier else estimator.predict_interval
    together = predict(NEW)

    @settings(SEEDED, max_examples=8)
    @given(st.lists(st.integers(0, len(NEW) - 1), min_size=1, max_size=4))
    def check(some):
        np.testing.assert_allclose(predict(NEW.iloc[some]), together[some], rtol=1e-6, atol=1e-9)

    check()


@KINDS
def test_an_update_in_other_units_and_another_order(kind):
    def updated(unit, order):
        table, y, weight = rows()
        table, y = table[["size", "town", "amount"]], y > 0 if kind is DEGPClassifier else y * unit
        table, weight = table.assign(amount=table["amount"] * unit), weight * unit
        estimator = quick(kind, epochs=3).fit(table[8:], y[8:], weight[8:])
        estimator.partial_fit(table.iloc[order], y[order], sample_weight=weight[order])
        return estimator.predict_proba(table) if kind is DEGPClassifier else estimator.predict(table) / unit

    np.testing.assert_allclose(updated(1e-9, np.arange(8)[::-1]), updated(1, np.arange(8)), atol=2e-3)
