"""An ensemble whose members are divided among the processes of a ``torchrun`` job."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._internal import processes as _processes
from .._internal.checks import check_count
from .._internal.random import derive_seed, seeded
from ..data import rows as _rows
from ..data.rows import Inputs
from .modules import Ensemble


class ShardedEnsemble(Ensemble):
    """M networks, of which each process builds and holds only its own share. They exchange only their outputs.

    Every process must make the same calls on the same rows, in training and in prediction. `fit` sees to that. The
    weights and the dropout of member i do not depend on the number of processes, so neither does the result.
    Outside ``torchrun`` the one process holds all members.

    In a loop of your own, seed all processes alike and leave out `DistributedDataParallel`. PyTorch's clipping would
    see only one process's members, and that of `CapturedStep` sees all.

    Args:
        factory: Builds one freshly initialised network.
        num_members: M, at least the number of processes.
        device: Where this process keeps its members. ``"cuda"`` means the GPU of its local rank.

    Attributes:
        members: This process's networks.
        held: Their numbers among the M.

    Example:
        >>> ShardedEnsemble(lambda: nn.Linear(4, 3), num_members=5)(torch.randn(8, 4)).shape
        torch.Size([5, 8, 3])
    """

    _checked_settings = ("num_members", "first_member")

    def __init__(
        self, factory: Callable[[], nn.Module], num_members: int, *, device: torch.device | str = "cpu"
    ) -> None:
        device = _processes.join(torch.device(device))
        total, count, rank = check_count("num_members", num_members), _processes.count(), _processes.rank()
        if total < count:
            raise ValueError(f"Expected at least one member for each of {count} processes, got num_members={total}.")
        shares = [part.tolist() for part in torch.arange(total).tensor_split(count)]
        seed, numbers = _processes.agree(int(torch.randint(2**31, ()))), iter(shares[rank])

        def build() -> nn.Module:
            with seeded(derive_seed(seed, next(numbers))):
                return factory()

        buildable = callable(factory) and not isinstance(factory, nn.Module)
        super().__init__(build if buildable else factory, len(shares[rank]))
        self.num_members, self.held, self.first_member = total, shares[rank], shares[rank][0]
        self._sizes = [len(share) for share in shares]
        self.to(device)

    @property
    def feature_layer(self) -> None:
        """No member is in every process."""
        return None

    def evaluate_members(self, x: Inputs) -> Tensor:
        if len(self._sizes) > 1:
            x = _rows.apply(lambda part: _SumGradients.apply(part) if part.requires_grad else part, x)
        return super().evaluate_members(x)

    def _each(self, run: Callable[[nn.Module], Any], x: Inputs) -> list[Any]:
        if not self.training:
            return [run(member) for member in self.members]
        # What a member draws must not move the generators, from which all processes draw the same extra points.
        seed, outputs = int(torch.randint(2**31, ())), []
        for number, member in zip(self.held, self.members, strict=True):
            with seeded(derive_seed(seed, number)):
                outputs.append(run(member))
        return outputs

    def forward(self, x: Inputs, extra: Inputs | None = None) -> Tensor:
        if len(self._sizes) != _processes.count():
            raise RuntimeError(f"Expected the {len(self._sizes)} processes that built it, got {_processes.count()}.")
        if len(self._sizes) == 1:
            return super().forward(x, extra)
        outputs = super().forward(x, extra)
        _check_agreement([x] if extra is None else [x, extra], outputs)
        return _Gather.apply(outputs, self._sizes)


@torch.no_grad()
def _check_agreement(inputs: list[Inputs], outputs: Tensor) -> None:
    """Outputs on different rows would be joined into a posterior that means nothing."""
    rows = torch.cat([sum(part.reshape(len(part), -1).double().sum(1) for _, part in _rows.items(x)) for x in inputs])  # type: ignore[misc]
    places = torch.arange(1, len(rows) + 1, device=rows.device)
    own = torch.stack([rows.new_tensor(outputs[0].numel()), (rows * places).sum(), (rows.abs() * places).sum()])
    sizes, sums, scales = torch.stack(_gathered(own.to(outputs.device))).T
    if (sizes != sizes[0]).any() or ((sums - sums[0]).abs() > 1e-6 * scales[0]).any():
        raise ValueError(
            "Expected every process of a ShardedEnsemble to get the same rows and to give outputs of one size, but "
            "they differ. Seed all processes alike, and use no DistributedSampler."
        )


def _gathered(own: Tensor) -> list[Tensor]:
    parts = [torch.empty_like(own) for _ in range(_processes.count())]
    dist.all_gather(parts, own)
    return parts


class _Gather(torch.autograd.Function):
    """All members' outputs. Each process computes the same loss from them, so it has its members' whole gradient."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, sizes: list[int]) -> Tensor:
        padded = outputs.new_zeros(max(sizes), *outputs.shape[1:])
        padded[: len(outputs)] = outputs
        ctx.sizes = sizes
        return torch.cat([part[:size] for part, size in zip(_gathered(padded), sizes, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient.split(ctx.sizes)[_processes.rank()], None


class _SumGradients(torch.autograd.Function):
    """The inputs reach the other processes' members too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total
