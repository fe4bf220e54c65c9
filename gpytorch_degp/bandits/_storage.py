"""An agent's file: atomic, versioned, and loadable with ``weights_only=True``."""

import os
import zipfile
from pathlib import Path
from typing import Any

import torch

from ..training import CheckpointError

FORMAT = "gpytorch_degp.bandit"
VERSION = 1


def write(path: Path, state: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            torch.save({"format": FORMAT, "version": VERSION, **state}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> dict[str, Any]:
    problem = f"Expected an agent written by ThompsonSampling.save at {path}, got"
    with path.open("rb") as file:
        try:
            damaged = zipfile.ZipFile(file).testzip()  # torch.load does not look at the checksums.
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            raise CheckpointError(f"{problem} a truncated, corrupt or foreign file.") from error
    if damaged:
        raise CheckpointError(f"{problem} a corrupt file.")
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise CheckpointError(f"{problem} a file of another kind.")
    if content.get("version") != VERSION:
        raise CheckpointError(
            f"{problem} format version {content.get('version')}. This release reads version {VERSION}; a newer "
            "gpytorch-degp may read it."
        )
    return content
