"""Versioned files: written atomically, checked for damage, and read without running any code from them."""

import glob
import os
import secrets
import shutil
import sys
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

# Stored files can hold NumPy scalars, which reach an optimiser's state through its learning rate.
_NUMPY_SCALARS = [
    np.float64(0).__reduce__()[0],
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8", "?")),
]


class CheckpointError(ValueError):
    """The file at a checkpoint's or an agent's path cannot be used. It has been left as it was."""


def plain(value: Any, *, lenient: bool = False) -> Any:
    """``value`` in the types that ``weights_only=True`` loads. With ``lenient``, dicts lose entries of other types."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, Tensor | torch.Size | torch.dtype | torch.device | Counter):
        return value
    if type(value) in (bool, int, float, complex, str, bytes):
        return value
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, list | tuple | set):
        kind = list if isinstance(value, list) else tuple if isinstance(value, tuple) else set
        return kind(plain(item, lenient=lenient) for item in value)
    if not isinstance(value, dict):
        raise TypeError(f"Expected tensors and plain values to save, got a {type(value).__name__}.")
    result: Any = OrderedDict() if isinstance(value, OrderedDict) else {}
    for key, item in value.items():
        try:
            result[plain(key)] = plain(item, lenient=lenient)
        except TypeError:
            if not lenient:
                raise
    if hasattr(value, "_metadata"):
        result._metadata = value._metadata
    return result


def write(path: Path, name: str, version: int, content: dict[str, Any]) -> None:
    """Replace the file at ``path`` whole, or else not at all. It keeps its permissions, and a link is followed."""
    path = path.resolve()
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise PermissionError(f"Expected {path} to be a regular file that may be written. It has not been changed.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")  # Each writer has its own.
    try:
        # Nobody else may open it before it has the permissions of the file that it replaces.
        with open(
            partial, "xb", opener=lambda to, flags: os.open(to, flags, 0o600 if path.exists() else 0o666)
        ) as file:
            _copy_permissions(path, partial)
            _save(plain({"format": name, "version": version, **content}), file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _copy_permissions(source: Path, target: Path) -> None:
    with suppress(FileNotFoundError):
        status = source.stat()
        for owner in (-1, status.st_uid) if sys.platform != "win32" else ():
            with suppress(PermissionError):  # Most users may change the group, and only root the owner.
                os.chown(target, owner, status.st_gid)
        shutil.copymode(source, target)


def _save(content: Any, file: BinaryIO) -> None:
    try:
        torch.save(content, file)
    except RuntimeError as error:  # After a failed write, torch fails to close its archive, and reports only that.
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def remove_partial_files(path: Path) -> None:
    """Delete what killed writers have left. Only for a caller that knows that nobody is writing to ``path``."""
    path = path.resolve()
    for partial in path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
        partial.unlink(missing_ok=True)


def read(path: Path, name: str, version: int, refuse: Callable[[str], CheckpointError]) -> dict[str, Any]:
    """The content, on the CPU, of a file of this format and of any version up to ``version``.

    ``refuse`` builds the error from a sentence about what is wrong.
    """
    if path.is_dir():
        raise refuse("it is a directory, not a file")
    with path.open("rb") as file:
        try:
            damaged = zipfile.ZipFile(file).testzip()  # torch.load does not look at the checksums.
            file.seek(0)
            with torch.serialization.safe_globals(_NUMPY_SCALARS):  # type: ignore[arg-type]
                content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            raise refuse(f"it is truncated, corrupt or foreign ({type(error).__name__})") from error
    if damaged:
        raise refuse("it is corrupt")
    if not isinstance(content, dict) or content.get("format") != name:
        raise refuse(f"it is a file of another kind, not written by {name}")
    if content.get("version") not in range(1, version + 1):
        raise refuse(
            f"it has format version {content.get('version')}, and this release reads up to version {version}; "
            "a newer gpytorch-degp may read it"
        )
    return content
