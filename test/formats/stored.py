"""Reads what `write.py` stored."""

import torch

LATEST = 4
"""The last release that has an archive in ``fixtures``."""


def releases(first):
    """Each case with each release that stored it, given the first of those."""
    return [(release, name) for name, since in first.items() for release in range(since, LATEST + 1)]


def read(path):
    return torch.load(path, weights_only=True)


def assert_predicts(found, folder):
    """To the rounding of float32. A familiarity is a rank, which rounding can move by one."""
    for name, expected in read(folder / "expected.pt").items():
        assert name in found, f"The prediction has lost its {name}."
        tolerance = 0.03 if name == "familiarity" else 1e-5 * max(1.0, expected.abs().median().item())
        torch.testing.assert_close(
            found[name], expected, rtol=1e-3, atol=tolerance, check_dtype=False, msg=lambda text, n=name: f"{n}: {text}"
        )
