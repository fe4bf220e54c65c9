"""By default no file holds a training row: as it came, in other units, or as a network's features.

The search reads a file's bytes, so it depends on no format and on no name of an entry.
"""

import io
import pickle
import zipfile

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy.spatial import cKDTree
from torch.utils.data import DataLoader, TensorDataset

import gpytorch_degp as degp
from gpytorch_degp._internal.scaling import Scaling
from test import routes
from test.routes import ROUTES

pytestmark = pytest.mark.filterwarnings("ignore")
ALIKE = 0.995
"""The cosine from which two standardised rows count as one: they differ by under a tenth of their length.

A point that is made from several rows can reach 0.99 with an outlier among them, as docs/formats.md says.
"""


def contents(path):
    if not zipfile.is_zipfile(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))


def windows(data, width):
    """Every run of ``width`` plausible numbers, in each precision and from each byte on."""
    found = []
    for kind in map(np.dtype, ("f4", "f8", "i8")):
        for start in range(kind.itemsize):
            values = np.frombuffer(data, kind, (len(data) - start) // kind.itemsize, start)
            with np.errstate(all="ignore"):
                odd = np.cumsum(np.r_[0, ~((abs(values) > 1e-8) & (abs(values) < 1e6))])
            if len(values) >= width:
                found.append(sliding_window_view(values, width)[odd[width:] == odd[:-width]].astype(float))
    return np.concatenate(found)


def directions(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30)


def rows_in(data, x):
    """The positions of the rows of ``x`` that these bytes hold."""
    x = np.asarray(x, float).reshape(len(x), -1)
    stored, found = windows(data, x.shape[1]), set()
    by_quartiles = (x - np.median(x, 0)) / np.ptp(np.quantile(x, [0.25, 0.75], 0), axis=0)
    for view in (x, directions(x), (x - x.min(0)) / np.ptp(x, axis=0), by_quartiles):
        center, scale = view.mean(0), view.std(0)
        for candidates in (stored, (stored - center) / scale):
            cosines = directions(candidates) @ directions((view - center) / scale).T
            found.update(np.flatnonzero((cosines > ALIKE).any(0)))
    # With its columns in another order, a row is known by its sorted values.
    tree = cKDTree(np.sort(stored, 1))
    for center, scale in ((0, 1), (x.mean(0), x.std(0)), Scaling.of(x)):
        distances, _ = tree.query(np.sort((x - center) / scale, 1), distance_upper_bound=0.03)
        found.update(np.flatnonzero(np.isfinite(distances)))
    # Column by column, it is known by most of its cells. A whole number could be anything.
    for kind in ("f4", "f8") if (x != x.round()).any() else ():
        cells = np.isin(x.astype(kind), windows(data, 1).astype(kind))
        found.update(np.flatnonzero(cells.mean(1) > 0.5))
    return found


def leaks(folder, *views, texts=()):
    """For each file that holds any, the number of rows."""
    counts = {}
    for path in folder.iterdir():
        data = contents(path)
        rows = set().union(*(rows_in(data, view) for view in views))
        counts[path.name] = len(rows) + sum(text.lower().encode() in data.lower() for text in texts)
    assert counts
    return {name: count for name, count in counts.items() if count}


def write_program(folder, program, onnx=True):
    torch.export.save(program, folder / "program.pt2")
    if onnx:
        torch.onnx.export(program, f=folder / "program.onnx", verbose=False, external_data=False)


def write_model(folder, model, likelihood):
    torch.save([model.state_dict(), likelihood.state_dict()], folder / "state.pt")
    (folder / "whole.pkl").write_bytes(pickle.dumps((model, likelihood)))


ONNX = ("members", "inducing points", "new networks", "one network")
"""A conversion takes seconds, and adds nothing that the program lacks. These cover each kind of prior part."""


@pytest.mark.parametrize("name", ["new networks", "inducing points"])
def test_no_file_of_a_student_holds_its_rows(name, tmp_path):
    route = ROUTES[name]
    route.fit(*(teacher := route.build(data := route.data())), data)
    write_model(tmp_path, *(student := degp.distill(*teacher, data, epochs=1, progress=False)))
    degp.save(tmp_path / "saved.pt", *student)
    assert not leaks(tmp_path, data[0])


@pytest.mark.parametrize("name", ROUTES)
def test_no_file_of_a_model_holds_its_rows(name, tmp_path):
    route = ROUTES[name]
    x, _ = data = route.data()
    model, likelihood = route.build(data)

    def keep_unfinished(_):
        if (tmp_path / "finished.pt").exists():
            (tmp_path / "unfinished.pt").write_bytes((tmp_path / "finished.pt").read_bytes())

    route.fit(model, likelihood, data, checkpoint=tmp_path / "finished.pt", callback=keep_unfinished)
    degp.predict(model, likelihood, x)  # It may fill caches.
    write_model(tmp_path, model, likelihood)
    if route.saves:
        degp.save(tmp_path / "saved.pt", model, likelihood)
    if route.exports:
        outputs = ["probs" if route.targets in ("classes", "labels") else "mean", "familiarity"]
        write_program(tmp_path, degp.export(model, likelihood, x, outputs=outputs), name in ONNX)
    with torch.no_grad():
        found = leaks(tmp_path, x, *([] if route.trunk is None else [route.trunk(x)]))
    if route.holds_rows:
        assert "whole.pkl" in found
    else:
        assert found == {}


@pytest.mark.parametrize("name", ["waves", "inducing points", "more inducing points than rows"])
def test_nor_after_a_loop_of_ones_own(name, tmp_path):
    x, y = data = ROUTES[name].data()
    model, likelihood = ROUTES[name].build(data)
    routes.stock_loop(model, likelihood, x, y)
    write_model(tmp_path, model, likelihood)
    assert leaks(tmp_path, x) == {}
    held_out = ROUTES[name].data(seed=1)
    degp.calibrate(model, likelihood, *held_out)
    write_model(tmp_path, model, likelihood)
    assert leaks(tmp_path, x, held_out[0]) == {}


@pytest.mark.parametrize("name", ["inducing points", "one network"])
def test_nor_does_a_checkpoint_of_lightning(name, tmp_path):
    import lightning

    data = ROUTES[name].data()
    module = degp.lightning.DEGPModule(*ROUTES[name].build(data))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", enable_model_summary=False, **quiet)
    trainer.fit(module, DataLoader(TensorDataset(*data), 60))
    trainer.save_checkpoint(tmp_path / "lightning.ckpt")
    (tmp_path / "whole.pkl").write_bytes(pickle.dumps(module))
    assert leaks(tmp_path, data[0]) == {}


@pytest.mark.parametrize("name", routes.ESTIMATORS)
def test_nor_does_any_file_of_an_estimator(name, tmp_path):
    (estimator, y), table, later = routes.estimator(name), routes.table(), routes.table(seed=1)
    estimator.fit(table, y)
    (tmp_path / "fitted.pkl").write_bytes(pickle.dumps(estimator))
    outputs = ["probs" if name == "classifier" else "mean", "familiarity"]
    write_program(tmp_path, estimator.export(table, outputs=outputs), name == "classifier")
    estimator.partial_fit(later[:20], y[:20])
    (tmp_path / "updated.pkl").write_bytes(pickle.dumps(estimator))
    numbers = (part.iloc[:, : routes.COLUMNS] for part in (table, later))
    private = [*table["patient"], *(note.split()[1] for note in table["note"][1:])]
    assert leaks(tmp_path, *numbers, texts=[text for text in private if len(text) > 5]) == {}


def test_nor_does_the_state_of_a_botorch_model(tmp_path):
    x, y = routes.inputs("odd units").double(), routes.targets("two values").double()
    model = degp.botorch.fit_degp_model(degp.botorch.DEGPModel(x[:40], y[:40], num_members=2), steps=2)
    torch.save(model.state_dict(), tmp_path / "state.pt")
    assert leaks(tmp_path, x[:40]) == {}


DISGUISES = {
    "three rows": lambda x: x[:3].clone(),
    "standardised by quartiles": lambda x: (x - x.median(0).values) / (x.quantile(0.75, 0) - x.quantile(0.25, 0)),
    "moved a little": lambda x: x + 0.05 * x.std(0) * torch.randn_like(x),
    "in the unit cube": lambda x: ((x - x.amin(0)) / (x.amax(0) - x.amin(0))).double(),
    "of unit length, with another column": lambda x: torch.cat([x / x.norm(dim=1, keepdim=True), x[:, :1]], 1),
    "standardised and reordered": lambda x: ((x - x.mean(0)) / x.std(0, correction=0)).flip(1),
    "column by column": lambda x: x.T.contiguous(),
}


def as_bytes(tensor):
    torch.save(tensor, file := io.BytesIO())
    return b"odd" + file.getvalue()


@pytest.mark.parametrize("disguise", DISGUISES)
def test_the_search_finds_rows_in_disguise(disguise):
    x = routes.inputs("odd units")
    stored = DISGUISES[disguise](x)
    assert len(rows_in(as_bytes(stored), x)) > (2 if len(stored) == 3 else len(x) / 2)


def test_the_search_passes_means_of_ten_rows():
    x = routes.inputs("odd units")
    assert not rows_in(as_bytes(x.view(-1, 10, routes.COLUMNS).mean(1)), x)
