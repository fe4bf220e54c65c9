"""Members and a prior of one's own choice, and the other methods, beside plain PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from gpytorch.likelihoods import GaussianLikelihood
from torch import Tensor, nn

import gpytorch_degp as degp
from gpytorch_degp import baselines

from .problems import Loop, count_of, mlp, outputs, regression, rmse, train
from .timing import Bench

_MEMBERS, _WIDTH, _COLUMNS, _BATCH = 10, 64, 6, 128
_FORWARD = "A loop's forward pass"


def _rows(count: int) -> tuple[Tensor, Tensor]:
    x, y = regression(count, _COLUMNS)
    return (x - 0.5) * 12**0.5, y


def _ensemble() -> degp.MLPEnsemble:
    return degp.MLPEnsemble(_COLUMNS, (_WIDTH, _WIDTH), 1, num_members=_MEMBERS)


def _network() -> nn.Module:
    return mlp(_COLUMNS, _WIDTH, _WIDTH, 1)


def _fit(model: nn.Module, data: tuple[Tensor, Tensor], epochs: int, **options: Any) -> tuple[Any, GaussianLikelihood]:
    likelihood = GaussianLikelihood()
    degp.fit(model, likelihood, data, epochs=epochs, batch_size=_BATCH, progress=False, **options)
    return model, likelihood


def _fit_loop(data: tuple[Tensor, Tensor], epochs: int, count: int = _MEMBERS) -> Loop:
    loop = Loop(_network() for _ in range(count))
    train(loop.parameters(), lambda x, y: (loop(x)[..., 0] - y).square().mean(), data, epochs, _BATCH, lr=0.01)
    return loop


def _scorer() -> Callable[[Any], float]:
    x = _rows(1000)[0]

    def error(fitted: Any) -> float:
        mean = outputs(fitted, x).mean(0) if isinstance(fitted, Loop) else degp.predict(*fitted, x).mean
        return rmse(mean, x / 12**0.5 + 0.5)

    return error


def _under_lightning(data: tuple[Tensor, Tensor], epochs: int) -> None:
    import lightning

    from gpytorch_degp.lightning import DEGPModule

    module = DEGPModule(degp.DeepEnsembleGP(_ensemble(), degp.NNGPKernel(2)), GaussianLikelihood(), kl_weight=0.1)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data), _BATCH, shuffle=True)
    lightning.Trainer(max_epochs=epochs, accelerator="cpu", **quiet).fit(module, loader)


def measure(bench: Bench) -> None:
    data, epochs = _rows(bench.size(256, 10_000)), bench.epochs(bench.size(50, 2))
    given, theirs = f"{count_of(len(data[0]))}, {epochs} epochs", partial(_fit_loop, data, epochs)

    def fit(**options: Any) -> tuple[Any, GaussianLikelihood]:
        return _fit(degp.DeepEnsembleGP(_ensemble(), degp.NNGPKernel(2)), data, epochs, **options)

    fitted, loop = bench.build("`fit` at one α", given, "A loop", partial(fit, kl_weight=0.1), theirs, _scorer())
    if bench.wants(call := "`fit`, searching for α"):
        bench.build(call, given, "A loop, once", fit, theirs, _scorer())
    if bench.wants(call := "`DEGPModule`"):
        _under_lightning(_rows(2), 1)  # For its imports.
        bench.build(call, given, "A loop", partial(_under_lightning, data, epochs), theirs)
    model, strategy = fitted[0], fitted[0].variational_strategy

    def compare(call: str, x: Tensor, ours: Callable[[], Any]) -> None:
        bench.compare(call, count_of(len(x)), _FORWARD, torch.no_grad()(ours), partial(outputs, loop, x))

    new, (x, y) = _rows(bench.size(1, 50_000))[0], _rows(bench.size(100, 10_000))
    compare("`predict`", new, lambda: degp.predict(*fitted, new).variance)
    compare("`predict` and `interval`", new, lambda: degp.predict(*fitted, new).interval())
    compare("`predict` and `familiarity`", new, lambda: degp.predict(*fitted, new).familiarity)
    compare("`predict` and 16 of `sample`", new, lambda: degp.predict(*fitted, new).sample(16))
    compare("16 of `sample_functions`", new, lambda: strategy.sample_functions(16)(new))
    compare("`select_batch` of 10", x, lambda: degp.select_batch(*fitted, x, 10))
    compare("`SplitConformal`", x, lambda: degp.SplitConformal(degp.predict(*fitted, x), y))
    compare("`calibrate`", x, lambda: degp.calibrate(*fitted, x, y))
    compare("`get_fantasy_model`", x, lambda: model.get_fantasy_model(x, y, noise=0.01))
    strategy.remainder = degp.Remainder()
    compare("`fit_remainder`", x, lambda: strategy.fit_remainder(x, y))
    compare("`predict` with the remainder", new, lambda: degp.predict(*fitted, new).variance)


BASELINES: dict[str, Callable[[], nn.Module]] = {
    "DeepEnsemble": lambda: baselines.DeepEnsemble(_ensemble()),
    "AnchoredEnsemble": lambda: baselines.AnchoredEnsemble(_ensemble()),
    "BootstrapEnsemble": lambda: baselines.BootstrapEnsemble(_ensemble()),
    "NTKGPEnsemble": lambda: baselines.NTKGPEnsemble(_ensemble()),
    "MAP": lambda: baselines.MAP(_network()),
    "MCDropout": lambda: baselines.MCDropout(_network().insert(4, nn.Dropout(0.1))),
    "MeanFieldVI": lambda: baselines.MeanFieldVI(_network()),
    "Laplace": lambda: baselines.Laplace(_network(), last_layer=True),
    "RandomFeatureDeepGP": lambda: baselines.RandomFeatureDeepGP(_COLUMNS, (3,), 1),
}


def measure_baselines(bench: Bench) -> None:
    """Each is fitted and then predicts its rows. HMC is left out, as its time is that of Pyro's sampler."""
    data, epochs = _rows(bench.size(256, 5000)), bench.epochs(bench.size(20, 1))
    given = f"{count_of(len(data[0]))}, {count_of(epochs, 'epoch')}"

    def ours(name: str) -> Tensor:
        return degp.predict(*_fit(BASELINES[name](), data, epochs), data[0]).variance

    def theirs(count: int) -> Tensor:
        return outputs(_fit_loop(data, epochs, count), data[0])

    for name in BASELINES:
        count, peer = (_MEMBERS, "A loop") if name.endswith("Ensemble") else (1, "One network")
        bench.compare(f"`{name}`", given, peer, partial(ours, name), partial(theirs, count))
