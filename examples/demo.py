"""Train DE-GP on scikit-learn's diabetes and digits data, print held-out scores and save a figure."""

import argparse
from pathlib import Path

import gpytorch
import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_diabetes, load_digits
from sklearn.model_selection import train_test_split

import gpytorch_degp as degp
from gpytorch_degp import metrics, plotting


def split(x, y):
    """x_train, x_test, y_train, y_test, with a quarter of the rows held out."""
    x_train, x_test, y_train, y_test = map(torch.tensor, train_test_split(x, y, test_size=0.25, random_state=0))
    return x_train.float(), x_test.float(), y_train, y_test


def train(x, y, num_outputs, likelihood, kernel, epochs):
    model = degp.DeepEnsembleGP(
        degp.MLPEnsemble(x.shape[1], (64, 64), num_outputs, num_members=10),
        kernel,
        measurement_sampler=degp.UniformSampler(x.amin(0), x.amax(0), num_points=32),
    )
    degp.fit(model, likelihood, (x, y), epochs=epochs)
    return model, likelihood


def diabetes(axes, epochs):
    x, x_test, y, y_test = split(*load_diabetes(return_X_y=True))
    x, x_test = ((rows - x.mean(0)) / x.std(0) for rows in (x, x_test))
    center, scale = y.mean(), y.std()
    y, y_test = (((values - center) / scale).float() for values in (y, y_test))
    trained = train(x, y, 1, gpytorch.likelihoods.GaussianLikelihood(), degp.NNGPKernel(2), epochs)
    prediction = degp.predict(*trained, x_test)

    lower, upper = prediction.interval(0.9)
    reach = scale * (upper - lower) / 2
    axes[0].errorbar(center + scale * prediction.mean, center + scale * y_test, xerr=reach, fmt=".", elinewidth=0.3)
    axes[0].axline((center, center), slope=1, color="grey", linestyle=":")
    axes[0].set(title="Diabetes: 90% intervals", xlabel="predicted", ylabel="observed")
    plotting.plot_reliability(prediction, y_test, ax=axes[1]).set_title("Diabetes: calibration")
    return (
        f"Diabetes, {len(y_test)} held-out rows: RMSE {scale * metrics.rmse(prediction, y_test):.1f} "
        f"(the mean alone: {scale * y_test.square().mean().sqrt():.1f}), "
        f"NLL {metrics.nll(prediction, y_test) + scale.log():.2f}, "
        f"90% intervals cover {metrics.coverage(prediction, y_test, 0.9):.1%}"
    )


def digits(axes, epochs):
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = split(images / 16, labels)
    # Logits need a wider prior than standardised targets do.
    kernel = degp.NNGPKernel(2, weight_variance=4.0)
    trained = train(x, y, 10, degp.TemperedSoftmaxLikelihood(10, num_samples=32), kernel, epochs)
    prediction = degp.predict(*trained, x_test)
    scrambled = degp.predict(*trained, x_test[:, torch.randperm(x.shape[1])])

    plotting.plot_reliability(prediction, y_test, num_bins=5, ax=axes[0]).set_title("Digits: calibration")
    groups = {"held-out digits": prediction.mutual_information, "scrambled pixels": scrambled.mutual_information}
    plotting.plot_uncertainty_histogram(groups, ax=axes[1]).set(title="Digits", xlabel="mutual information")
    return (
        f"Digits, {len(y_test)} held-out rows: error {1 - metrics.accuracy(prediction, y_test):.1%}, "
        f"NLL {metrics.nll(prediction, y_test):.3f}, ECE {metrics.expected_calibration_error(prediction, y_test):.3f}, "
        f"AUROC against scrambled pixels {metrics.auroc(*groups.values()):.3f}"
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", type=Path, default=Path("results/demo.png"), help="where to save it")
    parser.add_argument("--epochs", type=int, help="by default, chosen from the data")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)  # The networks are too small to gain from more.
    torch.manual_seed(0)
    figure, axes = plt.subplots(2, 2, figsize=(9, 7), layout="constrained")
    print("", diabetes(axes[0], args.epochs), digits(axes[1], args.epochs), sep="\n")
    args.figure.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.figure)
    plt.close(figure)
    print(f"Saved {args.figure}")


if __name__ == "__main__":
    main()
