"""The Lightning module, through Lightning's own trainer."""

import copy
import csv
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import gpytorch_degp as degp
from gpytorch_degp.lightning import DEGPModule
from test.helpers import assert_same_state, regression_data, small_model

pytestmark = [
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec"),
]
X, Y = regression_data(60)
WEIGHTS = torch.linspace(0.1, 3, 60, dtype=torch.float64)


def loader(*tensors, size=20, **columns):
    rows = [
        (*row, {name: part[i] for name, part in columns.items()}) for i, row in enumerate(zip(*tensors, strict=True))
    ]
    return DataLoader(rows if columns else TensorDataset(*tensors), batch_size=size)


def trainer(folder=None, epochs=1, **options):
    quiet = dict(enable_progress_bar=False, enable_model_summary=False, enable_checkpointing=False)
    return Trainer(accelerator="cpu", max_epochs=epochs, logger=bool(folder) and CSVLogger(folder), **quiet, **options)


def trained(data, epochs=1, *, build=lambda: small_model(extra=0), **options):
    torch.manual_seed(0)
    module = DEGPModule(build(), GaussianLikelihood(), **options)
    trainer(epochs=epochs).fit(module, data)
    return module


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
    assert_close(run.predict(module, loader(X[40:]))[0].mean, prediction.mean)

    run.save_checkpoint(tmp_path / "last.ckpt")
    parts = dict(model=small_model(), likelihood=GaussianLikelihood())
    loaded = DEGPModule.load_from_checkpoint(tmp_path / "last.ckpt", **parts)
    assert_same_state(loaded, module)
    assert (loaded.elbo.kl_weight, loaded.lr) == (0.1, 0.03)
    with pytest.warns(UserWarning, match="trained with regularizers"):
        trainer().fit(loaded, loader(X, Y))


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
    assert_close(list(module.parameters()), list(twin.parameters()))
    assert_close(trainer().predict(module, loader(X))[0].probs, degp.predict(twin.model, twin.likelihood, X[:20]).probs)


def test_the_prior_sets_the_spread_away_from_the_data():
    """The members start far closer together than this prior's functions, and only the KL moves them apart."""

    def build():
        kernel = ScaleKernel(RBFKernel()).requires_grad_(False)
        kernel.outputscale, kernel.base_kernel.lengthscale = 4.0, 2.0
        return small_model(kernel=kernel, members=8, width=16, extra=8, prior_jitter=0.01)

    model = trained(loader(X[:8] / 10, Y[:8] / 10), 100, build=build, lr=0.03).model.eval()
    near, far = model(X[:8] / 10).stddev.mean(), model(torch.tensor([[2.0, 2.0], [-2.0, 2.0], [2.0, -2.0]])).stddev
    assert near < 0.4 and far.min() > 1 and far.max() < 3


@pytest.mark.parametrize("part", ["a held prior", "a remainder"])
def test_it_gives_the_model_that_fit_gives(part):
    def build():
        options = {"kernel": ScaleKernel(RBFKernel())} if part == "a held prior" else {"remainder": degp.Remainder()}
        return small_model(extra=0, **options)

    module = trained(loader(X, Y, size=60), 3, build=build, kl_weight=0.5, lr=0.01, likelihood_lr=0.01)
    torch.manual_seed(0)
    pair = build(), GaussianLikelihood()
    adam = torch.optim.Adam(nn.ModuleList(pair).parameters(), 0.01)
    degp.fit(*pair, (X, Y), epochs=3, batch_size=60, kl_weight=0.5, optimizer=adam, progress=False)
    ours, theirs = degp.predict(module.model, module.likelihood, 2 * X), degp.predict(*pair, 2 * X)
    assert_close((ours.mean, ours.variance), (theirs.mean, theirs.variance), atol=2e-3, rtol=2e-3)


