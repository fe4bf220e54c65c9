"""A stock GPyTorch `ExactGP`, seen as a `Method`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from gpytorch import settings
from gpytorch.likelihoods import Likelihood
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.models import ExactGP
from torch import Tensor

from .._internal.checks import match_targets
from .._internal.modes import SETTINGS
from ..data.rows import Batch
from ..distributions import Marginals
from ..likelihoods import as_observation_model
from ..mlls import Regularizer
from .method import Method, Objective, TrainingSet, as_method

MAX_EXACT_SIZE = 10_000
"""The most training targets. Their covariance then takes 0.8 GB in float64, and its gradient several times that."""


@as_method.register(ExactGP)
class _ExactGPMethod(Method):
    """Every step maximises the exact marginal likelihood of all the model's rows, whatever the batch.

    A classifier is a batch of C GPs, which regress on the targets of a `DirichletClassificationLikelihood`.
    `fit` and `predict` then take the labels, and a `TemperedSoftmaxLikelihood` from logits to probabilities.
    """

    def __init__(self, model: ExactGP) -> None:
        super().__init__()
        if model.train_inputs is None or model.train_targets is None:
            raise ValueError("Expected an ExactGP with training data. Build it with x and y, or call set_train_data.")
        if len(model.train_inputs) != 1 or model.train_inputs[0].dim() != 2:
            shapes = [tuple(inputs.shape) for inputs in model.train_inputs]
            raise ValueError(f"Expected an ExactGP with one n×d input, got {shapes}. Flatten each row.")
        self._classifies = as_observation_model(model.likelihood).surrogate_targets() is not None
        num_gps, size = model.likelihood.num_classes if self._classifies else 1, model.train_targets.numel()
        if (entries := size**2 / num_gps) > MAX_EXACT_SIZE**2:
            raise ValueError(
                f"An exact GP on {size:,} targets needs {8 * entries / 1e9:,.1f} GB for their covariance; the limit "
                f"is that of {MAX_EXACT_SIZE:,} targets. Use a subset, or DeepEnsembleGP with the same kernel."
            )
        if self._classifies:
            prior = model.forward(model.train_inputs[0][:1])
            if (prior.loc.shape[:-1], prior.lazy_covariance_matrix.batch_shape) != ((num_gps,),) * 2:
                raise ValueError(
                    f"Expected a prior for each of {num_gps} classes. Build both the mean and the kernel with "
                    f"batch_shape=torch.Size([{num_gps}])."
                )
        self.model = model

    def __getattr__(self, name: str) -> Any:
        # The model's state_dict has no place for a scale, and a new noise would change the posterior itself.
        if name == "variance_scale" and "model" in self._modules:
            raise ValueError(
                "An ExactGP cannot be calibrated: its marginal likelihood sets the noise. Pass calibrate=False."
            )
        return super().__getattr__(name)

    def objective(
        self, likelihood: Likelihood, data: TrainingSet, kl_weight: float, regularizers: Sequence[Regularizer]
    ) -> Objective:
        if kl_weight != 1 or regularizers:
            raise ValueError("An ExactGP has no kl_weight and takes no regularizers. Leave them out.")
        (x,) = self.model.train_inputs
        y = (self._class_targets if self._classifies else self._real_targets)(likelihood, data, x)
        mll = ExactMarginalLogLikelihood(self.model.likelihood, self.model)

        def terms(_: Batch | None) -> dict[str, Tensor]:
            with _exactly():  # GPyTorch gives each GP's mean over its targets. The objective is per row.
                return {"log marginal likelihood": mll(self.model(x), y).mean() * (y.numel() / len(x))}

        if any(parameter.requires_grad for parameter in self.model.parameters()):
            return terms
        constant = {name: value.requires_grad_() for name, value in terms(None).items()}  # Nothing to learn.
        return lambda _: constant

    def _real_targets(self, likelihood: Likelihood, data: TrainingSet, x: Tensor) -> Tensor:
        if likelihood is not self.model.likelihood:
            raise ValueError(
                "Expected the ExactGP's own likelihood, got another. Pass model.likelihood. For classes, build the "
                "model with a DirichletClassificationLikelihood."
            )
        y = self.model.train_targets
        self._check_rows(data, x, y)
        with torch.no_grad():
            num_outputs = self.model.forward(x[:1]).mean.numel()
        as_observation_model(likelihood).check_outputs(num_outputs)
        if y.shape != (shape := (len(x),) if num_outputs == 1 else (len(x), num_outputs)):
            raise ValueError(f"Expected the ExactGP to be built with targets of shape {shape}, got {tuple(y.shape)}.")
        return match_targets(y, x.new_empty(shape))

    def _class_targets(self, likelihood: Likelihood, data: TrainingSet, x: Tensor) -> Tensor:
        own, y = self.model.likelihood, self.model.train_targets
        observations = as_observation_model(likelihood)
        form = observations.standard_form()
        if form is None or form[0] != "classification" or observations.num_outputs != own.num_classes:
            raise ValueError(f"Expected TemperedSoftmaxLikelihood({own.num_classes}) for this ExactGP's classes.")
        if y.shape != own.transformed_targets.shape or not torch.allclose(y, own.transformed_targets.to(y)):
            raise ValueError("Expected the ExactGP to be built with its likelihood's transformed_targets, not labels.")
        self._check_rows(data, x, own.targets.to(x.device))
        return y

    @staticmethod
    def _check_rows(data: TrainingSet, x: Tensor, y: Tensor) -> None:
        """A loader may shuffle, so compare each column's sorted values."""

        def table(inputs: Tensor, targets: Tensor) -> Tensor:
            return torch.cat([part.reshape(len(part), -1).float() for part in (inputs, targets)], 1)

        if data.num_rows == len(x):
            given = torch.cat([table(batch.x, batch.y) for batch in data])
            if torch.equal(given.sort(0).values, table(x, y).to(given).sort(0).values):
                return
        raise ValueError(
            f"Expected the {len(x)} rows that the ExactGP was built with, got {data.num_rows} that differ. Pass the "
            "same x and y, and hold none out: leave out calibrate= and a fraction for validation=."
        )

    def marginals(self, x: Tensor) -> Marginals:
        (known,) = self.model.train_inputs
        if not isinstance(x, Tensor):
            raise TypeError(f"Expected one tensor of inputs for an ExactGP, got a {type(x).__name__}. Join them.")
        x = x.flatten(1).to(known.dtype)
        if x.shape[1] != known.shape[1]:
            raise ValueError(f"Expected inputs with {known.shape[1]} features, got shape {tuple(x.shape)}.")
        with _exactly(), settings.debug(False):  # In debug mode, GPyTorch warns about predicting the training rows.
            if not self._classifies:
                return Marginals.from_normal(self.model(x))
            posterior = self.model(x)
            return Marginals(posterior.mean.T.unsqueeze(0), diag=posterior.variance.T)

    def scaled_marginals(self, x: Tensor) -> Marginals:
        return self.marginals(x)


@contextmanager
def _exactly() -> Iterator[None]:
    """Above 800 rows GPyTorch would switch to iterative, randomised estimates."""
    with SETTINGS, settings.fast_computations(covar_root_decomposition=False, log_prob=False, solves=False):
        yield
