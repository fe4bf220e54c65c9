"""Every method built and trained from one description, so that they differ only in the method."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import gpytorch
import torch
from gpytorch.likelihoods import GaussianLikelihood, Likelihood
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

import gpytorch_degp as degp
from gpytorch_degp import baselines

EXACT = "Exact NN-GP"
VARIANCE_HEADS = ", variance heads"


@dataclass(frozen=True, kw_only=True)
class Setup:
    """A ReLU network, its prior and its training.

    Attributes:
        max_steps: Cuts ``epochs`` short. The learning rate's whole decay still takes place.
        paper_schedule: Whether the rate falls by 0.99 two hundred times, with no clipping, or as in `fit`.
        learn_prior: Whether the methods that have a marginal likelihood maximise it over their prior.
        limit: DE-GP's extra points lie in [−limit, limit]. By default they lie in the data's bounding box.
        chain: HMC's warm-up steps, samples and tree depth.
    """

    hidden: tuple[int, ...]
    members: int
    epochs: int
    lr: float
    batch_size: int = 256
    max_steps: int | None = None
    paper_schedule: bool = False
    kl_weight: float = 1.0
    bias_variance: float = 0.01
    learn_prior: bool = True
    limit: float | None = None
    dropout: float = 0.2
    chain: tuple[int, int, int] = (200, 300, 8)

    @property
    def prior(self) -> baselines.WeightPrior:
        return baselines.WeightPrior(bias_variance=self.bias_variance)

    def kernel(self, learn: bool = False) -> degp.NNGPKernel:
        """The wide limit of `prior`."""
        return degp.NNGPKernel(len(self.hidden), bias_variance=self.bias_variance, learn_variances=learn)

    def ensemble(self, x: Tensor, outputs: int = 1) -> degp.MLPEnsemble:
        return degp.MLPEnsemble(x.shape[1], self.hidden, outputs, num_members=self.members)

    def network(self, x: Tensor, dropout: bool = False) -> nn.Sequential:
        layers: list[nn.Module] = []
        for sizes in pairwise((x.shape[1], *self.hidden)):
            layers += [nn.Linear(*sizes), nn.ReLU(), *([nn.Dropout(self.dropout)] if dropout else [])]
        return nn.Sequential(*layers, nn.Linear(self.hidden[-1], 1))


class ExactModel(gpytorch.models.ExactGP):
    def __init__(self, x: Tensor, y: Tensor, likelihood: Likelihood, kernel: gpytorch.kernels.Kernel) -> None:
        super().__init__(x, y, likelihood)
        self.covar_module = kernel

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.covar_module(x))


def _de_gp(s: Setup, x: Tensor, heads: bool = False) -> nn.Module:
    box = (x.amin(0), x.amax(0)) if s.limit is None else (-s.limit, s.limit)
    sampler = degp.UniformSampler(*box, num_points=32)
    return degp.DeepEnsembleGP(s.ensemble(x, 1 + heads), s.kernel(), measurement_sampler=sampler, noise_outputs=heads)


def _hmc(s: Setup, x: Tensor) -> nn.Module:
    warmup, samples, depth = s.chain
    return baselines.HMC(s.network(x), prior=s.prior, warmup_steps=warmup, num_samples=samples, max_tree_depth=depth)


_BUILDERS: dict[str, Callable[[Setup, Tensor], nn.Module]] = {
    "DE-GP": _de_gp,
    "DE-GP" + VARIANCE_HEADS: lambda s, x: _de_gp(s, x, heads=True),
    "MAP": lambda s, x: baselines.MAP(s.network(x), prior=s.prior),
    "Deep ensemble": lambda s, x: baselines.DeepEnsemble(s.ensemble(x)),
    "Deep ensemble" + VARIANCE_HEADS: lambda s, x: baselines.DeepEnsemble(s.ensemble(x, 2), noise_outputs=True),
    "Regularised ensemble": lambda s, x: baselines.DeepEnsemble(s.ensemble(x), prior=s.prior),
    "Anchored ensemble": lambda s, x: baselines.AnchoredEnsemble(s.ensemble(x), prior=s.prior),
    "Bootstrap ensemble": lambda s, x: baselines.BootstrapEnsemble(s.ensemble(x), prior=s.prior),
    "NTKGP ensemble": lambda s, x: baselines.NTKGPEnsemble(s.ensemble(x), prior=s.prior),
    "MC dropout": lambda s, x: baselines.MCDropout(s.network(x, dropout=True)),
    "Mean-field VI": lambda s, x: baselines.MeanFieldVI(s.network(x), prior=s.prior),
    "Laplace": lambda s, x: baselines.Laplace(s.network(x), prior=s.prior, tune_prior=s.learn_prior),
    "HMC": _hmc,
    "Deep GP, RBF": lambda s, x: baselines.RandomFeatureDeepGP(x.shape[1], (3,), 1),
    "Deep GP, arc-cosine": lambda s, x: baselines.RandomFeatureDeepGP(x.shape[1], (3,), 1, kernel="arccos"),
}
METHODS = (*_BUILDERS, EXACT)


def train(
    method: str, setup: Setup, x: Tensor, y: Tensor, likelihood: Likelihood | None = None, seed: int = 0
) -> tuple[nn.Module, Likelihood]:
    """The trained model and its likelihood. By default the noise is learned, for standardised targets."""
    torch.manual_seed(seed)
    if method.endswith(VARIANCE_HEADS):
        likelihood = degp.HeteroscedasticLikelihood()
    elif likelihood is None:
        likelihood = GaussianLikelihood()
        likelihood.noise = 0.1
    epochs, options = setup.epochs, {"progress": False, "seed": seed}
    if setup.max_steps is not None:
        epochs = min(epochs, math.ceil(setup.max_steps / math.ceil(len(x) / setup.batch_size)))
    if method == EXACT:  # Three hyperparameters need few, long steps.
        model: nn.Module = ExactModel(x, y, likelihood, setup.kernel(setup.learn_prior)).double()
        options |= {"epochs": min(epochs, 25), "batch_size": len(x), "lr": 0.5, "likelihood_lr": 0.5}
    else:
        model = _BUILDERS[method](setup, x)
        options |= {"epochs": epochs, "batch_size": setup.batch_size, "lr": setup.lr, "kl_weight": setup.kl_weight}
        if setup.paper_schedule:
            options |= {"scheduler": _paper_decay, "scheduler_interval": "epoch", "max_grad_norm": math.inf}
    degp.fit(model, likelihood, (x, y), **options)
    return model, likelihood


def diagnostics(model: nn.Module) -> dict[str, float]:
    """What says whether a sampler's result can be trusted. Empty for other methods."""
    return model.diagnostics if isinstance(model, baselines.HMC) else {}


def _paper_decay(optimizer: torch.optim.Optimizer, epochs: int) -> LambdaLR:
    return LambdaLR(optimizer, lambda epoch: 0.99 ** (200 * epoch // epochs))
