import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse

from gpytorch_degp.sklearn import DEGPClassifier
from gpytorch_degp.tabular.columns import Column
from gpytorch_degp.tabular.features import Encoder
from test.sklearn.helpers import quick, shops


@pytest.fixture(scope="module")
def fitted():
    return quick(epochs=40, calibrate=True).fit(*shops())


def test_numbers_categories_and_dates_are_all_learned(fitted):
    assert fitted.score(*shops(seed=1)) > 0.95
    assert fitted.categories_ == {"town": ["ayr", "bath", "cork", "derry"]}


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.astype({"town": "category", "size": "Float64"}),
        lambda x: x.astype({"town": "string", "size": object}),
        lambda x: x.assign(town=x["town"].str.replace("A", "\N{FULLWIDTH LATIN CAPITAL LETTER A}")),
        lambda x: x.assign(town=" " + x["town"].str.upper()),
        lambda x: x.assign(day=x["day"].dt.tz_localize("UTC")),
        lambda x: x.assign(day=x["day"].dt.strftime("%d %B %Y")),
        lambda x: x.assign(day=x["day"].dt.date),
        lambda x: pd.read_csv(io.StringIO(x.to_csv(index=False))),
        lambda x: pd.read_csv(io.StringIO(x.to_csv(index=False)), dtype=str),
        lambda x: pl.read_csv(io.StringIO(x.to_csv(index=False)), try_parse_dates=True).cast({"town": pl.Categorical}),
    ],
)
def test_the_same_cells_in_other_types_are_read_alike(fitted, change):
    x, y = shops(30, seed=1)
    np.testing.assert_allclose(fitted.encode(change(x)), fitted.encode(x), rtol=1e-12)
    np.testing.assert_allclose(quick(epochs=1).fit(change(x), y).encode(x), fitted.encode(x), rtol=1e-12)


def test_months_are_dates_and_times_of_day_are_seconds():
    stamps = pd.Series(pd.date_range("2020-01-01", periods=30, freq="MS"))
    clock = stamps + pd.to_timedelta(420 * np.arange(30), "s")
    x = pd.DataFrame({"a": stamps.dt.strftime("%Y-%m"), "b": stamps.dt.strftime("%b %Y")})
    x = x.assign(c=clock.dt.strftime("%H:%M"), d=clock.dt.time, season=["2010-11", "2012-13"] * 15)
    seconds = (stamps - pd.Timestamp(0)).dt.total_seconds()
    expected = np.column_stack([seconds, seconds, 420 * np.arange(30), 420 * np.arange(30), np.arange(30) % 2])
    np.testing.assert_array_equal(quick(epochs=1).fit(x, np.arange(30)).encode(x), expected)


@pytest.mark.parametrize("gap", [None, np.nan, pd.NA, pd.NaT, "", "N/A", "null"])
def test_every_spelling_of_a_gap_is_missing(fitted, gap):
    x = shops(3)[0].astype(object)
    x.iloc[0] = gap
    assert np.isnan(fitted.encode(x)).tolist() == [[True] * 3, [False] * 3, [False] * 3]


@pytest.mark.parametrize("cells", [{"town": "Ely"}, {"town": None}, {"size": np.nan}])
def test_a_novel_cell_widens_only_its_own_interval_and_enough(fitted, cells):
    x, y = shops(100, seed=1)
    known, mixed = fitted.predict_interval(x, 0.9), fitted.predict_interval(pd.concat([x, x.assign(**cells)]), 0.9)
    np.testing.assert_allclose(mixed[:100], known, rtol=1e-6)
    assert np.diff(mixed[100:]).mean() > 1.5 * np.diff(known).mean()
    assert np.mean((mixed[100:, 0] < y) & (y < mixed[100:, 1])) > 0.75


@pytest.mark.parametrize("named", [True, False])
def test_integer_codes_are_categories_when_declared(named):
    x = pd.DataFrame({"code": np.arange(120) % 30}, dtype=None if named else "category")
    y = np.random.default_rng(0).normal(size=30)[x["code"]]
    estimator = quick(epochs=40, categorical_features=["code"] if named else None).fit(x, y)
    assert len(estimator.categories_["code"]) == 30 and estimator.score(x, y) > 0.8


