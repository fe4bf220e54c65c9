"""Familiarity as version 3 stored it, with its rows, in today's entries. Each old row becomes a centre of its own."""

from collections.abc import Mapping

import scipy
import torch
from torch import Tensor


def from_unfamiliar(old: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state dict of a `Familiarity`, from the ``unfamiliar`` entries of an estimator's pickle."""
    names = {"novelty.rows": "novelty.centers", "ranks.scores": "scores", "ranks.joint": "joint"}
    state = {names.get(name, name): values for name, values in old.items() if name.startswith(("novelty.", "ranks."))}
    return state | {"novelty.directions": torch.zeros(len(old["novelty.center"]), 1, dtype=torch.float64)}


def from_ordinary_rows(old: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A training record's ``familiarity``, from the ``ordinary_rows`` beside a state dict's entries.

    Those were the rows and scores themselves, so this solves once for what follows from them.
    """
    old = {name: values.cpu() for name, values in old.items()}
    state, scores = {}, old.get("scores")
    if scores is not None and scores.shape[1] == 2:
        state["softmax"] = torch.ones(())
    if "rows" in old:
        state |= {"inputs.width": old["width"], "inputs.center": old["centre"], "inputs.scale": old["scale"]}
        novelty, left_out = _novelty(old["rows"].double())
        state |= {f"novelty.{name}": values.contiguous() for name, values in novelty.items()}
        if scores is None:
            scores = left_out.unsqueeze(-1)
        else:
            held_out = (old["held_out_rows"].double() - novelty["center"]) / novelty["length"]
            variance = 1 - (_kernel(held_out, novelty["centers"]) @ novelty["explained"]).square().sum(-1)
            scores = torch.stack([variance, scores[:, 0]], 1)
    assert scores is not None
    scores = scores[_sample(len(scores), 2000)].T.double().contiguous()
    ascending, count = scores.sort(1).values, scores.shape[1]
    at_least = count - torch.searchsorted(ascending, scores * (1 - 1e-6 * scores.sign()))
    return state | {"scores": ascending, "joint": (-(at_least.double() / (1 + count)).log().sum(0)).sort().values}


def _novelty(rows: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """A FITC posterior through 512 of the rows, and the leave-one-out variances that were the ordinary scores."""
    center, spread = rows.mean(0), rows.var(0, correction=0).sum().sqrt()
    length = 2 * spread.where(spread > 1e-12 * center.norm(), 1.0)
    rows, sampled = (rows - center) / length, _sample(len(rows), 512)
    pool = rows[sampled]
    factor, order, rank, _ = scipy.linalg.lapack.dpstrf(_kernel(pool, pool).numpy(), 1e-11, lower=True)
    centers, lower = pool[order[:rank] - 1], torch.from_numpy(factor[:rank, :rank]).tril()
    features = torch.linalg.solve_triangular(lower, _kernel(centers, rows), upper=False)
    residual = (1 - features.square().sum(0)).clamp_min(0)
    variance = residual + 0.003
    values, vectors = torch.linalg.eigh(torch.eye(rank, dtype=torch.float64) + features / variance @ features.T)
    explained = torch.linalg.solve_triangular(lower.T, vectors * (1 - 1 / values.clamp_min(1)).sqrt(), upper=True)
    leverage = ((features.T @ vectors).square() / values).sum(1) / variance
    left_out = residual + variance * leverage / (1 - leverage).clamp_min(1e-12)
    if len(rows) >= 768:
        left_out = left_out[torch.isin(torch.arange(len(rows)), sampled, invert=True)]
    directions = rows.new_zeros(len(center), 1)
    return dict(center=center, directions=directions, length=length, centers=centers, explained=explained), left_out


def _kernel(x1: Tensor, x2: Tensor) -> Tensor:
    return 1 / (x1.square().sum(-1, keepdim=True) + (1 + x2.square().sum(-1)) - 2 * x1 @ x2.T).clamp_min(1)


def _sample(count: int, size: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")[:size].sort().values
