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
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .stand_ins import StandIn
from .state_dict import VERSION

Finder = Callable[[str, str], Any]
"""From the module and the name in a pickle to what they stand for."""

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
        content = _unpickled(Path(path), _without_our_classes)
    except (pickle.UnpicklingError, EOFError, KeyError, zlib.error, lzma.LZMAError) as error:
        raise ValueError(f"Expected a pickled model, but {path} is damaged or of another kind: {error!r}.") from error
    if not (modules := list(_modules_in(content))):
        raise ValueError(
            f"Expected a pickled model, but {path} holds a {type(content).__name__} without one. Open a state dict "
            "with torch.load, and an estimator with pickle.load."
        )
    version = max(vars(part).get("_state_version", 0) for module in modules for part in module.modules())
    if version > VERSION:
        raise ValueError(f"Expected a format up to {VERSION}, but {path} has {version}. Upgrade {_PACKAGE}.")
    return _states(_unpickled(Path(path), _if_importable) if version == VERSION else content)


def _unpickled(path: Path, resolve: Callable[[Finder, str, str], Any]) -> Any:
    from joblib.numpy_pickle import NumpyUnpickler  # Here, as it is slow to import.

    class TorchUnpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return resolve(super().find_class, module, name)

    class JoblibUnpickler(NumpyUnpickler):  # It reads plain pickles too.
        def find_class(self, module: str, name: str) -> Any:
            return resolve(super().find_class, module, name)

    if zipfile.is_zipfile(path):
        module = types.ModuleType(__name__)
        vars(module).update(Unpickler=TorchUnpickler)
        return torch.load(path, map_location="cpu", pickle_module=module, weights_only=False)
    data = path.read_bytes()
    for start, decompress in _DECOMPRESS.items():
        if data.startswith(start):
            data = decompress(data)
            break
    return JoblibUnpickler(str(path), io.BytesIO(data), ensure_native_byte_order=True).load()


def _if_importable(find: Finder, module: str, name: str) -> Any:
    """What the pickle names, or a stand-in if that is gone."""
    if (module, name) == ("torch.storage", "_load_from_bytes"):
        return lambda data: torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
    try:
        found = find(module, name)
    except (ImportError, AttributeError):
        return StandIn.named(name)
    return _attribute if found is getattr else found


def _without_our_classes(find: Finder, module: str, name: str) -> Any:
    """Our classes and their subclasses become stand-ins too."""
    if _is_ours(module):
        return StandIn.named(name)
    found = _if_importable(find, module, name)
    if not isinstance(found, type) or issubclass(found, StandIn):
        return found
    bases = [base.__name__ for base in found.__mro__ if _is_ours(base.__module__)]
    return StandIn.named(name, *bases) if bases else found


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == _PACKAGE


def _attribute(owner: Any, name: str) -> Any:
    """A pickle stores a bound method as a call of ``getattr``. A stand-in lacks the method, which is never called."""
    return getattr(owner, name, StandIn)


def _is_module(value: Any) -> bool:
    return value.was_module if isinstance(value, StandIn) else isinstance(value, nn.Module)


def _modules_in(value: Any) -> Iterator[nn.Module]:
    if type(value) in (dict, list, tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _modules_in(part)
    elif _is_module(value):
        yield value


def _states(value: Any) -> Any:
    if type(value) is dict:
        return {key: _states(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_states, value))
    return value.state_dict() if _is_module(value) else value
