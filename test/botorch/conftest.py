import copy
from functools import cache

import pytest

from test.botorch.problems import fitted, observations


@pytest.fixture(autouse=True)
def _no_compiler(monkeypatch):
    """BoTorch would spend a minute compiling a faster hypervolume. Its Python version takes the same samples."""
    monkeypatch.setattr("botorch.acquisition.multi_objective.logei._load_attempted", True, raising=False)


@cache
def _model(outputs, remainder):
    return fitted(*observations(outputs=outputs), remainder=remainder)


@pytest.fixture(params=[False, True], ids=["members alone", "remainder"])
def remainder(request):
    return request.param


@pytest.fixture
def single(remainder):
    return copy.deepcopy(_model(1, remainder))


@pytest.fixture
def double(remainder):
    return copy.deepcopy(_model(2, remainder))


@pytest.fixture(params=[1, 2], ids=["one outcome", "two outcomes"])
def model(request, remainder):
    return copy.deepcopy(_model(request.param, remainder))
