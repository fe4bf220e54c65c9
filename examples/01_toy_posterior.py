# %% [markdown]
# # DE-GP is the posterior it claims to be
#
# With Gaussian noise, the posterior under an NN-GP prior has a closed form. On the paper's two toy problems,
# this notebook draws it beside DE-GP, and beside a plain ensemble of the same members.
#
# Run it from the repository's root: `python -m examples.01_toy_posterior`.

# %%
import os
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import gpytorch_degp as degp
from examples.benchmarks import toys

SMOKE_TEST = "DEGP_SMOKE_TEST" in os.environ
STEPS = 10 if SMOKE_TEST else 1500
torch.set_num_threads(1)

# %% [markdown]
# The members' mean and covariance define q(f). The KL to the prior is taken at the training rows and at 32 more
# points, drawn afresh at each step from the plotted range. With all rows in one batch, α = 1 is the ordinary ELBO.


# %%
def members():
    torch.manual_seed(0)
    return degp.MLPEnsemble(1, (64, 64), 1, num_members=50)


def mean_and_std(model, toy):
    likelihood = toy.likelihood()
    degp.fit(model, likelihood, (toy.x, toy.y), epochs=STEPS, kl_weight=1.0, progress=False, seed=0)
    prediction = degp.predict(model, likelihood, toy.grid())
    return prediction.mean, prediction.epistemic_variance.sqrt()


def compare(toy):
    kernel = degp.NNGPKernel(depth=2)
    sampler = degp.UniformSampler(-toy.limit, toy.limit, num_points=32)
    return {
        "Exact NN-GP": toy.exact_posterior(kernel, toy.grid()),
        "DE-GP": mean_and_std(degp.DeepEnsembleGP(members(), kernel, measurement_sampler=sampler), toy),
        "Plain ensemble": mean_and_std(degp.baselines.DeepEnsemble(members()), toy),
    }


results = [(toy, compare(toy)) for toy in (toys.cubic(), toys.sinusoid())]

# %% [markdown]
# Each standard deviation over the exact one, across the plotted range:

# %%
for toy, methods in results:
    for name in ("DE-GP", "Plain ensemble"):
        ratio = methods[name][1] / methods["Exact NN-GP"][1]
        print(f"{toy.name}, {name}: {ratio.min():.2f} to {ratio.max():.2f}")

# %%
figure, axes = plt.subplots(2, 4, figsize=(12, 5), sharex=True, layout="constrained")
for (*panels, spread), (toy, methods) in zip(axes, results, strict=True):
    x = toy.grid().squeeze(-1)
    for ax, color, (name, (mean, std)) in zip(panels, ("C7", "C0", "C1"), methods.items(), strict=True):
        ax.plot(x, mean, color=color)
        ax.fill_between(x, mean - 2 * std, mean + 2 * std, color=color, alpha=0.3, linewidth=0)
        ax.scatter(toy.x, toy.y, s=10, c="black", zorder=3)
        ax.set(title=name, ylim=panels[0].get_ylim())
        spread.plot(x, std, color=color)
    panels[0].set_ylabel(f"{toy.name}: mean ± 2 std of f")
    spread.set(title="Standard deviations", ylim=(0, None))
if not SMOKE_TEST:
    Path("results").mkdir(exist_ok=True)
    figure.savefig("results/toy_posterior.png", dpi=90)
