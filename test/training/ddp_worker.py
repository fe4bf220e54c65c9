"""Run by test_distributed.py under torchrun. Each rank saves what it ends with."""

import os
import sys
from pathlib import Path

import torch
from gpytorch.likelihoods import GaussianLikelihood

import gpytorch_degp as degp
from test.helpers import regression_data, small_model
from test.training.test_checkpoint import train


def one_step():
    """With α = 0 and λ = 0 the loss is a mean over rows, so sharding them must not change the step."""
    torch.manual_seed(0)
    model, likelihood = small_model(extra=0, diagonal_factor=0.0), GaussianLikelihood()
    optimizer = torch.optim.SGD([*model.parameters(), *likelihood.parameters()], 0.1)
    degp.fit(model, likelihood, regression_data(), epochs=1, kl_weight=0, optimizer=optimizer, progress=False)
    return {**model.state_dict(), **likelihood.state_dict()}


def main(folder, rank):
    path, options = folder / f"checkpoint-{rank}.pt", {"first_weights": rank, "kl_weight": "auto", "batch_size": 8}
    results = {"one step": one_step(), "unbroken": train(**options)[0].state_dict()}
    try:
        train(path, stop_at=13, **options)
    except KeyboardInterrupt:
        results["resumed"] = train(path, **options)[0].state_dict()
    torch.save(results, folder / f"results-{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(os.environ["RANK"]))
