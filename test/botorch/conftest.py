import copy

import pytest

from test.botorch.problems import fitted, observations


@pytest.fixture(autouse=True)
def _no_compiler(monkeypatch):
    """BoTorch would spend a minute compiling a faster hypervolume. Its Python version takes the same samples."""
    monkeypatch.setattr("botorch.acquisition.multi_objective.logei._load_attempted", True, raising=False)


@pytest.fixture(scope="session")
def _models():
    return {outputs: fitted(*observations(outputs=outputs)) for outputs in (1, 2)}


@pytest.fixture
def single(_models):
    return copy.deepcopy(_models[1])


@pytest.fixture
def double(_models):
    return copy.deepcopy(_models[2])


@pytest.fixture(params=[1, 2], ids=["one outcome", "two outcomes"])
def model(request, _models):
    return copy.deepcopy(_models[request.param])
