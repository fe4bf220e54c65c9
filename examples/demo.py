"""Train an SVGP and the swapped model for the same time on a terrain, classify digits, and save a figure."""

import argparse
import time
from pathlib import Path

import gpytorch
import matplotlib.pyplot as plt
import torch
from gpytorch import variational
from matplotlib import cbook
from sklearn.datasets import load_digits

import gpytorch_degp as degp
from gpytorch_degp import metrics, plotting

NUM_POINTS, NUM_TRAINING_CELLS = 128, 30_000


class Model(gpytorch.models.ApproximateGP):
    def __init__(self, train_x, swapped):
        points = train_x[:NUM_POINTS].clone()
        if swapped:
            members = degp.FourierEnsemble(train_x)
            strategy = degp.EnsembleVariationalStrategy(self, members, inducing_points=points)
        else:
            distribution = variational.CholeskyVariationalDistribution(len(points))
            strategy = variational.VariationalStrategy(self, points, distribution)
        super().__init__(strategy)
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(2.5).initialize(lengthscale=0.3))

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def train(model, x, y, seconds):
    """The loop of a GPyTorch tutorial, for this much processor time. The rate falls to 0 over its last 40%."""
    likelihood = gpytorch.likelihoods.GaussianLikelihood()
    mll = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=len(y))
    optimizer, start = torch.optim.Adam(mll.parameters()), time.process_time()
    while (done := (time.process_time() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = 0.03 * min(1, (1 - done) / 0.4)
        rows = torch.randint(len(y), (256,))
        optimizer.zero_grad()
        (-mll(model(x[rows]), y[rows])).backward()
        optimizer.step()
    return model.eval(), likelihood.eval()


@torch.no_grad()
def predict(model, likelihood, x):
    parts = [likelihood(model(chunk)) for chunk in x.split(1024)]
    return torch.distributions.Normal(torch.cat([q.mean for q in parts]), torch.cat([q.stddev for q in parts]))


def terrain(axes, seconds):
    """Heights around the Jacksboro fault, which matplotlib ships. About a fifth of the cells are training rows."""
    heights = torch.tensor(cbook.get_sample_data("jacksboro_fault_dem.npz")["elevation"].astype("float32"))
    x = torch.cartesian_prod(*map(torch.arange, heights.shape)).float()
    center, scale = heights.mean(), heights.std()
    x, y = (x - x.mean(0)) / x.std(), (heights.flatten() - center) / scale
    seen, unseen = torch.randperm(len(y)).tensor_split([NUM_TRAINING_CELLS])
    colours = {"cmap": "terrain", "vmin": heights.min(), "vmax": heights.max()}
    axes[0, 0].imshow(heights, **colours)
    axes[0, 0].set(title="The terrain", xticks=[], yticks=[])
    print(f"Terrain, {len(seen):,} training cells and {len(unseen):,} held out, {seconds:g} s of training each:")
    for name, swapped, (top, bottom) in (("SVGP", False, axes[:, 1]), ("DE-GP", True, axes[:, 2])):
        q = predict(*train(Model(x[seen], swapped), x[seen], y[seen], seconds), x)
        errors = q.mean - y
        rmse, nll = scale * errors[unseen].square().mean().sqrt(), scale.log() - q.log_prob(y)[unseen].mean()
        covered = (errors.abs() < 1.96 * q.stddev)[unseen].float().mean()
        print(f"  {name:5}  RMSE {rmse:5.1f} m, NLL {nll:.2f}, 95% bands cover {covered:.1%}", flush=True)
        image = top.imshow(center + scale * q.mean.view_as(heights), **colours)
        top.set(title=f"{name}: mean", xticks=[], yticks=[])
        error_image = bottom.imshow(scale * errors.view_as(heights), cmap="RdBu_r", vmin=-150, vmax=150)
        bottom.set(title=f"{name}: error, RMSE {rmse:.1f} m", xticks=[], yticks=[])
    plt.colorbar(image, ax=axes[0, 2], label="metres", shrink=0.8)
    plt.colorbar(error_image, ax=axes[1, 2], label="metres", shrink=0.8)


def digits(ax, epochs):
    """Networks as the posterior, trained and calibrated by ``fit``."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    unseen, seen = torch.randperm(len(labels)).tensor_split([450])
    x = images.float() / 16
    model = degp.DeepEnsembleGP(
        degp.MLPEnsemble(64, (64, 64), 10, num_members=10),
        degp.NNGPKernel(2, weight_variance=4.0),  # Logits need a wider prior than standardised targets do.
        measurement_sampler=degp.UniformSampler(0.0, 1.0, num_points=32),
    )
    likelihood = degp.TemperedSoftmaxLikelihood(10, num_samples=32)
    degp.fit(model, likelihood, (x[seen], labels[seen]), epochs=epochs)
    prediction, y = degp.predict(model, likelihood, x[unseen]), labels[unseen]
    scrambled = degp.predict(model, likelihood, x[unseen][:, torch.randperm(64)])
    groups = {"held-out digits": prediction.mutual_information, "scrambled pixels": scrambled.mutual_information}
    plotting.plot_uncertainty_histogram(groups, ax=ax).set(title="Digits", xlabel="mutual information")
    print(
        f"Digits, {len(y)} held-out rows: error {1 - metrics.accuracy(prediction, y):.1%}, "
        f"NLL {metrics.nll(prediction, y):.3f}, AUROC against scrambled pixels {metrics.auroc(*groups.values()):.3f}"
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", type=Path, default=Path("results/demo.png"), help="where to save it")
    parser.add_argument("--seconds", type=float, default=15.0, help="of processor time for each model of the terrain")
    parser.add_argument("--epochs", type=int, default=30, help="on the digits")
    args = parser.parse_args(argv)
    if args.seconds <= 0:
        parser.error(f"Expected --seconds to be positive, got {args.seconds:g}.")
    torch.set_num_threads(1)  # So that processor time is the time that you wait.
    torch.manual_seed(0)
    figure, axes = plt.subplots(2, 3, figsize=(13, 7), layout="constrained")
    terrain(axes, args.seconds)
    digits(axes[1, 0], args.epochs)
    args.figure.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.figure)
    plt.close(figure)
    print(f"Saved {args.figure}")


if __name__ == "__main__":
    main()
