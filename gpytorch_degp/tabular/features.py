"""From the matrix that `read_table` gives to what the members read. It is in PyTorch, so that it can be exported."""

import math

import numpy as np
import scipy.stats
import torch
from torch import Tensor, nn

from .._internal.scaling import Scaling
from .columns import Column

_MAX_INDICATORS = 48  # For one column. Its rarer levels are known only by their mean target.
_MEANS_ABOVE = 8  # Levels.
_INDICATOR = math.sqrt(2)  # Two levels are then as far apart as the values of a standardised coin.
_MIN_COUNT = 5  # Rows that a level needs for an indicator, in a column with more levels than that.
_MEAN_GAIN = 2.0
_INNER_FOLDS = 5
_SKEW = 1.5
STAND_INS = 8
_DAY = 86_400.0
_CYCLES = (_DAY, 7 * _DAY, 365.2425 * _DAY)
_FIRST_LEVEL = 2  # In a column's slots, after one for a missing value and one for an unseen category.
_CHUNK = 2**15


class Encoder(nn.Module):
    """Scaled numbers, then categories' mean targets, dates' cycles, and indicators of gaps and categories.

    `of` lays the features out without looking at a target. `learn` adds what depends on one split's training rows.
    """

    numbers: Tensor
    fill: Tensor
    knee: Tensor
    center: Tensor
    scale: Tensor
    gaps: Tensor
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
        numbers = np.flatnonzero(np.isin(kinds, ("number", "date", "text", "sparse")))
        categories = np.flatnonzero(kinds == "category")
        offsets = np.cumsum([0, *(_FIRST_LEVEL + len(layout[c]["levels"]) for c in categories)])
        missing = np.isnan(x).any(0)
        scalings = np.array([_number_scaling(x[:, c]) for c in numbers]).reshape(-1, 4).T
        cycles = [(c, p) for c in np.flatnonzero(kinds == "date") for p in _CYCLES if _shows_cycle(x[:, c], p)]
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
        for c in numbers[~missing[numbers]]:
            quantiles = np.quantile(x[:, c], (np.arange(STAND_INS) + 0.5) / STAND_INS)
            stand_ins[:, c] = np.random.default_rng(c).permutation(quantiles)
        return cls(
            dict(zip(("fill", "knee", "center", "scale"), scalings, strict=True))
            | dict(zip(("cycle_sources", "cycle_periods"), np.array(cycles, int).reshape(-1, 2).T, strict=True))
            | dict(
                zip(("indicator_sources", "indicator_slots"), np.array(indicators, int).reshape(-1, 2).T, strict=True)
            )
            | {"numbers": numbers, "gaps": numbers[missing[numbers]], "complete": ~missing & (kinds != "category")}
            | {"categories": categories, "offsets": offsets, "averaged": np.array(averaged, int)}
            | {"means": np.zeros((offsets[-1], 0)), "seen": np.zeros(offsets[-1], bool), "stand_ins": stand_ins}
        )

    @classmethod
    def of_scaling(cls, scaling: Scaling, example: np.ndarray) -> "Encoder":
        """For columns of numbers that are only standardised."""
        plain = cls.of(example, [Column(kind="number")] * example.shape[1]).arrays()
        return cls(plain | {"knee": np.zeros_like(scaling.scale), "center": scaling.center, "scale": scaling.scale})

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
        arrays, slots = self.arrays(), self._slots(torch.from_numpy(x)).numpy()
        seen = np.bincount(slots.ravel(), minlength=len(self.seen)) > 0
        means, stand_ins = np.zeros((len(seen), signal.shape[1])), arrays["stand_ins"].copy()
        for position, c in enumerate(arrays["categories"]):
            known = np.unique(slots[:, position])
            if position in arrays["averaged"]:
                means[known] = _shrunk_means(slots[:, position], signal, weight, len(seen))[known]
            known = known[np.argsort(means[known, 0], kind="stable")] - arrays["offsets"][position]
            chosen = known[((np.arange(STAND_INS) + 0.5) * len(known) / STAND_INS).astype(int)]
            stand_ins[:, c] = np.random.default_rng(c).permutation(np.where(chosen, chosen - _FIRST_LEVEL, np.nan))
        encoder = Encoder(arrays | {"means": means, "seen": seen, "stand_ins": stand_ins})
        features = encoder.in_chunks(x)
        own = features[:, len(self.numbers) : encoder.num_continuous].unflatten(
            1, (len(self.averaged), signal.shape[1])
        )
        for part in range(_INNER_FOLDS if len(self.averaged) else 0):
            inside = np.random.default_rng(len(x)).integers(_INNER_FOLDS, size=units.max() + 1)[units] == part
            for place, column in enumerate(slots.T[arrays["averaged"]]):
                others = _shrunk_means(column[~inside], signal[~inside], weight[~inside], len(seen))
                own[inside, place] = torch.from_numpy(others[column[inside]]).float()
        return encoder, features

    def in_chunks(self, x: np.ndarray) -> Tensor:
        return torch.cat([self(chunk).float() for chunk in torch.from_numpy(x).split(_CHUNK)])

    def forward(self, x: Tensor) -> Tensor:
        values = torch.where(x[:, self.numbers].isnan(), self.fill, x[:, self.numbers])
        values = torch.where(self.knee > 0, ((values - self.fill) / self.knee).asinh(), values)
        scaled = (values - self.center) / self.scale
        # Past 5 they grow logarithmically: far inputs stay far, but cannot overflow.
        scaled = scaled.clamp(-5, 5) + scaled.sign() * (scaled.abs() - 5).clamp(0, 1e300).log1p()
        angles = 2 * math.pi * (x[:, self.cycle_sources] % self.cycle_periods) / self.cycle_periods
        slots = self._slots(x)
        flags = torch.cat([x[:, self.gaps].isnan(), slots[:, self.indicator_sources] == self.indicator_slots], 1)
        cycles = torch.cat([angles.sin(), angles.cos()], 1).nan_to_num()
        return torch.cat([scaled, self.means[slots[:, self.averaged]].flatten(1), cycles, _INDICATOR * flags], 1)

    def novel(self, x: Tensor) -> Tensor:
        """The cells that training says nothing about: an unseen category, or a gap in a column that had none."""
        return (x.isnan() & self.complete).index_copy(1, self.categories, ~self.seen[self._slots(x)])

    def widening(self, novel: Tensor) -> Tensor:
        """For each row, the variance of a new level's effect over that of the k known ones: (k + 1) / (k − 3)."""
        levels = torch.cat([self.seen.new_zeros(1), self.seen]).cumsum(0)[self.offsets].diff().clamp(4, 24)
        factors = torch.ones_like(self.stand_ins[0]).index_copy(
            0, self.categories, (levels + 1.0).double() / (levels - 3)
        )
        return (novel * factors).amax(1, keepdim=True)

    def novel_rows(self, x: np.ndarray) -> np.ndarray:
        return self.novel(torch.from_numpy(x).to(self.center.device)).any(1).cpu().numpy()

    def _slots(self, x: Tensor) -> Tensor:
        slots = (x[:, self.categories] + _FIRST_LEVEL).nan_to_num().long()
        return self.offsets[:-1] + torch.where((slots >= 0) & (slots < self.offsets.diff()), slots, 1)


