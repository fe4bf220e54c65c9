import torch

from gpytorch_degp.baselines import MeanFieldVI


def test_a_linear_model_reaches_the_mean_field_optimum(linear):
    """It has the posterior's mean, and the inverse of the precision's diagonal as its variances."""
    model = MeanFieldVI(linear.network(), prior=linear.prior, num_samples=1500, num_training_samples=4)
    prediction = linear.fit(model, epochs=400, lr=0.1)
    linear.check(prediction, torch.diag(1 / linear.precision.diagonal()), mean_error=0.02, variance_error=0.15)
