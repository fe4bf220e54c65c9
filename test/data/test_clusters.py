import torch
from hypothesis import given
from hypothesis import strategies as st

from gpytorch_degp.data.clusters import cluster_means, clusters


@given(st.integers(1, 300), st.integers(1, 4), st.integers(1, 40))
def test_each_point_is_the_mean_of_ten_distinct_rows_in_any_order(count, width, most):
    generator = torch.Generator().manual_seed(count)
    rows = torch.randn(count, width, generator=generator, dtype=torch.float64)
    repeated = torch.cat([rows, rows[:1].expand(50, -1)])[torch.randperm(count + 50, generator=generator)]
    numbers, means = clusters(rows, most), cluster_means(repeated, most)
    assert len(means) == max(1, min(most, count // 10)) and numbers.bincount().min() >= min(10, count)
    torch.testing.assert_close(means, torch.stack([rows[numbers == number].mean(0) for number in range(len(means))]))


def test_separate_groups_are_not_mixed():
    centers = 100 * torch.randn(6, 3)
    means = cluster_means(centers.repeat(20, 1) + torch.randn(120, 3), 100)
    assert torch.cdist(means, centers).amin(1).max() < 3
