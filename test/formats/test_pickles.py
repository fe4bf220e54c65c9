"""`state_from_pickle` recovers the state dict that a release would have given for the same model."""

import gzip
import pickle
import sys

import joblib
import numpy as np
import pytest
import torch
from torch import nn

from gpytorch_degp.formats import state_from_pickle
from test.formats import cases
from test.formats.stored import LATEST, assert_predicts, read, releases
from test.helpers import ROOT

PICKLED = releases({name: case.since for name, case in cases.MODELS.items() if case.pickled})
GUARDS = ("setting__dropout_rates", "setting__num_uncertain_weights")
"""They only guard against a model that was built in another way, and are not recovered."""


def assert_same(found, stored):
    """A pickle of release 1 holds settings that its state dict lacked. A setting that is left out counts as 0."""
    assert [key for key in stored.keys() - found.keys() if not key.endswith(GUARDS) and stored[key].any()] == []
    assert [key for key in found.keys() - stored.keys() if "setting_" not in key] == []
    for key in found.keys() & stored.keys():
        if isinstance(stored[key], torch.Tensor):
            torch.testing.assert_close(found[key], stored[key], rtol=0, atol=0, equal_nan=True, msg=key)
    for prefix, metadata in stored._metadata.items():
        for name in metadata.keys() & {"seen_rows", "ordinary_rows"}:
            torch.testing.assert_close(found._metadata[prefix][name], metadata[name], rtol=0, atol=0)


@pytest.mark.parametrize(("release", "name"), PICKLED)
def test_a_pickle_gives_the_state_that_its_release_did_and_predicts_as_it_did(release, name, stored):
    case, folder = cases.MODELS[name], stored(release, "models", name)
    found, expected = state_from_pickle(folder / "whole.pkl"), read(folder / "state.pt")
    pair = case.built(seed=1)
    for part, module in zip(("model", "likelihood"), pair, strict=True):
        assert_same(found[part], expected[part])
        module.load_state_dict(found[part])
    assert_predicts(case.predictions(*pair), folder)


@pytest.mark.parametrize("file", ["whole.pt", "whole.joblib", "compressed.joblib"])
@pytest.mark.parametrize("release", range(1, LATEST + 1))
def test_it_reads_the_files_of_torch_and_joblib(release, file, stored):
    folder = stored(release, "models", "members")
    assert_same(state_from_pickle(folder / file), read(folder / "state.pt")["model"])


@pytest.mark.parametrize(("release", "name"), releases(cases.SURROGATES))
def test_a_pickled_botorch_model_predicts_as_it_did(release, name, stored):
    folder, model = stored(release, "surrogates", name), cases.surrogate(name)
    found = state_from_pickle(folder / "whole.pt")
    assert_same(found, read(folder / "state.pt"))
    model.load_state_dict(found)
    assert_predicts(cases.posterior(name, model), folder)


def test_a_model_class_of_the_users_may_be_importable(stored, monkeypatch):
    folder = stored(3, "models", "inducing, lmc")
    monkeypatch.setitem(sys.modules, "cases", cases)  # The module's name when the file was written.
    assert_same(state_from_pickle(folder / "whole.pkl")["model"], read(folder / "state.pt")["model"])


@pytest.mark.parametrize("name", ["inducing, given", "remainder", "family positive", "anchored", "single"])
def test_a_pickle_of_today_gives_todays_state(name, tmp_path):
    case = cases.MODELS[name]
    pair = case.built(seed=0)
    case.train(*pair, case.data)
    for module in pair:
        (tmp_path / "file").write_bytes(pickle.dumps(module))
        torch.testing.assert_close(state_from_pickle(tmp_path / "file"), module.state_dict(), rtol=0, atol=0)


def test_a_pickle_of_a_later_release_is_refused(tmp_path):
    module = nn.Linear(1, 1)
    module._state_version = 99
    torch.save(module, tmp_path / "file")
    with pytest.raises(ValueError, match="Upgrade"):
        state_from_pickle(tmp_path / "file")


class WithArray(nn.Linear):
    def get_extra_state(self):
        return self.array


@pytest.mark.parametrize("compress", [0, "gzip", "bz2", "xz", "lzma"])
def test_a_users_module_keeps_its_own_way_of_saving(compress, tmp_path):
    module = WithArray(2, 1)
    module.array = np.arange(3.0)
    joblib.dump([module, "a note"], tmp_path / "file", compress=compress)
    state, note = state_from_pickle(tmp_path / "file")
    assert note == "a note" and torch.equal(state["weight"], module.weight)
    assert state["_extra_state"].tolist() == [0, 1, 2]


def test_other_files_are_refused(stored, tmp_path):
    folder = stored(3, "models", "members")
    estimators = gzip.decompress((ROOT / "test/fixtures/estimators_v3.pkl.gz").read_bytes())
    for content in (pickle.dumps({"a": 1}), (folder / "state.pt").read_bytes(), estimators):
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(ValueError, match="without one"):
            state_from_pickle(tmp_path / "file")
    for content in (b"", b"name,age\n", (folder / "whole.pkl").read_bytes()[:3000]):
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(ValueError, match="damaged or of another kind"):
            state_from_pickle(tmp_path / "file")