def test_a_row_s_category_mean_does_not_hold_its_own_target():
    generator = np.random.default_rng(0)
    x, signal = generator.integers(300, size=(900, 1)).astype(float), generator.normal(size=(900, 1))
    signal += np.where(x < 10, 9, 0)  # So that the column is not shrunk to nothing.
    plain = x[:, 0] >= 10
    encoder = Encoder.of(x, [Column(kind="category", levels=[str(level) for level in range(300)])])
    learned, features = encoder.learn(x, signal, np.ones(900), np.arange(900))
    assert abs(np.corrcoef(features[plain, 0], signal[plain, 0])[0, 1]) < 0.15
    assert np.corrcoef(learned.in_chunks(x)[plain, 0], signal[plain, 0])[0, 1] > 0.4
    assert features.shape[1] <= 49


def test_levels_that_differ_only_in_case_are_learned_apart():
    x, y = shops()
    x["town"] = x["town"].map({"Ayr": "AA", "Bath": "Aa", "Cork": "NA"})
    estimator = quick().fit(x, y)
    assert estimator.categories_ == {"town": ["AA", "Aa", "NA"]} and estimator.score(x, y) > 0.9


def test_free_text_is_read_by_its_words():
    generator = np.random.default_rng(0)
    good = generator.random(160) < 0.5
    x = pd.DataFrame({"note": [f"order {i} was {'fine' if g else 'broken'}" for i, g in enumerate(good)]})
    assert quick(DEGPClassifier).fit(x[:120], good[:120]).score(x[120:], good[120:]) > 0.9


def test_a_wide_sparse_matrix_keeps_a_signal_that_is_spread_over_its_columns(monkeypatch):
    monkeypatch.setattr("gpytorch_degp.tabular.sparse._DENSE_CELLS", 0)
    monkeypatch.setattr("gpytorch_degp.tabular.sparse._DENSE_COLUMNS", 100)
    x = scipy.sparse.random(1200, 300, 0.02, "csr", random_state=0, data_rvs=np.ones)
    y = x @ np.random.default_rng(0).normal(size=300)
    estimator = quick(epochs=5).fit(x[:900], y[:900]).partial_fit(x[900:1000].tocoo(), y[900:1000])
    assert pickle.loads(pickle.dumps(estimator)).score(x[1000:], y[1000:]) > 0.85


@pytest.mark.parametrize("cell", ["-", "1,5", "12 kg"])
def test_a_stray_cell_among_numbers_is_named(cell):
    x, y = shops(60)
    x = x.astype({"size": str})
    x.loc[7, "size"] = cell
    with pytest.raises(ValueError, match=f"column 'size'.*'{cell}' at position 7"):
        quick().fit(x, y)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (pd.read_csv(io.StringIO(x.to_csv(index=False, sep=";"))), y), "sep=';'"),
        (lambda x, y: (x.assign(day=x["day"].dt.strftime("%d/%m/%y")), y), "column 'day'.*pandas.to_datetime"),
        (lambda x, y: (x, pd.Series(y, dtype="Float64").where(x.index != 5)), "target is missing.*position 5"),
        (lambda x, y: (x, y[:-1]), "X has 60 rows, and y has 59"),
    ],
)
def test_tables_that_cannot_be_read_say_why(change, message):
    with pytest.raises(ValueError, match=message):
        quick().fit(*change(*shops(60)))


@pytest.mark.parametrize("reader", [pd.read_csv, pl.read_csv])
@pytest.mark.parametrize("classes", [False, True])
def test_empty_rows_change_nothing(reader, classes):
    x, y = shops(60)
    table = x.assign(
        note=[f"visit {i}" for i in range(60)], shop=np.arange(60) // 3, y=y > np.median(y) if classes else y
    )
    lines = table.to_csv(index=False).splitlines()
    predictions = []
    for text in (lines, [lines[0], ",,,,,", *lines[1:30], ",,,,,", *lines[30:], ",,,,,"]):
        frame = reader(io.StringIO("\n".join(text)))
        estimator = quick(DEGPClassifier, calibrate=True) if classes else quick(calibrate=True)
        estimator.fit(frame[[*x.columns, "note"]], frame["y"], groups=frame["shop"])
        predictions.append((estimator.predict_proba if classes else estimator.predict)(table[[*x.columns, "note"]]))
    np.testing.assert_array_equal(*predictions)


