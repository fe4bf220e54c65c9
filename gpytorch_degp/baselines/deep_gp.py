"""A deep Gaussian process whose layers are expanded in random features."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn

from .._internal.checks import check_count
from ..data import rows as _rows
from ..data.rows import Inputs
from ..distributions import Marginals
from ..gp.solver import WeightSolver
from ..likelihoods import as_observation_model
from ..mlls import Regularizer
from ..models import Batch, Method, Objective, TrainingSet
from .observations import log_likelihood, observed_weights

_MAX_COVARIANCE_SIZE = 10**8
_CHUNK_ELEMENTS = 2**21


class _Layer(nn.Module):
    """GPs φ(x)·W with a N(0, I) prior on W, and a normal q(W) that is independent between outputs."""

    frequencies: Tensor
    offsets: Tensor

    def __init__(self, in_features: int, out_features: int, num_features: int, kernel: str, *, full: bool) -> None:
        super().__init__()
        self.kernel = kernel
        # Each RBF frequency gives a sine and a cosine.
        self.register_buffer("frequencies", torch.randn(in_features, num_features // (2 if kernel == "rbf" else 1)))
        self.log_lengthscale = nn.Parameter(torch.full((in_features,), math.log(in_features) / 2))
        self.log_outputscale = nn.Parameter(torch.zeros(()))
        if kernel == "arccos":
            self.register_buffer("offsets", torch.randn(num_features))
        self.mean = nn.Parameter(
            torch.zeros(num_features, out_features) if full else torch.randn(num_features, out_features)
        )
        self.log_stddev = nn.Parameter(torch.full((num_features, out_features), math.log(0.1)))
        # q's root is diag(stddev)·(I + the strictly lower part), which keeps Adam's steps relative to the scale.
        self.lower = nn.Parameter(torch.zeros(out_features, num_features, num_features)) if full else None

    def features(self, x: Tensor) -> Tensor:
        projections = (x / self.log_lengthscale.exp()) @ self.frequencies
        if self.kernel == "rbf":
            features = torch.cat([projections.cos(), projections.sin()], -1)
        else:
            features = (projections + self.offsets).relu()
        return features * (self.log_outputscale / 2).exp() * math.sqrt(2 / len(self.mean))

    def root(self) -> Tensor:
        """C×F×F."""
        assert self.lower is not None
        identity = torch.eye(len(self.mean), dtype=self.mean.dtype, device=self.mean.device)
        return self.log_stddev.T.exp().unsqueeze(-1) * (identity + self.lower.tril(-1) / math.sqrt(len(self.mean)))

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance of each output, …×n×C."""
        features = self.features(x)
        if self.lower is None:
            return features @ self.mean, features.square() @ (2 * self.log_stddev).exp()
        return features @ self.mean, torch.einsum("...f,cfg->...cg", features, self.root()).square().sum(-1)

    def kl_divergence(self) -> Tensor:
        trace = (2 * self.log_stddev).exp().sum() if self.lower is None else self.root().square().sum()
        return (trace + self.mean.square().sum() - self.mean.numel()) / 2 - self.log_stddev.sum()


