"""Run by test_sharded.py under torchrun. Each rank saves what it ends with."""

import os
import shutil
import sys
import warnings
from pathlib import Path

import torch
from gpytorch.likelihoods import GaussianLikelihood
from torch import nn

import gpytorch_degp as degp
from test.helpers import ROOT, regression_data, small_model


def network():
    return nn.Sequential(nn.Linear(2, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 1))


def train(stop_at=None, seed=0, **options):
    """Five members, with all that could tell the processes apart: dropout, clipping, a penalty and calibration."""
    torch.manual_seed(0)
    x, y = (part.double() for part in regression_data(48))
    sampler = degp.UniformSampler(-2.0, 2.0, num_points=4)
    model = degp.DeepEnsembleGP(degp.ShardedEnsemble(network, 5), degp.NNGPKernel(2), measurement_sampler=sampler)
    model, likelihood = model.double(), GaussianLikelihood().double()

    def interrupt(history):
        if len(history) == stop_at:
            raise KeyboardInterrupt

    options |= dict(regularizers=[degp.WeightPenalty(0.1, num_data=48)], max_grad_norm=0.1, callback=interrupt)
    options["seed"] = seed
    history = degp.fit(
        model, likelihood, (x, y), epochs=3, batch_size=16, kl_weight=0.1, validation=0.25, progress=False, **options
    )
    prediction = degp.predict(model, likelihood, x)
    slope = torch.autograd.grad(model(x.requires_grad_()).variance.sum(), x)[0]
    members = {i: member.state_dict() for i, member in zip(model.ensemble.held, model.ensemble.members, strict=True)}
    return members, [prediction.mean, prediction.variance, slope, torch.tensor(history.loss)]


def divided_rows(capture):
    torch.manual_seed(0)
    model = small_model()
    options = dict(epochs=2, batch_size=8, kl_weight=0.1, progress=False, capture=capture)
    degp.fit(model, GaussianLikelihood(), regression_data(), **options)
    return model.state_dict()


def from_factory():
    torch.manual_seed(0)
    data = torch.randn(40, 4), torch.arange(40) % 3
    model, likelihood = degp.from_networks(lambda: nn.Linear(4, 3), data, num_members=3, sharded=True, verbose=False)
    degp.fit(model, likelihood, data, epochs=2, progress=False, seed=0)
    return degp.predict(model, likelihood, data[0]).probs, model.fit_defaults["epochs"]


def main(folder, rank):
    warnings.simplefilter("ignore", degp.CaptureWarning)
    results = {"unbroken": train(), "captured": train(capture=True), "factory": from_factory()}
    results["rows"] = [divided_rows(capture) for capture in (False, True)]
    path = folder / "run.pt"
    try:
        train(stop_at=2, checkpoint=path)
    except KeyboardInterrupt:
        if rank == 1:  # As if it had been killed before it could put its latest file in place.
            (folder / "run.pt.2-of-2").rename(folder / "run.pt.2-of-2.next")
        results["resumed"] = train(checkpoint=path)
    shutil.copy(ROOT / f"test/fixtures/sharded_v2.pt.{rank + 1}-of-2", folder)
    results["version 2"] = train(checkpoint=folder / "sharded_v2.pt", seed=None)
    try:
        degp.ShardedEnsemble(network, 2)(torch.full((3, 2), float(rank)))
    except ValueError as error:
        results["other rows"] = str(error)
    try:
        model, (x, y) = degp.DeepEnsembleGP(degp.ShardedEnsemble(network, 2), degp.NNGPKernel(1)), regression_data()
        loader = torch.utils.data.DataLoader(list(zip(x, y + rank, strict=True)), 20)
        degp.fit(model, GaussianLikelihood(), loader, epochs=1, kl_weight=0.1, progress=False)
    except ValueError as error:
        results["other targets"] = str(error)
    torch.save(results, folder / f"results-{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(os.environ["RANK"]))
