import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gpytorch_degp as degp
from gpytorch_degp.baselines import DeepEnsemble
from gpytorch_degp.models import as_method
from gpytorch_degp.prediction import selection
from gpytorch_degp.prediction.covariance import covariance_between_rows

CENTRES = 4 * torch.eye(6)


def blobs(labels):
    return CENTRES[labels] + 0.1 * torch.randn(len(labels), 6)


def pair(kind):
    """A model that knows the first two of six blobs."""
    x = blobs(y := torch.arange(20) % 2)
    if kind in ("classes", "values"):
        y = y if kind == "classes" else y + 0.05 * torch.randn(20)
        return degp.from_networks(nn.Linear(6, 1), (x, y), num_outputs=1 + (kind == "classes"), verbose=False)
    members = degp.MLPEnsemble(6, (32,), 1, num_members=3)
    model = DeepEnsemble(members) if kind == "baseline" else degp.DeepEnsembleGP(members, degp.NNGPKernel(1))
    degp.fit(model, likelihood := GaussianLikelihood(), (x, y.float()), epochs=100, kl_weight=0.1, progress=False)
    return model, likelihood


@pytest.mark.parametrize("kind", ["classes", "values", "members alone", "baseline"])
def test_a_batch_covers_what_is_unknown_where_the_most_uncertain_rows_would_repeat(kind):
    labels = torch.arange(600) % 6
    chosen = degp.select_batch(*pair(kind), blobs(labels), 6)
    assert len(chosen.unique()) == 6 and len(set(labels[chosen].tolist()) - {0, 1}) >= (
        4 if kind in ("classes", "values") else 3
    )


def test_each_row_most_lowers_the_variance_given_those_before():
    root, weight = torch.randn(12, 12).double(), torch.rand(12).double()
    covariance, chosen = root @ root.T, []

    def left(rows):
        observed = covariance[rows][:, rows] + (0.3 * covariance.diagonal()[rows]).diag()
        return weight @ (covariance - covariance[:, rows] @ torch.linalg.solve(observed, covariance[rows])).diagonal()

    for _ in range(5):
        chosen.append(min(set(range(12)) - set(chosen), key=lambda row: left([*chosen, row])))
    assert selection._greedy(covariance, weight, torch.full((12,), 0.3), 5).tolist() == chosen


def test_the_covariance_is_the_mean_over_the_outputs_of_the_joint_one():
    model, x = pair("classes")[0].eval(), torch.randn(5, 6)
    joint = model.variational_strategy.joint_distribution(x).covariance_matrix.view(5, 2, 5, 2)
    found = covariance_between_rows(as_method(model), x.split(2), True)
    torch.testing.assert_close(found, joint.diagonal(dim1=1, dim2=3).mean(-1), rtol=1e-5, atol=1e-6)


def test_a_large_pool_and_a_large_batch(monkeypatch):
    monkeypatch.setattr(selection, "_CANDIDATES", 128)
    monkeypatch.setattr(selection, "_CHOSEN_TOGETHER", 32)
    labels, fitted = torch.where(torch.arange(20_000) % 200 == 0, 5, torch.arange(20_000) % 2), pair("classes")
    pool = blobs(labels)
    chosen = degp.select_batch(*fitted, pool, 70)
    assert len(chosen.unique()) == 70 and labels[chosen[0]] == 5
    assert torch.equal(chosen, degp.select_batch(*fitted, DataLoader(TensorDataset(pool), 1024), 70))


def test_duplicates_come_last_and_a_small_pool_is_refused():
    fitted, pool = pair("values"), torch.randn(5, 6).repeat(4, 1)
    assert len((degp.select_batch(*fitted, pool, 4) % 5).unique()) == 4
    chosen = degp.select_batch(*fitted, pool, 12)
    assert len(chosen.unique()) == 12 and len((chosen[:5] % 5).unique()) == 5
    with pytest.raises(ValueError, match="pool's 20 rows, got 21"):
        degp.select_batch(*fitted, pool, 21)
    with pytest.raises(ValueError, match="size"):
        degp.select_batch(*fitted, pool, 0)
