"""From the matrix that `derive` gives to what the members read. It is in PyTorch, so that it can be exported."""

import math

import numpy as np
import scipy.stats
import torch
from torch import Tensor, nn

from .._internal.scaling import Scaling
from .columns import Column
from .scores import inner_folds

_MAX_INDICATORS = 48  # For one column. Its rarer levels are known only by their mean target.
_MEANS_ABOVE = 8  # Levels.
_INDICATOR = math.sqrt(2)  # Two levels are then as far apart as the values of a standardised coin.
_MIN_COUNT = 5  # Rows that a level needs for an indicator, in a column with more levels than that.
_MEAN_GAIN = 2.0
_SKEW = 1.5
STAND_INS, _NEIGHBOURS = 8, 10
_DAY = 86_400.0
_CYCLES = (_DAY, 7 * _DAY, 365.2425 * _DAY)
_FIRST_LEVEL = 2  # In a column's slots, after one for a missing value and one for an unseen category.
_CHUNK = 2**15
_MIN_PILE, _PILE_GAP = 3, 3.0  # Rows, and ranges of the other values.
_CONSTANT_TOLERANCE = 1e-5  # Of its size: far above float32's rounding.


class Encoder(nn.Module):
    """Scaled numbers, then categories' mean targets, dates' cycles, and indicators of gaps and categories.

    `of` lays the features out without looking at a target. `learn` adds what depends on one split's training rows.
    A pile of one value far from all others, such as −999 or 9999-12-31, is a gap with an indicator of its own.

    Attributes:
        scores: The positions of the numbers that were learned from the targets: free text's scores.
    """

    numbers: Tensor
    fill: Tensor
    knee: Tensor
    center: Tensor
    scale: Tensor
    limit: Tensor
    scores: Tensor
    gaps: Tensor
    pile_sources: Tensor
    piles: Tensor
    pile_reach: Tensor
    pile_columns: Tensor
    cycle_origins: Tensor
    cycle_sources: Tensor
    cycle_periods: Tensor
    categories: Tensor
    offsets: Tensor
    indicator_sources: Tensor
    indicator_slots: Tensor
    averaged: Tensor
    means: Tensor
    seen: Tensor
    complete: Tensor
    stand_ins: Tensor

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        super().__init__()
        for name, values in arrays.items():
            self.register_buffer(name, torch.tensor(values))

    @classmethod
    def of(cls, x: np.ndarray, layout: list[Column], min_count: int = 0) -> "Encoder":
        """In a column that has mean targets, only the levels with ``min_count`` rows get an indicator."""
        kinds = np.array([column["kind"] for column in layout])
        numbers = np.flatnonzero(~np.isin(kinds, ("category", "empty", "identifier")))
        categories = np.flatnonzero(kinds == "category")
        offsets = np.cumsum([0, *(_FIRST_LEVEL + len(layout[c]["levels"]) for c in categories)])
        missing, piles = np.isnan(x).any(0), [(c, *pile) for c in numbers for pile in _piles(x[:, c])]
        plain = x.copy() if piles else x
        for c, value, _ in piles:
            plain[plain[:, c] == value, c] = np.nan
        scalings = np.array([_number_scaling(plain[:, c]) for c in numbers]).reshape(-1, 5).T
        origins = dict(zip(numbers, scalings[0], strict=True))
        cycles = [(c, p) for c in numbers for p in _cycles(plain[:, c], layout[c])]
        sources, values, reach = np.array(piles).reshape(-1, 3).T
        indicators, averaged = [], []
        stand_ins = np.zeros((STAND_INS, x.shape[1]))
        for position, c in enumerate(categories):
            counts = np.bincount(np.nan_to_num(x[:, c] + _FIRST_LEVEL).astype(int))
            common = np.argsort(-counts, kind="stable")[: min(_MAX_INDICATORS, np.count_nonzero(counts))]
            if np.count_nonzero(counts) > _MEANS_ABOVE:
                averaged.append(position)
                crowded = np.count_nonzero(counts) > _MAX_INDICATORS
                common = common[counts[common] >= max(min_count, _MIN_COUNT if crowded else 0)]
            indicators += [(position, offsets[position] + slot) for slot in common]
        for position, c in enumerate(numbers):
            if not missing[c]:
                stand_ins[:, c] = np.random.default_rng(position).permutation(_typical_values(plain[:, c]))
        return cls(
            dict(zip(("fill", "knee", "center", "scale", "limit"), scalings, strict=True))
            | {"pile_sources": sources.astype(int), "piles": values, "pile_reach": reach}
            | {"pile_columns": 1.0 * (sources[:, None] == np.arange(x.shape[1]))}
            | {"cycle_origins": np.array([origins[c] for c, _ in cycles], float)}
            | {"scores": np.flatnonzero(kinds[numbers] == "score")}
            | dict(zip(("cycle_sources", "cycle_periods"), np.array(cycles, int).reshape(-1, 2).T, strict=True))
            | dict(
                zip(("indicator_sources", "indicator_slots"), np.array(indicators, int).reshape(-1, 2).T, strict=True)
            )
            | {"numbers": numbers, "gaps": numbers[missing[numbers]], "complete": ~missing & (kinds != "category")}
            | {"categories": categories, "offsets": offsets, "averaged": np.array(averaged, int)}
            | {"means": np.zeros((offsets[-1], 0)), "seen": np.zeros(offsets[-1], bool), "stand_ins": stand_ins}
        )

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: values.cpu().numpy() for name, values in self.named_buffers()}

    @property
    def num_continuous(self) -> int:
        """How many of the first features are numbers, rather than indicators."""
        return len(self.numbers) + len(self.averaged) * self.means.shape[1]

    def learn(
        self, x: np.ndarray, signal: np.ndarray, weight: np.ndarray, units: np.ndarray
    ) -> tuple["Encoder", Tensor]:
        """An encoder that knows these rows' categories, and their features in float32.

        Args:
            x: Training rows.
            signal: Their standardised targets, n×T.
            weight: Their weights.
            units: A row's own category means leave out the rows of its unit, or the members would trust them too much.
        """
        arrays, slots = self.arrays(), self.slots(torch.from_numpy(x)).numpy()
        seen = np.bincount(slots.ravel(), minlength=len(self.seen)) > 0
        means, stand_ins = np.zeros((len(seen), signal.shape[1])), arrays["stand_ins"].copy()
        for position, c in enumerate(arrays["categories"]):
            known = np.unique(slots[:, position])
            if position in arrays["averaged"]:
                means[known] = _shrunk_means(slots[:, position], signal, weight, len(seen))[known]
            known = known[np.argsort(means[known, 0], kind="stable")] - arrays["offsets"][position]
            chosen = known[((np.arange(STAND_INS) + 0.5) * len(known) / STAND_INS).astype(int)]
            stand_ins[:, c] = np.random.default_rng([1, position]).permutation(
                np.where(chosen, chosen - _FIRST_LEVEL, np.nan)
            )
        encoder = Encoder(arrays | {"means": means, "seen": seen, "stand_ins": stand_ins})
        features = encoder.in_chunks(x)
        own = features[:, len(self.numbers) : encoder.num_continuous].unflatten(
            1, (len(self.averaged), signal.shape[1])
        )
        own.zero_()
        for training, held_out in inner_folds(units) if len(self.averaged) else []:
            for place, column in enumerate(slots.T[arrays["averaged"]]):
                others = _shrunk_means(column[training], signal[training], weight[training], len(seen))
                own[held_out, place] = torch.from_numpy(others[column[held_out]]).float()
        return encoder, features

    def in_chunks(self, x: np.ndarray) -> Tensor:
        return torch.cat([self(chunk).float() for chunk in torch.from_numpy(x).split(_CHUNK)])

    def forward(self, x: Tensor) -> Tensor:
        flags = [x[:, self.gaps].isnan()]
        if len(self.piles):
            flags.append((x[:, self.pile_sources] - self.piles).abs() <= self.pile_reach)
            x = x.masked_fill(flags[1].to(x) @ self.pile_columns > 0, math.nan)
        values = torch.where(x[:, self.numbers].isnan(), self.fill, x[:, self.numbers])
        values = torch.where(self.knee > 0, ((values - self.fill) / self.knee).asinh(), values)
        scaled = ((values - self.center) / self.scale).clamp(-self.limit, self.limit)
        # Past 5 they grow logarithmically: far inputs stay far, but cannot overflow.
        scaled = scaled.clamp(-5, 5) + scaled.sign() * (scaled.abs() - 5).clamp(0, 1e300).log1p()
        angles = (
            2 * math.pi * ((x[:, self.cycle_sources] - self.cycle_origins) % self.cycle_periods) / self.cycle_periods
        )
        slots = self.slots(x)
        marks = torch.cat([*flags, slots[:, self.indicator_sources] == self.indicator_slots], 1)
        cycles = torch.cat([angles.sin(), angles.cos()], 1).nan_to_num()
        return torch.cat([scaled, self.means[slots[:, self.averaged]].flatten(1), cycles, _INDICATOR * marks], 1)

    def novel(self, x: Tensor) -> Tensor:
        """The cells that training says nothing about: an unseen category, or a gap in a column that had none."""
        return (x.isnan() & self.complete).index_copy(1, self.categories, ~self.seen[self.slots(x)])

    def widening(self, novel: Tensor) -> Tensor:
        """For each row, the variance of a new level's effect over that of the k known ones: (k + 1) / (k − 3)."""
        levels = torch.cat([self.seen.new_zeros(1), self.seen]).cumsum(0)[self.offsets].diff().clamp(4, 24)
        factors = torch.ones_like(self.stand_ins[0]).index_copy(
            0, self.categories, (levels + 1.0).double() / (levels - 3)
        )
        return (novel * factors).amax(1, keepdim=True)

    def novel_rows(self, x: np.ndarray) -> np.ndarray:
        return self.novel(torch.from_numpy(x).to(self.center.device)).any(1).cpu().numpy()

    def changed_rows(self, x: np.ndarray) -> np.ndarray:
        """The rows with a novel cell, or with another value in a column that was constant."""
        arrays = self.arrays()
        moved = np.abs(x[:, arrays["numbers"]] - arrays["center"]) > arrays["scale"]
        return self.novel_rows(x) | moved[:, np.isfinite(arrays["limit"])].any(1)

    def slots(self, x: Tensor) -> Tensor:
        slots = (x[:, self.categories] + _FIRST_LEVEL).nan_to_num().long()
        return self.offsets[:-1] + torch.where((slots >= 0) & (slots < self.offsets.diff()), slots, 1)