def test_with_inducing_points_it_is_the_ordinary_elbo_and_ends_at_the_exact_gp(tmp_path):
    def parts():
        model = small_model(kernel=RBFKernel().requires_grad_(False), extra=0, inducing_points=X)
        return dict(model=model, likelihood=GaussianLikelihood().requires_grad_(False))

    module, run = DEGPModule(**parts()), trainer()
    run.fit(module, loader(X, Y, sample_weight=1e6 * WEIGHTS))
    run.save_checkpoint(tmp_path / "last.ckpt")
    loaded = DEGPModule.load_from_checkpoint(tmp_path / "last.ckpt", **parts())
    prior, noise = module.model.covar_module(X.double()).to_dense(), module.likelihood.noise * WEIGHTS.mean() / WEIGHTS
    assert module.elbo.kl_weight == pytest.approx(1 / 3)
    exact = prior @ torch.linalg.solve(prior + noise.diag(), Y.double())
    assert_close(degp.predict(loaded.model, loaded.likelihood, X).mean, exact.float(), atol=0.003, rtol=0)


def test_a_checkpoint_in_mid_run_has_the_remainder(tmp_path):
    class Save(Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.save_checkpoint(tmp_path / f"{trainer.current_epoch}.ckpt")

    def parts():
        return dict(model=small_model(remainder=degp.Remainder()), likelihood=GaussianLikelihood())

    trainer(epochs=2, callbacks=[Save()]).fit(DEGPModule(**parts()), loader(X, Y))
    for epoch in (0, 1):
        model = DEGPModule.load_from_checkpoint(tmp_path / f"{epoch}.ckpt", **parts()).model
        assert model.variational_strategy.has_remainder


def test_weights_can_be_averaged_though_each_validation_fits_a_remainder():
    model = small_model(kernel=ScaleKernel(RBFKernel()), remainder=degp.Remainder())
    before = [name for name, _ in model.named_parameters()]
    averaging = trainer(epochs=3, callbacks=[StochasticWeightAveraging(0.01, 1)])
    averaging.fit(DEGPModule(model, GaussianLikelihood()), loader(X, Y), loader(X + 0.1, Y))
    assert model.variational_strategy.has_remainder and [name for name, _ in model.named_parameters()] == before


def test_the_models_own_choices_are_the_defaults():
    model, likelihood = small_model(), GaussianLikelihood()
    model.fit_defaults = degp.FitDefaults(kl_weight=0.3, lr=0.003, calibrate=True, spread=False)
    module = DEGPModule(model, likelihood)
    assert (module.elbo.kl_weight, module.lr, DEGPModule(model, likelihood, lr=0.1).lr) == (0.3, 0.003, 0.1)
    with pytest.warns(UserWarning, match="Nothing was calibrated"):
        trainer().fit(module, loader(X[:20], Y[:20]))
    trainer().fit(module, loader(X[:20], Y[:20]), loader(X[20:], 5 * Y[20:]))
    errors = 5 * Y[20:] - degp.predict(model, likelihood, X[20:]).mean
    assert likelihood.noise.item() == pytest.approx(errors.square().mean().item(), rel=0.2)
    assert model.variational_strategy.variance_scale == 1
    assert degp.predict(model, likelihood, X[:1] + 30).familiarity < 0.05


@settings(phases=[Phase.explicit, Phase.generate], max_examples=4)
@given(st.integers(-9, 9), st.randoms(use_true_random=True))
def test_the_unit_of_the_weights_the_order_in_a_batch_and_rows_of_weight_0_change_nothing(exponent, random):
    order = torch.tensor([start + i for start in (0, 30, 60) for i in random.sample(range(30), 30)])
    absent = torch.full((3, 10), 50.0)
    x, y, weights = (
        torch.cat([part.unflatten(0, (3, 20)), more.to(part)], 1).flatten(0, 1)[order]
        for part, more in [(X, absent[..., None].expand(-1, -1, 2)), (Y, absent), (WEIGHTS, 0 * absent)]
    )
    plain = trained(loader(X, Y, sample_weight=WEIGHTS))
    changed = trained(loader(x, y, size=30, sample_weight=weights * 10.0**exponent))
    assert_close(list(changed.parameters()), list(plain.parameters()), atol=1e-4, rtol=0)


def test_weights_count_between_batches():
    data = loader(X * 0, (torch.arange(60) < 20) * 1.0, sample_weight=WEIGHTS.flip(0) ** 4)
    model = trained(data, 25, lr=0.03, kl_weight=0).model.eval()
    assert model(X[:1] * 0).mean > 0.7  # The plain mean is a third, and the weighted one 0.86.


@settings(phases=[Phase.explicit, Phase.generate], max_examples=5)
@given(st.integers(-9, 9), st.integers(7, 60), st.permutations(range(60)))
def test_the_validation_loss_is_the_weighted_mean_in_any_batches(exponent, size, order):
    module, weights = DEGPModule(small_model(), GaussianLikelihood()), WEIGHTS * (torch.arange(60) >= 25)
    log_probs = degp.predict(module.model, module.likelihood, X).log_prob(Y)
    loaders = [loader(X[order], Y[order], size=size, sample_weight=weights[order] * 10.0**exponent), loader(X, Y)]
    first, second = trainer().validate(module, loaders, verbose=False)
    assert first["val/nll/dataloader_idx_0"] == pytest.approx(-(weights @ log_probs.double() / weights.sum()).item())
    assert second["val/nll/dataloader_idx_1"] == pytest.approx(-log_probs.mean().item())


def test_predict_keeps_every_input_and_the_rows_noise():
    class Masked(nn.Linear):
        def forward(self, x, mask=None):
            return super().forward(x if mask is None else x * mask)

    model, mask = degp.DeepEnsembleGP(degp.Ensemble(lambda: Masked(2, 1), 3), degp.NNGPKernel(1)), X > 0
    module, noise = DEGPModule(model, FixedNoiseGaussianLikelihood(torch.ones(60))), WEIGHTS.float()
    expected = degp.predict(model, module.likelihood, (X, mask), noise=noise)
    for size in (7, 60):
        parts = trainer().predict(module, loader(X, mask, Y, size=size, noise=noise))
        assert_close(torch.cat([part.mean for part in parts]), expected.mean)
        assert_close(torch.cat([part.aleatoric_variance for part in parts]), noise)


def test_the_prior_is_fitted_to_batches_as_the_hooks_leave_them_also_of_an_endless_stream():
    class Endless(IterableDataset):
        def __iter__(self):
            while True:
                x = torch.randn(1, 2)
                yield x, x[:, 0].sin() + 0.1 * torch.randn(1)

    class InHundreds(DEGPModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0], 100 * batch[1]

    module = InHundreds(small_model(kernel=ScaleKernel(RBFKernel())), GaussianLikelihood())
    trainer(max_steps=2).fit(module, DataLoader(Endless(), batch_size=None))
    assert module.model.covar_module.outputscale > 100


def test_mixed_precision_is_for_the_members_alone():
    seen = set()

    class Member(nn.Linear):
        def forward(self, x):
            seen.add(("members", torch.is_autocast_enabled("cpu")))
            return super().forward(x)

    class Prior(degp.NNGPKernel):
        def forward(self, *args, **kwargs):
            seen.add(("prior", torch.is_autocast_enabled("cpu")))
            return super().forward(*args, **kwargs)

    module = DEGPModule(degp.DeepEnsembleGP(degp.Ensemble(lambda: Member(2, 1), 3), Prior(1)), GaussianLikelihood())
    module.model.fit_defaults = degp.FitDefaults(familiarity=False)  # It reads the members in full precision.
    trainer(precision="bf16-mixed").fit(module, loader(X, Y), loader(X, Y))
    assert seen == {("members", True), ("prior", False)}


def test_plain_ddp_trains_though_some_parameters_have_no_gradient():
    module = DEGPModule(small_model(2, noise_outputs=True), degp.HeteroscedasticLikelihood(), kl_weight=0.1)
    before = copy.deepcopy(module)
    try:
        with mock.patch.dict(os.environ):
            trainer(epochs=2, strategy="ddp", devices=1).fit(module, loader(X, Y, sample_weight=WEIGHTS))
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
    assert not torch.equal(next(module.parameters()), next(before.parameters()))


def test_a_model_of_another_kind_is_refused():
    with pytest.raises(TypeError, match="ApproximateGP"):
        DEGPModule(torch.nn.Linear(2, 1), GaussianLikelihood())
