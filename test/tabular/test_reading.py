"""How cells become numbers. Nothing here trains a model."""

import io
import pickle
from contextlib import nullcontext
from datetime import date, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpytorch_degp.tabular import columns as reading
from gpytorch_degp.tabular.columns import grown, read, without_rare_names
from gpytorch_degp.tabular.dates import floor_to, grain_of
from gpytorch_degp.tabular.frames import Table
from gpytorch_degp.tabular.metadata import read_groups, read_numbers

pytestmark = pytest.mark.filterwarnings("error")

DAYS = pd.Series(pd.date_range("2021-02-20", periods=40))
HOURS = pd.Series(pd.date_range("2023-03-25", periods=72, freq="h", tz="Europe/Berlin"))
LONG = 123456789012345600


def table(cells):
    return Table(pd.DataFrame({"c": cells}))


def noise(count):
    return np.random.default_rng(1).normal(size=count)


def describe(rows, categorical=(), y=None):
    y = noise(rows.shape[0]) if y is None else np.asarray(y, float)
    return reading.describe(rows, categorical, ((y - y.mean()) / (y.std() or 1))[:, None])


def column(cells, *, categorical=False, y=None):
    return describe(table(cells), [0] * categorical, y)[0]


def numbers(cells, later=None, **options):
    """What ``later`` is read as, after a fit on ``cells``."""
    return read([column(cells, **options)], table(cells if later is None else later), {})[:, 0]


def seconds(stamps):
    return (stamps - pd.Timestamp(0)).dt.total_seconds()


@pytest.mark.parametrize("count", [4, 40])
@pytest.mark.parametrize(
    "spelling",
    ["{} kg", "{}kg", "USD {}", "{} EUR", "${:,}", "£{:,.2f}", "{:,.1f}", "{}%", "{} m²", "{} km/h", "R$ {}"],
)
def test_numbers_are_read_beside_their_unit(spelling, count):
    amounts = 700 * np.arange(-1, count - 1).repeat(2)
    cells = [spelling.format(amount) for amount in amounts]
    np.testing.assert_array_equal(numbers(cells), amounts)
    assert numbers(cells, [spelling.format(12_345)]) == [12_345]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1 day", "2 Days", "0"], [1, 2, 0]),
        (["1 kg", " 2 KG", "3\N{NO-BREAK SPACE}Kg "], [1, 2, 3]),
        (["8:30", "08:45:00", "24:00"], [30_600, 31_500, 86_400]),
        (["-$5", "$-6", "$.50"], [-5, -6, 0.5]),
        (["\N{MINUS SIGN}1.5", "2.5"], [-1.5, 2.5]),
        (["1,200", "1,200,000"], [1200, 1_200_000]),
        ([Decimal("1.5"), None], [1.5, np.nan]),
        (["12:05 AM", "12:05 pm", "1:30:10PM"], [300, 43_500, 48_610]),
        (["1 days 02:00:00", "0 days 00:00:01.5", "100:30:00"], [93_600, 1.5, 361_800]),
        ([timedelta(hours=1), time(8, 30)], [3600, 30_600]),
        (pd.array([True, None, False], "boolean"), [1, np.nan, 0]),
        (pd.array([1, None], "int64[pyarrow]"), [1, np.nan]),
        (pd.array([timedelta(1), None], "duration[s][pyarrow]"), [86_400, np.nan]),
        (pd.array([date(1970, 1, 2), None], "date32[pyarrow]"), [86_400, np.nan]),
        (pd.arrays.SparseArray([0.0, 2.0], fill_value=0), [0, 2]),
        (["9999-12-31", "1970-01-01"], [253_402_214_400, 0]),
    ],
)
def test_other_spellings_and_types(cells, expected):
    np.testing.assert_array_equal(numbers(cells), expected)


@pytest.mark.parametrize(
    ("cells", "later"),
    [
        (["2 kg", "3 kg"], ["2 lb"]),
        (["2%", "3%"], [0.02]),
        *(([f"2 {a}", f"3 {a}"], [f"2 {b}"]) for a, b in map(str.split, ["mW MW", "Mb/s MB/s", "mM mm", "Mbps MBps"])),
        (["1:00:10", "1:10:00"], ["12:30"]),
        (["12:30", "21:15"], ["1:00:10"]),
        (["12:30", "21:15"], ["59:30"]),
        (["13/01/2024", "01/02/2024"], ["01/13/2024"]),
        (DAYS, ["2024-13-01"]),
        (DAYS, ["March 5"]),
        (HOURS, HOURS.dt.tz_localize(None)),
        (HOURS.dt.tz_localize(None), HOURS),
        ([1.5, 2.5], ["10²"]),
        ([1.5, 2.5], ["2 kg"]),
        ([1.5, 2.5], ["1,200"]),
        ([1.5, 2.5], pd.to_timedelta([1], "D")),
        (pd.to_timedelta([1, 2], "D"), [1.0]),
        (DAYS, [44_000]),
        (DAYS, ["01/02/2024"]),
        (["01", "1", "a", "b"], [1]),
        (pd.Categorical([LONG, LONG + 1]), [float(LONG)]),
    ],
)
def test_a_cell_in_another_unit_is_refused_by_name(cells, later):
    with pytest.raises(ValueError, match=r"column 'c' holds .* at position 0"):
        numbers(cells, later)


