"""The part of the strategy that joins the members' q to the prior's own part."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from .._internal.modes import evaluating
from .._internal.record import RemembersTraining
from ..distributions.moments import Moments
from ..gp.observations import Observations, check_room, observe
from ..gp.paths import PathFeatures, anchor_count, rows_around
from ..gp.process import Process, dense_normal
from .inducing import InducingPart, Prior
from .remainder import Remainder

CHUNK_ROWS = 1024


class WithPriorPart(RemembersTraining):
    """Holds inducing points or a `Remainder`, if either, and the observations that have been added through it."""

    model: Any
    conditioning: Any
    variance_scale: Tensor
    remainder: Remainder | None
    inducing_part: InducingPart | None

    # These come from `EnsemblePosterior`.
    moments: Callable[..., Moments]
    member_moments: Callable[..., Moments]
    prior_rows: Callable[..., Tensor]
    _prior: Callable[..., Prior]
    _checked: Callable[..., Any]
    _without_tasks: Callable[..., tuple[Any, Tensor | None]]

    @property
    def has_remainder(self) -> bool:
        """Whether predictions include the prior's remainder."""
        return self.remainder is not None and self.remainder.is_fitted

    @property
    def has_inducing_points(self) -> bool:
        return self.inducing_part is not None

    @property
    def prior_part(self) -> InducingPart | Remainder | None:
        """The part through which the prior reaches a prediction, if there is one."""
        return self.remainder if self.has_remainder else self.inducing_part

    @property
    def has_prior_part(self) -> bool:
        return self.prior_part is not None

    def leftover_share(self, x: Any) -> Tensor:
        """For each row, the share of the prior's variance that the inducing points leave out. It runs no member."""
        if self.inducing_part is None:
            raise ValueError("This strategy has no inducing points. Build it with inducing_points=.")
        rows = self._real_rows(self._without_tasks(self._checked("inputs", x))[0])
        return self.inducing_part.leftover_share(self._prior(), rows, len(self.inducing_part.values.mean))

    def note_training(self) -> None:
        super().note_training()
        if self.remainder is not None:
            self.remainder.clear()

    def restart(self) -> None:
        if self.remainder is not None:
            self.remainder.clear()
        if self.inducing_part is not None:
            self.inducing_part.restart()
        super().restart()

    def _learned(self) -> Iterator[tuple[str, Tensor]]:
        """The inducing part restarts itself, as its shapes can depend on the data."""
        return ((name, tensor) for name, tensor in super()._learned() if ".inducing_part." not in name)

    def process(self, x: Any) -> Process:
        """The terms of q's joint covariance at ``x``, with the prior's part and any later observations."""
        members = self._members(x)
        return self._process(self._points(x, members), members)

    def _members(self, x: Any) -> Moments:
        if self._without_tasks(x)[1] is not None:
            raise ValueError(
                "With inducing points or a remainder, task_indices works only for means and variances. Leave it out."
            )
        return self.member_moments(x)

    def _points(self, x: Any, members: Moments) -> Tensor:
        return self._real_rows(x, self._not_dense(members).mean.dim() - 2)

    @staticmethod
    def _not_dense(members: Moments) -> Moments:
        if members.output_shape is not None:
            raise ValueError(
                "Inducing points and the remainder need one output vector for each row, not dense outputs. Build this "
                "model without them."
            )
        return members

    def _real_rows(self, x: Any, batch_dims: int = 0) -> Tensor:
        rows = self.prior_rows(x, batch_dims)
        if not rows.is_floating_point():
            raise ValueError("Inducing points need a prior that reads real numbers. Pass prior_inputs= an embedding.")
        return rows.to(torch.promote_types(rows.dtype, torch.float32))

    def joint_distribution(self, x: Any) -> MultivariateNormal:
        """q at ``x`` with all its covariances. With inducing points or a remainder these are dense, and in float64.

        Calling the model gives the same means and variances at a linear cost, and approximates the correlations among
        more than 256 values.
        """
        x = self._checked("inputs", x)
        if not self.has_prior_part:
            return self.moments(x).distribution()
        q = self.process(x)
        return dense_normal(q.mean, q.covariance() * q.scale)

    def _process(self, rows: Tensor, members: Moments, prior: Prior | None = None) -> Process:
        if (part := self.prior_part) is None:
            raise ValueError("Expected a strategy with inducing points or a fitted remainder, got one with neither.")
        q = part.process(prior or self._prior(), rows, members, self.variance_scale)
        return q if self.conditioning is None else self.conditioning(q)

    def _processes(self, rows: Tensor, members: Moments, prior: Prior | None = None) -> Iterator[Process]:
        """A few rows at a time, as each has a covariance with every stored row."""
        if torch.compiler.is_exporting() or torch.jit.is_tracing() or members.mean.shape[-2] <= CHUNK_ROWS:
            yield self._process(rows, members, prior)
            return
        parts = rows, members.mean, members.root, members.diag.expand(members.mean.shape)
        for piece, *moments in zip(*(part.split(CHUNK_ROWS, rows.dim() - 2) for part in parts), strict=True):
            yield self._process(piece, Moments(moments[0], moments[1], moments[2], None), prior)

    @staticmethod
    def _marginals(processes: Iterable[Process], members: Moments) -> Moments:
        parts = [q.moments(replace(members, log_noise=None)) for q in processes]
        q = parts[0]
        if len(parts) > 1:
            mean, diag = torch.cat([q.mean for q in parts], -2), torch.cat([q.diag for q in parts], -2)
            q = replace(q, mean=mean, root=torch.cat([q.root for q in parts], -3), diag=diag)
        return replace(q, log_noise=None if members.log_noise is None else members.log_noise.expand(q.mean.shape))

    def _observe(self, x: Any, noisy_targets: Callable[[Moments], tuple[Tensor, Tensor, Tensor | None]]) -> None:
        """Condition in place. ``noisy_targets`` gives the targets, the noise's variance and any C×C part of it."""
        members = self._members(x)
        check_room(self.conditioning, members.mean.shape[-2:].numel())
        q = self._process(self._points(x, members), members)
        targets, variance, shared = noisy_targets(q.moments(members))
        shape = members.mean.shape[-2:]
        noise = (variance + variance.new_zeros(shape)).flatten(-2).diag_embed()
        if shared is not None:
            noise = noise + torch.kron(torch.eye(shape[0]).to(noise), shared.contiguous())
        self.conditioning = observe(q, self.conditioning, targets, noise)

    def paths(self) -> "Paths":
        """The map from normal weights to functions drawn from q with the prior's part."""
        return Paths(self)

    def _full_rank_functions(self, count: int) -> Callable[[Any], Tensor]:
        with evaluating(self.model):
            paths = self.paths()
        weights = torch.randn(paths.size, count)

        def functions(x: Any) -> Tensor:
            with evaluating(self.model):
                return paths(self._checked("inputs", x), weights)

        return functions

    def _load_prior_part(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Give the remainder and its observations the shapes in ``state_dict``. They come and go with the weights."""
        device = self.variance_scale.device
        if f"{prefix}remainder.rows" in state_dict:
            if self.remainder is None:
                raise ValueError(
                    "This state was saved with a remainder. Build the model with one, as it was built then."
                )
            self.remainder.prepare_to_load(self.model, state_dict, f"{prefix}remainder.", device)
        elif self.remainder is not None and any(key.startswith(f"{prefix}ensemble.") for key in state_dict):
            self.remainder.clear()
        if self.inducing_part is None and f"{prefix}inducing_part.values.mean" in state_dict:
            raise ValueError("This state was saved with inducing points. Build the model with inducing_points=.")
        if f"{prefix}conditioning.cholesky" in state_dict:
            self.conditioning = Observations(carried=f"{prefix}conditioning.carried" in state_dict)
            self.conditioning.make_room(state_dict, f"{prefix}conditioning.", device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in {"remainder", "inducing_part"} - self._modules.keys():  # Earlier versions had none.
            self.__dict__.setdefault(name, None)


class Paths:
    """From inputs and …×size×S normal weights to the values of S functions, S×…×n×C."""

    @torch.no_grad()
    def __init__(self, strategy: Any) -> None:
        part = strategy.prior_part
        self._strategy, self._token, outputs = strategy, part.token, part.num_outputs
        if not outputs or part.landmarks.dim() != 2 or not part.landmarks.numel():
            raise ValueError("Expected one GP that has seen its inputs. Train it, or call choose_inducing_points.")
        rows = rows_around(part.landmarks, anchor_count(outputs))
        # The members may read more than the prior does, so the anchors are values of the prior's part alone.
        zeros = rows.new_zeros(len(rows), outputs, strategy.ensemble.num_members - 1)
        q = part.process(
            strategy._prior(), rows, Moments(zeros[..., 0], zeros, zeros[..., 0], None), strategy.variance_scale
        )
        q = replace(q, root=zeros.double(), gate=torch.ones_like(q.gate))
        self._features = PathFeatures(q if strategy.conditioning is None else strategy.conditioning(q))
        self.size = self._features.size

    def __call__(self, x: Any, weights: Tensor, centred: bool = False) -> Tensor:
        strategy = self._strategy
        if not strategy.has_prior_part or strategy.prior_part.token is not self._token:
            raise RuntimeError("The model has changed since these functions were drawn from it. Draw them again.")
        members, parts = strategy._members(x), []
        for q in strategy._processes(strategy._points(x, members), members):
            features = self._features(q)
            values = (features @ weights.to(features)).unflatten(-2, q.mean.shape[-2:])
            parts.append((values if centred else values + q.mean.unsqueeze(-1)).to(members.mean.dtype))
        return torch.cat(parts, -3).movedim(-1, 0)
