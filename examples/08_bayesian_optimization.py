# %% [markdown]
# # Bayesian optimisation with BoTorch
#
# `DEGPModel` takes the place of `SingleTaskGP` in an ordinary BoTorch loop. The objective here is Branin, negated
# so that its three minima become maxima.
#
# Run it from the repository's root: `python -m examples.08_bayesian_optimization`.

# %%
import os
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from botorch.acquisition.logei import qLogNoisyExpectedImprovement
from botorch.optim import optimize_acqf
from botorch.test_functions import Branin
from botorch.utils import draw_sobol_samples

from gpytorch_degp.botorch import DEGPModel, fit_degp_model

SMOKE_TEST = "DEGP_SMOKE_TEST" in os.environ
BATCHES, STEPS, CANDIDATES = (2, 10, 1000) if SMOKE_TEST else (12, None, 100_000)
torch.set_num_threads(1)
torch.manual_seed(0)
objective = Branin(negate=True)
bounds = objective.bounds
X = draw_sobol_samples(bounds, 6, 1).squeeze(1)
Y = objective(X).unsqueeze(-1)

# %% [markdown]
# Give the model the `bounds` of the search: the posterior is held to the prior throughout them, which is what keeps
# it unsure where nothing has been tried. Each fit starts from the previous model's weights.

# %%
model = None
for _ in range(BATCHES):
    model = fit_degp_model(DEGPModel(X, Y, bounds=bounds), warm_start=model, steps=STEPS)
    acquisition = qLogNoisyExpectedImprovement(model, X)
    batch, _ = optimize_acqf(acquisition, bounds, q=2, num_restarts=4, raw_samples=128, options={"maxiter": 50})
    X, Y = torch.cat([X, batch]), torch.cat([Y, objective(batch).unsqueeze(-1)])
    print(f"{len(X)} evaluations: {objective.optimal_value - Y.max():.3f} from the optimum")

# %% [markdown]
# The last batch is not in the model yet. Conditioning adds it in closed form, with no gradient step.

# %%
updated = model.condition_on_observations(X[-2:], Y[-2:])
for name, posterior in (("Before", model.posterior(X[-1:])), ("After", updated.posterior(X[-1:]))):
    print(f"{name}: {posterior.mean.item():.2f} ± {posterior.variance.sqrt().item():.2f}, observed {Y[-1].item():.2f}")

# %% [markdown]
# A posterior sample is a function, so Thompson sampling is an evaluation and an argmax. The joint covariance of
# 100,000 candidates would take 80 GB, and is never formed.

# %%
candidates = torch.lerp(*bounds, torch.rand(CANDIDATES, 2, dtype=torch.float64))
values = updated.sample_functions(20)(candidates)
maximisers = candidates[values.squeeze(-1).argmax(-1)]

# %%
grid = torch.stack(torch.meshgrid(*(torch.linspace(*side, 60).double() for side in bounds.T), indexing="xy"), -1)
posterior = updated.posterior(grid)
panels = {
    "Objective": objective(grid),
    "Posterior mean": posterior.mean.squeeze(-1),
    "Posterior standard deviation": posterior.variance.sqrt().squeeze(-1),
}
figure, axes = plt.subplots(1, 3, figsize=(12, 3.8), sharey=True, layout="constrained")
for ax, (title, surface) in zip(axes, panels.items(), strict=True):
    figure.colorbar(ax.contourf(*grid.unbind(-1), surface, levels=20))
    ax.scatter(*X.T, s=16, c="white", edgecolors="black", label="Evaluations")
    ax.set_title(title)
axes[1].scatter(*maximisers.T, marker="x", c="C3", label="Maxima of 20 samples")
axes[1].legend(loc="upper right")
if not SMOKE_TEST:
    Path("results").mkdir(exist_ok=True)
    figure.savefig("results/bayesian_optimization.png", dpi=90)
