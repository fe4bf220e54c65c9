"""The one protocol that `fit` and `predict` use, whatever the method."""

from collections.abc import Callable, Iterator, Sequence
from functools import singledispatch
from typing import NamedTuple, Protocol

import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, Likelihood
from gpytorch.models import ApproximateGP
from torch import Tensor, nn

from ..distributions import Marginals
from ..mlls import FunctionalELBO, Regularizer
from ..variational import EnsembleVariationalStrategy


class Batch(NamedTuple):
    """Training rows. ``index`` numbers them within the data given to `fit`; a `DataLoader` has none."""

    x: Tensor
    y: Tensor
    index: Tensor | None = None  # type: ignore[assignment]


class TrainingSet(Protocol):
    """All rows of a run. Iterating gives one pass over them, on the model's device."""

    num_rows: int

    def __iter__(self) -> Iterator[Batch]: ...


Objective = Callable[[Batch], dict[str, Tensor]]
"""From a batch to named scalar terms, per row. Training maximises their sum."""


class Method(nn.Module):
    """A way to get a posterior over functions. Implement `objective` and `marginals`.

    Attributes:
        tunes_kl_weight: Whether ``kl_weight="auto"`` should search on held-out rows. If not, it means 1.
        variance_scale: Multiplies the variance of `marginals` in predictions. `calibrate` sets it.
    """

    tunes_kl_weight = False
    variance_scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("variance_scale", torch.tensor(1.0))

    def objective(
        self, likelihood: Likelihood, data: TrainingSet, kl_weight: float, regularizers: Sequence[Regularizer]
    ) -> Objective:
        """Called at the start of a run, also a resumed one. The place to refuse what the method cannot do."""
        raise NotImplementedError

    def finalize(self, likelihood: Likelihood, data: TrainingSet) -> None:
        """Called once after the last gradient step, in evaluation mode."""

    def marginals(self, x: Tensor) -> Marginals:
        """Each row's posterior over f, before `variance_scale`. Called in evaluation mode."""
        raise NotImplementedError

    def scaled_marginals(self, x: Tensor) -> Marginals:
        return self.marginals(x).scale_variance(self.variance_scale)


@singledispatch
def as_method(model: nn.Module) -> Method:
    """View a model as a `Method` that shares its parameters and buffers."""
    if not isinstance(model, Method):
        raise TypeError(
            f"Expected a DE-GP model or another Method, got {type(model).__name__}. Wrap an ensemble as "
            "DeepEnsembleGP(ensemble, kernel)."
        )
    return model


@as_method.register(ApproximateGP)
class EnsembleGPMethod(Method):
    tunes_kl_weight = True

    def __init__(self, model: ApproximateGP) -> None:
        super().__init__()
        if not isinstance(model.variational_strategy, EnsembleVariationalStrategy):
            raise TypeError(
                f"Expected a model with an EnsembleVariationalStrategy, got one with a "
                f"{type(model.variational_strategy).__name__}."
            )
        self.model = model
        self.variance_scale = model.variational_strategy.variance_scale

    def objective(
        self, likelihood: Likelihood, data: TrainingSet, kl_weight: float, regularizers: Sequence[Regularizer]
    ) -> Objective:
        elbo = FunctionalELBO(likelihood, self.model, kl_weight=kl_weight, regularizers=regularizers)
        return lambda batch: elbo.terms(self.model(batch.x), batch.y, **batch_noise(likelihood, batch))

    def marginals(self, x: Tensor) -> Marginals:
        return self.scaled_marginals(x).scale_variance(1 / self.variance_scale)

    def scaled_marginals(self, x: Tensor) -> Marginals:
        q = self.model.variational_strategy.moments(x)
        if q.mean.dim() != 2:
            raise ValueError(f"Expected one output vector for each row, got {tuple(q.mean.shape)}. Pass n×d inputs.")
        log_noise = None if q.log_noise is None else q.log_noise.unsqueeze(0)
        return Marginals(q.mean.unsqueeze(0), q.root, q.diag.expand(q.mean.shape), log_noise)


def batch_noise(likelihood: Likelihood, batch: Batch) -> dict[str, Tensor]:
    """The keyword that gives a fixed-noise likelihood the batch's own noise; empty for any other."""
    if not isinstance(likelihood, FixedNoiseGaussianLikelihood):
        return {}
    if batch.index is None:
        raise ValueError("Fixed noise needs each row's position. Pass (x, y) or a Dataset, not a DataLoader.")
    return {"noise": likelihood.noise_covar.noise[batch.index]}
