# %% [markdown]
# # Telling the posterior what you know: a monotonicity constraint
#
# The paper's posterior regularisation (Eq. 10) adds β·max(E_q Ω(f), 0) to the loss, for any Ω that can be
# computed from a sampled function. Here a response is known to rise with the dose, and was measured at only
# a few doses, with noise.
#
# Run it from the repository's root: `python -m examples.02_monotonicity`.

# %%
import os
from pathlib import Path

import gpytorch
import matplotlib.pyplot as plt
import torch

import gpytorch_degp as degp

SMOKE_TEST = "DEGP_SMOKE_TEST" in os.environ
torch.set_num_threads(1)
torch.manual_seed(1)
x = torch.tensor([-1.8, -1.5, -1.2, -0.9, 0.1, 0.3, 1.0, 1.3, 1.5]).unsqueeze(-1)
y = torch.tanh(3 * x[:, 0]) + 0.25 * torch.randn(len(x))
grid = torch.linspace(-2.5, 2.5, 101).unsqueeze(-1)

# %% [markdown]
# Ω gets sampled functions `f` and the step's measurement points. It is zero for an increasing function, and
# otherwise grows with the fall. The measurement sampler decides where the constraint is enforced.


# %%
def fall(f, points):
    return (f(points) - f(points + 0.05)).relu() / 0.05


def train(regularizers):
    torch.manual_seed(0)
    model = degp.DeepEnsembleGP(
        degp.MLPEnsemble(1, (64, 64), 1, num_members=20),
        degp.NNGPKernel(depth=2, input_bias_variance=1.0),
        measurement_sampler=degp.UniformSampler(-2.5, 2.5, num_points=32),
    )
    likelihood = gpytorch.likelihoods.GaussianLikelihood().requires_grad_(False)
    likelihood.noise = 0.25**2
    epochs = 10 if SMOKE_TEST else 800
    degp.fit(model, likelihood, (x, y), epochs=epochs, kl_weight=1.0, regularizers=regularizers, progress=False)
    return model, likelihood


models = {"Unconstrained": train([]), "Increasing": train([degp.PosteriorConstraint(fall, strength=1000.0)])}

# %% [markdown]
# The constraint is soft, and q stays Gaussian, so a few samples still fall a little somewhere.

# %%
figure, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
for ax, (name, (model, likelihood)) in zip(axes, models.items(), strict=True):
    with torch.no_grad():
        functions = model.variational_strategy.sample_functions(500)
        print(f"{name}: samples fall on {(fall(functions, grid) > 0).float().mean():.1%} of the range")
        ax.plot(grid, functions(grid)[:10, :, 0].T, color="grey", linewidth=0.5)
    prediction = degp.predict(model, likelihood, grid)
    degp.plotting.plot_bands(grid, prediction, epistemic=True, data=(x, y), ax=ax).set_title(name)
if not SMOKE_TEST:
    Path("results").mkdir(exist_ok=True)
    figure.savefig("results/monotonicity.png", dpi=80)
