"""What a model's `Familiarity` reads of a row: its inputs or learned features, and the posterior's uncertainty."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn

from .._internal.modes import evaluating
from .._internal.random import seeded
from .._internal.recording import recording_inputs
from .._internal.scaling import Scaling
from ..data import rows as _rows
from ..data.clusters import MIN_CLUSTER_SIZE
from ..data.padding import mask_key
from ..data.rows import Batch, Inputs
from ..data.sampling import present
from ..distributions import Marginals
from ..likelihoods import as_observation_model
from ..models import Method
from .familiarity import Familiarity

MAX_ROWS = 2048
"""The most rows that `learn_familiarity` reads of each set."""
_SKETCH_WIDTH, _CLASS_POINTS = 256, 64
_WEAKNESS_WEIGHT = 0.5  # Short features mark foreign inputs well, but new classes hardly.
_FEWEST_FOR_CONTRAST = 64  # A few columns can be equal by chance.
# Held-out rows replace the training rows as the ordinary ones from these counts. Learned features are worth a less
# exact threshold, and cannot do without: the training rows' own lie closer together than those of new rows.
_FEWEST_HELD_OUT, _FEWEST_FOR_FEATURES = 100, 40


def row_vectors(method: Method, x: Inputs) -> Tensor | None:
    """A vector for each row: the method's ``row_summary`` if it has one, or else the row's real inputs."""
    if method.row_summary is not None:
        return method.row_summary(x)
    parts = [part for _, part in sorted(_rows.items(x), key=lambda pair: str(pair[0])) if part.is_floating_point()]
    return torch.cat([part.reshape(part.shape[0], -1) for part in parts], 1) if parts else None


def sketch(rows: Tensor) -> Tensor:
    """At most 256 columns with about the same distances between rows: sums of the others, with random signs."""
    if (width := rows.shape[1]) <= _SKETCH_WIDTH:
        return rows
    # Arithmetic rather than a generator, which an exported graph could not hold.
    signs = 1 - 2 * (torch.arange(width, device=rows.device).square() % 65_521 * 40_503 % 65_521 % 2)
    return F.pad(rows * signs, (0, -width % _SKETCH_WIDTH)).unflatten(1, (-1, _SKETCH_WIDTH)).sum(1)


def _contrast(x: Inputs) -> Tensor | None:
    """The range of each row's values, within a channel if it is an image. Short rows and tokens have none."""
    parts = [
        part for key, part in _rows.items(x) if part.dim() > 3 or (part.is_floating_point() and key != mask_key(x))
    ]
    if not parts:
        return None
    part = max(parts, key=Tensor.dim)
    if part.dim() < 3 and part[0].numel() < _FEWEST_FOR_CONTRAST:
        return None
    channels = (part.flatten(2) if part.dim() > 3 else part.flatten(1).unsqueeze(1)).float()
    if part.dim() == 3:  # A sequence's zeros may be padding, which must not count.
        channels = channels.where(channels != 0, channels.where(channels != 0, -math.inf).amax(2, keepdim=True))
    return (channels.amax(2) - channels.amin(2)).amax(1).nan_to_num(0)


def _uncertainty(marginals: Marginals, *, softmax: bool) -> Tensor:
    """Each row's log variance of f (n×1), for a ``softmax`` after its mutual information (n×2).

    Neither involves the likelihood, so a later calibration leaves them as they are.
    """
    if (share := marginals.epistemic_share) is not None:  # It stands for the variance.
        terms = torch.special.entr(marginals.loc[0].double().softmax(-1)) * share
        columns = [terms.sum(-1)] * softmax + [share.double().mean(-1).log()]
        return torch.stack(columns, 1)
    marginals = marginals.map_rows(lambda values, _: values.double())
    log_variance = marginals.variance.clamp_min(1e-300).log().mean(-1, keepdim=True)
    if not softmax:
        return log_variance
    log_probs = marginals.points(_CLASS_POINTS).log_softmax(-2)
    mean = log_probs.logsumexp(-1, keepdim=True) - math.log(log_probs.shape[-1])
    return torch.cat([(log_probs.exp() * (log_probs - mean)).sum(-2).mean(-1, keepdim=True), log_variance], 1)


