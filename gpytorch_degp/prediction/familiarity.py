"""How ordinary a row is, as a conformal p-value of its novelty and of any other scores.

`Familiarity` works on vectors. `learn_familiarity` and `RowScores` give it a model's: the inputs or the learned
features, with the posterior's uncertainty as a further score. Of the training rows only `cluster_means` are kept.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn

from .._internal.modes import evaluating
from .._internal.random import seeded
from .._internal.recording import recording_inputs
from .._internal.scaling import Scaling
from .._internal.state import Float64State
from ..data import rows as _rows
from ..data.clusters import MIN_CLUSTER_SIZE, cluster_means, clusters
from ..data.padding import mask_key
from ..data.rows import Batch, Inputs
from ..data.sampling import present, sample_rows
from ..distributions import Marginals
from ..gp.solver import DenseSolver
from ..likelihoods import as_observation_model
from ..models import Method

MAX_ROWS = 2048
"""The most rows that `learn_familiarity` reads of each set."""
_MAX_ORDINARY = 1000  # Enough to place the 5% threshold within a point.
_FOLDS = 5
_TIE = 1e-6  # Scores this close are ties, so that a row's result does not depend on the batch that it came in.
_NOISE, _DIRECTIONS, _SHRINKAGE = 0.003, 32, 0.2
_SKETCH_WIDTH, _CLASS_POINTS = 256, 64
_WEAKNESS_WEIGHT = 0.5  # Short features mark foreign inputs well, but new classes hardly.
_FEWEST_FOR_CONTRAST = 64  # A few columns can be equal by chance.
# Held-out rows replace the training rows as the ordinary ones from these counts. Learned features are worth a less
# exact threshold, and cannot do without: the training rows' own lie closer together than those of new rows.
_FEWEST_HELD_OUT, _FEWEST_FOR_FEATURES = 100, 40


class Novelty(Float64State):
    """A GP's variance given the means of clusters of rows, from about 0 at those means to 1 far away.

    The kernel is 1 / (1 + ‖x − x′‖² / ℓ²), a mixture of RBF kernels of all lengthscales, where ℓ is the rows' spread.
    The directions in which rows vary most within a cluster count less, as in Mahalanobis' distance. So the variance
    rises both in gaps between rows and where inputs that go together do not.

    Attributes:
        directions: V, such that I − VVᵀ shrinks those directions.
        centers: The clusters' means, `scaled`.
        explained: U, such that the variance is 1 − ‖k(x, centers)·U‖².
    """

    center: Tensor
    directions: Tensor
    length: Tensor
    centers: Tensor
    explained: Tensor

    def __init__(self) -> None:
        super().__init__("center", "directions", "length", "centers", "explained")

    def fit(self, rows: Tensor, max_centers: int) -> Self:
        rows = rows[sample_rows(len(rows), MIN_CLUSTER_SIZE * max_centers)].double()
        means, numbers = cluster_means(rows, max_centers), clusters(rows, max_centers)
        self.center, self.length = means.mean(0), rows.new_ones(())
        self.directions = _damped_directions(rows - means[numbers.to(rows.device)])
        spread = self.scaled(rows).square().sum(1).mean().sqrt()
        self.length = spread.where(spread > 1e-12 * self.center.norm(), 1.0)
        self.centers = self.scaled(means)
        covariance = 1 / (1 + _squared_distances(self.centers, self.centers))
        solver = DenseSolver(covariance, rows.new_zeros(len(means), 1), _NOISE)
        self.explained = solver.whiten(rows.new_ones(len(means)).diag()).T.contiguous()
        return self

    def scaled(self, rows: Tensor) -> Tensor:
        """The rows in the kernel's coordinates, in which ℓ is 1."""
        rows = (rows.double() - self.center) / self.length
        return rows - rows @ self.directions @ self.directions.T

    def forward(self, rows: Tensor) -> Tensor:
        """The variance at each of …×d rows."""
        return self.variance(_squared_distances(self.scaled(rows), self.centers))

    def variance(self, squared_distances: Tensor) -> Tensor:
        """The same, from the squared distances between `scaled` rows and the centres."""
        return 1 - ((1 + squared_distances).reciprocal() @ self.explained).square().sum(-1)

    def undamping(self) -> Tensor:
        """W, such that a difference z of `scaled` rows had the squared length ‖z‖² + ‖zW‖² before it was shrunk."""
        shrinkage = self.directions.square().sum(0)
        return self.directions * (2 - shrinkage).sqrt() / (1 - shrinkage)


