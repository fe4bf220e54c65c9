"""Finding out whether a step can be recorded, and turning its checks into flags that stay on the device.

A check is a Boolean that Python reads from a tensor. A rehearsal runs the step as usual and notes each answer. A
recording gets the same answers without reading, and keeps whether the tensor still agrees. That covers the
package's checks, the status of a Cholesky factorisation, and any ``if tensor:`` in a user's network.
"""

import random
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_READS = (aten._local_scalar_dense.default, aten.is_nonzero.default, aten.equal.default)
_MASK_WRITES = (aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
# These read a status back within the call. `linalg.cholesky`, `inv` and `solve` end in the first.
_WAITS = (
    *("_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig", "linalg_lstsq", "linalg_pinv"),
    *("linalg_matrix_exp", "cholesky", "cholesky_inverse"),
)
_TORCH = str(Path(torch.__file__).parent)


class NotCapturable(RuntimeError):
    """The message completes "The step runs eagerly, because"."""


def _condition(function: Any, args: Sequence[Any], device: torch.device) -> Tensor | None:
    """The Boolean on the device that this call would read, if it is such a call."""
    if function not in _READS or args[0].device.type != device.type:
        return None
    if function is aten.equal.default:
        return (args[0] == args[1]).all() if args[0].shape == args[1].shape else None
    return args[0].bool().reshape(()) if function is aten.is_nonzero.default or args[0].dtype == torch.bool else None


def _differ_in_shape(function: Any, args: Sequence[Any]) -> bool:
    """Whether this is a test of equality that the shapes decide, so that nothing is read."""
    return function is aten.equal.default and args[0].shape != args[1].shape


def _obstacle(function: Any, args: Sequence[Any], result: Any, device: torch.device) -> str | None:
    """Why a graph could not repeat this call."""
    if _differ_in_shape(function, args):
        return None
    inputs, outputs = ([t for t in tree_leaves(part) if isinstance(t, Tensor)] for part in (args, result))
    on_device = any(t.device.type == device.type for t in inputs)
    if on_device and torch.Tag.data_dependent_output in function.tags:
        return "it reads a number back from the device"
    if on_device and (function.overloadpacket.__name__ in _WAITS or args[-1].get("check_errors")):
        return "it waits for the device to check a factorisation"
    indices = args[1] if function is aten.index.Tensor or function in _MASK_WRITES else None
    masked = indices is not None and any(i is not None and i.dtype == torch.bool for i in indices)
    if on_device and (masked or (indices is None and torch.Tag.dynamic_output_shape in function.tags)):
        return "the shape of a tensor depends on the data"
    on_host = [t for t in inputs + outputs if t.device.type != device.type]
    if on_host and torch.Tag.nondeterministic_seeded in function.tags and not on_device:
        return "it draws random numbers on the CPU"
    if on_host and function._schema.is_mutable and inputs[0].device.type != device.type:
        return "it updates a tensor on the CPU"
    if function is aten.lift_fresh.default and on_device and device.type != "cpu":
        return "it makes a tensor on the device from Python values"
    copies = function in (aten._to_copy.default, aten.copy_.default)
    if any(t.dim() or copies for t in on_host) and len(on_host) < len(inputs + outputs):
        return "it copies a tensor between the CPU and the device"
    return None


def _place() -> str:
    frames = [frame for frame in traceback.extract_stack() if frame.filename != __file__]
    frame = [frame for frame in frames if not frame.filename.startswith(_TORCH)][-1]
    return f"{Path(frame.filename).name}, line {frame.lineno}"


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise a compiled member would run uncompiled.


class Rehearsal(_Mode):
    """Watches a step run.

    Attributes:
        answers: What each check found.
        obstacle: The first thing that a graph could not repeat, or None.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.answers: list[bool] = []
        self.obstacle: str | None = None

    def watch(self, step: Callable[[], Any]) -> Any:
        before = _host_random_state()
        with self:
            result = step()
        if self.obstacle is None and _host_random_state() != before:
            self.obstacle = "it draws random numbers from Python or NumPy"
        return result

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if _condition(function, args, self.device) is not None:
            self.answers.append(bool(result))
        elif self.obstacle is None and hasattr(function, "tags"):
            obstacle = _obstacle(function, (*args, kwargs or {}), result, self.device)
            self.obstacle = obstacle and f"{obstacle} ({function.__name__} in {_place()})"
        return result


def _host_random_state() -> Any:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


class Guards(_Mode):
    """Gives a step's checks the answers of its rehearsal, and reads nothing."""

    def __init__(self, device: torch.device, answers: Sequence[bool]) -> None:
        super().__init__()
        self.device, self._answers = device, answers
        self._surprises: list[Tensor] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _differ_in_shape(function, args):
            return False
        if (condition := _condition(function, args, self.device)) is None:
            return function(*args, **(kwargs or {}))
        if len(self._surprises) == len(self._answers):
            raise NotCapturable("it does not take the same path each time")
        answer = self._answers[len(self._surprises)]
        self._surprises.append(condition != answer)
        return answer

    def surprised(self) -> Tensor:
        """Whether any check would have come out otherwise."""
        if len(self._surprises) != len(self._answers):
            raise NotCapturable("it does not take the same path each time")
        return torch.stack([*self._surprises, torch.zeros((), dtype=torch.bool, device=self.device)]).any()
