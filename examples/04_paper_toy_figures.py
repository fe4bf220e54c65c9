# %% [markdown]
# # The paper's toy figures
#
# Figures 1 and 9 of the DE-GP paper put three weight-space ensembles and DE-GP beside the exact NN-GP, with small
# and with large networks. This notebook draws both problems at both sizes.
#
# The paper trains 50 members at each size. The large networks here have 10, so that a run takes a few minutes on
# one core. Change `SIZES` for the full size.
#
# Run it from the repository's root: `python -m examples.04_paper_toy_figures`.

# %%
import os
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import gpytorch_degp as degp
from examples.benchmarks import toys
from gpytorch_degp.baselines import AnchoredEnsemble, DeepEnsemble, WeightPrior

SMOKE_TEST = "DEGP_SMOKE_TEST" in os.environ
torch.set_num_threads(1)

# Hidden widths, members, Adam steps and learning rate.
SIZES = {"2×64": ((64, 64), 50, 500, 0.01), "3×512": ((512, 512, 512), 10, 300, 0.003)}
if SMOKE_TEST:
    SIZES = {name: (hidden, 2, 2, lr) for name, (hidden, _, _, lr) in SIZES.items()}

# %% [markdown]
# Each method wraps the same members. `WeightPrior()` and `NNGPKernel(depth)` are the same prior, over weights and
# over the functions of infinitely wide networks. The noise is known, and α = 1.


# %%
def methods(toy, kernel):
    sampler = degp.UniformSampler(-toy.limit, toy.limit, num_points=32)
    return {
        "DE-GP": lambda members: degp.DeepEnsembleGP(members, kernel, measurement_sampler=sampler),
        "Deep ensemble": DeepEnsemble,
        "Regularised ensemble": lambda members: DeepEnsemble(members, prior=WeightPrior()),
        "Anchored ensemble": AnchoredEnsemble,
    }


def compare(toy, hidden, num_members, steps, lr):
    """Each method's mean and standard deviation of f across the plotted range."""
    kernel = degp.NNGPKernel(depth=len(hidden))
    moments = {"Exact NN-GP": toy.exact_posterior(kernel, toy.grid())}
    for name, wrap in methods(toy, kernel).items():
        torch.manual_seed(0)
        model, likelihood = wrap(degp.MLPEnsemble(1, hidden, 1, num_members=num_members)), toy.likelihood()
        degp.fit(model, likelihood, (toy.x, toy.y), epochs=steps, lr=lr, kl_weight=1.0, progress=False, seed=0)
        prediction = degp.predict(model, likelihood, toy.grid())
        moments[name] = prediction.mean, prediction.epistemic_variance.sqrt()
    return moments


results = [(toy, size, compare(toy, *SIZES[size])) for toy in (toys.cubic(), toys.sinusoid()) for size in SIZES]

# %% [markdown]
# Each standard deviation over the exact one: the median across the plotted range, and its extremes.

# %%
for toy, size, moments in results:
    (_, (_, exact_std)), *others = moments.items()
    for name, (_, std) in others:
        ratio = std / exact_std
        print(f"{toy.name}, {size}, {name}: {ratio.median():.2f} ({ratio.min():.2f} to {ratio.max():.2f})")

# %%
figure, axes = plt.subplots(4, 5, figsize=(12, 8), sharex=True, sharey="row", layout="constrained")
for panels, (toy, size, moments) in zip(axes, results, strict=True):
    x = toy.grid().squeeze(-1)
    for ax, (mean, std) in zip(panels, moments.values(), strict=True):
        ax.plot(x, mean)
        ax.fill_between(x, mean - 2 * std, mean + 2 * std, alpha=0.3, linewidth=0)
        ax.scatter(toy.x, toy.y, s=10, c="black", zorder=3)
    panels[0].set_ylabel(f"{toy.name}, {size}")
for ax, name in zip(axes[0], results[0][2], strict=True):
    ax.set_title(name)
figure.supylabel("Mean ± 2 standard deviations of f")
if not SMOKE_TEST:
    Path("results").mkdir(exist_ok=True)
    figure.savefig("results/paper_toys.png", dpi=80)
