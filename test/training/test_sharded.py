import pytest
import torch

from test.helpers import ROOT, results_of_two_processes
from test.training.sharded_worker import from_factory, train


def test_members_on_two_processes_equal_those_on_one(tmp_path):
    first, second = results_of_two_processes("test.training.sharded_worker", tmp_path)
    members, outcomes = train()
    for run in ("unbroken", "captured", "resumed"):
        assert (list(first[run][0]), list(second[run][0])) == ([0, 1, 2], [3, 4])
        torch.testing.assert_close(first[run][0] | second[run][0], members, rtol=1e-7, atol=1e-9)
        torch.testing.assert_close([first[run][1], second[run][1]], [outcomes, outcomes], rtol=1e-5, atol=1e-6)
    torch.testing.assert_close([first["factory"], second["factory"]], [from_factory()] * 2)
    # The fixture is `train` after two epochs.
    stored = torch.load(ROOT / "test/fixtures/sharded_v2.pt.1-of-2")["progress"]["current"]["history"]["loss"]
    assert first["version 2"][1][-1][:-1].tolist() == pytest.approx(stored)
    torch.testing.assert_close(first["version 2"][1], second["version 2"][1])
    assert "targets" in first["other targets"] and "targets" in second["other targets"]
    assert "same rows" in first["other rows"] and "same rows" in second["other rows"]

    # With the rows divided instead, the captured step averages gradients as DistributedDataParallel does.
    torch.testing.assert_close(first["rows"][1], first["rows"][0])
    torch.testing.assert_close(first["rows"][1], second["rows"][1], rtol=0, atol=0)