def _number_scaling(values: np.ndarray) -> tuple[float, float, float, float, float]:
    """The median, the distance from it past which a skewed column is compressed (else 0), a centre, a scale, and how
    many scales a value may count for. A constant has no unit, so all that counts is on which side of it a value lies.
    """
    values = values[~np.isnan(values)]
    median, knee = float(np.median(values)) if len(values) else 0.0, 0.0
    if not len(values) or not (scaling := Scaling.of(values[:, None], 0)).scale.item():
        return median, 0.0, median, max(_CONSTANT_TOLERANCE * abs(median), 1e-300), 1.0
    deviations = np.clip((values - median) / scaling.scale, -1e6, 1e6)
    if len(np.unique(values)) > 10 and deviations.std() > 1e-6 and abs(scipy.stats.skew(deviations)) > _SKEW:
        knee = float(np.median(np.abs(values - median)[values != median]))
        scaling = Scaling.of(np.arcsinh((values[:, None] - median) / knee))
    return median, knee, scaling.center.item(), scaling.scale.item(), math.inf


def _typical_values(values: np.ndarray) -> np.ndarray:
    """Evenly spaced quantiles. Each is a mean of neighbouring values, so that no one row's cell is stored."""
    values = np.sort(values[~np.isnan(values)])
    size = min(_NEIGHBOURS, len(values))
    starts = (np.arange(STAND_INS) + 0.5) / STAND_INS * (len(values) - size + 1)
    windows = values[starts.astype(int)[:, None] + np.arange(size)]
    return np.where(windows[:, 0] == windows[:, -1], windows[:, 0], (windows / size).sum(1))


