"""The plumbing that every layer shares: files, random state and modes."""

import os
import stat
import sys
import threading

import pytest
import torch
from torch import nn

from gpytorch_degp._internal import storage
from gpytorch_degp._internal.modes import copy_module, evaluating
from gpytorch_degp._internal.random import seeded, take_turns, unseeded

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="It needs POSIX permissions and limits.")


def write(path, value):
    storage.write(path, "test", 1, {"value": value})


def read(path):
    return storage.read(path, "test", 1, storage.CheckpointError)["value"]


@posix_only
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_follows_a_link_and_keeps_the_files_mode(mode, tmp_path):
    write(path := tmp_path / "real.pt", 1)
    path.chmod(mode)
    (link := tmp_path / "link.pt").symlink_to(path)
    write(link, 2)
    assert link.is_symlink() and read(path) == 2 and stat.S_IMODE(path.stat().st_mode) == mode


@posix_only
def test_saving_does_not_replace_what_is_no_regular_file(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with pytest.raises(OSError, match="regular file"):
        write(path, 1)
    assert path.is_fifo()


def test_a_writer_that_is_overtaken_still_leaves_a_whole_file(tmp_path, monkeypatch):
    path, save = tmp_path / "file.pt", torch.save

    def overtaken(content, file):
        monkeypatch.setattr(torch, "save", save)
        write(path, torch.zeros(1000))
        save(content, file)

    monkeypatch.setattr(torch, "save", overtaken)
    write(path, 1)
    assert read(path) == 1 and list(tmp_path.iterdir()) == [path]


def test_a_full_disk_is_reported_as_such_and_the_old_file_stays(tmp_path, monkeypatch):
    class Full:
        def write(self, data):
            raise OSError(28, "No space left on device")

        def flush(self):
            pass

    write(path := tmp_path / "file.pt", 1)
    monkeypatch.setattr(torch, "save", lambda content, _, save=torch.save: save(content, Full()))
    with pytest.raises(OSError, match="No space"):
        write(path, torch.zeros(1000))
    assert read(path) == 1 and list(tmp_path.iterdir()) == [path]


def test_overlapping_evaluations_keep_the_mode_until_the_last_one_ends():
    network = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout().eval())
    first, second = evaluating(network), evaluating(network)
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert not network[0].training
    second.__exit__(None, None, None)
    assert [module.training for module in network.modules()] == [True, True, False]


def test_a_copy_that_shares_frozen_weights_can_be_converted_alone():
    network = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1))
    copy = copy_module(network, share_frozen=True)
    assert [a.weight.data_ptr() == b.weight.data_ptr() for a, b in zip(copy, network, strict=True)] == [True, False]
    copy.double()
    assert network[0].weight.dtype == torch.float32


def test_seeded_blocks_that_take_turns_draw_what_they_would_alone():
    def draws(seed, between):
        with seeded(seed):
            return [(torch.rand(()).item(), between())[0] for _ in range(3)]

    def let_the_other_thread_finish():
        if other.ident is None:
            other.start()
        while other.is_alive():
            take_turns()

    before, found = torch.get_rng_state(), []
    other = threading.Thread(target=lambda: found.append(draws(2, take_turns)))
    found.append(draws(1, let_the_other_thread_finish))
    assert found == [draws(2, int), draws(1, int)] and torch.equal(torch.get_rng_state(), before)


def test_draws_in_an_unseeded_block_are_the_callers():
    torch.manual_seed(0)
    expected = torch.rand(()), torch.rand(())
    torch.manual_seed(0)
    with seeded(1), unseeded():
        first = torch.rand(())
    assert (first, torch.rand(())) == expected