@pytest.mark.parametrize(
    "cells",
    [
        ["950", "1,200"] * 3,
        ["950 €", "1.200 €"] * 3,
        ["1,5 €", "2,5 €"] * 3,
        [f"{weight} kg" for weight in range(40)] + ["500 g"],
        ["59:30", "1:00:10"] * 3,
        ["12:30", "1:00:10"] * 3,
        ["59:30", "45:10"] * 3,
        ["01/02/2024", "01/03/2024"] * 3,
        ["13/02/2024", "02/14/2024"] * 3,
        *(
            DAYS.dt.strftime(spelling)
            for spelling in (
                "%d %b %y",
                "%d-%m-%y",
                "%Y-%m-%d 08:00 EST",
                "%Y-%m-%d 08:00 GMT+0100",
            )
        ),
    ],
)
def test_what_needs_a_guess_is_refused_by_name(cells):
    with pytest.raises(ValueError, match=r"column 'c' holds .* at position"):
        numbers(cells)


@pytest.mark.parametrize(
    "cells",
    [
        *([f"{n}{unit}" for n in range(1, 15) for unit in units] for units in ([" kg", " g"], "kM", [" mW", " MW"])),
        [spelling.format(n) for n in range(10) for spelling in ("({})", "{}", "1 20{}")],
        [f"{sign}{n}" for n in range(15) for sign in "$€"],
        [f"{hours}h {minutes}m" for hours in range(5) for minutes in range(9)],
        [f"1:{n}.25" for n in range(10, 40)],
        [f"2021-W{week:02}" for week in range(1, 30)],
        [f"{day}. März 2021" for day in range(1, 30)],
        [f"2021年3月{day}日" for day in range(1, 30)],
        DAYS.dt.strftime("%b %d"),
    ],
)
def test_amounts_and_dates_that_would_lose_their_order_as_a_category_are_refused(cells):
    with pytest.raises(ValueError, match=r"column 'c' holds .* at position .* categorical_features"):
        column([*cells] * 3)
    assert column([*cells] * 3, categorical=True)["kind"] == "category"


@pytest.mark.parametrize(
    "spelling",
    [
        "s{}",
        "store {}",
        "SKU-{}",
        "{}th",
        "{}-x",
        "0{}",
        "1.{}.x",
        "market {:04}",
        "E{}.9",
        "{}-A",
        "{}. Floor",
        "10.0.{}.1",
    ],
)
def test_labels_with_digits_are_categories_without_a_word(spelling):
    cells = [spelling.format(number) for number in range(1, 31)] * 3
    if spelling == "{}th":
        cells = cells[3:15] * 3
    assert len(column(cells)["levels"]) == len(set(cells))


@pytest.mark.parametrize(
    "spelling",
    [
        *("%a, %d %b %Y", "%A, %B %d, %Y", "%d%b%Y", "%Y-%b-%d", "%Y/%m/%d", "%d. %B %Y", "%Y%m%dT%H%M%S"),
        *("%d/%m/%Y", "%d.%m.%Y", "%m/%d/%Y %I:%M %p", "%m-%d-%Y"),
        *("%a %b %d %H:%M:%S %Y", "%a, %d %b %Y %H:%M:%S GMT", "%b %d, %Y at %I:%M %p", "%Y-%m-%dT%H:%M:%S.%fZ"),
    ],
)
def test_dates_that_leave_nothing_to_guess_are_read(spelling):
    np.testing.assert_array_equal(numbers(DAYS.dt.strftime(spelling)), seconds(DAYS))


def test_periods_count_from_their_start():
    quarters = pd.Series(pd.period_range("2020Q1", periods=6, freq="Q"))
    for cells in (quarters, quarters.astype(str), quarters.dt.strftime("Q%q %Y")):
        np.testing.assert_array_equal(numbers(cells), seconds(quarters.dt.start_time))


