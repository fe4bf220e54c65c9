"""A pretend CUDA device, for machines without one.

Tensors stay in host memory, so all arithmetic is real, but they say that they are on ``cuda:0``. Each call that CUDA
would refuse is noted in ``faults``, with the line that made it. It cannot see streams, graphs, NCCL or built-in
backward kernels.
"""

import sys
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

CUDA = torch.device("cuda", 0)
_ANY_DEVICES = {"copy_", "_foreach_copy_", "expand_as", "view_as", "reshape_as", "_has_compatible_shallow_copy_type",
                "__set__", "is_same_size", "result_type", "module_load", "__deepcopy__", "__setstate__"}  # fmt: skip
_NO_HOST_SCALARS = {"cat", "stack", "equal", "allclose", "searchsorted", "bucketize", "column_stack", "hstack", "isin",
                    "einsum", "matmul", "lerp", "addcmul", "addcdiv", "broadcast_tensors"}  # fmt: skip
_PRODUCTS = {"matmul", "mm", "bmm", "mv", "dot", "einsum", "addmm", "baddbmm", "linear", "__rmatmul__"}


def _tensors(value, found):
    if isinstance(value, Tensor):
        found.append(value)
    elif isinstance(value, (list, tuple)):
        for part in value:
            _tensors(part, found)
    elif isinstance(value, dict):
        _tensors(list(value.values()), found)
    return found


def there(tensor):
    """Whether the tensor is on the pretend device. Its storage has the mark, so views share it."""
    with torch._C.DisableTorchFunction():
        try:
            while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
                tensor = torch._C._functorch.get_unwrapped(tensor)
            return "on_device" in vars(tensor.untyped_storage())
        except (RuntimeError, NotImplementedError):
            return "on_device" in vars(tensor)


def _put(value):
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(value, []):
            try:
                while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
                    tensor = torch._C._functorch.get_unwrapped(tensor)
                tensor.untyped_storage().on_device = True
            except (RuntimeError, NotImplementedError):
                tensor.on_device = True
    return value


def _place():
    """The line that made the call, and the package's lines that led to it."""
    frame, ours, first = sys._getframe(1), [], None
    while frame is not None and len(ours) < 3:
        name = frame.f_code.co_filename
        if "/gpytorch_degp/" in name:
            ours.append(f"{name.rpartition('/gpytorch_degp/')[2]}:{frame.f_lineno}")
        elif not ours and first is None and name != __file__:
            first = f"{name.rpartition('site-packages/')[2]}:{frame.f_lineno}"
        frame = frame.f_back
    return " < ".join(([first] if first else []) + ours)


def _is_cuda(device):
    return isinstance(device, (str, torch.device)) and str(device).startswith("cuda")


