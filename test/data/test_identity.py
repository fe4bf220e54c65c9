import warnings

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from gpytorch_degp.data.identity import row_ids
from gpytorch_degp.data.sources import as_rows

X, Y = torch.randn(50, 3, generator=torch.Generator().manual_seed(0)), torch.arange(50.0)


class Jittered(Dataset):
    def __init__(self, x=X, y=Y, size=0.01):
        self.x, self.y, self.size = x, y, size

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.x[row] + self.size * torch.randn(3), self.y[row]


class Shuffled(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[row] for row in torch.randperm(50).tolist())


def ids_by_target(data):
    rows = as_rows(data, 16, torch.device("cpu"))
    ids = row_ids(rows)
    return [
        {y: i for batch in rows.epoch(0, number) for y, i in zip(batch.y.tolist(), ids(batch).tolist(), strict=True)}
        for number in range(2)
    ]


@pytest.mark.parametrize(
    "data",
    [(X, Y), Jittered(), DataLoader(Jittered(), 16, shuffle=True), Shuffled(Jittered())],
    ids=["tensors", "dataset", "loader", "stream"],
)
def test_a_row_keeps_its_own_number_in_every_epoch(data):
    first, second = ids_by_target(data)
    assert first == second and len(set(first.values())) == 50


@pytest.mark.parametrize("data", [(X[:25].repeat(2, 1), Y), Jittered(X[:25].repeat(2, 1), size=0)])
def test_copies_of_an_input_share_their_number(data):
    ids, _ = ids_by_target(data)
    assert all(ids[row] == ids[row + 25] for row in range(25)) and len(set(ids.values())) == 25


def test_a_stream_is_known_by_its_values_if_they_recur_and_says_when_nothing_names_its_rows():
    rows = as_rows(Shuffled(Jittered(y=Y % 2, size=0)), 16, torch.device("cpu"))
    with warnings.catch_warnings(action="error"):
        assert row_ids(rows)(next(iter(rows))) is None
    with pytest.warns(UserWarning, match="which row is which"):
        row_ids(as_rows(Shuffled(Jittered(y=Y % 2)), 16, torch.device("cpu")))