def _squared_distances(x1: Tensor, x2: Tensor) -> Tensor:
    return (x1.square().sum(-1, keepdim=True) + x2.square().sum(-1) + x1 @ (-2 * x2.T)).clamp_min(0)


def _damped_directions(residuals: Tensor) -> Tensor:
    """V, such that I − VVᵀ is proportional to (Σ + cI)^(−½) along the main axes of the residuals' covariance Σ."""
    (count, width), total = residuals.shape, residuals.square().sum()
    if count < MIN_CLUSTER_SIZE or total == 0:
        return residuals.new_zeros(width, 1)
    generator = torch.Generator().manual_seed(0)
    basis = torch.randn(width, min(width, _DIRECTIONS), generator=generator, device="cpu").to(residuals)
    for _ in range(3):  # Subspace iteration, as a table can have thousands of columns.
        basis = torch.linalg.qr(residuals.T @ (residuals @ basis)).Q
    projected = residuals @ basis
    variances, axes = torch.linalg.eigh(projected.T @ projected)
    others = width - len(variances)
    least, floor = (total - variances.sum()) / others if others else variances[0], _SHRINKAGE * total / width
    return basis @ axes * (1 - ((least + floor) / (variances + floor)).sqrt()).clamp_min(0).sqrt()


class Familiarity(Float64State):
    """The share of ordinary rows that are at least as unusual as a row: (1 + their count) / (1 + n), in (0, 1].

    Rejecting under 0.05 loses at most about 5% of rows that are exchangeable with the ordinary ones. A row's scores are
    its `Novelty` and any others that grow as it gets more unusual. Fisher's statistic, −Σ log p, joins them, and is
    ranked in the same way. A new module loads any fitted one's state dict.

    Attributes:
        scores: The ordinary rows' scores, K×n, each in ascending order. The novelty comes first.
        joint: Their n joined scores, in ascending order.
        undamping: The novelty's, if the plain distance to the nearest cluster's mean is the second score.
        weights: Of the K scores in Fisher's statistic, if they differ.

    Example:
        >>> familiarity = Familiarity().fit(torch.randn(200, 2))
        >>> familiarity(torch.tensor([[0.0, 0.0], [9.0, 9.0]])) < 0.05
        tensor([False,  True])
    """

    scores: Tensor
    joint: Tensor
    undamping: Tensor | None
    weights: Tensor | None

    def __init__(self) -> None:
        super().__init__("scores", "joint", "undamping", "weights")
        self.novelty = Novelty()

    @torch.no_grad()
    def fit(
        self,
        rows: Tensor | None,
        extra: Tensor | None = None,
        held_out: Tensor | None = None,
        max_centers: int = 256,
        *,
        nearest: bool = False,
        weights: Sequence[float] = (),
    ) -> Self:
        """Learn what is ordinary.

        Args:
            rows: The training rows, n×d, or None to go by ``extra`` alone.
            extra: Further scores, K for each ordinary row.
            held_out: The ordinary rows, in a form that `forward` takes. By default they are the training rows, each
                scored against the clusters of other rows.
            max_centers: The most cluster means to keep. The time to score a row grows with its square.
            nearest: Whether, with ``held_out`` rows, the distance to the nearest of those means is a score too. It
                finds what lies between a classifier's clusters of features, where the novelty is low.
            weights: Of the last scores, if not 1.
        """
        if rows is not None:
            self.novelty.fit(rows, max_centers)
        self.undamping = self.novelty.undamping() if nearest and held_out is not None else None
        if rows is None or held_out is not None:
            scores = self._scores(held_out, extra)
        else:
            scored, novelty = _cross_fitted_novelty(rows, max_centers)
            scores = torch.column_stack([novelty, *([] if extra is None else [extra[scored].double()])]).T
        if scores.isnan().any():
            raise ValueError("Expected the ordinary rows and their scores to have no NaN.")
        scores = scores[:, sample_rows(scores.shape[1], _MAX_ORDINARY)]
        self.weights = scores.new_tensor([1] * (len(scores) - len(weights)) + [*weights]) if weights else None
        self.scores = scores.sort(1).values.contiguous()
        self.joint = self._fisher(scores, 0).sort().values  # Each of these rows already counts itself.
        return self

    def forward(self, rows: Tensor | None, extra: Tensor | None = None) -> Tensor:
        """The p-values of n rows with their n×K ``extra`` scores. A NaN is more unusual than any ordinary row.

        ``rows`` are n×d, or n×V×d for V versions of each, of which the least novel counts.
        """
        if self.scores is None:
            raise RuntimeError("Expected ordinary rows to compare with. Call fit first.")
        scores = self._scores(rows, extra)
        if len(scores) != len(self.scores):
            raise ValueError(f"Expected {len(self.scores)} score(s) for each row, as in fit, got {len(scores)}.")
        joint = self._fisher(torch.where(scores.isnan(), math.inf, scores), 0.5)  # Between two of their ranks.
        return (1 + _count_at_least(self.joint, joint)) / (1 + len(self.joint))

    def _scores(self, rows: Tensor | None, extra: Tensor | None) -> Tensor:
        """K×n."""
        columns = [] if extra is None else [extra.double()]
        if rows is not None:
            scaled, centers = self.novelty.scaled(rows), self.novelty.centers
            squares = _squared_distances(scaled, centers)
            own = [self.novelty.variance(squares)]
            if self.undamping is not None:
                own.append((squares + _squared_distances(scaled @ self.undamping, centers @ self.undamping)).amin(-1))
            columns[:0] = [score if score.dim() == 1 else score.amin(1) for score in own]
        return torch.column_stack(columns).T

    def _fisher(self, scores: Tensor, own: float) -> Tensor:
        counts = torch.stack([own + _count_at_least(*pair) for pair in zip(self.scores, scores, strict=True)])
        terms = -(counts / (1 + self.scores.shape[1])).log()
        return (terms if self.weights is None else terms * self.weights.unsqueeze(-1)).sum(0)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        for module, start in ((self, prefix), (self.novelty, f"{prefix}novelty.")):
            for name in module._buffers:
                stored = state_dict.get(start + name)
                module._buffers[name] = None if stored is None else torch.empty_like(stored, dtype=torch.float64)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def _cross_fitted_novelty(rows: Tensor, max_centers: int) -> tuple[Tensor, Tensor]:
    """Some rows' positions, and each one's novelty without its fold. A row's own cluster would look too near."""
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu")
    size, scored, novelty = min(math.ceil(len(rows) / _FOLDS), _MAX_ORDINARY), [], []
    for start in range(0, min(len(rows), _MAX_ORDINARY), size):
        fold, others = order[start : start + size], torch.cat([order[:start], order[start + size :]])
        scored.append(fold)
        novelty.append(Novelty().fit(rows[others if len(others) else fold], max_centers)(rows[fold]))
    return torch.cat(scored), torch.cat(novelty)


