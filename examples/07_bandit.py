# %% [markdown]
# # A contextual bandit: learning to read digits from yes or no
#
# Each round shows an image of a digit. The agent names one of the ten, and learns only whether it was right.
# To find out what a 7 looks like, it has to guess 7 on images that it is unsure of. Thompson sampling does that
# by playing the best action under one draw from the posterior.
#
# Run it from the repository's root: `python -m examples.07_bandit`.

# %%
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.datasets import load_digits

from gpytorch_degp.bandits import ThompsonSampling

SMOKE_TEST = "DEGP_SMOKE_TEST" in os.environ
ROUNDS = 100 if SMOKE_TEST else 1500
torch.set_num_threads(1)
images, digits = load_digits(return_X_y=True)
order = np.random.default_rng(0).permutation(len(images))
images, digits = images[order], digits[order]

# %% [markdown]
# The whole interface is `select` and `update`. The agent standardises contexts and rewards for itself, and refits
# every 50 rounds from its current weights.


# %%
def play(agent, rounds):
    rewards = []
    for image, digit in zip(images[rounds], digits[rounds], strict=True):
        action = agent.select(image)
        rewards.append(float(action == digit))
        agent.update(image, action, rewards[-1])
    return rewards


agent = ThompsonSampling(num_features=64, num_actions=10, seed=0)
rewards = play(agent, slice(0, ROUNDS // 2))

# %% [markdown]
# An agent can be saved at any round. The restored one goes on exactly as the first would have.

# %%
with TemporaryDirectory() as folder:
    agent.save(Path(folder) / "agent.pt")
    agent = ThompsonSampling.load(Path(folder) / "agent.pt")
rewards += play(agent, slice(ROUNDS // 2, ROUNDS))
print(f"Right in {np.mean(rewards[:50]):.0%} of the first 50 rounds, and in {np.mean(rewards[-50:]):.0%} of the last.")

# %% [markdown]
# `select` also takes a batch, and a mask of the actions on offer. `expected_rewards` gives the posterior itself,
# whose mean is the policy to use once exploring is over.

# %%
unseen, truth = images[ROUNDS:], digits[ROUNDS:]
print("With only even digits on offer:", agent.select(unseen[:10], available=np.arange(10) % 2 == 0).tolist())
print("The true digits:               ", truth[:10].tolist())
mean, deviation = agent.expected_rewards(unseen)
print(f"The posterior mean names {np.mean(mean.argmax(-1).numpy() == truth):.0%} of unseen digits.")

# %%
figure, (curve, belief) = plt.subplots(1, 2, figsize=(10, 3.5), layout="constrained")
curve.plot(np.arange(50, ROUNDS + 1), np.convolve(rewards, np.ones(50) / 50, "valid"), label="Thompson sampling")
curve.axhline(0.1, color="C7", linestyle="--", label="Guessing")
curve.set(xlabel="Round", ylabel="Mean of the last 50 rewards", ylim=(0, 1))
curve.legend(frameon=False)
belief.errorbar(range(10), mean[0], 2 * deviation[0], fmt="o")
belief.set(title=f"An unseen {truth[0]}", xlabel="Action", ylabel="Expected reward ± 2 std", xticks=range(10))
if not SMOKE_TEST:
    Path("results").mkdir(exist_ok=True)
    figure.savefig("results/bandit.png", dpi=90)
