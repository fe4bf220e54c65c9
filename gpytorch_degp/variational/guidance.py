"""What a strategy does with the sites of each step, and the state that it keeps from one step to the next."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._internal.modes import in_eval_mode, submodules
from .._internal.settings import StoresSettings
from ..distributions.moments import Moments
from ..ensembles import BaseEnsemble
from ..gp.reader import Forward
from .diagnosis import INTERVAL, Diagnosis
from .feedback import Feedback, Observed
from .structure import MAX_COLUMNS, lost_structure

_FORGETTING = 0.2
_WARM_UP, _TRACKING_INTERVAL = 48, 4
"""After so many steps a CPU tracks the missing variance at one step in so many, as that doubles a step's cost."""


class Guidance(StoresSettings):
    """Steers the prior's hyperparameters, completes q's variance and watches for failure.

    Where the prior is frozen and the variance is left as it is, a training step does none of this work.

    Attributes:
        missing_variance: One value for each output, or one for all if the ensemble does not say how many it has.
            None if the variance is not completed.
        tracked_steps: If it is, the training steps so far.
    """

    _adopted_settings = ("tracked_steps",)
    missing_variance: Tensor | None

    def __init__(
        self, ensemble: BaseEnsemble, prior_gradient: str = "sites", complete_variance: bool | None = None
    ) -> None:
        super().__init__()
        if prior_gradient not in ("sites", "kl"):
            raise ValueError(f"Expected prior_gradient to be 'sites' or 'kl', got {prior_gradient!r}.")
        fourier = ensemble.follows_the_kernel
        completes = fourier if complete_variance is None else complete_variance
        self.register_buffer("missing_variance", torch.zeros(ensemble.out_features or 1) if completes else None)
        if completes:
            self.tracked_steps = 0
        self.prior_gradient = prior_gradient
        self._advice = (
            "Pass inducing_points=, lower the learning rate, standardise the targets, or give the FourierEnsemble a "
            "larger width."
            if fourier
            else "Pass inducing_points=. For a few continuous inputs, use a FourierEnsemble, which trains at rates "
            "from 0.01 to 0.1. With other networks, standardise the inputs and lower the learning rate."
        )
        self._diagnosis, self._steps = Diagnosis(), 0

    def attend(
        self, measured: Moments, scored: Moments, inputs: Any, hyperparameters: Sequence[Tensor]
    ) -> Feedback | None:
        """What reads the backward pass of a training call, if there is a use for that."""
        if not scored.root.requires_grad or scored.output_shape is not None:
            return None
        steered = hyperparameters if self.prior_gradient == "sites" else ()
        if not steered and self.missing_variance is None:
            return None
        return Feedback(measured, scored, steered, inputs)

    def check_structure(
        self, model: nn.Module, forward: Forward, members: Callable[[Tensor], Moments], x: Any, q: Moments
    ) -> None:
        """Warn, at most once, if the ``members`` lose what the kernel knows beyond the last batch, ``x``."""
        modules = submodules(model)
        # Networks follow the prior of networks, and GPs in a batch or on dense outputs have no one set of rows.
        if q.mean.dim() != 2 or q.output_shape or any(getattr(m, "describes_networks", False) for m in modules):
            return
        is_table = isinstance(x, Tensor) and x.is_floating_point() and x.dim() == 2
        if is_table and x.shape[1] <= MAX_COLUMNS and len(x) > 2:
            with in_eval_mode(modules):
                self._diagnosis.report_structure(lambda: lost_structure(forward, lambda x: members(x).mean, x.detach()))

    @torch.no_grad()
    def learn(self, observed: list[Observed]) -> None:
        """Take in what a `Feedback` has read from the backward pass of a training step."""
        if not observed:
            return
        sites, condition = observed.pop()
        self._steps += 1
        if self._steps % INTERVAL == 0:
            self._diagnosis.look(sites, condition)
        if (kept := self.missing_variance) is None:
            return
        self.tracked_steps += 1
        skips = kept.is_cpu and self.tracked_steps > _WARM_UP and self.tracked_steps % _TRACKING_INTERVAL
        if skips or (posterior := condition()) is None:
            return
        missing = posterior.missing_variance().flatten() * ~sites.noisy.any()
        missing = missing.mean() if len(missing) % len(kept) else missing.view(-1, len(kept)).mean(0)
        kept.lerp_(missing.to(kept).where(missing.isfinite(), kept), _FORGETTING)

    def completed(self, q: Moments, scale: Tensor) -> Moments:
        """``q`` with ``scale`` times the missing variance on its diagonal."""
        if (missing := self.missing_variance) is None or q.output_shape is not None:
            return q
        missing = missing[: q.mean.shape[-1]]  # Noise outputs come last.
        return replace(q, diag=q.diag + (scale * missing).to(q.diag.dtype))

    def train(self, mode: bool = True) -> "Guidance":
        if self.training and not mode:
            self._diagnosis.report(self._advice)
        return super().train(mode)
