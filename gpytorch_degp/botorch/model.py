"""The BoTorch model."""

import warnings
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, Self, cast

import torch
from botorch.acquisition.objective import PosteriorTransform, ScalarizedPosteriorTransform
from botorch.models.model import FantasizeMixin, Model
from botorch.models.transforms import Normalize, Standardize
from botorch.models.transforms.input import InputTransform
from botorch.models.transforms.outcome import OutcomeTransform
from botorch.posteriors import Posterior
from botorch.utils.datasets import SupervisedDataset
from botorch.utils.types import DEFAULT, _DefaultType
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from .._internal.checks import as_tensor, check_finite
from ..ensembles import BaseEnsemble, MLPEnsemble
from . import _ax, _transforms
from ._data import check_bounds, check_points, check_training_data, check_variances
from ._full_rank import FullRankPosterior
from ._output import OutputGP, conditioned
from ._posterior import LowRankPosterior
from ._state import ModelState


class DEGPModel(ModelState, Model, FantasizeMixin):
    """A BoTorch surrogate with an independent DE-GP for each outcome. Fit it with `fit_degp_model`.

    Args:
        train_X: n×d.
        train_Y: n×m.
        train_Yvar: Known noise variances, n×m. By default one level for each outcome is inferred.
        bounds: The search space, 2×d. The posterior is held to the prior throughout it. By default, the box
            around ``train_X``.
        num_members: M for the default members, which are MLPs with two hidden layers of 48 SiLU units.
        ensemble: Builds one outcome's members, with one output each, from the number of transformed inputs.
        covar_module: The prior's kernel on transformed inputs, copied for each outcome. By default Matérn-5/2
            or RBF, whichever suits the data, with a lengthscale for each input. Its parameters are fitted unless they
            are frozen.
        input_transform: Should map the search space to the unit cube, as the default `Normalize` does.
        outcome_transform: Should give mean 0 and variance 1, as the default `Standardize` does.
        remainder: Whether to join the members to the prior's exact regression through at most 512 rows. The model
            then interpolates, and conditions at full rank. Without it the posterior is the members' alone. Its
            covariance then has rank M − 1 plus a diagonal, so keep ``num_members`` well above q.

    Attributes:
        models: Each outcome's DE-GP, with its fitted ``covar_module`` and ``mean_module``.

    Example:
        >>> train_X = torch.rand(8, 2, dtype=torch.float64)
        >>> model = degp.botorch.fit_degp_model(DEGPModel(train_X, train_X.sum(-1, keepdim=True)), steps=10)
        >>> model.posterior(train_X[:3]).mean.shape
        torch.Size([3, 1])
    """

    likelihood = None  # FantasizeMixin looks for a fixed-noise one, whose work `posterior` does here.

    def __init__(
        self,
        train_X: Tensor,
        train_Y: Tensor,
        train_Yvar: Tensor | None = None,
        # Not keyword-only, because Ax reads only arguments of this kind.
        bounds: Tensor | None = None,
        num_members: int = 24,
        ensemble: Callable[[int], BaseEnsemble] | None = None,
        covar_module: Kernel | None = None,
        input_transform: InputTransform | _DefaultType | None = DEFAULT,
        outcome_transform: OutcomeTransform | _DefaultType | None = DEFAULT,
        remainder: bool = True,
    ) -> None:
        if not isinstance(remainder, bool):
            raise TypeError(f"Expected remainder to be True or False, got {type(remainder).__name__}.")
        X, Y, Yvar = check_training_data(train_X, train_Y, train_Yvar)
        box = torch.stack(X.aminmax(dim=0)) if bounds is None else check_bounds(bounds, X)
        super().__init__(X, Y, Yvar, box)
        if isinstance(input_transform, _DefaultType):
            # A feature with one value has no width to divide by.
            margin = (box[0] == box[1]) * box[0].abs().where(box[0] != 0, 1) / 2
            input_transform = Normalize(X.shape[-1], bounds=torch.stack([box[0] - margin, box[1] + margin]))
        if isinstance(outcome_transform, _DefaultType):
            outcome_transform = Standardize(Y.shape[-1])
        # Copied, because fitting one model must not rescale another. BoTorch tests for them with hasattr.
        if input_transform is not None:
            self.input_transform = deepcopy(input_transform).to(X)
            if any(parameter.requires_grad for parameter in self.input_transform.parameters()):
                raise ValueError("An input transform's parameters are not fitted. Set them, and requires_grad_(False).")
        if outcome_transform is not None:
            self.outcome_transform = deepcopy(outcome_transform).to(X)

        if isinstance(ensemble, nn.Module):
            raise TypeError("Expected ensemble to be a function, such as lambda d: MLPEnsemble(d, ...), got a module.")
        build = ensemble or partial(
            MLPEnsemble, hidden_features=(48, 48), out_features=1, num_members=num_members, activation=nn.SiLU
        )
        width = self.transformed_data(learn=True)[0].shape[-1]
        self.models = nn.ModuleList(OutputGP(build(width), deepcopy(covar_module), width, remainder) for _ in Y.T)
        self.to(X).eval()

    @classmethod
    def construct_inputs(cls, training_data: SupervisedDataset, **options: Any) -> dict[str, Any]:
        """The constructor's arguments for a data set, with any others passed on, as Ax's ``model_options`` are."""
        _ax.register_if_imported(cls)
        return {**super().construct_inputs(training_data), **options}

    @property
    def num_outputs(self) -> int:
        return len(self.models)

    @property
    def covar_module(self) -> Kernel:
        """The kernel, on transformed inputs. With several outcomes, read each one's ``models[i].covar_module``."""
        if self.num_outputs > 1:
            raise AttributeError("covar_module")
        return self.models[0].covar_module

    @property
    def batch_shape(self) -> torch.Size:
        """Empty, except for a batch of fantasies."""
        return self.train_Y.shape[:-2]

    def posterior(  # type: ignore[override]  # BoTorch's two base classes disagree about the signature.
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """The joint posterior at ``X`` (…×q×d).

        Means and variances cost time and memory linear in q. So do samples, except that with the remainder up to
        2,048 points are drawn exactly, from a Cholesky factor.

        Args:
            X: In the original units.
            output_indices: The outcomes to keep. By default, all.
            observation_noise: Whether to add the noise, or its variances (…×q×m). As in BoTorch's own
                models, these are in the units of the transformed outcomes.
            posterior_transform: Applied last.
        """
        if output_indices is not None and list(output_indices) != list(range(self.num_outputs)):
            if isinstance(observation_noise, Tensor) and observation_noise.shape[-1:] == (self.num_outputs,):
                observation_noise = observation_noise[..., output_indices]
            return self.subset_output(output_indices).posterior(X, None, observation_noise, posterior_transform)
        X = check_points(X, self.train_X).clone()  # The posterior reads it only when it is asked for something.
        outputs, inputs = self._prepare(), self.transform_inputs(X)
        zeros = inputs.new_zeros(
            *torch.broadcast_shapes(self.batch_shape, inputs.shape[:-2]), inputs.shape[-2], self.num_outputs
        )
        noise = zeros
        if isinstance(observation_noise, Tensor):
            noise = check_variances("observation_noise", observation_noise, zeros.shape).to(zeros, copy=True)
        elif observation_noise:
            noise = zeros + torch.stack([model.noise for model in self.models])
        steps, shift, scale = self.outcome_steps(), zeros, zeros + 1
        while steps and isinstance(steps[-1], Standardize):  # Its own method would lose the structure.
            shift, squared_scale = steps.pop().untransform(shift, scale.square(), X=X)
            scale = cast(Tensor, squared_scale).sqrt()
        posterior: Any = _gaussian_posterior(outputs, inputs, noise, shift, scale)
        if steps:
            posterior = _transforms.untransform_posterior(posterior, steps, X)
        elif type(posterior_transform) is ScalarizedPosteriorTransform:
            return posterior.scalarize(posterior_transform)
        elif posterior_transform is not None:
            posterior = posterior.by_outcome()
        return posterior if posterior_transform is None else posterior_transform(posterior=posterior, X=X)

    def sample_functions(self, num_samples: int) -> Callable[[Tensor], Tensor]:
        """Draw functions from the posterior.

        The result maps any …×n×d inputs to ``num_samples``×…×n×m outcomes, is differentiable, and gives
        the same values at each call, even after this model is refitted.
        """
        outputs, model = self._prepare(), self._copy_with([])
        draws = [output.variational_strategy.sample_functions(num_samples) for output in outputs]

        def functions(X: Tensor) -> Tensor:
            X = check_points(X, model.train_X)
            inputs = model.transform_inputs(X)
            values = torch.cat([draw(inputs) for draw in draws], -1)
            return _transforms.untransform(model.outcome_steps(), values, None, X)[0]

        return functions

    def condition_on_observations(  # type: ignore[override]  # It names the one keyword that BoTorch passes.
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None
    ) -> Self:
        """A new model that has also seen these observations, in closed form. This one is unchanged.

        Passing the result to `fit_degp_model` refits it on all its data, old and new.

        Args:
            X: …×n×d, in the original units.
            Y: …×n×m, in the original units. Further leading dimensions make a batch of fantasies.
            noise: Their noise variances, …×n×m. As in BoTorch's own models, these are in the units of the
                transformed outcomes. By default, the model's noise, or the mean of ``train_Yvar``.
        """
        X, Y = check_points(X, self.train_X), as_tensor("Y", Y).to(self.train_Y)
        if Y.shape[-2:] != (X.shape[-2], self.num_outputs):
            raise ValueError(f"Expected Y of shape …×{X.shape[-2]}×{self.num_outputs}, got {tuple(Y.shape)}.")
        check_finite("Y", Y)
        outputs = self._prepare()
        Y = Y.expand(*torch.broadcast_shapes(self.batch_shape, X.shape[:-2], Y.shape[:-2]), -1, -1)
        inputs, targets, _ = self.transformed(X, Y, None)
        if noise is None:
            noise = torch.stack([model.noise for model in self.models])
        else:
            check_variances("noise", noise, Y.shape)
        # Not expanded over the fantasies, so that they can share one factorisation.
        noise = as_tensor("noise", noise).to(Y) + Y.new_zeros(Y.shape[-2:])

        if not X.shape[-2]:
            result = self._copy_with(outputs)
        else:
            result = self._copy_with(conditioned(outputs, inputs, targets, noise))
        result.append(X, Y, noise, targets)
        return result

    def subset_output(self, idcs: list[int]) -> Self:
        """A copy with only these outcomes."""
        if not len(idcs) or not all(-self.num_outputs <= index < self.num_outputs for index in idcs):
            raise ValueError(f"Expected output indices from 0 to {self.num_outputs - 1}, got {idcs}.")
        idcs = [index % self.num_outputs for index in idcs]
        outputs = self.posteriors()
        result = self._copy_with([outputs[index] for index in idcs])
        result.models = nn.ModuleList(result.models[index] for index in idcs).eval()
        result.train_Y, result.added_noise = self.train_Y[..., idcs], self.added_noise[..., idcs]
        if self.train_Yvar is not None:
            result.train_Yvar = self.train_Yvar[..., idcs]
        if self.outcome_steps():
            result.outcome_transform = result.outcome_transform.subset_output(idcs)
        return result

    def train(self, mode: bool = True) -> Self:
        """As in GPyTorch, training mode drops what was cached, so that edited hyperparameters take effect."""
        if mode:
            self._posteriors = None
        # BoTorch's own method would look for an exact GP's ``train_inputs`` to transform.
        return nn.Module.train(self, mode)

    def eval(self) -> Self:
        return self.train(False)

    def _copy_with(self, posteriors: list[OutputGP]) -> Self:
        """A copy that has these in place of its own. Nothing changes them, so they can be shared."""
        return deepcopy(self, {id(self._posteriors): posteriors})

    def _prepare(self) -> list[OutputGP]:
        if self.training:
            self.eval()
        if not self._fitted:
            warnings.warn(
                "This DEGPModel has not been fitted, so it is an exact GP with its first hyperparameters. Call "
                "fit_degp_model(model).",
                stacklevel=3,
            )
        return self.posteriors()


def _gaussian_posterior(
    outputs: list[OutputGP], inputs: Tensor, noise: Tensor, shift: Tensor, scale: Tensor
) -> Posterior:
    """The distribution of shift + scale·(f + noise) at transformed inputs. The last three are …×q×m."""
    strategies = [output.variational_strategy for output in outputs]
    if strategies[0].has_prior_part:
        return FullRankPosterior(strategies, inputs, noise, shift, scale)
    parts = [strategy.moments(inputs) for strategy in strategies]
    mean, root = torch.cat([q.mean for q in parts], -1), torch.cat([q.root for q in parts], -2)
    diag, root = torch.cat([q.diag for q in parts], -1) + noise, root * scale.unsqueeze(-1)
    # Each outcome has weights of its own.
    root = root.mT.diag_embed().movedim(-3, -1).flatten(-2) if len(outputs) > 1 else root
    return LowRankPosterior(shift + scale * mean, root, diag * scale.square())
