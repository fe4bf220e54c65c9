"""The variance in a gap that the members cannot see across."""

import torch
from gpytorch import kernels, likelihoods, mlls

import gpytorch_degp as degp


def descend(model, likelihood, x, y, steps):
    mll = mlls.VariationalELBO(likelihood, model.train(), num_data=len(y))
    optimizer = torch.optim.Adam(mll.parameters(), 0.05)
    for step, batch in enumerate(torch.randint(len(y), (steps, 256))):
        optimizer.param_groups[0]["lr"] = 0.05 * min(1, 2 - 2 * step / steps)
        optimizer.zero_grad()
        (-mll(model(x[batch]), y[batch])).backward()
        optimizer.step()
    model.eval()


def test_bands_hold_in_the_gaps_of_a_random_walk_and_narrow_once_those_are_filled():
    x, y = torch.linspace(0, 1, 4000).unsqueeze(-1), torch.randn(4000).cumsum(0)
    y, in_gap = (y - y.mean()) / y.std(), (torch.arange(4000) + 200) % 400 < 40
    tested = ~in_gap & (torch.rand(4000) < 0.1)
    trained = ~in_gap & ~tested
    members, likelihood = degp.FourierEnsemble(x[trained], width=16), likelihoods.GaussianLikelihood()
    kernel = kernels.ScaleKernel(kernels.MaternKernel().initialize(lengthscale=0.1))
    points = x[125::250].clone()
    model = degp.DeepEnsembleGP(members, kernel, inducing_points=points, learn_inducing_locations=False)
    descend(model, likelihood, x[trained], y[trained], 400)
    q = likelihood(model(x))
    covered = ((q.mean - y).abs() < 1.645 * q.stddev).float()
    assert covered[in_gap].mean() > 0.8 and 0.8 < covered[tested].mean() < 0.99
    assert q.stddev[in_gap].mean() > 1.5 * q.stddev[tested].mean()

    descend(model, likelihood, x, y, 100)
    stddev = likelihood(model(x)).stddev
    assert stddev[in_gap].mean() < 1.2 * stddev[tested].mean()


def test_members_without_grids_know_of_no_gap():
    x = torch.rand(2000, 2)
    assert degp.FourierEnsemble(x, grids=False).gap(x, 8) is None
    assert degp.FourierEnsemble(x).gap(x.view(4, 500, 2), 8).max() < 0.05
