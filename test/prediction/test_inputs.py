"""`predict` gives every row once and in order, however the rows come."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils import data

import gpytorch_degp as degp
from test.helpers import regression_data, small_model

X, Y = regression_data(23)
DATASET = data.TensorDataset(X, Y)


def mean(model, x, **options):
    return degp.predict(model, GaussianLikelihood(), x, **options).mean


class Stream(data.IterableDataset):
    """It can be read once."""

    def __init__(self):
        self.rows = zip(X, Y, strict=True)

    def __iter__(self):
        return self.rows


def batched(size, drop_last=False):
    return data.BatchSampler(data.SequentialSampler(DATASET), size, drop_last)


IN_ORDER = {
    "plain": lambda size: data.DataLoader(DATASET, size),
    "inputs alone": lambda size: data.DataLoader(X, size),
    "batch sampler": lambda size: data.DataLoader(DATASET, batch_sampler=batched(size)),
    "sampler of batches": lambda size: data.DataLoader(DATASET, None, sampler=batched(size)),
    "one rank": lambda size: data.DataLoader(DATASET, size, sampler=data.DistributedSampler(DATASET, 1, 0, False)),
    "one-pass sampler": lambda size: data.DataLoader(DATASET, size, sampler=iter(range(23))),
    "one-pass stream": lambda size: data.DataLoader(Stream(), size),
}
DISORDERED = {
    "shuffled": {"shuffle": True},
    "last batch dropped": {"batch_size": 5, "drop_last": True},
    "dropped by a batch sampler": {"batch_sampler": batched(5, drop_last=True)},
    "random subset": {"sampler": data.SubsetRandomSampler(range(23))},
    "weighted": {"sampler": data.WeightedRandomSampler(torch.ones(23), 23)},
    "one shard": {"sampler": data.DistributedSampler(DATASET, 2, 0, shuffle=False)},
}


@pytest.mark.parametrize("kind", IN_ORDER)
@given(size=st.integers(1, 30))
def test_a_loader_in_order_equals_its_tensor(kind, size):
    model = small_model()
    torch.testing.assert_close(mean(model, IN_ORDER[kind](size)), mean(model, X))


@pytest.mark.parametrize("kind", DISORDERED)
def test_any_other_loader_is_refused(kind):
    with pytest.raises(ValueError, match="every row in order"):
        mean(small_model(), data.DataLoader(DATASET, **DISORDERED[kind]))


def test_a_list_of_rows_is_followed():
    model, rows = small_model(), [7, 2, 2, 11]
    torch.testing.assert_close(mean(model, data.DataLoader(DATASET, 3, sampler=rows)), mean(model, X[rows]))


def test_a_second_tensor_reaches_the_members():
    class Masked(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x * mask)

    members, mask = degp.Ensemble(lambda: Masked(2, 1), 3), (X > 0).float()
    model = degp.DeepEnsembleGP(members, degp.NNGPKernel(1))
    expected = torch.stack([member(X, mask) for member in members.members]).mean(0)[:, 0].detach()
    named = [{"x": x, "mask": m, "labels": y} for x, m, y in zip(X, mask, Y, strict=True)]
    for x in ((X, mask), {"mask": mask, "x": X}, data.TensorDataset(X, mask), data.TensorDataset(X, mask, Y)):
        torch.testing.assert_close(mean(model, x, batch_size=5), expected)
    torch.testing.assert_close(mean(model, data.DataLoader(named, 4)), expected)
    with pytest.raises(ValueError, match="same number of rows"):
        mean(model, {"x": X, "mask": mask[:-1]})
    program = degp.export(model, GaussianLikelihood(), {"x": X, "mask": mask}).module()
    torch.testing.assert_close(program({"x": X, "mask": mask})[0], expected)


def test_known_noise_comes_with_a_loaders_rows():
    noise = torch.rand(23)
    loader = data.DataLoader([(x, y, {"noise": n}) for x, y, n in zip(X, Y, noise, strict=True)], 4)
    prediction = degp.predict(small_model(), FixedNoiseGaussianLikelihood(torch.ones(3)), loader)
    torch.testing.assert_close(prediction.aleatoric_variance, noise)


def test_nullable_frames_are_numbers_and_their_gaps_are_named():
    model, frame = small_model(), pd.DataFrame({"a": [1, 2, 3], "b": [0.5, 1.5, 2.5]}).convert_dtypes()
    torch.testing.assert_close(mean(model, frame), mean(model, torch.tensor([[1, 0.5], [2, 1.5], [3, 2.5]])))
    frame.loc[1, "a"] = pd.NA
    with pytest.raises(ValueError, match=r"NaN.*row 1"):
        mean(model, frame)


@pytest.mark.parametrize("x", [X.to_sparse(), scipy.sparse.csr_array(np.eye(2))], ids=["torch", "scipy"])
def test_sparse_inputs_are_named(x):
    with pytest.raises(TypeError, match="sparse"):
        mean(small_model(), x)


def test_a_last_part_that_could_be_an_input_or_the_targets_is_refused():
    class Optional(nn.Linear):
        def forward(self, x, mask=None):
            return super().forward(x if mask is None else x * mask)

    model = degp.DeepEnsembleGP(degp.Ensemble(lambda: Optional(2, 1), 3), degp.NNGPKernel(1))
    with pytest.raises(ValueError, match=r"could be either.*\(\(a, b\), y\)"):
        mean(model, data.TensorDataset(X, X))