class RandomFeatureDeepGP(Method):
    """A stack of GPs, each a linear model in fixed random features (Cutajar et al., 2017).

    It maximises the ELBO over the weights' posterior and each layer's lengthscales and output scale. The
    posterior is factorised in the hidden layers, and has a full covariance for each output of the last. With
    a `GaussianLikelihood` that one ends at its closed-form optimum, so one layer tends to the exact GP as
    features are added. Layers after the first also read the inputs.

    Args:
        in_features: d. Inputs are flattened, and the tensors of a dict or tuple are joined.
        hidden_features: The number of GPs in each hidden layer. Empty gives a single layer.
        out_features: C.
        kernel: ``"rbf"``, or ``"arccos"``: the first-order arc-cosine kernel, with a bias.
        num_features: Random features in each layer, an even number.
        num_samples: Draws of the hidden layers to predict with.
        num_training_samples: Draws in each step.
        learn_kernel: Whether to train the scales. They start at 1, and the lengthscales at √(a layer's inputs).
    """

    takes_sample_weight = True
    _adopted_settings = (*Method._adopted_settings, "num_samples")

    def __init__(
        self,
        in_features: int,
        hidden_features: Sequence[int],
        out_features: int,
        *,
        kernel: Literal["rbf", "arccos"] = "rbf",
        num_features: int = 128,
        num_samples: int = 64,
        num_training_samples: int = 2,
        learn_kernel: bool = True,
    ) -> None:
        super().__init__()
        if kernel not in ("rbf", "arccos"):
            raise ValueError(f"Expected kernel to be 'rbf' or 'arccos', got {kernel!r}.")
        if not isinstance(hidden_features, Sequence):
            raise TypeError(f"Expected hidden_features to be widths such as (4,), got {hidden_features!r}.")
        if check_count("num_features", num_features) % 2:
            raise ValueError(f"Expected num_features to be even, got {num_features}.")
        if check_count("out_features", out_features) * num_features**2 > _MAX_COVARIANCE_SIZE:
            raise ValueError(
                f"The last layer's covariance, {out_features} × {num_features:,}², is above "
                f"{_MAX_COVARIANCE_SIZE:,} numbers. Lower num_features."
            )
        self.in_features = check_count("in_features", in_features)
        self.num_samples = check_count("num_samples", num_samples)
        self.num_training_samples = check_count("num_training_samples", num_training_samples)
        widths = [0, *(check_count("a hidden width", width) for width in hidden_features)]
        hidden = [_Layer(in_features + a, b, num_features, kernel, full=False) for a, b in pairwise(widths)]
        self.hidden = nn.ModuleList(hidden)
        self.last = _Layer(in_features + widths[-1], out_features, num_features, kernel, full=True)
        for layer in self._layers():
            layer.log_lengthscale.requires_grad_(learn_kernel)
            layer.log_outputscale.requires_grad_(learn_kernel)

    def objective(
        self, likelihood: Likelihood, data: TrainingSet, kl_weight: float, regularizers: Sequence[Regularizer]
    ) -> Objective:
        if kl_weight == 0 or regularizers:
            raise ValueError("RandomFeatureDeepGP needs a kl_weight above 0, and takes no regularizers.")
        self._kl_weight, observations = kl_weight, as_observation_model(likelihood)

        def terms(batch: Batch) -> dict[str, Tensor]:
            # Each row draws its own layer outputs rather than sharing weights, which lowers the variance.
            x = hidden = self._cast(batch.x)
            shape = (self.num_training_samples, len(x), -1)
            for layer in self._layers():
                mean, variance = (moment.expand(shape) for moment in layer.moments(hidden))
                values = mean + (variance + 1e-12).sqrt() * torch.randn_like(mean)
                hidden = torch.cat([values, x.expand(shape)], -1)
            kl = torch.stack([layer.kl_divergence() for layer in self._layers()]).sum()
            fit = log_likelihood(observations, batch, values).mean()
            return {"log likelihood": fit, "KL": -kl_weight * kl / data.num_rows}

        return terms

    @torch.no_grad()
    def finalize(self, likelihood: Likelihood, data: TrainingSet) -> None:
        """Given the hidden layers, the last one's best q is a Bayesian linear regression on the features' moments."""
        if (noise := as_observation_model(likelihood).free_noise()) is None:
            return
        last, size = self.last, len(self.last.mean)
        assert last.lower is not None
        gram, projection = (last.mean.new_zeros(size, columns, dtype=torch.float64) for columns in (size, 1))
        for batch in data:
            features = last.features(self._hidden_samples(batch.x)).double()
            y, weight = observed_weights(batch, features)
            weighted = features * weight.unsqueeze(-1) / (self._kl_weight * noise.noise.item() * len(features))
            gram += weighted.flatten(0, 1).T @ features.flatten(0, 1)
            projection += weighted.sum(0).T @ y.unsqueeze(-1)
        posterior = WeightSolver(gram, projection)
        root = posterior.covariance_cholesky
        last.mean.copy_(posterior.mean)
        last.log_stddev.copy_(root.diagonal().log().unsqueeze(-1))
        last.lower.copy_((root / root.diagonal().unsqueeze(-1)).tril(-1) * math.sqrt(size))

    def marginals(self, x: Inputs) -> Marginals:
        step = max(1, _CHUNK_ELEMENTS // (self.last.mean.numel() * (self.num_samples if self.hidden else 1)))
        parts = (self.last.moments(self._hidden_samples(rows)) for rows in _rows.chunks(x, step))
        return Marginals.concatenate([Marginals(mean, diag=variance.mean(0)) for mean, variance in parts])

    def _hidden_samples(self, inputs: Inputs) -> Tensor:
        """What the last layer reads, S×n×d′, under fixed draws of the hidden weights that all rows share."""
        generator = torch.Generator().manual_seed(0)
        x = hidden = self._cast(inputs).unsqueeze(0)
        for layer in self._layers()[:-1]:
            draws = torch.randn(self.num_samples, *layer.mean.shape, generator=generator, device="cpu").to(layer.mean)
            values = layer.features(hidden) @ (layer.mean + layer.log_stddev.exp() * draws)
            hidden = torch.cat([values, x.expand(self.num_samples, -1, -1)], -1)
        return hidden

    def _layers(self) -> list[_Layer]:
        return [module for module in self.modules() if isinstance(module, _Layer)]

    def _cast(self, inputs: Inputs) -> Tensor:
        # Keywords in their alphabetical order, so that the order of a dict does not matter.
        parts = sorted(_rows.items(inputs), key=lambda pair: (isinstance(pair[0], str), pair[0]))
        x = torch.cat([part.reshape(len(part), -1).to(self.last.mean.dtype) for _, part in parts], 1)
        if x.shape[1] != self.in_features:
            raise ValueError(
                f"Expected inputs with {self.in_features} features, got rows of shape {_rows.row_shapes(inputs)}."
            )
        return x
