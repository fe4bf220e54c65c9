"""Reads a pickle of a whole model without the classes of ours that it names, which may have moved or changed."""

import bz2
import gzip
import io
import lzma
import os
import pickle
import types
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from joblib.numpy_pickle import NumpyUnpickler
from torch import nn

from .stand_ins import StandIn

_PACKAGE = __name__.partition(".")[0]
_DECOMPRESS: dict[bytes, Callable[[bytes], bytes]] = {
    b"\x78": zlib.decompress,
    b"\x1f\x8b": gzip.decompress,
    b"BZ": bz2.decompress,
    b"\xfd7zXZ": lzma.decompress,
    b"\x5d\x00": lzma.decompress,
}
"""The first bytes of each kind of file that ``joblib.dump`` compresses."""


def state_from_pickle(path: str | os.PathLike[str]) -> Any:
    """The state dict of a whole model that any release pickled, to load into the same model built today.

    Your own classes need not be importable. As any unpickling can, this runs code that the file names, so use it only
    on files that you trust.

    Args:
        path: A file from ``pickle``, ``torch.save`` or ``joblib``, of a model or a likelihood.

    Returns:
        Its state dict, on the CPU. For a file of a tuple, list or dict, the same with each module's state in its place.

    Example:
        >>> def build():
        ...     return degp.DeepEnsembleGP(degp.MLPEnsemble(2, (8,), 1, num_members=3), degp.NNGPKernel(depth=1))
        >>> torch.save(build(), "whole.pt")
        >>> build().load_state_dict(state_from_pickle("whole.pt"))
        <All keys matched successfully>
    """
    try:
        content = _unpickled(Path(path))
    except (pickle.UnpicklingError, EOFError, KeyError, zlib.error, lzma.LZMAError) as error:
        raise ValueError(f"Expected a pickled model, but {path} is damaged or of another kind: {error!r}.") from error
    if not _holds_module(content):
        raise ValueError(
            f"Expected a pickled model, but {path} holds a {type(content).__name__} without one. Open a state dict "
            "with torch.load, and an estimator with pickle.load."
        )
    return _states(content)


def _unpickled(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        module = types.ModuleType(__name__)
        vars(module).update(Unpickler=_TorchUnpickler)
        return torch.load(path, map_location="cpu", pickle_module=module, weights_only=False)
    data = path.read_bytes()
    for start, decompress in _DECOMPRESS.items():
        if data.startswith(start):
            data = decompress(data)
            break
    return _JoblibUnpickler(str(path), io.BytesIO(data), ensure_native_byte_order=True).load()


class _TorchUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _replacement(super().find_class, module, name)


class _JoblibUnpickler(NumpyUnpickler):
    """It reads plain pickles too."""

    def find_class(self, module: str, name: str) -> Any:
        return _replacement(super().find_class, module, name)


def _replacement(find: Callable[[str, str], Any], module: str, name: str) -> Any:
    """Other packages' classes are themselves. Ours, their subclasses and those that are gone become stand-ins."""
    if _is_ours(module):
        return StandIn.named(name)
    if (module, name) == ("torch.storage", "_load_from_bytes"):
        return lambda data: torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
    try:
        found = find(module, name)
    except (ImportError, AttributeError):
        return StandIn.named(name)
    if found is getattr:
        return _attribute
    bases = [base.__name__ for base in found.__mro__ if _is_ours(base.__module__)] if isinstance(found, type) else []
    return StandIn.named(name, *bases) if bases else found


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == _PACKAGE


def _attribute(owner: Any, name: str) -> Any:
    """A pickle stores a bound method as a call of ``getattr``. A stand-in lacks the method, which is never called."""
    return getattr(owner, name, StandIn)


def _is_module(value: Any) -> bool:
    return value.was_module if isinstance(value, StandIn) else isinstance(value, nn.Module)


def _holds_module(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return any(map(_holds_module, value.values() if isinstance(value, dict) else value))
    return _is_module(value)


def _states(value: Any) -> Any:
    if type(value) is dict:
        return {key: _states(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_states, value))
    return value.state_dict() if _is_module(value) else value
