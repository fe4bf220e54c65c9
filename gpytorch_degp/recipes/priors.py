"""The prior and the measurement points for each kind of input and target."""

from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel, MultitaskKernel, ScaleKernel
from gpytorch.means import ConstantMean, Mean, MultitaskMean
from torch import Tensor, nn

from .._internal.random import seeded
from ..data.padding import Key
from ..gp.prior_fitting import fit_prior
from ..kernels import LogitKernel, NNGPKernel
from ..measurement.blending import BlendSampler, ShuffleSampler, TokenBlendSampler
from .inputs import Kind
from .plan import Plan
from .sample import Sample

LOGIT_SCALE, LABEL_SCALE = 500.0, 100.0


class Prior(NamedTuple):
    kernel: Kernel
    mean: Mean | None
    scale: float
    description: str
    noise: Tensor | None = None
    variances: Tensor = torch.ones(())


def prior_for(plan: Plan, depth: int, first_rows: tuple[Tensor, Sample] | None) -> Prior:
    """``first_rows`` is what a regression's prior reads of a sample's first rows. Without them it has only its form."""
    if plan.task != "regression":
        return logit_prior(depth, plan.num_outputs, softmax=plan.task == "classes")
    rows, y, moments = torch.zeros(1, 1), torch.full((1, 1), torch.nan), (torch.ones(plan.num_outputs),) * 2
    if first_rows is not None:
        rows, y, moments = first_rows[0], first_rows[1].y, first_rows[1].moments()
    with seeded(0):
        return regression_prior(depth, rows, y, moments, plan.output_dtype or torch.float32)


def logit_prior(depth: int, num_outputs: int, *, softmax: bool) -> Prior:
    """A confident network's logits are far larger than those of one with random weights."""
    kernel, name = NNGPKernel(depth), f"NNGPKernel({depth})"
    if softmax:
        return Prior(LogitKernel(kernel, num_outputs, scale=LOGIT_SCALE), None, LOGIT_SCALE, f"LogitKernel of {name}")
    return Prior(_scaled(kernel, LABEL_SCALE), None, LABEL_SCALE, name)


def regression_prior(depth: int, rows: Tensor, y: Tensor, moments: tuple[Tensor, Tensor], dtype: torch.dtype) -> Prior:
    """An NN-GP around the targets' mean, with the scale that gives these rows and targets the highest evidence."""
    mean, variance = moments
    y = (y[: len(rows)].reshape(len(rows), -1) - mean) / variance.sqrt()
    kernel, complete = NNGPKernel(depth, input_bias_variance=0.5), y.isfinite().all(1)
    scaled = ScaleKernel(kernel)
    noise = fit_prior(scaled, rows[complete], y[complete], steps=15).noise if complete.any() else 0.1
    # Members need room beyond what the kernel can explain in a few hundred rows.
    scale = min(max(scaled.outputscale.item(), 1.0), 100.0)
    means = [ConstantMean().to(dtype).initialize(constant=value).requires_grad_(False) for value in mean.to(dtype)]
    description = f"NNGPKernel({depth}), around the targets' mean and in their unit,"
    variances = (scale * variance).float()
    if len(mean) == 1:
        return Prior(_scaled(kernel, variances[0]), means[0], scale, description, noise * variance)
    between = MultitaskKernel(kernel, len(mean), rank=len(mean)).requires_grad_(False)
    between.task_covar_module.covar_factor.copy_(variances.sqrt().diag())
    between.task_covar_module.raw_var.fill_(-100)
    return Prior(between, MultitaskMean(means, len(mean)), scale, description, noise * variance, variance)


def _scaled(kernel: Kernel, scale: Tensor | float) -> Kernel:
    return ScaleKernel(kernel).initialize(outputscale=scale).requires_grad_(False)


def build_sampler(kinds: dict[Key, Kind], padding: int | None, num_points: int) -> nn.Module:
    key, kind = next(iter(kinds.items()))
    if kind == "images":
        return BlendSampler(num_points, key=key)
    if kind == "text":
        return TokenBlendSampler(num_points, padding_index=padding, key=key)
    return ShuffleSampler(num_points, stretch=3.0)


@torch.no_grad()
def first_rows(read: Any, batches: list[Any]) -> Tensor:
    """What the prior reads of the first few hundred rows, as far as their shapes agree."""
    parts = [read(batches[0])]
    for x in batches[1:5]:
        if (part := read(x)).shape[1:] != parts[0].shape[1:]:
            break
        parts.append(part)
    return torch.cat(parts).cpu()