def _with_features(
    read: Callable[[Inputs], Marginals], x: Inputs, layer: nn.Module | None
) -> tuple[Marginals, Tensor | None]:
    """``read(x)``, and from the same pass the input of ``layer``, if that is a vector for each row."""
    with recording_inputs(layer) as recorded:
        marginals = read(x)
    vectors = (part[0] if part.dim() == 3 and part.shape[:2] == (1, _rows.count(x)) else part for part in recorded)
    return marginals, next((part for part in vectors if part.shape[:-1] == (_rows.count(x),)), None)


class _Readings(NamedTuple):
    """What the scores of some rows are made of. Each has the rows first, or is None if it was not to be had.

    Attributes:
        inputs: The sketch of the `row_vectors`.
        features: The sketch of the learned features' direction.
        log_length: The logarithm of their length.
        contrast: Of the inputs.
    """

    inputs: Tensor | None = None
    features: Tensor | None = None
    log_length: Tensor | None = None
    uncertainty: Tensor | None = None
    contrast: Tensor | None = None

    @classmethod
    def of(cls, x: Inputs, inputs: Tensor | None, features: Tensor | None, uncertainty: Tensor | None) -> "_Readings":
        inputs = None if inputs is None else sketch(inputs)
        if features is None:
            return cls(inputs, uncertainty=uncertainty, contrast=_contrast(x))
        features = features.to(torch.promote_types(features.dtype, torch.float32))
        length = features.square().sum(1, keepdim=True).sqrt().clamp_min(1e-30)
        return cls(inputs, sketch(features / length), length[:, 0].log(), uncertainty, _contrast(x))

    @classmethod
    def join(cls, parts: list["_Readings"]) -> "_Readings":
        fields = zip(*parts, strict=True)
        return cls(*(None if any(part is None for part in field) else torch.cat(field) for field in fields))

    @property
    def num_rows(self) -> int:
        return max((len(values) for values in self if values is not None), default=0)

    def with_weakness(self) -> Tensor:
        """The first score of uncertainty, and one that grows as the features get shorter."""
        assert self.uncertainty is not None and self.log_length is not None
        return torch.stack([self.uncertainty[:, 0], -self.log_length.double()], 1)

    def vectors(self, state: Mapping[str, Tensor]) -> Tensor | None:
        """The standardised inputs and the features' direction side by side, as far as ``state`` has a use for them."""
        blocks = []
        for name, values in (("inputs", self.inputs), ("features", self.features)):
            if f"{name}.scale" in state:
                assert values is not None
                center, scale = (state[f"{name}.{part}"].to(values.device) for part in ("center", "scale"))
                blocks.append(((values.double() - center) / scale).clamp(-1e15, 1e15).float())
        return torch.cat(blocks, 1) if blocks else None


class RowScores:
    """Collects the little that a model's familiarity needs of predicted rows, and computes it when it is read.

    Args:
        state: What `learn_familiarity` has left in the method's record.
    """

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        self._state, self._parts, self._problem = state, list[_Readings](), ""
        # These are shapes, which an exported graph can read.
        self._input_width = state["inputs.width"].shape[1] if "inputs.width" in state else None
        self._num_uncertainties = len(state["scores"]) - len(state.keys() & {"novelty.centers", "undamping", "weights"})

    def scaled_marginals(self, method: Method, x: Inputs) -> Marginals:
        """The method's, at the next rows."""
        reads_features = "features.log_lengths" in self._state
        marginals, features = _with_features(
            method.scaled_marginals, x, method.feature_layer if reads_features else None
        )
        inputs = None if self._input_width is None else row_vectors(method, x)
        if self._input_width is not None and (width := 0 if inputs is None else inputs.shape[1]) != self._input_width:
            self._problem = f"rows of {self._input_width} real values, got {width}. Give them their size in training"
        if reads_features and features is None:
            self._problem = "the network to call its last linear layer on a vector for each row"
        uncertainty = None
        if self._num_uncertainties:
            unscaled = marginals.scale_variance(1 / method.variance_scale)
            uncertainty = _uncertainty(unscaled, softmax="softmax" in self._state)[:, : self._num_uncertainties]
        self._parts.append(_Readings.of(x, inputs, features, uncertainty))
        self._like = marginals.loc.new_empty(0)
        return marginals

    def familiarity(self) -> Tensor:
        if self._problem:
            raise ValueError(f"To judge familiarity as fit learned it, expected {self._problem}.")
        familiarity = Familiarity()
        for start, module in (("", familiarity), ("novelty.", familiarity.novelty)):
            stored = {name: self._state[start + name] for name in module._buffers if start + name in self._state}
            module._buffers.update({name: values.to(self._like.device).double() for name, values in stored.items()})
        # A part at a time, as each row is compared with every centre.
        return torch.cat([self._judge(familiarity, part) for part in self._parts]).to(self._like.dtype)

    def _judge(self, familiarity: Familiarity, readings: _Readings) -> Tensor:
        extra = readings.with_weakness() if "weights" in self._state else readings.uncertainty
        values = familiarity(readings.vectors(self._state), extra)
        for name, found in (("features.log_lengths", readings.log_length), ("contrasts", readings.contrast)):
            if name in self._state and found is not None:
                least, most = self._state[name].to(found)
                values = values.where((least <= found) & (found <= most), 1 / (1 + len(familiarity.joint)))
        return values


