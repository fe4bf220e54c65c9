# %% [markdown]
# # A tour of the methods, with HMC as the reference
#
# One small problem, one small network and one prior, under each method of Rossi and Filippone's tutorial
# "Bayesian Inference for Deep Learning". Only the line that builds the model changes. The network is small enough
# for Hamiltonian Monte Carlo (HMC) to sample its posterior, so the others can be held against that.
#
# It needs the extras `plot`, `laplace` and `hmc`. Run it from the repository's root:
# `python -m examples.05_tour_of_methods`.

# %%
import os
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn

import gpytorch_degp as degp
from examples.benchmarks import toys
from examples.benchmarks.methods.compare import distance
from examples.benchmarks.methods.setups import ExactModel
from gpytorch_degp import baselines

SMOKE_TEST = "DEGP_SMOKE_TEST" in os.environ
STEPS = 5 if SMOKE_TEST else 600
CHAIN = {"warmup_steps": 10, "num_samples": 4, "max_tree_depth": 2} if SMOKE_TEST else {"max_tree_depth": 7}
torch.set_num_threads(1)

toy = toys.cubic()
grid = 1.5 * toy.grid()
prior = baselines.WeightPrior(weight_variance=2.0, bias_variance=1.0)
kernel = degp.NNGPKernel(depth=1, activation="tanh", weight_variance=2.0, bias_variance=1.0)
predictions = {}


def network(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Dropout(dropout), nn.Linear(32, 1))


def members():
    torch.manual_seed(0)
    return degp.MLPEnsemble(1, (32,), 1, num_members=50, activation=nn.Tanh)


def run(name, model, likelihood=None, steps=STEPS):
    likelihood = likelihood or toy.likelihood()
    degp.fit(model, likelihood, (toy.x, toy.y), epochs=steps, lr=0.05, kl_weight=1.0, progress=False, seed=0)
    predictions[name] = degp.predict(model, likelihood, grid)
    return model


# %% [markdown]
# ## Sampling
#
# Check the diagnostics before trusting a chain: R̂ should be near 1, with few divergences.

# %%
print(run("HMC", baselines.HMC(network(), prior=prior, **CHAIN)).diagnostics)

# %% [markdown]
# ## One network
#
# MAP keeps only the most probable weights. Laplace puts a normal around them. Mean-field VI fits an independent
# normal to each weight. MC dropout's spread comes from its dropout rate and not from the prior.

# %%
run("MAP", baselines.MAP(network(), prior=prior))
run("Laplace", baselines.Laplace(network(), prior=prior, tune_prior=False))
run("Mean-field VI", baselines.MeanFieldVI(network(), prior=prior, num_training_samples=2))
run("MC dropout", baselines.MCDropout(network(dropout=0.2), prior=prior))

# %% [markdown]
# Laplace also approximates the marginal likelihood, which chooses a prior without held-out rows. Each round below
# trains under the last round's prior, and then tunes it with the weights fixed.

# %%
tuned, weights = prior, network()
for _ in range(3):
    laplace = run("Laplace, tuned prior", baselines.Laplace(weights, prior=tuned))
    tuned = laplace.tuned_prior
    print(f"log p(y) ≈ {laplace.log_marginal_likelihood:.2f} under {tuned}")

# %% [markdown]
# ## Ensembles
#
# Plain members differ only in their first weights. Anchored members are each pulled to their own draw from the
# prior, and bootstrap members also fit their own perturbed targets. NTKGP members sample another posterior, that
# of the neural tangent kernel.

# %%
run("Deep ensemble", baselines.DeepEnsemble(members()))
run("Anchored ensemble", baselines.AnchoredEnsemble(members(), prior=prior))
run("Bootstrap ensemble", baselines.BootstrapEnsemble(members(), prior=prior))
run("NTKGP ensemble", baselines.NTKGPEnsemble(members(), prior=prior))

# %% [markdown]
# ## Gaussian processes
#
# As the network grows wide, its prior becomes `kernel`. An exact GP conditions that on the data, and DE-GP trains
# members to match the result. The deep GPs have priors of their own, so they need not agree with HMC.

# %%
exact = ExactModel(toy.x, toy.y, toy.likelihood(), kernel).double()
run("Exact NN-GP", exact, exact.likelihood, steps=1)
run("DE-GP", degp.DeepEnsembleGP(members(), kernel, measurement_sampler=degp.UniformSampler(-3.0, 3.0, num_points=32)))
run("Deep GP, RBF", baselines.RandomFeatureDeepGP(1, (2,), 1, num_features=64))
run("Deep GP, arc-cosine", baselines.RandomFeatureDeepGP(1, (2,), 1, num_features=64, kernel="arccos"))

# %% [markdown]
# ## Beside HMC
#
# The dashed lines are HMC's 95% band for f. Each title gives the distance from HMC's mean and standard deviation,
# in units of that standard deviation, averaged over the plotted range.

# %%
mean, std = predictions["HMC"].mean, predictions["HMC"].epistemic_variance.sqrt()
figure, axes = plt.subplots(3, 5, figsize=(13, 7), sharex=True, sharey=True, layout="constrained")
for ax, (name, prediction) in zip(axes.flat, predictions.items(), strict=False):
    degp.plotting.plot_bands(grid, prediction, levels=(0.95,), epistemic=True, data=(toy.x, toy.y), ax=ax)
    ax.plot(grid, torch.stack([mean - 1.96 * std, mean + 1.96 * std], 1), "k--", linewidth=0.8)
    ax.set(title=name if name == "HMC" else f"{name}: {distance(prediction, mean, std):.2f}", ylim=(-4, 4))
    ax.label_outer()
    print(ax.get_title())
axes.flat[-1].remove()
if not SMOKE_TEST:
    Path("results").mkdir(exist_ok=True)
    figure.savefig("results/tour_of_methods.png", dpi=80)
