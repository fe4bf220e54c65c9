import torch

from test.helpers import results_of_two_processes
from test.training.ddp_worker import one_step


def test_two_processes_under_torchrun(tmp_path):
    first, second = results_of_two_processes("test.training.ddp_worker", tmp_path)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first["resumed"], first["unbroken"], rtol=0, atol=0)
    torch.testing.assert_close(first["one step"], one_step())
    assert [path.name for path in tmp_path.glob("checkpoint*")] == ["checkpoint-0.pt"]
