import copy
import csv
from pathlib import Path

import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood
from lightning import Trainer
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

import gpytorch_degp as degp
from gpytorch_degp.lightning import DEGPModule
from test.helpers import assert_same_state, regression_data, small_model

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
X, Y = regression_data(60)


def loader(*tensors, size=20):
    return DataLoader(TensorDataset(*tensors), batch_size=size)


def trainer(folder, epochs, **options):
    quiet = dict(enable_progress_bar=False, enable_model_summary=False, enable_checkpointing=False)
    return Trainer(accelerator="cpu", max_epochs=epochs, logger=CSVLogger(folder), **quiet, **options)


def test_it_trains_validates_and_logs_the_terms(tmp_path):
    model, likelihood = small_model().eval(), GaussianLikelihood()
    module = DEGPModule(model, likelihood, kl_weight=0.1, regularizers=[degp.WeightPenalty(1e-4)], lr=0.03)
    run = trainer(tmp_path, 12)
    run.fit(module, loader(X[:40], Y[:40]), loader(X[40:], Y[40:], size=15))

    logged = {name: value.item() for name, value in run.callback_metrics.items()}
    terms = [logged[f"train/{name}"] for name in ("log likelihood", "KL", "penalty")]
    assert logged["train/loss"] == pytest.approx(-sum(terms), abs=1e-5)
    prediction = degp.predict(model, likelihood, X[40:])
    assert logged["val/nll"] == pytest.approx(-prediction.log_prob(Y[40:]).mean().item(), abs=1e-4)
    with (Path(run.logger.log_dir) / "metrics.csv").open(encoding="utf-8") as file:
        first, *_, last = (float(row["val/nll"]) for row in csv.DictReader(file) if row["val/nll"])
    assert last < first - 0.3
    torch.testing.assert_close(run.predict(module, loader(X[40:]))[0].mean, prediction.mean)

    run.save_checkpoint(tmp_path / "last.ckpt")
    parts = dict(model=small_model(), likelihood=GaussianLikelihood())
    assert_same_state(DEGPModule.load_from_checkpoint(tmp_path / "last.ckpt", **parts), module)


def test_its_steps_are_those_of_a_plain_loop(tmp_path):
    labels = (X[:, 0] > 0).long() + (X[:, 1] > 0)
    module = DEGPModule(small_model(3, extra=0), degp.TemperedSoftmaxLikelihood(3), lr=0.01, likelihood_lr=0.01)
    twin, batches = copy.deepcopy(module), list(loader(X, labels))
    assert twin.elbo.model is twin.model
    torch.manual_seed(1)
    trainer(tmp_path, 1, limit_val_batches=0).fit(module, iter(batches))

    torch.manual_seed(1)
    elbo = degp.FunctionalELBO(twin.likelihood, twin.model)
    optimizer = torch.optim.Adam(elbo.parameters(), 0.01)
    for x, y in batches:
        optimizer.zero_grad()
        (-elbo(twin.model(x), y)).backward()
        optimizer.step()
    torch.testing.assert_close(list(module.parameters()), list(twin.parameters()))


def test_a_model_of_another_kind_is_refused():
    with pytest.raises(TypeError, match="ApproximateGP"):
        DEGPModule(torch.nn.Linear(2, 1), GaussianLikelihood())
