"""Free text as a few numbers: what its character n-grams say of the targets, and their principal components.

N-grams need no words, so they suit every script and forgive a slip of the hand.
"""

import re
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import Any, TypedDict

import numpy as np
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

_GRAMS = HashingVectorizer(
    analyzer="char", ngram_range=(2, 5), preprocessor=" {} ".format, alternate_sign=False, norm=None, dtype=np.float32
)
_MAX_GRAMS, _MAX_CHARACTERS, _CHUNK = 2**16, 4_000_000, 2000
_TOPICS, _FOLDS = 4, 5
_PENALTIES = (1.0, 4.0, 0.25)
_BYTES_IN_A_WORD = 6  # Of letters, in UTF-8. It is about the same in scripts with and without spaces.
_NOT_LETTERS = re.compile(r"\b[\da-f-]{8,}\b|[\W\d_]")


class TextModel(TypedDict):
    """The hashed n-grams that are used, their inverse document frequencies, and the weights of each output.

    The first ``scores`` outputs are ridge regressions on the targets.
    """

    grams: np.ndarray
    idf: np.ndarray
    projection: np.ndarray
    scores: int


def is_text(levels: Sequence[str], distinct: float) -> bool:
    """Whether a column with these values, ``distinct`` of them to a row, is free text and not a category or an ID."""
    some = levels[:: max(1, len(levels) // 1000)]
    words = np.mean([key.count(" ") + 1 for key in some])
    letters = [_NOT_LETTERS.sub("", key) for key in some]
    if len(set(letters)) > len(some) / 2:  # Not one word with a serial number.
        words = max(words, np.mean([len(key.encode(errors="replace")) for key in letters]) / _BYTES_IN_A_WORD)
    return bool((distinct > 0.5 and words >= 2) or (len(levels) >= 50 and words >= 5))


def hashes_of(keys: Iterable[str]) -> np.ndarray:
    """Whole numbers that a float holds exactly."""
    digests = (blake2b(key.encode(errors="replace"), digest_size=6).digest() for key in keys)
    return np.array([int.from_bytes(digest) for digest in digests], dtype=float)


def learn_text(
    texts: Sequence[str], codes: np.ndarray, signal: np.ndarray, weight: np.ndarray, units: np.ndarray
) -> tuple[TextModel, np.ndarray]:
    """A model of some rows' text, and their features.

    Args:
        texts: The distinct texts.
        codes: Each row's position in them.
        signal: Its centred targets, n×T.
        weight: Its weight.
        units: A row's scores come from a fit without the rows of its unit, or the members would trust them too much.
    """
    draws = np.random.default_rng(0).permutation(units.max(initial=0) + 1)[units]
    order = np.argsort(draws, kind="stable")
    length = np.array([len(text) for text in texts], int)[codes[order]].cumsum()
    rows = order[: np.searchsorted(length, _MAX_CHARACTERS) + 1]
    counts = _GRAMS.transform([*(texts[code] for code in codes[rows]), ""])[:-1]
    documents = np.bincount(counts.indices, minlength=counts.shape[1])
    grams = np.sort(np.argsort(-documents, kind="stable")[: np.clip(np.sum(documents > 1), 1, _MAX_GRAMS)])
    idf = (np.log((1 + len(rows)) / (1 + documents[grams])) + 1).astype(np.float32)
    projection = np.zeros((signal.shape[1] + _TOPICS, len(grams)), np.float32)
    model = TextModel(grams=grams.astype(np.int32), idf=idf, projection=projection, scores=signal.shape[1])
    features = np.zeros((len(codes), len(projection)))
    if len(np.unique(draws[rows])) < 2:
        return model, features
    matrix, folds = _tf_idf(model, counts), np.unique(draws[rows], return_inverse=True)[1] % _FOLDS
    projection[:-_TOPICS], scores = _cross_fit(matrix, signal[rows], weight[rows] / weight[rows].mean(), folds)
    topics = randomized_svd(matrix, min(_TOPICS, *matrix.shape), n_iter=2, random_state=0)[2]
    projection[len(projection) - len(topics) :] = topics
    features[rows] = np.column_stack([scores, matrix @ projection[-_TOPICS:].T])
    others = order[len(rows) :]
    features[others] = read_text(model, [texts[code] for code in codes[others]])
    return model, features


def read_text(model: TextModel, texts: Sequence[str]) -> np.ndarray:
    parts = (_GRAMS.transform(texts[start : start + _CHUNK]) for start in range(0, len(texts), _CHUNK))
    return np.vstack(
        [np.empty((0, len(model["projection"])))] + [_tf_idf(model, p) @ model["projection"].T for p in parts]
    )


def _tf_idf(model: TextModel, counts: Any) -> Any:
    matrix = counts[:, model["grams"]]
    matrix.data = (1 + np.log(matrix.data)) * model["idf"][matrix.indices]
    return normalize(matrix, copy=False)


def _cross_fit(matrix: Any, signal: np.ndarray, weight: np.ndarray, folds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean of the folds' ridge weights, and each row's score from the fold that left it out."""

    def solve(fold: int, penalty: float) -> np.ndarray:
        ridge, rows = Ridge(penalty, fit_intercept=False, solver="sparse_cg", tol=1e-2), folds != fold
        return ridge.fit(matrix[rows], signal[rows], weight[rows]).coef_.reshape(signal.shape[1], -1)

    def error(weights: np.ndarray) -> float:
        return weight[folds == 0] @ np.square(matrix[folds == 0] @ weights.T - signal[folds == 0]).sum(1)

    first = {penalty: solve(0, penalty) for penalty in _PENALTIES}
    penalty = min(first, key=lambda value: error(first[value]))
    weights, scores = (
        [first[penalty]] + [solve(fold, penalty) for fold in range(1, folds.max() + 1)],
        np.empty_like(signal),
    )
    for fold, own in enumerate(weights):
        scores[folds == fold] = matrix[folds == fold] @ own.T
    return np.mean(weights, 0), scores
