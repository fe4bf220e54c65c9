"""What the benchmarks share."""

import mmap
import re

import numpy as np

from examples.benchmarks.common import added_memory
from test.helpers import ROOT


def test_added_memory_counts_what_the_call_touched():
    def touch():  # Fresh pages, as the allocator may hand out memory that earlier tests left resident.
        array = np.frombuffer(mmap.mmap(-1, 8 * 10**7))
        array[:] = 1
        return array

    array, added = added_memory(touch)
    assert 0.9 * array.nbytes < added < 2 * array.nbytes


def test_the_index_lists_every_command_and_its_links_exist():
    folder = ROOT / "examples/benchmarks"
    index = (folder / "README.md").read_text(encoding="utf-8")
    commands = [path for path in folder.glob("*/*.py") if '"__main__"' in path.read_text(encoding="utf-8")]
    assert commands and [path for path in commands if f"`{path.parent.name}.{path.stem}`" not in index] == []
    assert [link for link in re.findall(r"\]\(([^)#]+)", index) if not (folder / link).exists()] == []
