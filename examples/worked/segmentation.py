"""A small segmentation network, and a map of where it does not know.

    python -m examples.worked.segmentation

The pictures hold a red and a green disc on grey. At test time a blue disc appears too, which no training picture has.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn

import gpytorch_degp as degp
from gpytorch_degp import metrics

NUM_CLASSES, UNLABELLED = 3, 255
COLOURS = torch.tensor([[0.0, 0, 0], [1, -0.5, -0.5], [-0.5, 1, -0.5], [-0.5, -0.5, 1]])


def pictures(count: int, size: int, *, blue: bool = False) -> tuple[Tensor, Tensor]:
    """Images n×3×H×W, and labels n×H×W. Blue pixels have no label."""
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, size)] * 2).view(size, size, 2)
    labels = torch.zeros(count, size, size, dtype=torch.long)
    for label in range(1, NUM_CLASSES + blue):
        centres = 0.15 + 0.7 * torch.rand(count, 1, 1, 2)
        labels[(grid - centres).norm(dim=-1) < 0.2] = label
    images = COLOURS[labels].movedim(-1, 1) + 0.3 * torch.randn(count, 3, size, size)
    return images, labels.where(labels < NUM_CLASSES, UNLABELLED)


def network(num_classes: int = NUM_CLASSES, width: int = 12) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, width, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(width, width, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(width, num_classes, 1),
    )


def run(size: int = 32, epochs: int = 60, figure: Path | None = None) -> dict[str, float]:
    # Extra pictures of any colours let the prior say what the members should do away from the data.
    def any_colours(batch: Tensor) -> Tensor:
        patches = nn.functional.interpolate(torch.randn(4, 3, 4, 4), size=batch.shape[-2:])
        return patches + 0.3 * torch.randn_like(patches)

    model = degp.DeepEnsembleGP(
        degp.Ensemble(network, num_members=5),
        degp.LogitKernel(degp.NNGPKernel(depth=2), NUM_CLASSES),
        measurement_sampler=any_colours,
    )
    likelihood = degp.TemperedSoftmaxLikelihood(NUM_CLASSES, class_dim=1, num_samples=16, ignore_index=UNLABELLED)
    options = {"epochs": epochs, "batch_size": 8, "lr": 0.01, "kl_weight": 0.01, "seed": 0, "progress": False}
    degp.fit(model, likelihood, pictures(48, size), **options)
    degp.calibrate(model, likelihood, *pictures(16, size), spread=False)

    images, labels = pictures(16, size, blue=True)
    prediction = degp.predict(model, likelihood, images)
    information, new = prediction.mutual_information, labels == UNLABELLED
    if figure is not None:
        draw(images, prediction, figure)
    return {
        "accuracy on labelled pixels": metrics.accuracy(prediction, labels),
        "mutual information, familiar": information[~new].mean().item(),
        "mutual information, blue": information[new].mean().item(),
        "AUROC": metrics.auroc(information[~new], information[new]),
    }


def draw(images: Tensor, prediction: degp.ClassificationPrediction, path: Path) -> None:
    figure, axes = plt.subplots(3, 5, figsize=(8, 5), layout="constrained", subplot_kw={"xticks": [], "yticks": []})
    colours = (images.movedim(1, -1) / 2 + 0.5).clamp(0, 1).numpy()
    classes, information = (
        (COLOURS[prediction.probs.argmax(1)] / 2 + 0.5).numpy(),
        prediction.mutual_information.numpy(),
    )
    for row, (top, middle, bottom) in enumerate(axes.T):
        top.imshow(colours[row])
        middle.imshow(classes[row])
        shown = bottom.imshow(information[row], vmin=0, vmax=information.max())
    for ax, name in zip(axes[:, 0], ("picture", "predicted class", "mutual information"), strict=True):
        ax.set_ylabel(name)
    figure.colorbar(shown, ax=axes[2], label="nats")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=80)
    plt.close(figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--figure", type=Path, default=Path("results/segmentation.png"))
    torch.manual_seed(0)
    for score, value in run(figure=parser.parse_args().figure).items():
        print(f"{score}: {value:.3g}")


if __name__ == "__main__":
    main()
