"""The Lightning module."""

import math
import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import islice
from operator import itemgetter
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from gpytorch.models import ApproximateGP
from lightning import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader

from .._internal.checks import check_number
from .._internal.modes import evaluating
from .._internal.random import seeded
from ..data.rows import Batch
from ..data.sampling import sample_batches
from ..likelihoods import as_observation_model
from ..mlls import FunctionalELBO, Regularizer
from ..models import Objective, as_method, fit_defaults_of
from ..prediction import predict
from ..prediction.calibration import calibrate_on, held_out_losses, hold_out
from ..prediction.readings import MAX_ROWS, learn_familiarity
from ..training.optimization import default_lr
from ..training.search import default_kl_weight
from ..training.targets import Sample
from ..training.units import Scaled, TargetUnits, in_standard_units, standardize_gradients
from ._batches import TrainerRows, present_rows, training_rows, validation_rows
from ._conventions import WeightedMean, members_alone_in_half_precision

_SAMPLED_BATCHES = 16


class DEGPModule(LightningModule):
    """A DE-GP model and its likelihood, trained on the objective of `fit`.

    A batch is ``(x, y)``, or anything else that `fit` takes from a `DataLoader`. Training logs ``train/loss`` and
    each of the objective's terms, such as ``train/KL``. Validation and testing log ``val/nll`` and ``test/nll``, the
    weighted mean of the rows' negative log predictive densities. Override ``configure_optimizers`` for anything but
    plain Adam. An option that is left out is taken from the model's `FitDefaults`, which `from_networks` fills in.

    The prior is fitted, and inducing points are chosen, before the first step. A remainder is fitted before each
    validation and checkpoint, and at the end. For that the module reads the loader again, through its own batch hooks.
    It takes the first 128 batches of a stream without a length for the whole data set, so give ``kl_weight`` there. Of
    an iterator, which cannot be read twice, it uses the batches that it has lately trained on.

    Args:
        model: A model with an `EnsembleVariationalStrategy`.
        likelihood: p(y | f).
        kl_weight: α. With batches of B out of N rows, GPyTorch's ELBO has α = B/N. That is the default with
            inducing points, and otherwise the default is 1.
        regularizers: Penalties, as for `FunctionalELBO`. A checkpoint does not hold them.
        lr: For the model. By default as in `fit`.
        likelihood_lr: For the likelihood. By default as in `fit`.
        calibrate: Whether to `calibrate` on the first validation loader when training ends. By default, only if the
            model asks for that or for validation data.

    Example:
        >>> model = degp.DeepEnsembleGP(degp.MLPEnsemble(2, (16,), 1, num_members=5), degp.NNGPKernel(1))
        >>> module = DEGPModule(model, gpytorch.likelihoods.GaussianLikelihood(), kl_weight=0.1)
        >>> module(torch.zeros(3, 2)).mean.shape
        torch.Size([3])
    """

    elbo: FunctionalELBO
    _method: Any
    calibrate = False
    _run: tuple[TrainerRows, Objective | float] | None = None
    _scaled: Sequence[Scaled] = ()
    _stepping: ExitStack | None = None
    _counts_rows = False
    _finalized = True
    _stored_regularizers = 0

    def __init__(
        self,
        model: ApproximateGP,
        likelihood: Likelihood,
        *,
        kl_weight: float | None = None,
        regularizers: Iterable[Regularizer] = (),
        lr: float | None = None,
        likelihood_lr: float | None = None,
        calibrate: bool | None = None,
    ) -> None:
        super().__init__()
        chosen = fit_defaults_of(model)
        if kl_weight is None and (preferred := chosen.get("kl_weight", "auto")) != "auto":
            kl_weight = preferred
        elbo = FunctionalELBO(
            likelihood, model, kl_weight=1 if kl_weight is None else kl_weight, regularizers=regularizers
        )
        # As submodules, these two views would put every weight into a checkpoint three times.
        object.__setattr__(self, "elbo", elbo)
        object.__setattr__(self, "_method", as_method(model))
        self.model, self.likelihood = model, likelihood
        self.lr = check_number("lr", chosen.get("lr", default_lr(model)) if lr is None else lr, allow_zero=False)
        own = chosen.get("likelihood_lr", as_observation_model(likelihood).learning_rate)
        self.likelihood_lr = own if likelihood_lr is None else check_number("likelihood_lr", likelihood_lr)
        wanted = chosen.get("calibrate", "validation" in chosen or chosen.get("needs_validation", False))
        self.calibrate = bool(wanted if calibrate is None else calibrate)
        self._counts_rows = kl_weight is None and self._method.validates_itself
        rates = {"lr": self.lr, "likelihood_lr": self.likelihood_lr}
        self.save_hyperparameters(
            {"kl_weight": None if self._counts_rows else elbo.kl_weight, **rates, "calibrate": self.calibrate}
        )

    def forward(self, x: Any) -> Any:
        """q(f) at these rows."""
        with members_alone_in_half_precision(self.model, self.device):
            return self._method.posterior(x)

    def setup(self, stage: str) -> None:
        unshaped = not all(p.numel() for p in self.model.parameters()) and self._method.validates_itself
        if unshaped and stage == "fit" and self.trainer.world_size > 1 and self.trainer.ckpt_path is None:
            raise ValueError(
                "Expected the inducing points to be chosen before the model is divided among processes. Call "
                "model.variational_strategy.choose_inducing_points(x) on the same rows in each."
            )

    def on_fit_start(self) -> None:
        self.train()  # Lightning leaves the mode as it finds it, and a trained model is in evaluation mode.
        self._run = None

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        batch = present_rows(batch)
        with members_alone_in_half_precision(self.model, self.device):
            rows, objective = self._run = self._run or self._start(batch)
            if not callable(objective):  # The model has been solved in closed form.
                self._finalized = False
                self.log("train/loss", objective, on_step=False, on_epoch=True, batch_size=1)
            if not callable(objective) or not len(batch.y):
                return self._nothing()
            if self._trainer is not None and 0 < (steps := self.trainer.estimated_stepping_batches) < math.inf:
                self._method.on_progress(min(1.0, self.global_step / steps))
            rows.note(batch)
            weight = None if batch.weight is None else batch.weight.double() / rows.mean_weight
            terms = objective(Batch(batch.x, batch.y).carrying(weight, batch.noise))
        self._finalized = False
        loss = -torch.stack(list(terms.values())).sum()
        logged = {f"train/{name}": value.detach() for name, value in {"loss": loss, **terms}.items()}
        self.log_dict(logged, on_step=False, on_epoch=True, batch_size=len(batch.y), sync_dist=True)
        # DDP wants a gradient for every parameter, and a held prior or an unused noise has none.
        return loss + self._nothing() if torch.distributed.is_initialized() else loss

    def _start(self, first: Batch) -> tuple[TrainerRows, Objective | float]:
        rows = training_rows(self)
        rows.note(first)
        if self._stored_regularizers > len(self.elbo.regularizers):
            warnings.warn("The checkpoint was trained with regularizers. Pass them again to go on.", stacklevel=1)
        with seeded(0):
            self._method.prepare(self.likelihood, rows)
        object.__setattr__(self, "_method", as_method(self.model))
        if self._counts_rows:
            self.elbo.kl_weight = default_kl_weight(rows.whole, searching=False)
        resumed = [(p, p.detach().clone()) for p in self.elbo.hyperparameters()] if self.global_step else []
        with seeded(0):  # Every process fits the same prior.
            self._take_units(rows)
            objective = self._method.objective_of(self.elbo, rows)
        for parameter, value in resumed:
            parameter.data.copy_(value)
        return rows, objective

    def _take_units(self, rows: TrainerRows) -> None:
        """As `fit` does, for targets of any scale and offset."""
        observations, record = as_observation_model(self.likelihood), self._method.record
        if TargetUnits.apply_to(self.model, self.likelihood):
            units = TargetUnits(self.model, self.likelihood, Sample([*islice(rows.batches(), _SAMPLED_BATCHES)]))
            self._scaled = units.stepped()
            if not record.trained:
                units.start()
        if not record.trained and observations.adapts:
            observations.adapt(torch.cat([batch.y for batch in rows]))

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as self._stepping:
            super().optimizer_step(*args, **kwargs)
        self._stepping = None

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Lightning calls this within `optimizer_step`, between the backward pass and the update."""
        if self._stepping is not None:
            standardize_gradients(self._scaled)
            self._stepping.enter_context(in_standard_units(self._scaled))

    def _nothing(self) -> Tensor:
        """0, as a function of every trainable parameter."""
        return torch.stack([p.flatten()[:0].sum().float() for p in self.parameters() if p.requires_grad]).sum()

    def _finalize(self) -> None:
        """What `fit` does after its last step, such as fitting a remainder. Any checkpoint may be the last."""
        if self._run is not None and not self._finalized:
            with seeded(0), torch.inference_mode(False), evaluating(self.model, self.likelihood):
                self._method.finalize(self.likelihood, self._run[0])
            self._finalized = True

    def on_validation_start(self) -> None:
        self._finalize()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not self._finalized:
            self._finalize()
            checkpoint["state_dict"] = self.trainer.strategy.lightning_module_state_dict()
        checkpoint["num_regularizers"] = len(self.elbo.regularizers)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._stored_regularizers = checkpoint.get("num_regularizers", 0)

    def on_train_end(self) -> None:
        self._finalized = False  # A callback may have replaced the weights by their average.
        self._finalize()
        if self._run is None:
            return
        (rows, _), self._run = self._run, None
        method, likelihood, chosen = self._method, self.likelihood, fit_defaults_of(self.model)
        held_out = validation_rows(self)
        with seeded(0), evaluating(self.model, likelihood):
            if self.calibrate and held_out is None:
                warnings.warn("Nothing was calibrated, as there is no validation loader. Pass one.", stacklevel=1)
            elif self.calibrate and held_out is not None:
                fold = hold_out(method, likelihood, held_out)
                calibrate_on(method, likelihood, [fold], seen=fold, spread=chosen.get("spread", True))
            method.after_calibration(likelihood, rows, held_out)
            if chosen.get("familiarity", True):
                samples = sample_batches(rows, MAX_ROWS), held_out and sample_batches(held_out, MAX_ROWS)
                learn_familiarity(method, likelihood, *samples)

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._log_nll("val/nll", batch, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._log_nll("test/nll", batch, dataloader_idx)

    def _log_nll(self, name: str, item: Any, loader: int) -> None:
        means, batch = vars(self).setdefault("_means", {}), present_rows(item)
        if (name, loader) not in means:
            means[name, loader] = WeightedMean()
        mean = means[name, loader].to(self.device)
        if len(batch.y) and as_observation_model(self.likelihood).row_weights(batch.y).any():
            with members_alone_in_half_precision(self.model, self.device):
                held_out = hold_out(self._method, self.likelihood, [batch])
                losses = held_out_losses(self.likelihood, held_out, self._method.variance_scale.item())
            mean.update(losses.mean().item(), held_out["total_weight"])
        self.log(name, mean, prog_bar=True, batch_size=len(batch.y), metric_attribute="_means")

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """What `predict` gives for a loader of this one batch."""
        loader: Any = DataLoader([batch], collate_fn=itemgetter(0), generator=torch.Generator())  # type: ignore[arg-type]
        with members_alone_in_half_precision(self.model, self.device):
            return predict(self.model, self.likelihood, loader)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        own = dict.fromkeys(p for p in self.likelihood.parameters() if p.requires_grad)
        weights = [p for p in self.model.parameters() if p.requires_grad and p not in own]
        groups: list[dict[str, Any]] = [{"params": weights}, {"params": list(own), "lr": self.likelihood_lr}]
        return torch.optim.Adam(groups, self.lr)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_run": None, "_scaled": (), "_stepping": None, "_means": {}}
