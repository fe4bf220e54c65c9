"""Counts: a shop's visitors in each hour, by the time of day and the temperature.

    python -m examples.worked.counts

The counts are simulated, and vary more than Poisson counts would. The same model is fitted under three likelihoods.
"""

import math

import gpytorch
import torch
from torch import Tensor

import gpytorch_degp as degp
from gpytorch_degp import metrics

DISPERSION = 0.25
LIKELIHOODS = {
    "negative binomial": degp.CountLikelihood,
    "Poisson": lambda: degp.CountLikelihood(overdispersed=False),
    "normal": gpytorch.likelihoods.GaussianLikelihood,
}


def visitors(count: int) -> tuple[Tensor, torch.distributions.NegativeBinomial]:
    """Inputs, and the true distribution of each row's count."""
    hour, temperature = 2 * math.pi * torch.rand(count), torch.randn(count)
    mean = (1.5 - 1.5 * hour.cos() + 0.5 * temperature.tanh()).exp()
    truth = torch.distributions.NegativeBinomial(1 / DISPERSION, logits=(mean * DISPERSION).log())
    return torch.stack([hour.sin(), hour.cos(), temperature], -1), truth


def run(num_rows: int = 1000, epochs: int = 40) -> dict[str, dict[str, float]]:
    (x, source), (new_x, truth) = visitors(num_rows), visitors(num_rows)
    y, new_y = source.sample(), truth.sample()
    scores = {"the true distribution": {"NLL": -truth.log_prob(new_y).mean().item()}}
    for name, create in LIKELIHOODS.items():
        members = degp.MLPEnsemble(3, (32,), 1, num_members=8)
        model, likelihood = degp.DeepEnsembleGP(members, degp.NNGPKernel(depth=1, bias_variance=1.0)), create()
        options = {"epochs": epochs, "batch_size": 32, "lr": 0.03, "kl_weight": 0.05, "validation": 0.2}
        degp.fit(model, likelihood, (x, y), progress=False, **options)
        prediction = degp.predict(model, likelihood, new_x)
        scores[name] = {
            "NLL": metrics.nll(prediction, new_y),
            "CRPS": metrics.crps(prediction, new_y),
            "90% coverage": metrics.coverage(prediction, new_y, 0.9),
            "intervals that reach below 0": (prediction.interval(0.9)[0] < 0).float().mean().item(),
        }
    return scores


def main() -> None:
    torch.manual_seed(0)
    for name, scores in run().items():
        print(f"{name}: " + ", ".join(f"{score} {value:.3g}" for score, value in scores.items()))


if __name__ == "__main__":
    main()