class HasFamiliarity:
    """The part of a prediction that says how ordinary its rows are."""

    @property
    def familiarity(self) -> Tensor:
        """For each row, the share of held-out or left-out rows that were at least as unusual, in (0, 1].

        Rejecting the rows under 0.05 loses about 5% of those that come from the training distribution.
        """
        found = vars(self).get("_familiarity")
        if found is None:
            raise AttributeError(
                "This model has no familiarity, which degp.fit learns at its end and further training ends. Train it "
                "with degp.fit, or after a loop of your own, call degp.calibrate on rows that it has not seen."
            )
        if isinstance(found, RowScores):
            found = vars(self)["_familiarity"] = found.familiarity()
        return found

    def with_familiarity(self, source: Tensor | RowScores | None) -> Self:
        vars(self)["_familiarity"] = source
        return self


@torch.no_grad()
def learn_familiarity(
    method: Method, likelihood: Likelihood, training: Iterable[Batch] | None, held_out: Iterable[Batch] | None = None
) -> None:
    """Record what ordinary rows look like to the model as it now is.

    A row is judged by its novelty among the training rows. With enough rows that the weights have not seen, that is
    measured on the learned features (beside the inputs, if those are vectors), and the posterior's uncertainty counts
    too. A row is always unfamiliar if its features are shorter or longer than those of ordinary rows, or if its inputs
    have under half of their least contrast, as a blank or washed-out image has.

    Args:
        method: The trained model.
        likelihood: The one it was trained with.
        training: Its training rows, or None if the held-out rows are to stand for them. The first `MAX_ROWS` are read.
        held_out: Rows that it has not seen.
    """
    with seeded(0), evaluating(method, likelihood):
        reader = _Reader(method, likelihood)
        unseen = reader.read(() if held_out is None else held_out, run_model=True)
        enough = unseen.num_rows >= (_FEWEST_HELD_OUT if unseen.features is None else _FEWEST_FOR_FEATURES)
        if (left_out := method.left_out) is not None and not enough:
            parts = torch.arange(left_out.loc.shape[1]).split(256)
            unseen = _Readings.join([_Readings(uncertainty=reader.uncertainty(left_out[p])) for p in parts])
            contrasts = _Readings.join([_Readings(contrast=_contrast(x)) for x in _first_rows(training or ())])
            seen = unseen._replace(contrast=contrasts.contrast)
        elif training is None:
            seen = unseen
        else:
            seen = reader.read(training, run_model=method.feature_layer is not None)
            has_novelty = reader.input_width and seen.num_rows >= MIN_CLUSTER_SIZE
            if not has_novelty and not unseen.num_rows and seen.uncertainty is None:
                seen = reader.read(training, run_model=True)
    method.record.familiarity = None
    if not all(values is None or values.isfinite().all() for values in (*seen, *unseen)):
        return

    state = _scales(reader, seen, unseen if enough else _Readings())
    rows, extra, ordinary, weights = seen.vectors(state), None, None, list[float]()
    if rows is None:
        extra = (unseen if unseen.num_rows else seen).uncertainty
    elif enough and not reader.dense:  # The uncertainty of dense outputs would change with a row's padding.
        assert unseen.uncertainty is not None
        extra, ordinary = unseen.uncertainty[:, :1], None if training is None else unseen.vectors(state)
        if "features.scale" in state:
            extra, weights = unseen.with_weakness(), [_WEAKNESS_WEIGHT]
    fitted = Familiarity().fit(rows, extra, ordinary, method.familiarity_centers, nearest=True, weights=weights)
    state |= fitted.state_dict()
    state |= {"softmax": torch.ones(())} if reader.softmax else {}
    method.record.familiarity = {name: values.cpu().contiguous() for name, values in state.items()}


