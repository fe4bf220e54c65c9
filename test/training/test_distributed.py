import socket
import subprocess
import sys
from pathlib import Path

import torch

from test.training.ddp_worker import one_step


def test_two_processes_under_torchrun(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", *launcher, "-m", "test.training.ddp_worker", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=400)

    first, second = (torch.load(tmp_path / f"results-{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first["resumed"], first["unbroken"], rtol=0, atol=0)
    torch.testing.assert_close(first["one step"], one_step())
    assert [path.name for path in tmp_path.glob("checkpoint*")] == ["checkpoint-0.pt"]