def _piles(values: np.ndarray) -> list[tuple[float, float]]:
    """Up to two repeated values at each end that lie far from all others, each with how near a value must be to it."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(distinct) < 12:
        return []
    low, high = distinct[2], distinct[-3]
    gaps = np.maximum(low - distinct, distinct - high)
    far = (gaps > _PILE_GAP * (high - low)) & (counts >= _MIN_PILE)
    return [(value, 1e-3 * (high - low)) for value in distinct[far]]


def _cycles(seconds: np.ndarray, column: Column) -> list[float]:
    """The periods that a column of dates spans, and along which it varies."""
    if column["kind"] != "date" or not len(seconds := seconds[~np.isnan(seconds)]):
        return []
    periods = _CYCLES[-1:] if column.get("grain") == "M" else _CYCLES
    spanned = [period for period in periods if np.ptp(seconds) > 0.9 * period]
    return [period for period in spanned if scipy.stats.circvar(seconds % period, period) > 0.01]


def _shrunk_means(slots: np.ndarray, signal: np.ndarray, weight: np.ndarray, size: int) -> np.ndarray:
    """Each level's mean signal as a random effect, so that all are near 0 in a column that tells nothing."""
    weight = weight / weight.mean()
    signal = signal - np.average(signal, 0, weight)
    counts = np.bincount(slots, weight, size)[:, None]
    sums = np.stack([np.bincount(slots, weight * column, size) for column in signal.T], -1)
    total, levels = np.average(signal**2, 0, weight) + 1e-12, np.count_nonzero(counts)
    explained = (sums**2 / counts.clip(1e-12)).sum(0)
    within = np.maximum((len(slots) * total - explained) / max(len(slots) - levels, 1), 0.01 * total)
    between = (explained - (levels - 1) * within) / max(len(slots) - (counts**2).sum() / len(slots), 1)
    return _MEAN_GAIN * sums / (counts + within / np.clip(between, 1e-3 * total, total))