class PretendCuda(TorchFunctionMode):
    """``faults`` counts the calls that CUDA refuses."""

    def __init__(self):
        super().__init__()
        self.faults, self.in_backward = Counter(), False
        self.by_default = False  # As after torch.set_default_device("cuda").

    def _fault(self, text):
        self.faults[f"{text} at {_place()}"] += 1

    def _move(self, source, result, to_device):
        moves = there(source) != to_device and there(result) != to_device
        if moves and result.untyped_storage() is source.untyped_storage():
            result = result.clone()
        return _put(result) if to_device else result

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            if attribute in ("device", "is_cuda", "is_cpu") and there(args[0]):
                return {"device": CUDA, "is_cuda": True, "is_cpu": False}[attribute]
            result = function(*args)
            return _put(result) if attribute == "grad" and there(args[0]) else result
        if name == "_parse_to" and args and isinstance(args[0], Tensor) and there(args[0]):
            return CUDA, *function(*args, **kwargs)[1:]
        if name in ("size", "dim", "__len__", "numel", "_parse_to", "device", "is_floating_point", "__hash__"):
            return function(*args, **kwargs)
        if self.by_default and function in _device_constructors() and kwargs.get("device") is None:
            kwargs["device"] = CUDA
        if name == "pin_memory":
            if there(args[0]):
                self._fault("pin_memory of a device tensor")
            return args[0].clone()
        if name in ("cuda", "cpu"):
            return self._move(args[0], args[0], name == "cuda")
        if name in ("to", "type_as"):
            targets = [a for a in (*args[1:], *kwargs.values()) if isinstance(a, (str, torch.device, Tensor))]
            target = there(args[0])
            if targets:
                target = there(targets[0]) if isinstance(targets[0], Tensor) else _is_cuda(targets[0])
            args = ["cpu" if _is_cuda(a) else a for a in args]
            result = function(*args, **{k: "cpu" if _is_cuda(v) else v for k, v in kwargs.items()})
            return self._move(args[0], result, target)
        inputs = _tensors((args, kwargs), [])
        places = [there(tensor) for tensor in inputs]
        device = kwargs.get("device")
        target = _is_cuda(device) if device is not None else any(places)
        if _is_cuda(device):
            kwargs["device"] = "cpu"
        if name in ("tensor", "as_tensor", "asarray", "new_tensor"):
            target = places[0] if name == "new_tensor" and device is None else target
            if name == "tensor" and device is None and not isinstance(args[0], Tensor):
                target = False
            with warnings.catch_warnings(action="ignore"):
                result = function(*args, **kwargs)
            data = args[name == "new_tensor"]
            return self._move(data if isinstance(data, Tensor) else result.clone(), result, target)
        if not target and not any(places):
            return function(*args, **kwargs)
        if name in ("backward", "grad"):
            before, self.in_backward = self.in_backward, True
            try:
                result = function(*args, **kwargs)
            finally:
                self.in_backward = before
            for wanted, gradient in zip(_tensors(args[1], []), result, strict=False) if name == "grad" else ():
                _put(gradient) if there(wanted) else None
            return result
        if name == "register_hook":
            return function(args[0], lambda gradient, hook=args[1]: self._inside(hook, _put(gradient)))
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            self._fault("a device tensor goes to NumPy")
        if kwargs.get("generator") is not None and target:
            self._fault(f"{name} on the device with a CPU generator")
        if name in _PRODUCTS and not any(t.is_floating_point() for t in inputs):
            self._fault(f"{name} of integers")
        if name == "linalg_lstsq" and kwargs.get("driver") != "gels":
            self._fault("lstsq, which on CUDA assumes full rank")
        if name.startswith("_fused_") and any(
            len({tuple(s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1) for t in each}) > 1
            for each in zip(*args[:2], *(args[2:4] if "adam" in name else ()), strict=True)
        ):
            self._fault(f"{name} of tensors with different strides")
        if name in ("__getitem__", "__setitem__"):
            target, indices = places[0], _tensors(args[1], [])
            if not target and any(there(i) and (i.dim() or i.dtype == torch.bool) for i in indices):
                self._fault("a CPU tensor indexed by a device tensor")
            values = _tensors(args[2:], [])
            if any(i.dim() for i in indices) and any(v.dim() and there(v) != target for v in values):
                self._fault("an indexed write from another device")
        elif name in _ANY_DEVICES:
            target = name != "__set__" and places[0]
        elif not all(places):
            host = [tensor for tensor, place in zip(inputs, places, strict=True) if not place]
            in_place = (name.endswith("_") and not name.endswith("__")) or name in ("__iadd__", "__imul__", "__isub__")
            if name in ("new_zeros", "new_ones", "new_full", "new_empty") or name.endswith("_like"):
                pass
            elif name == "broadcast_tensors":
                return function(*args, **kwargs)
            elif any(t.dim() for t in host) or name in _NO_HOST_SCALARS or (in_place and not places[0]):
                self._fault(f"{name} mixes devices")
        result = function(*args, **kwargs)
        if target:
            host = {id(t.untyped_storage()) for t, place in zip(inputs, places, strict=True) if not place and _plain(t)}
            _put([t for t in _tensors(result, []) if not host or not _plain(t) or id(t.untyped_storage()) not in host])
        return result

    def _inside(self, function, *args):
        with self:
            return function(*args)


def _plain(tensor):
    return tensor.layout == torch.strided and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


@contextmanager
def pretend_cuda():
    mode, apply = PretendCuda(), torch.autograd.function.BackwardCFunction.apply

    def backward(node, *gradients):
        return mode._inside(apply, node, *_put(gradients)) if mode.in_backward else apply(node, *gradients)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.autograd.function.BackwardCFunction, "apply", backward))
        stack.enter_context(mock.patch("torch.cuda.mem_get_info", lambda *_: (2**33, 2**33)))
        stack.enter_context(mock.patch("torch.cuda.is_current_stream_capturing", lambda: False))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*(CUDA is not available|device_type of 'cuda').*")
        yield stack.enter_context(mode)