@pytest.mark.parametrize("fitted", [HOURS, HOURS.astype(str), HOURS.astype(object)])
def test_times_are_read_on_the_local_clock(fitted):
    for later in (HOURS, HOURS.astype(str)):
        np.testing.assert_array_equal(numbers(fitted, later), seconds(HOURS.dt.tz_localize(None)))


def test_the_same_moment_told_from_another_zone_is_the_same():
    np.testing.assert_array_equal(numbers(HOURS, HOURS.dt.tz_convert("Asia/Tokyo")), numbers(HOURS))
    fixed = pd.to_datetime(pd.Series(["2023-01-01 08:00+05:30"]))
    assert numbers(fixed) == numbers(fixed.astype(str)) == numbers(["2023-01-01 08:00"])


def test_summer_time_is_read_as_written_though_fit_saw_only_winter():
    np.testing.assert_array_equal(numbers(HOURS[:20].astype(str), HOURS.astype(str)), numbers(HOURS))
    np.testing.assert_array_equal(numbers(HOURS[:20].astype(str), HOURS[:9].dt.tz_convert("UTC")), numbers(HOURS[:9]))


def test_the_order_of_day_and_month_is_that_of_the_training_rows():
    assert numbers(["13/01/2024"], ["01/02/2024"]) == numbers(["01/13/2024"], ["02/01/2024"]) == numbers(["2024-02-01"])


def test_a_target_s_time_must_say_whether_it_is_in_hours():
    with pytest.raises(ValueError, match="could be h:mm or m:ss"):
        read_numbers("y", ["3:45", "4:10"])


@pytest.mark.parametrize(
    ("step", "grain"), [("h", None), ("D", "D"), ("W", "D"), ("MS", "M"), (pd.offsets.MonthEnd(), "M")]
)
def test_dates_count_no_finer_than_those_of_training(step, grain):
    stamps = seconds(pd.Series(pd.date_range("2020-01-01 09:00", periods=40, freq=step)))
    assert grain_of(np.append(stamps, [np.nan, 253_402_300_799])) == grain
    if grain:
        later, start = (seconds(pd.Series([pd.Timestamp(at)])) for at in ("1969-03-20 18:00", "1969-03-20"))
        assert floor_to(grain, later.to_numpy()) == start[0] - 19 * 86_400 * (grain == "M")


@pytest.mark.parametrize(
    ("cells", "later", "expected"),
    [
        (["1.0", "2", "2.0", "4+"], [1.0, 2, 3], [0, 1, -1]),
        (["02134", "10001"], [2134, 10001], [0, 1]),
        (["1.1", "1.10", "1.50"], ["1.10", "1.1", "1.5"], [1, 0, 2]),
        ([0, 1], [True, False], [1, 0]),
        ([False, True], ["1", "FALSE"], [1, 0]),
        (np.float32([0.1, 0.2]), [0.2, 0.1], [1, 0]),
        (["Ayr", "Bath"], ["bath.", b"AYR"], [1, 0]),
        (["2024-01-01", "2024-01-02"], pd.to_datetime(["2024-01-02"]), [1]),
        (pd.array([LONG, LONG + 1, None], "Int64"), [str(LONG + 1), str(LONG + 2)], [1, -1]),
    ],
)
def test_a_level_is_found_in_any_type(cells, later, expected):
    columns = [column(cells, categorical=True)]
    for known in (columns, without_rare_names(columns), without_rare_names(without_rare_names(columns))):
        assert read(known, table(later), {})[:, 0].tolist() == expected


def test_the_names_of_rare_levels_are_not_stored():
    cells = ["Ayr", "Bath"] * 50 + [f"Patient{number}" for number in range(30)] * 4
    columns = without_rare_names([column(cells)])
    assert columns[0]["levels"][:2] == ["ayr", "bath"] and b"atient" not in pickle.dumps(columns)
    assert grown(columns, table(cells), (), noise(220)[:, None]) == columns