class _Reader:
    """Reads batches for `learn_familiarity`, and notes what kind of rows they had."""

    def __init__(self, method: Method, likelihood: Likelihood) -> None:
        self.method, self._observations, self._input_widths = method, as_observation_model(likelihood), set[int]()
        self.has_vectors = self.softmax = self.dense = False

    @property
    def input_width(self) -> int:
        """Of the `row_vectors`, or 0 unless all rows had one of the same width."""
        return max(self._input_widths) if len(self._input_widths) == 1 else 0

    def read(self, batches: Iterable[Batch], *, run_model: bool) -> _Readings:
        parts = []
        for x in _first_rows(batches):
            inputs, features, uncertainty = row_vectors(self.method, x), None, None
            self._input_widths.add(0 if inputs is None else inputs.shape[1])
            tensors = [part for _, part in _rows.items(x)]
            self.has_vectors = all(part.dim() <= 2 for part in tensors) and any(map(torch.is_floating_point, tensors))
            if run_model:
                marginals, features = _with_features(self.method.marginals, x, self.method.feature_layer)
                uncertainty = self.uncertainty(marginals)
            parts.append(_Readings.of(x, inputs, features, uncertainty))
        return _Readings.join(parts if self.input_width else [part._replace(inputs=None) for part in parts])

    def uncertainty(self, marginals: Marginals) -> Tensor:
        row, self.dense = marginals[:1], marginals.output_shape is not None
        classes = not self.dense and self._observations.kind(row.loc, row.log_noise) == "classes"
        self.softmax = classes and marginals.loc.shape[-1] > 1
        return _uncertainty(marginals, softmax=self.softmax)


def _first_rows(batches: Iterable[Batch]) -> Iterator[Inputs]:
    count = 0
    for batch in map(present, batches):
        yield from _rows.chunks(batch.x, 64)
        if (count := count + len(batch.y)) >= MAX_ROWS:
            return


def _scales(reader: _Reader, seen: _Readings, unseen: _Readings) -> dict[str, Tensor]:
    """The entries that say which of a row's readings count, and in what unit."""
    state: dict[str, Tensor] = {}
    if seen.num_rows < MIN_CLUSTER_SIZE:
        return state
    features = None if unseen.features is None else seen.features
    # Pixels and tokens say less than what a network has made of them. A column that it ignores can still go wrong.
    if seen.inputs is not None and reader.input_width and (features is None or reader.has_vectors):
        # Only raw columns can differ in their units.
        pooled = reader.input_width > _SKETCH_WIDTH or reader.method.row_summary is not None
        center, scale = map(torch.from_numpy, Scaling.of(seen.inputs, robust=False, pooled=pooled))
        width = torch.empty(0, reader.input_width)
        state |= {"inputs.width": width, "inputs.center": center, "inputs.scale": scale}
    if features is not None:
        center, scale = map(torch.from_numpy, Scaling.of(features, robust=False, pooled=True))
        share = len(center) / len(state.get("inputs.center", center))  # The two blocks have an equal say.
        state |= {"features.center": center, "features.scale": scale * share**0.5}
    if seen.log_length is not None:
        lengths = seen.log_length if unseen.log_length is None else torch.cat([seen.log_length, unseen.log_length])
        ends = lengths.double().quantile(lengths.new_tensor([0.0025, 0.9975], dtype=torch.float64))
        # The range of a few rows is narrower than that of many.
        margin = (ends[1] - ends[0]) * MIN_CLUSTER_SIZE / len(lengths) + 0.01
        state["features.log_lengths"] = torch.stack([ends[0] - margin, ends[1] + margin])
    if seen.contrast is not None:
        state["contrasts"] = torch.tensor([seen.contrast.quantile(0.0025).item() / 2, math.inf], device="cpu")
    return state
