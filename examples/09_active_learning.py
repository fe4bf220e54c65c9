# %% [markdown]
# # Active learning by mutual information
#
# When labels are expensive, ask for those that say most about f. The mutual information between a label and f
# (Eq. 17) measures that. It is high where the posterior's samples disagree, and low where they agree, even if they
# agree that the image is ambiguous.
#
# Run it from the repository's root: `python -m examples.09_active_learning`.

# %%
import os
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits

import gpytorch_degp as degp

SMOKE_TEST = "DEGP_SMOKE_TEST" in os.environ
SEEDS, QUERIES, EPOCHS = (1, 2, 3) if SMOKE_TEST else (3, 12, 40)
FIRST_LABELS, QUERY_SIZE = 20, 10
torch.set_num_threads(1)
torch.manual_seed(0)
images, digits = map(torch.as_tensor, load_digits(return_X_y=True))
images = (images - images.mean(0)).float()
images /= images.std()
test, pool = torch.randperm(len(images)).tensor_split([600])

# %% [markdown]
# The unlabelled pool is useful before it is labelled: as the source of measurement points, it holds the posterior to
# the prior at the very images that are about to be scored. Each `fit` goes on from the last one's weights.


# %%
def by_information(model, likelihood, x):
    return degp.predict(model, likelihood, x).mutual_information


def at_random(model, likelihood, x):
    return torch.rand(len(x))


def learning_curve(score, seed):
    torch.manual_seed(seed)
    model = degp.DeepEnsembleGP(
        degp.MLPEnsemble(64, (64,), 10, num_members=10),
        degp.NNGPKernel(depth=1),
        measurement_sampler=degp.DatasetSampler(images[pool], num_points=16),
        prior_jitter=1e-2,
    )
    likelihood = degp.TemperedSoftmaxLikelihood(10, num_samples=16)
    labelled, unlabelled = pool[torch.randperm(len(pool))].tensor_split([FIRST_LABELS])
    accuracies = []
    for _ in range(QUERIES + 1):
        data = images[labelled], digits[labelled]
        degp.fit(model, likelihood, data, epochs=EPOCHS, batch_size=256, kl_weight=0.01, progress=False)
        guesses = degp.predict(model, likelihood, images[test]).probs.argmax(-1)
        accuracies.append((guesses == digits[test]).float().mean())
        ranked = unlabelled[score(model, likelihood, images[unlabelled]).argsort(descending=True)]
        labelled, unlabelled = torch.cat([labelled, ranked[:QUERY_SIZE]]), ranked[QUERY_SIZE:]
    return torch.stack(accuracies)


curves = {
    name: torch.stack([learning_curve(score, seed) for seed in range(SEEDS)])
    for name, score in (("Mutual information", by_information), ("Random", at_random))
}

# %%
labels = FIRST_LABELS + QUERY_SIZE * torch.arange(QUERIES + 1)
figure, ax = plt.subplots(figsize=(6, 3.8), layout="constrained")
for name, runs in curves.items():
    print(f"{name}, with {labels[-1]} labels: " + ", ".join(f"{accuracy:.1%}" for accuracy in runs[:, -1]))
    ax.plot(labels, runs.mean(0), label=name)
    ax.fill_between(labels, runs.amin(0), runs.amax(0), alpha=0.2)
ax.set(xlabel="Labels", ylabel="Test accuracy: mean and range of the seeds")
ax.legend(frameon=False)
if not SMOKE_TEST:
    Path("results").mkdir(exist_ok=True)
    figure.savefig("results/active_learning.png", dpi=90)