@pytest.mark.parametrize("effect", ["mean", "spread", "slope"])
@pytest.mark.parametrize(
    "spellings",
    [("Aa", "AA"), ("Turkey", "turkey"), ("no", "no."), ("1.0", "1"), ("NA", None), ("none", ""), ("n/a", "NULL")],
)
def test_spellings_whose_targets_differ_stay_apart(spellings, effect):
    random = np.random.default_rng(0)
    which, age = random.integers(3, size=300), random.normal(size=300)
    effects = {"mean": which, "spread": 4**which * noise(300), "slope": (-1) ** which * age}
    rows = Table(pd.DataFrame({"c": np.array([*spellings, "other"], object)[which], "age": age}))
    codes = np.nan_to_num(read(describe(rows, y=effects[effect] + 0.3 * noise(300)), rows, {})[:, 0], nan=-5)
    assert len(set(codes)) == len(set(zip(codes, which, strict=True))) == 3


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sampled_from([["Ayr", "New York", "McCook"], ["m", "f", "x"]]))
def test_spellings_that_were_typed_at_random_give_the_clean_column(seed, names):
    random = np.random.default_rng(seed)
    which = random.integers(4, size=200)
    clean, y = [[*names, None][position] for position in which], which + random.normal(size=200)
    styles, gaps = [str, str.upper, str.lower, " {}  ".format, "{}.".format], [None, "", " ", "NA", "n/a", "None"]
    messy = [random.choice(gaps) if cell is None else random.choice(styles)(cell) for cell in clean]
    assert column(messy, y=y) == column(clean, y=y)
    np.testing.assert_array_equal(numbers(messy, y=y), numbers(clean, y=y))


@pytest.mark.parametrize(
    "cells",
    [
        pd.Categorical(["AA", "Aa", "aa"]),
        pd.Categorical(["a", "a ", "a."]),
        pd.Categorical(["NA", "", "null"]),
        ["aB3x", "Ab3X", "ab3x"],
        ["NA", "EU", "AS"],
    ],
)
def test_declared_levels_and_codes_stay_apart_whatever_their_targets(cells):
    assert sorted(numbers(cells, list(cells))) == [0, 1, 2]
    assert np.isnan(numbers(cells, [None, "#N/A"])).all()


@pytest.mark.parametrize("cells", [["none", None], ["none", None, "0.5", "1.5"], ["1.1", "1.10", "1.2"]])
def test_what_would_be_one_number_or_gap_stays_apart_if_its_targets_differ(cells):
    codes = numbers(cells * 30, cells, y=np.tile(np.arange(len(cells)), 30))
    assert len(np.unique(codes)) == len(cells)


def test_a_word_that_is_no_gap_is_refused_among_numbers_and_read_among_texts():
    y = np.r_[np.tile([3, -3], 20), noise(100)]
    with pytest.raises(ValueError, match="'none' at position 0"):
        column(["none", None] * 20 + [f"{dose}.5" for dose in range(100)], y=y)
    texts = ["none", None] * 20 + [f"it came {days} days too late" for days in range(100)]
    assert np.isnan(numbers(texts, ["none", None], y=y)).tolist() == [False, True]


def test_new_rows_cannot_silently_share_a_level_that_they_tell_apart():
    later, which = table(["Aa", "AA"] * 50), np.arange(100) % 2 - 0.5
    with pytest.raises(ValueError, match="column 'c' holds spellings that differ"):
        grown([column(["AA", "BB"])], later, (), which[:, None])


def test_long_codes_stay_apart_without_being_declared():
    assert numbers(LONG + np.arange(40) % 4).tolist() == [0, 1, 2, 3] * 10


def test_new_levels_can_be_told_apart_and_added():
    columns, later = [column(["a", "b"])], table(["d", "b", "c", None, "D"])
    np.testing.assert_array_equal(read(columns, later, {}, number_new=True)[:, 0], [2, 1, 3, np.nan, 2])
    assert grown(columns, later, (), noise(5)[:, None])[0]["levels"] == ["a", "b", "c", "d"]


CELLS = {
    "rooms": ["1.0", "2", "2.0", "02", "4+", "true", ""],
    "price": ["$1,200", "$5", "$0.50", ""],
    "flag": ["true", "False", ""],
    "month": ["2020-01", "2020-02-15", "2020-03-01 08:00", "Mon, 01 Mar 2021", ""],
    "code": [str(LONG), str(LONG + 1)],
}


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(*map(st.sampled_from, CELLS.values())), min_size=2, max_size=5), st.booleans())
def test_a_row_is_read_alike_whatever_else_is_in_its_file(rows, polars):
    def parsed(some):
        text = io.StringIO(pd.DataFrame(some, columns=list(CELLS)).to_csv(index=False))
        return Table(pl.read_csv(text) if polars else pd.read_csv(text))

    training = [("1.0", "$1", "true", "2020-01-05", LONG), ("2", "$2", "false", "2020-01-06", LONG + 1)]
    columns = describe(parsed([*training, ("4+", *training[0][1:])] * 10))
    alone = np.vstack([read(columns, parsed([row]), {}) for row in rows])
    np.testing.assert_array_equal(read(columns, parsed(rows), {}), alone)