@pytest.mark.parametrize("place", [0, 17, 40])
@pytest.mark.parametrize("classes", [False, True])
def test_a_row_of_totals_is_refused_wherever_it_stands(place, classes):
    rows = np.random.default_rng(0).lognormal(size=(40, 3))
    rows = np.insert(rows, place, rows.sum(0).round(2), 0)
    with pytest.raises(ValueError, match=f"position {place}, hold the sums"):
        quick(DEGPClassifier).fit(rows, np.arange(41) % 2) if classes else quick().fit(rows[:, :1] ** 2, rows[:, 2])


@pytest.mark.parametrize("label", ["Subtotal", None])
def test_subtotals_are_refused(label):
    x, y = shops(40)
    table = x.assign(y=abs(y))
    sums = table.groupby("town")[["size", "y"]].sum().assign(town=label, day=x["day"][0])
    table = pd.concat([table, sums], ignore_index=True)
    with pytest.raises(ValueError, match=r"4 row\(s\), the first at position 40"):
        quick().fit(table[x.columns], table["y"])


def test_a_level_called_total_and_targets_that_double_are_no_totals():
    x = pd.DataFrame({"damage": ["partial"] * 15 + ["total"] * 5, "step": np.arange(20)})
    assert quick(epochs=1, distribution="positive").fit(x, 2.0 ** x["step"]).n_samples_seen_ == 20


def test_spellings_of_a_label_are_one_class():
    x, y = shops(60)
    clean = np.where(y > 0, "yes", "no")
    messy = [[str, str, str, str.title, lambda text: f"{text.upper()} "][row % 5](str(clean[row])) for row in range(60)]
    first, second = (quick(DEGPClassifier, epochs=1).fit(x, labels) for labels in (clean, messy))
    assert second.classes_.tolist() == ["no", "yes"] and second.score(x, messy) == first.score(x, clean)
    np.testing.assert_array_equal(first.predict_proba(x), second.predict_proba(x))


@pytest.mark.parametrize("names", [("AA", "Aa"), ("Polish", "polish")])
def test_labels_whose_case_may_matter_are_refused_unless_declared(names):
    x = shops(60)[0]
    labels = np.where(x["size"] > 0, *names)
    with pytest.raises(ValueError, match="differ only in letter case"):
        quick(DEGPClassifier, epochs=1).fit(x, labels)
    assert quick(DEGPClassifier, epochs=1).fit(x, pd.Categorical(labels)).classes_.tolist() == list(names)


@pytest.mark.parametrize("gap", [None, " "])
def test_a_missing_label_is_named(gap):
    with pytest.raises(ValueError, match=r"target is missing.*position 1"):
        quick(DEGPClassifier).fit(shops(4)[0], pd.Series(["a", gap, "b", "NA"]))


@pytest.mark.parametrize(("values", "message"), [([f"u{i}" for i in range(60)], "like an ID"), (None, "no values")])
def test_a_column_that_cannot_tell_anything_is_left_out_with_a_warning(values, message):
    x, y = shops(60)
    with pytest.warns(UserWarning, match=f"'extra'.*{message}"):
        estimator = quick(epochs=1).fit(x.assign(extra=values), y)
    np.testing.assert_array_equal(estimator.predict(x.assign(extra="b")), estimator.predict(x.assign(extra=values)))


def test_a_category_that_became_a_number_is_refused(fitted):
    with pytest.raises(ValueError, match=r"categories such as 'ayr' in column 'town'"):
        fitted.predict(shops(5)[0].assign(town=3))


def test_partial_fit_learns_a_new_category():
    x, y = shops()
    known = (x["town"] != "Derry").to_numpy()
    estimator = quick(epochs=30).fit(x[known], y[known]).partial_fit(x[~known], y[~known])
    assert np.abs(estimator.predict(x[~known]) - y[~known]).mean() < 0.7
    assert estimator.partial_fit(*shops(10, seed=2)).score(*shops(seed=1)) > 0.9
