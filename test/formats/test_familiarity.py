"""Familiarity that was stored with its rows, against the GP that it stood for."""

import pytest
import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RationalQuadratic

from gpytorch_degp.formats.familiarity import from_ordinary_rows
from gpytorch_degp.prediction.familiarity import Familiarity


def test_old_rows_become_centres_and_their_left_out_variances_the_ordinary_scores():
    rows, new = torch.randn(2, 30, 3, dtype=torch.float64)
    state = from_ordinary_rows(dict(rows=rows, width=torch.empty(0, 3), centre=torch.zeros(3), scale=torch.ones(3)))
    familiarity = Familiarity()
    familiarity.load_state_dict(state, strict=False)

    def variance(given, at):
        kernel = RationalQuadratic(2 * rows.var(0, correction=0).sum().sqrt().item() / 2**0.5, alpha=1)
        gp = GaussianProcessRegressor(kernel, alpha=0.003, optimizer=None).fit(given, torch.zeros(len(given)))
        return torch.tensor(gp.predict(at, return_std=True)[1]) ** 2

    left_out = torch.cat([variance(rows[torch.arange(30) != row], rows[row, None]) for row in range(30)])
    expected = (1 + (left_out >= variance(rows, new).unsqueeze(-1)).sum(1)) / 31
    assert familiarity(new).tolist() == pytest.approx(expected.tolist())
