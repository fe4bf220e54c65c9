"""`from_networks` on new and on pretrained networks, and `distill`."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegressionCV
from torch import Tensor, nn

import gpytorch_degp as degp
from gpytorch_degp.baselines import DeepEnsemble

from .problems import Loop, count_of, exported, images, outputs
from .timing import Bench

_MEMBERS, _CLASSES = 5, 4


def cnn(width: int = 8, classes: int = _CLASSES) -> nn.Module:
    first = [nn.Conv2d(1, width, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()]
    second = [nn.Conv2d(width, 2 * width, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()]
    head = [nn.Flatten(), nn.Linear(32 * width, 8 * width), nn.ReLU(), nn.Linear(8 * width, classes)]
    return nn.Sequential(*first, *second, *head).to(memory_format=torch.channels_last)


def _serve(bench: Bench, whose: str, fitted: Any, networks: Any, peer: str, plain: Callable[[], nn.Module]) -> None:
    """Predict, save, load and export, beside the modules that ``plain`` builds."""
    new, network = images(bench.size(1, 2048))[0], plain().eval()
    given, forward = count_of(len(new), "image"), partial(outputs, network, new)
    bench.compare(f"`predict`{whose}", given, peer, lambda: degp.predict(*fitted, new).probs, forward)
    bench.compare(f"`familiarity`{whose}", given, peer, lambda: degp.predict(*fitted, new).familiarity, forward)

    def ours() -> None:
        degp.save("ours.pt", *fitted)
        degp.load("ours.pt", networks)

    def theirs() -> None:
        torch.save(network.state_dict(), "theirs.pt")
        plain().load_state_dict(torch.load("theirs.pt"))

    if bench.large:  # These depend little on the input.
        bench.compare(f"`save` and `load`{whose}", "", peer, ours, theirs)
    if bench.large and bench.wants(call := f"`export`{whose}"):
        jobs = partial(degp.export, *fitted, new[:8]), partial(exported, network, new[:8])
        modules = [program.module() for program in bench.build(call, "", peer, *jobs)]
        for rows in new[:1], new[:256]:
            runs = (torch.no_grad()(partial(module, rows)) for module in modules)
            bench.compare(f"Run the {call}", count_of(len(rows), "image"), peer, *runs)


def measure(bench: Bench) -> None:
    data, (test_x, test_y) = images(bench.size(200, 2000)), images(500)
    given, quick = count_of(len(data[0]), "image"), {"progress": False, "epochs": bench.epochs(bench.size(20, 6))}
    recipe = partial(degp.from_networks, cnn, data, num_members=_MEMBERS, verbose=False)

    def ours() -> tuple[Any, Any]:
        degp.fit(*(fitted := recipe()), data, **quick)
        return fitted

    def theirs() -> tuple[Any, Any]:
        """With the same batches, rate and validation rows."""
        model, likelihood = recipe()
        options = {key: value for key, value in model.fit_defaults.items() if key not in ("kl_weight", "spread")}
        degp.fit(plain := DeepEnsemble(model.ensemble), likelihood, data, **options | quick)
        return plain, likelihood

    def nll(fitted: tuple[Any, Any]) -> float:
        return degp.metrics.nll(degp.predict(*fitted, test_x), test_y)

    given = f"{given}, {quick['epochs']} epochs"
    teacher, _ = bench.build("`fit` of five CNNs", given, "A plain ensemble", ours, theirs, nll)
    _serve(bench, "", teacher, cnn, "A loop", lambda: Loop(cnn() for _ in range(_MEMBERS)))
    distill = partial(degp.distill, *teacher, data, progress=False, epochs=bench.epochs())
    student, _ = bench.build("`distill`", given, "The teacher's fit", distill, ours, nll)
    _serve(bench, " of the student", student, cnn, "One network", cnn)


def measure_pretrained(bench: Bench) -> None:
    """A wide network with random weights stands for a pretrained one."""
    build, (test_x, test_y) = partial(cnn, 32, 100), images(500)
    network, (x, y) = build().eval(), images(bench.size(60, 1000))

    def ours() -> Callable[[Tensor], Tensor]:
        fitted[:] = degp.from_networks(network, (x, y), num_outputs=_CLASSES, verbose=False)
        degp.fit(*fitted, (x, y), progress=False)
        return lambda x: degp.predict(*fitted, x).probs

    def theirs() -> Callable[[Tensor], Tensor]:
        with warnings.catch_warnings(action="ignore"):  # Of defaults that are to change.
            probe = LogisticRegressionCV(scoring="neg_log_loss").fit(outputs(network[:-1], x), y)
        return lambda x: torch.as_tensor(probe.predict_proba(outputs(network[:-1], x)))

    def nll(probabilities: Callable[[Tensor], Tensor]) -> float:
        return F.nll_loss(probabilities(test_x).log(), test_y).item()

    fitted: list[Any] = []
    bench.build("`fit`", count_of(len(x), "image"), "`LogisticRegressionCV`", ours, theirs, nll)
    _serve(bench, "", fitted, network, "The network", build)
