"""The scores by which a row is unusual to a model, from which `prediction.familiarity` is a p-value."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data import rows as _rows
from ..data.rows import Inputs
from ..distributions import Marginals
from ..models import Method

WIDTH = 256
_NUM_SAMPLES = 64


def summary_of(method: Method, x: Inputs) -> Tensor | None:
    """A vector for each row: the model's ``row_summary`` if it declares one, or else the row's real inputs."""
    if (declared := getattr(method.record, "row_summary", None)) is not None:
        return declared(x)
    parts = [part for _, part in sorted(_rows.items(x), key=lambda pair: str(pair[0])) if part.is_floating_point()]
    return torch.cat([part.reshape(part.shape[0], -1) for part in parts], 1) if parts else None


def sketch(rows: Tensor) -> Tensor:
    """At most `WIDTH` columns with about the same distances between rows: sums of the others, with random signs."""
    if (width := rows.shape[1]) <= WIDTH:
        return rows
    # Arithmetic rather than a generator, which an exported graph could not hold.
    signs = 1 - 2 * (torch.arange(width, device=rows.device).square() % 65_521 * 40_503 % 65_521 % 2)
    return F.pad(rows * signs, (0, -width % WIDTH)).unflatten(1, (-1, WIDTH)).sum(1)


def doubt(marginals: Marginals, *, softmax: bool) -> Tensor:
    """How little the posterior knows of each row: its log variance (n×1), for classes after their mutual information.

    Neither involves the likelihood, so a later calibration leaves them as they are.
    """
    marginals = marginals.map_rows(lambda values, _: values.double())
    variance = marginals.component_variance + (marginals.loc - marginals.loc.mean(0)).square().mean(0)
    spread = variance.clamp_min(1e-300).log().mean(-1, keepdim=True)
    if not softmax:
        return spread
    log_probs = marginals.points(_NUM_SAMPLES).log_softmax(-2)
    mean = log_probs.logsumexp(-1, keepdim=True) - math.log(log_probs.shape[-1])
    return torch.cat([(log_probs.exp() * (log_probs - mean)).sum(-2).mean(-1, keepdim=True), spread], 1)
