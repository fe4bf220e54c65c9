"""How a model says how it wants to be trained."""

import warnings
from typing import Literal, TypedDict

from torch import nn

from .._internal.modes import uncompiled


class FitDefaults(TypedDict, total=False):
    """The options that suit a model. Keep them in its attribute ``fit_defaults``.

    `fit` and the Lightning module use each of them where the caller has not chosen.

    Attributes:
        kl_weight: α.
        epochs: Passes over the data.
        batch_size: The most rows in a step.
        lr: The default optimiser's first learning rate.
        likelihood_lr: The likelihood's. At 0 only a calibration changes it.
        validation: The fraction of the rows to hold out.
        needs_validation: Whether the weights may have seen the training rows, so that `fit` warns unless it is given
            other rows to calibrate on.
        calibrate: Whether to calibrate on held-out rows.
        spread: Whether calibration may scale the posterior's variance, beside the noise or the temperature.
        familiarity: Whether `fit` ends by learning what ordinary rows look like, as it does by default. The state dict
            then holds a summary of up to 1,024 training rows.

    Example:
        >>> model = degp.DeepEnsembleGP(degp.MLPEnsemble(2, (8,), 1, num_members=4), degp.NNGPKernel(2))
        >>> model.fit_defaults = degp.FitDefaults(kl_weight=0.1, epochs=2)
        >>> data = torch.randn(20, 2), torch.randn(20)
        >>> len(degp.fit(model, gpytorch.likelihoods.GaussianLikelihood(), data, progress=False))
        2
    """

    kl_weight: float | Literal["auto"]
    epochs: int
    batch_size: int
    lr: float
    likelihood_lr: float
    validation: float
    needs_validation: bool
    calibrate: bool
    spread: bool
    familiarity: bool


def fit_defaults_of(model: nn.Module) -> FitDefaults:
    defaults: FitDefaults = getattr(uncompiled(model), "fit_defaults", FitDefaults())
    if unknown := sorted(defaults.keys() - FitDefaults.__optional_keys__):
        warnings.warn(
            f"Expected fit_defaults to have keys from {sorted(FitDefaults.__optional_keys__)}, got {unknown}, which "
            "have no effect there. Pass them to fit instead.",
            stacklevel=3,
        )
    return defaults
