"""Training under PyTorch Lightning. Needs the ``lightning`` extra."""

from collections.abc import Iterable
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from gpytorch.models import ApproximateGP
from torch import Tensor

from ._internal.checks import check_number, require
from .data import rows as _rows
from .likelihoods import as_observation_model
from .mlls import FunctionalELBO, Regularizer
from .models import as_method
from .prediction import predict
from .prediction.calibration import held_out_losses, hold_out
from .training.optimization import default_lr

require("lightning", "lightning")

from lightning import LightningModule  # noqa: E402

__all__ = ["DEGPModule"]


class DEGPModule(LightningModule):
    """A DE-GP model and its likelihood, trained on `FunctionalELBO`.

    A batch is ``(x, y)``, or anything else that `fit` takes from a `DataLoader`. Training logs ``train/loss`` and
    each of the objective's terms, such as ``train/KL``. Validation and testing log ``val/nll`` and ``test/nll``, the
    negative log predictive density of a row. Override ``configure_optimizers`` for anything but plain Adam.

    Args:
        model: A model with an `EnsembleVariationalStrategy`.
        likelihood: p(y | f).
        kl_weight: α. With batches of B out of N rows, GPyTorch's ELBO has α = B/N.
        regularizers: Penalties, as for `FunctionalELBO`.
        lr: For the model. By default as in `fit`.
        likelihood_lr: For the likelihood. By default as in `fit`.

    Example:
        >>> model = degp.DeepEnsembleGP(degp.MLPEnsemble(2, (16,), 1, num_members=5), degp.NNGPKernel(1))
        >>> module = DEGPModule(model, gpytorch.likelihoods.GaussianLikelihood(), kl_weight=0.1)
        >>> module(torch.zeros(3, 2)).mean.shape
        torch.Size([3])
    """

    elbo: FunctionalELBO
    _method: Any

    def __init__(
        self,
        model: ApproximateGP,
        likelihood: Likelihood,
        *,
        kl_weight: float = 1.0,
        regularizers: Iterable[Regularizer] = (),
        lr: float | None = None,
        likelihood_lr: float | None = None,
    ) -> None:
        super().__init__()
        elbo = FunctionalELBO(likelihood, model, kl_weight=kl_weight, regularizers=regularizers)
        # As submodules, these two views would put every weight into a checkpoint three times.
        object.__setattr__(self, "elbo", elbo)
        object.__setattr__(self, "_method", as_method(model))
        self.model, self.likelihood = model, likelihood
        self.lr = default_lr(model) if lr is None else check_number("lr", lr, allow_zero=False)
        own = as_observation_model(likelihood).learning_rate
        self.likelihood_lr = own if likelihood_lr is None else check_number("likelihood_lr", likelihood_lr)

    def forward(self, x: Any) -> Any:
        """q(f) at these rows."""
        return self._method.posterior(x)

    def on_fit_start(self) -> None:
        self.train()  # Lightning leaves the mode as it finds it, and a trained model is in evaluation mode.

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        x, y, columns = _rows.split_item(batch)
        options = {name: columns[name] for name in ("sample_weight", "noise") if name in columns}
        terms = self.elbo.terms(self(x), y, **options)
        loss = -torch.stack(list(terms.values())).sum()
        logged = {f"train/{name}": value.detach() for name, value in {"loss": loss, **terms}.items()}
        self.log_dict(logged, on_step=False, on_epoch=True, batch_size=len(y), sync_dist=True)
        return loss

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._log_nll("val/nll", batch)

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._log_nll("test/nll", batch)

    def _log_nll(self, name: str, batch: Any) -> None:
        x, y, columns = _rows.split_item(batch)
        rows = _rows.Batch(x, y).carrying(columns.get("sample_weight"), columns.get("noise"))
        held_out = hold_out(self._method, self.likelihood, [rows])
        losses = held_out_losses(self.likelihood, held_out, self._method.variance_scale.item())
        self.log(name, losses.mean().float(), prog_bar=True, batch_size=len(y), sync_dist=True)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """What `predict` gives. A batch is the inputs, or a list that starts with them."""
        return predict(self.model, self.likelihood, _rows.uncollated(batch[0]) if isinstance(batch, list) else batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        own = dict.fromkeys(p for p in self.likelihood.parameters() if p.requires_grad)
        weights = [p for p in self.model.parameters() if p.requires_grad and p not in own]
        groups: list[dict[str, Any]] = [{"params": weights}, {"params": list(own), "lr": self.likelihood_lr}]
        return torch.optim.Adam(groups, self.lr)
