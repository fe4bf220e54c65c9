"""Keeping a training step's memory from one step to the next."""

import torch

_BLOCK_BYTES = 2**25 - 2**16


def keep_freed_memory() -> None:
    """Allocate and free one block of 32 MB, which is never touched.

    glibc hands free memory back to the system once there is twice as much as the largest block that it has seen freed
    (see M_MMAP_THRESHOLD in ``man mallopt``). A step of many members frees more than that, and the next one then spends
    up to a third of its time in page faults. This has the effect that any tensor of that size has, and no other.
    """
    torch.empty(_BLOCK_BYTES, dtype=torch.uint8, device="cpu")
