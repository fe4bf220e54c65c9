import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpytorch_degp.data.folds import Splitter, ranks


@given(st.integers(1, 40), st.integers(1, 6), st.integers(0, 99))
def test_ranks_are_those_of_sorted_tuples(count, width, seed):
    table = np.random.default_rng(seed).choice([0.0, 1.0, 2.5, np.nan], (count, width))
    rows = list(map(tuple, np.nan_to_num(table, nan=9)))
    assert ranks(table.T).tolist() == [sorted(set(rows)).index(row) for row in rows]


@settings(max_examples=60)
@given(st.integers(30, 300), st.integers(2, 40), st.booleans(), st.booleans(), st.integers(0, 99))
def test_folds_keep_groups_whole_and_hold_out_the_latest(count, levels, grouped, timed, seed):
    generator = np.random.default_rng(seed)
    groups, times = (generator.permutation(count) % levels if wanted else None for wanted in (grouped, timed))
    for training, held_out in Splitter(groups if grouped else np.arange(count), grouped, times).folds(seed, 150)[0]:
        assert len(training) and len(held_out) and sorted([*training, *held_out]) == list(range(count))
        assert not grouped or not set(groups[training]) & set(groups[held_out])
        assert grouped or not timed or times[training].max() < times[held_out].min()


@pytest.mark.parametrize("seed", range(4))
def test_a_group_with_most_of_the_rows_is_always_trained_on(seed):
    groups = np.append(np.zeros(70, int), np.arange(30) // 15 + 1)
    assert [set(groups[fold.held_out]) for fold in Splitter(groups, True).folds(seed, 150)[0]] in (
        [{1}, {2}],
        [{2}, {1}],
    )


def test_only_eligible_rows_are_held_out():
    folds, _ = Splitter(np.arange(300), eligible=np.arange(300) >= 200).folds(0, 150)
    assert sorted(np.concatenate([fold.held_out for fold in folds])) == list(range(200, 300))


@given(st.lists(st.integers(0, 9), min_size=2, max_size=40), st.integers(2, 6))
def test_a_partition_holds_each_row_out_once_with_its_unit(units, count):
    units = ranks([np.array(units)])
    folds = Splitter(units).partition(0, count)
    assert 2 <= len(folds) <= count
    assert sorted(np.concatenate([fold.held_out for fold in folds])) == list(range(len(units)))
    assert not units.any() or not any(np.isin(units[fold.held_out], units[fold.training]).any() for fold in folds)
