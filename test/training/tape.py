"""A stand-in for a CUDA graph on a CPU, so that everything around the graph is tested without a GPU.

Like a graph, it repeats the recorded operations on the very tensors that they had, and runs no Python of the step.
"""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.before, self.made = [], {}, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.Tag.data_dependent_output in function.tags:
            raise RuntimeError("A graph cannot read a value back.")
        given = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors((args, kwargs))}
        for address in given.keys() - self.made - self.before.keys():
            self.before[address] = given[address], given[address].clone()
        # Aliases keep their shapes, and leave autograd's own tensors free to be reused.
        kept = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        result = function(*args, **kwargs)
        new = [t.detach() if t.untyped_storage().data_ptr() not in given else None for t in tensors(result)]
        self.made.update(t.untyped_storage().data_ptr() for t in new if t is not None)
        writes = function._schema.is_mutable and torch.Tag.inplace_view not in function.tags
        if writes or any(t is not None for t in new):
            self.calls.append((function, *kept, new))
        return result

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, targets in self.calls:
            for target, value in zip(targets, tensors(function(*args, **kwargs)), strict=True):
                if target is not None:
                    target.copy_(value)


class Tapes:
    """Has the methods of `CudaGraphs`."""

    warming_up = staticmethod(nullcontext)

    def record(self, step):
        random_state, tape = torch.get_rng_state(), Tape()
        try:
            with tape:
                result = step()
        finally:  # Recording a graph runs nothing.
            torch.set_rng_state(random_state)
            for storage, saved in tape.before.values():
                storage.copy_(saved)
        return tape.replay, result
