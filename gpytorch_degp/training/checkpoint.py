"""Checkpoint files: one run at a time, and only the run that wrote them."""

import os
import tempfile
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import filelock

from .._internal import processes
from .._internal import storage as _storage
from .._internal.storage import CheckpointError
from ..formats.checkpoint import NAME, VERSION, upgrade
from . import distributed

T = TypeVar("T")


class _UnwritableError(CheckpointError, OSError):
    pass


class Checkpoint:
    """The saved progress of one call to `fit`. Only rank 0 touches the file, and holds its lock while entered.

    If the members are divided among processes, each has a file of its own, named after its rank.

    Args:
        path: Where it lives, or None to save nothing.

    Attributes:
        probe: Its result is stored with each save, under ``probe``.
    """

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self.path = None if path is None else Path(path)
        self._divided, self._saves = distributed.divides_members(), 0
        if self.path is not None and self._divided:
            self.path = self.path.with_name(f"{self.path.name}.{processes.rank() + 1}-of-{processes.count()}")
        self._left_to_defaults: Collection[str] = ()
        self.probe: Callable[[], Any] = dict
        self._settings: dict[str, Any] = {}
        self._lock: filelock.BaseFileLock | None = None
        self._unwritable: OSError | None = None

    def __enter__(self) -> Self:
        self._on_rank_0(self._acquire)
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock is not None:
            with suppress(OSError):  # Windows deletes it on release instead.
                Path(self._lock.lock_file).unlink()
            self._lock.release()

    def _acquire(self, path: Path) -> None:
        # The system frees this lock when its process dies, so a file that a killed run leaves is no obstacle.
        lock = filelock.FileLock(f"{path.resolve()}.lock", timeout=0)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._lock = lock.acquire().lock  # type: ignore[assignment]
            _storage.remove_partial_files(path)
            if path.exists() and not os.access(path, os.W_OK):
                raise PermissionError("it is read-only")
            with tempfile.TemporaryFile(dir=path.resolve().parent, buffering=0) as probe:
                probe.write(b"\0")
        except filelock.Timeout:
            raise CheckpointError(f"Another run is using the checkpoint {path}. Give each run its own path.") from None
        except OSError as error:  # A finished run can still be read.
            self._unwritable = error

    def _on_rank_0(self, action: Callable[[Path], T]) -> T | None:
        """Its error is raised on every rank, so that none is left waiting."""
        if self.path is None:
            return None
        outcome: Any = None
        if processes.row_share() == 0:
            try:
                outcome = action(self.path)
            except (CheckpointError, OSError) as error:
                outcome = error
        if self._divided:
            errors = processes.gather(outcome if isinstance(outcome, Exception) else None)
            outcome = next(filter(None, errors), outcome)
        else:
            outcome = processes.agree(outcome)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def load(self, settings: dict[str, Any], left_to_defaults: Collection[str]) -> dict[str, Any] | None:
        """The saved progress, on the CPU, or None if there is no file yet.

        Args:
            settings: Everything that has to be the same for a resumed run to be the same run.
            left_to_defaults: The names of those that the caller did not choose.
        """
        self._settings, self._left_to_defaults = settings, left_to_defaults
        progress = self._on_rank_0(self._read)
        if self.path is None or not self._divided:
            return progress
        latest = max(processes.gather(self._saves))

        def catch_up(path: Path) -> dict[str, Any] | None:
            if self._saves == latest:
                return progress
            staged = self._read(_staged(path))
            if self._saves != latest:
                raise CheckpointError(
                    f"Cannot resume from {path}: it is missing, or older than the other ranks' files."
                )
            os.replace(_staged(path), path)
            return staged

        return self._on_rank_0(catch_up)

    def refusal(self, problem: str) -> CheckpointError:
        return CheckpointError(
            f"Cannot resume from the checkpoint {self.path}: {problem}. The file is unchanged. To start a new "
            "run, move it away or pass another path."
        )

    def _read(self, path: Path) -> dict[str, Any] | None:
        content = None
        if os.path.exists(path):
            content = upgrade(_storage.read(path, NAME, VERSION, self.refusal), self._left_to_defaults)
            for name, value in self._settings.items():
                if (saved := content["settings"].get(name, value)) != value:
                    raise self.refusal(f"it is from a run with different {name} ({saved!r} then, {value!r} now)")
        if self._unwritable is not None and (content is None or "result" not in content["progress"]):
            raise _UnwritableError(f"Cannot write the checkpoint {path}: {self._unwritable}. Pass another path.")
        self._saves = content.get("saves", 0) if content else self._saves
        return content and content["progress"]

    def save(self, progress: dict[str, Any]) -> None:
        content = {"settings": self._settings, "progress": progress | {"probe": self.probe()}}
        if self.path is not None and self._divided:
            # No file is replaced until all ranks have written theirs, so a kill at any moment leaves a whole set.
            self._saves += 1
            self._on_rank_0(
                lambda path: _storage.write(_staged(path), NAME, VERSION, {**content, "saves": self._saves})
            )
            self._on_rank_0(lambda path: os.replace(_staged(path), path))
        elif self.path is not None and processes.row_share() == 0:
            _storage.write(self.path, NAME, VERSION, content)


def _staged(path: Path) -> Path:
    return path.with_name(f"{path.name}.next")
