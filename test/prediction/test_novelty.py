"""The variance that the training rows leave of an isotropic prior."""

import pytest
import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RationalQuadratic

from gpytorch_degp.prediction.novelty import Novelty


def ring(count, seed):
    angles, noise = torch.randn(2, count, 1, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return torch.cat([(9 * angles).cos(), (9 * angles).sin(), angles.sign() + noise / 10], 1)


def test_it_is_an_exact_gp_s_variance():
    rows, novelty = ring(40, 0), Novelty()
    left_out = novelty.fit(rows)

    def exact(given, at):
        kernel = RationalQuadratic(novelty.length.item() / 2**0.5, alpha=1)
        gp = GaussianProcessRegressor(kernel, alpha=0.003, optimizer=None).fit(given, torch.zeros(len(given)))
        return torch.tensor(gp.predict(at, return_std=True)[1]) ** 2

    torch.testing.assert_close(novelty(3 * rows), exact(rows, 3 * rows))
    torch.testing.assert_close(left_out[:1], exact(rows[1:], rows[:1]))


@pytest.mark.parametrize("keep_rows", [True, False])
def test_left_out_rows_score_as_new_ones_do_and_a_gap_scores_higher(keep_rows):
    novelty = Novelty(64, keep_rows=keep_rows)
    threshold = novelty.fit(rows := ring(1000, 0)).quantile(0.9)
    assert (novelty(ring(2000, 1)) > threshold).double().mean() == pytest.approx(0.1, abs=0.035)
    assert novelty(torch.zeros(1, 3)) > threshold
    assert (torch.cdist(novelty.rows * novelty.length + novelty.center, rows).min() < 1e-6) == keep_rows


@pytest.mark.parametrize("rows", [torch.ones(1, 2), torch.full((5, 2), 0.1), ring(30, 0)[:, :2]])
def test_it_is_stored_and_exported_whatever_the_rows(rows):
    fitted, loaded, new = Novelty(), Novelty(), torch.randn(7, 2)
    assert fitted.fit(rows).isfinite().all()
    loaded.load_state_dict(fitted.state_dict())
    program = torch.export.export(loaded.float(), (new[:3],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.testing.assert_close(program.module()(new), fitted(new))
    assert (fitted(new + 1000) > 0.99).all()