def _number_scaling(values: np.ndarray) -> tuple[float, float, float, float]:
    """The median, the distance from it past which a skewed column is compressed (else 0), a centre and a scale."""
    values = values[~np.isnan(values)]
    if not len(values):
        return 0.0, 0.0, 0.0, 1.0
    median, knee = float(np.median(values)), 0.0
    scaling = Scaling.of(values[:, None])
    deviations = np.clip((values - median) / scaling.scale, -1e6, 1e6)
    if len(np.unique(values)) > 10 and deviations.std() > 1e-6 and abs(scipy.stats.skew(deviations)) > _SKEW:
        knee = float(np.median(np.abs(values - median)[values != median]))
        scaling = Scaling.of(np.arcsinh((values[:, None] - median) / knee))
    return median, knee, scaling.center.item(), scaling.scale.item()


def _shows_cycle(seconds: np.ndarray, period: float) -> bool:
    seconds = seconds[~np.isnan(seconds)]
    return len(seconds) > 0 and np.ptp(seconds) > 0.9 * period and np.ptp(seconds % period) > period / 12


def _shrunk_means(slots: np.ndarray, signal: np.ndarray, weight: np.ndarray, size: int) -> np.ndarray:
    """Each level's mean signal as a random effect, so that all are near 0 in a column that tells nothing."""
    if not len(slots):
        return np.zeros((size, signal.shape[1]))
    weight = weight / weight.mean()
    signal = signal - np.average(signal, 0, weight)
    counts = np.bincount(slots, weight, size)[:, None]
    sums = np.stack([np.bincount(slots, weight * column, size) for column in signal.T], -1)
    total, levels = np.average(signal**2, 0, weight) + 1e-12, np.count_nonzero(counts)
    explained = (sums**2 / counts.clip(1e-12)).sum(0)
    within = np.maximum((len(slots) * total - explained) / max(len(slots) - levels, 1), 0.01 * total)
    between = (explained - (levels - 1) * within) / max(len(slots) - (counts**2).sum() / len(slots), 1)
    return _MEAN_GAIN * sums / (counts + within / np.clip(between, 1e-3 * total, total))
