# %% [markdown]
# # Error bars for a pretrained backbone
#
# DE-GP asks only that its members be different functions, so they can be M small heads on one network. This notebook
# puts ten heads on an ImageNet ResNet-18 and trains them on eight of CIFAR-10's classes, first with the backbone
# frozen and then fine-tuning it. Ships and trucks are kept back, to see whether the model knows that they are new.
#
# Run it from the repository's root: `python -m examples.06_pretrained_backbone`. It downloads the weights
# (`timm/resnet18.a1_in1k`) and CIFAR-10. If `DEGP_DATA_DIR` is set, it reads `cifar10_subset.npz` from there instead.

# %%
import copy
import os
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torchvision
from torch import nn

import gpytorch_degp as degp
from examples.benchmarks.images import data as image_data
from examples.benchmarks.images import networks
from examples.benchmarks.images import task as image_task
from gpytorch_degp import metrics

SMOKE_TEST = "DEGP_SMOKE_TEST" in os.environ
CLASSES, MEMBERS, FEATURES = 8, 10, 512
TRAIN, VALIDATION, TEST, EPOCHS = (8, 8, 8, 1) if SMOKE_TEST else (1500, 300, 500, 20)
torch.set_num_threads(1)
torch.manual_seed(0)


def images(train):
    if SMOKE_TEST:
        return torch.randn(40, 3, 32, 32), torch.arange(40) % 10
    folder = os.environ.get("DEGP_DATA_DIR")
    x, y = image_data.load(*(("cifar10-subset", [folder]) if folder else ("cifar10", [])), train=train)
    rows = torch.randperm(len(y))[:3000]
    normalise = torchvision.transforms.Normalize(image_task.IMAGENET_MEAN, image_task.IMAGENET_STD)
    return normalise(x[rows] / 255), y[rows]


x, y = images(train=True)
x, y = x[y < CLASSES], y[y < CLASSES]
train, validation = (x[:TRAIN], y[:TRAIN]), (x[-VALIDATION:], y[-VALIDATION:])
x, y = images(train=False)
test, new = (x[y < CLASSES][:TEST], y[y < CLASSES][:TEST]), x[y >= CLASSES][:TEST]

# %% [markdown]
# The backbone is torchvision's ResNet-18 without its last layer. It enlarges the images to 96 pixels first.

# %%
if SMOKE_TEST:
    backbone = nn.Sequential(*list(torchvision.models.resnet18().children())[:-1], nn.Flatten())
else:
    backbone = networks.pretrained_trunk(resolution=96)
backbone.eval()

# %% [markdown]
# ## Frozen
#
# A frozen backbone has to see each image only once. The heads are then an `MLPEnsemble` on its features, and the prior
# is an NN-GP on the same features. `LogitKernel` spreads it over the classes in a way that suits a softmax. The plain
# ensemble has the same heads and the same calibration.


# %%
@torch.no_grad()
def embed(x):
    return torch.cat([backbone(batch.to(memory_format=torch.channels_last)) for batch in x.split(50)])


def train_and_score(name, model, train, validation, test, new, **options):
    likelihood = degp.TemperedSoftmaxLikelihood(CLASSES)
    degp.fit(model, likelihood, train, kl_weight=1.0, seed=0, progress=not SMOKE_TEST, **options)
    degp.calibrate(model, likelihood, *validation, batch_size=50)
    known, unknown = (degp.predict(model, likelihood, x, batch_size=50) for x in (test[0], new))
    print(
        f"{name}: accuracy {metrics.accuracy(known, test[1]):.1%}, NLL {metrics.nll(known, test[1]):.3f}, "
        f"AUROC {metrics.auroc(known.mutual_information, unknown.mutual_information):.3f}"
    )
    return name, known.mutual_information, unknown.mutual_information


features = [*((embed(x), y) for x, y in (train, validation, test)), embed(new)]
heads = degp.MLPEnsemble(FEATURES, (128,), CLASSES, num_members=MEMBERS)
plain = degp.baselines.DeepEnsemble(copy.deepcopy(heads))
frozen = degp.DeepEnsembleGP(heads, degp.LogitKernel(degp.NNGPKernel(depth=1), CLASSES), diagonal_factor=0.002)
results = [
    train_and_score("Plain ensemble, frozen", plain, *features, epochs=EPOCHS),
    train_and_score("DE-GP, frozen", frozen, *features, epochs=EPOCHS),
]

# %% [markdown]
# ## Fine-tuned
#
# `MultiHeadEnsemble` runs the trunk once for all heads, so a step costs about what one network's does. `FeatureKernel`
# keeps its own frozen copy of the backbone, so the prior stays put while the trunk moves. For a prior on the pixels,
# which saves that second pass, use `degp.NNGPKernel(depth=2)` in place of the `FeatureKernel`.


# %%
def head():
    return nn.Sequential(nn.Linear(FEATURES, 128), nn.ReLU(), nn.Linear(128, CLASSES))


prior = degp.LogitKernel(degp.FeatureKernel(degp.NNGPKernel(depth=1), backbone, input_shape=(3, 32, 32)), CLASSES)
tuned = degp.DeepEnsembleGP(degp.MultiHeadEnsemble(backbone, head, MEMBERS), prior, diagonal_factor=0.002)
options = {"epochs": 1 if SMOKE_TEST else 2, "batch_size": 32, "lr": 1e-3}
results.append(train_and_score("DE-GP, fine-tuned", tuned, train, validation, test, new, **options))

# %% [markdown]
# The mutual information is the part of the uncertainty that more data would remove. It should be higher on the new
# classes. They are a hard test: to a model that knows cars and aeroplanes, a truck or a ship looks much like one.

# %%
figure, axes = plt.subplots(1, 3, figsize=(11, 3), layout="constrained")
for ax, (name, known, unknown) in zip(axes, results, strict=True):
    ax.hist([known, unknown], bins=20, density=True, label=["known classes", "ships and trucks"])
    ax.set(title=name, xlabel="mutual information")
axes[0].legend()
if not SMOKE_TEST:
    Path("results").mkdir(exist_ok=True)
    figure.savefig("results/pretrained_backbone.png", dpi=90)
