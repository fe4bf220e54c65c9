"""Checkpoint files: atomic, versioned, and loadable with ``weights_only=True``."""

import os
import zipfile
from pathlib import Path
from typing import Any

import torch

from . import distributed

FORMAT = "gpytorch_degp.checkpoint"
VERSION = 1


class CheckpointError(ValueError):
    """The file at the checkpoint's path cannot be resumed from. It has been left as it was."""


class Checkpoint:
    """The saved progress of one call to `fit`. Only rank 0 touches the file.

    Args:
        path: Where it lives, or None to save nothing.
        settings: Everything that has to be the same for a resumed run to be the same run.
    """

    def __init__(self, path: str | os.PathLike[str] | None, settings: dict[str, Any]) -> None:
        self.path = None if path is None else Path(path)
        self.settings = settings

    def load(self) -> dict[str, Any] | None:
        """The saved progress, on the CPU, or None if there is no file yet."""
        if self.path is None:
            return None
        outcome: Any = None
        if distributed.rank() == 0:
            try:
                outcome = self._read(self.path)
            except (CheckpointError, OSError) as error:
                outcome = error  # Raised on every rank, so that none is left waiting.
        outcome = distributed.agree(outcome)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _read(self, path: Path) -> dict[str, Any] | None:
        def refuse(problem: str) -> CheckpointError:
            return CheckpointError(
                f"Cannot resume from the checkpoint {path}: {problem}. The file is unchanged. To start a new "
                "run, move it away or pass another path."
            )

        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            return None
        if path.is_dir():
            raise refuse("expected a file, got a directory")
        try:
            with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums.
                damaged = archive.testzip()
            content = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:
            raise refuse(f"it is truncated, corrupt or not a checkpoint ({type(error).__name__})") from error
        if damaged:
            raise refuse("it is corrupt")
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise refuse("it was not written by gpytorch_degp.fit")
        if content.get("version") != VERSION:
            raise refuse(
                f"it has format version {content.get('version')}, and this release reads version {VERSION}; "
                "a newer gpytorch-degp may read it"
            )
        for name, value in self.settings.items():
            if (saved := content["settings"].get(name, value)) != value:
                raise refuse(f"it is from a run with different {name} ({saved!r} then, {value!r} now)")
        return content["progress"]

    def save(self, progress: dict[str, Any]) -> None:
        if self.path is None or distributed.rank() != 0:
            return
        partial = self.path.with_name(self.path.name + ".partial")
        with partial.open("wb") as file:
            torch.save({"format": FORMAT, "version": VERSION, "settings": self.settings, "progress": progress}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.path)
