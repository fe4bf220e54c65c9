import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpytorch_degp.recipes.stand_ins import stand_ins


@settings(max_examples=10)
@given(st.integers(10, 19), st.integers(1, 30))
def test_a_clusters_points_depend_only_on_its_mean_and_covariance(count, width):
    rows, targets = torch.randn(count, width, dtype=torch.float64), torch.zeros(count, 1)
    rotation = torch.linalg.qr(torch.randn(count - 1, count - 1, dtype=torch.float64)).Q
    centred = torch.linalg.qr(torch.ones(count, 1, dtype=torch.float64), "complete").Q[:, 1:]
    others = rows.mean(0) + centred @ rotation @ centred.T @ rows
    points = stand_ins(rows, targets, count)[0]
    torch.testing.assert_close(stand_ins(others, targets, count)[0], points)
    torch.testing.assert_close(points.mean(0), rows.mean(0))
    torch.testing.assert_close(points.T.cov(), 0.8**2 * rows.T.cov())


def test_a_repeated_row_does_not_fill_a_cluster():
    rows = torch.cat([torch.randn(30, 20), torch.full((40, 20), 3.0)])
    points = stand_ins(rows, torch.randn(70, 1), 70)[0]
    assert torch.cdist(points, rows).min() > 1