@pytest.mark.parametrize(
    "convert",
    [
        pa.Table.from_pandas,
        pl.from_pandas,
        pytest.param(
            lambda x: pa.Table.from_pandas(x).to_pandas(types_mapper=pd.ArrowDtype),
            marks=pytest.mark.skipif(pd.__version__.startswith("2.0."), reason="It cannot convert Arrow's time zones."),
        ),
        lambda x: x.astype(object),
    ],
)
def test_each_library_s_frame_is_read_alike(convert):
    frame = pd.DataFrame({"at": HOURS, "day": HOURS.dt.date, "wait": HOURS - HOURS[0], "size": np.arange(72) / 2})
    frame["town"], frame["kind"] = ["Ayr", "Bath"] * 36, pd.Categorical(["x", "y", "z"] * 24)
    frame["flag"], frame["shop"] = pd.array([True, False] * 36), pd.array(LONG + np.arange(72) % 3)
    frame = frame.reindex([*range(70), 99, 70]).reset_index(drop=True)
    columns, other = describe(Table(frame)), Table(convert(frame))
    assert describe(other) == columns
    np.testing.assert_array_equal(read(columns, other, {}), read(columns, Table(frame), {}))
    np.testing.assert_array_equal(read(columns, other.take(np.array([3, 70])), {}), read(columns, other, {})[[3, 70]])


def test_a_lazy_frame_is_refused():
    with pytest.raises(TypeError, match="Collect it"):
        Table(pl.LazyFrame({"a": [1]}))


def test_a_matrix_of_numbers_can_only_leave_text_and_dates_out():
    columns = describe(Table(pd.DataFrame({"town": ["Ayr", "Bath"], "day": DAYS[:2], "size": [1, 2]})))
    np.testing.assert_array_equal(read(columns, Table(np.zeros((2, 3))), {}), [[np.nan, np.nan, 0]] * 2)
    with pytest.raises(ValueError, match="categories such as 'ayr'"):
        read(columns, Table(np.eye(3)), {})


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda random: "".join(random.choice(list("房间早餐位置服务"), 8)), "text"),
        (lambda random: "".join(random.choice(list("ห้องพักสะอาด"), 12)), "text"),
        (lambda random: "".join(random.choice(list("ACGT"), 30)), "text"),
        (lambda random: f"it was {random.integers(60)} days too late", "text"),
        (lambda random: "-".join(random.bytes(size).hex() for size in (4, 2, 2, 8)), "identifier"),
        (lambda random: f"customer_number_{random.integers(10**9)}", "identifier"),
        (lambda random: random.choice(["New York City", "San Luis Obispo"]), "category"),
    ],
)
def test_text_is_told_from_ids_and_categories_in_any_script(make, kind):
    random = np.random.default_rng(0)
    with pytest.warns(UserWarning, match="like an ID") if kind == "identifier" else nullcontext():
        assert describe(Table(pd.DataFrame({"c": [make(random) for _ in range(300)], "d": 1.0})))[0]["kind"] == kind


def test_short_strings_are_text_in_their_own_case_if_their_characters_tell_the_target():
    parts = np.random.default_rng(0).choice(["C", "c1", "Cl", "(O)", "N", "Br"], (200, 5))
    cells = ["".join(row) for row in parts]
    assert column(cells, y=(parts == "Cl").sum(1)) == {"kind": "text", "keep_case": True}
    assert column(cells + cells[:20])["kind"] == "category"


def test_serial_numbers_are_an_id_even_in_a_sorted_file():
    rows = Table(pd.DataFrame({"c": [f"u{row:03}" for row in range(200)], "d": 1.0}))
    with pytest.warns(UserWarning, match="like an ID"):
        assert describe(rows, y=np.arange(200))[0]["kind"] == "identifier"


def test_a_number_after_any_word_is_read_if_it_goes_with_the_target():
    amounts = 7 * np.arange(50)
    np.testing.assert_array_equal(numbers([f"Ksh {amount}" for amount in amounts], y=-amounts), amounts)


def test_a_group_has_one_number_in_any_spelling_and_na_is_a_name():
    groups = read_groups(["NA", "None", "2.0", 2, LONG, LONG + 1], 6)
    assert len(set(groups)) == 5 and groups[2] == groups[3] == read_groups(np.array([2.0]), 1)[0]


def test_times_of_rows_are_ordered_as_they_happened():
    autumn = pd.Series(pd.date_range("2023-10-29", periods=6, freq="h", tz="Europe/Berlin"))
    assert np.diff(read_numbers("times", autumn, dates=True)).tolist() == [3600] * 5