def _count_at_least(ascending: Tensor, values: Tensor) -> Tensor:
    """For each value, how many of ``ascending`` are at least as large."""
    values = values * (1 - _TIE * values.sign())
    if torch.compiler.is_exporting():  # ONNX has no sorted search.
        return (ascending >= values.unsqueeze(-1)).sum(-1).double()
    return (len(ascending) - torch.searchsorted(ascending, values.contiguous())).double()


# What is read of a model's rows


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
    return (channels.amax(2) - channels.amin(2)).amax(1)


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
        readings, familiarity = _Readings.join(self._parts), Familiarity()
        for start, module in (("", familiarity), ("novelty.", familiarity.novelty)):
            stored = {name: self._state[start + name] for name in module._buffers if start + name in self._state}
            module._buffers.update({name: values.to(self._like.device).double() for name, values in stored.items()})
        extra = readings.with_weakness() if "weights" in self._state else readings.uncertainty
        values = familiarity(readings.vectors(self._state), extra)
        for name, found in (("features.log_lengths", readings.log_length), ("contrasts", readings.contrast)):
            if name in self._state and found is not None:
                least, most = self._state[name].to(found)
                values = values.where((least <= found) & (found <= most), 1 / (1 + len(familiarity.joint)))
        return values.to(self._like.dtype)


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
    rows, extra, ordinary, options = seen.vectors(state), None, None, dict[str, Any]()
    if rows is None:
        extra = (unseen if unseen.num_rows else seen).uncertainty
    elif enough and not reader.dense:  # The uncertainty of dense outputs would change with a row's padding.
        assert unseen.uncertainty is not None
        extra, ordinary = unseen.uncertainty[:, :1], None if training is None else unseen.vectors(state)
        if "features.scale" in state:
            extra, options = unseen.with_weakness(), dict(nearest=True, weights=[_WEAKNESS_WEIGHT])
    state |= Familiarity().fit(rows, extra, ordinary, method.familiarity_centers, **options).state_dict()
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
