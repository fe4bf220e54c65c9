"""Run by test_rows.py under torchrun. Each rank saves the variances of methods that read all rows at the end."""

import os
import sys
import warnings
from pathlib import Path

import torch
from gpytorch.likelihoods import GaussianLikelihood
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import gpytorch_degp as degp
from gpytorch_degp import baselines
from test.helpers import regression_data

METHODS = {
    "Laplace": lambda: baselines.Laplace(nn.Linear(2, 1), tune_prior=False),
    "HMC": lambda: baselines.HMC(nn.Linear(2, 1), num_samples=150, warmup_steps=30, max_tree_depth=2),
    "deep GP": lambda: baselines.RandomFeatureDeepGP(2, (), 1, num_features=8, learn_kernel=False),
}


def posteriors(num_ranks=1, rank=0):
    """An odd number of rows, so that the sampler pads one shard with a repeat."""
    (x, y), results = regression_data(41), {}
    dataset = TensorDataset(x, y)
    for name, build in METHODS.items():
        torch.manual_seed(0)
        model, likelihood = build(), GaussianLikelihood().requires_grad_(False)
        loader = DataLoader(dataset, 8, sampler=DistributedSampler(dataset, num_ranks, rank))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "HMC has not converged")
            degp.fit(model, likelihood, loader, epochs=2, seed=0, progress=False)
        results[name] = degp.predict(model, likelihood, x).epistemic_variance.mean()
    return results


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    torch.save(posteriors(2, rank), Path(sys.argv[1]) / f"results-{rank}.pt")
