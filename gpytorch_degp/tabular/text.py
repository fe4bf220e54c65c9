"""Free text as a few numbers: what its n-grams say of the targets, and their principal components.

N-grams of characters suit every script and forgive a slip of the hand. Those of words add phrases such as "not good".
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

_COUNTS = {"alternate_sign": False, "norm": None, "dtype": np.float32}
_GRAMS = {
    "characters": HashingVectorizer(analyzer="char", ngram_range=(2, 4), preprocessor=" {} ".format, **_COUNTS),
    "words": HashingVectorizer(ngram_range=(1, 2), token_pattern=r"\w+", **_COUNTS),
}
_TOPICS = {"characters": 4, "words": 0}
_MAX_GRAMS, _MAX_CHARACTERS, _CHUNK = 2**16, 4_000_000, 2000
_FOLDS, _PENALTIES = 5, (1.0, 4.0, 0.25)
_BYTES_IN_A_WORD = 6  # Of letters, in UTF-8. It is about the same in scripts with and without spaces.
_NOT_LETTERS = re.compile(r"\b[\da-f-]{8,}\b|[\W\d_]")


class TextModel(TypedDict):
    """For one kind of n-gram: those that are used, their inverse document frequencies, and each output's weights.

    The first ``scores`` outputs are ridge regressions on the targets, and the others principal components.
    """

    kind: str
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
) -> tuple[list[TextModel], np.ndarray]:
    """Models of some rows' text, and their features.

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
    rows, others = np.split(order, [np.searchsorted(length, _MAX_CHARACTERS) + 1])
    some, folds = [texts[code] for code in codes[rows]], np.unique(draws[rows], return_inverse=True)[1] % _FOLDS
    learned = [_learn(kind, some, signal[rows], weight[rows], folds) for kind in _GRAMS]
    models = [model for model, _ in learned]
    features = np.vstack([np.hstack([own for _, own in learned]), read_text(models, [texts[c] for c in codes[others]])])
    return models, features[np.argsort(order)]


def read_text(models: Sequence[TextModel], texts: Sequence[str]) -> np.ndarray:
    features = np.empty((len(texts), sum(len(model["projection"]) for model in models)))
    for rows in (slice(start, start + _CHUNK) for start in range(0, len(texts), _CHUNK)):
        parts = [_tf_idf(m, _GRAMS[m["kind"]].transform(texts[rows])) @ m["projection"].T for m in models]
        features[rows] = np.hstack(parts)
    return features


def _learn(
    kind: str, texts: list[str], signal: np.ndarray, weight: np.ndarray, folds: np.ndarray
) -> tuple[TextModel, np.ndarray]:
    counts, scores = _GRAMS[kind].transform([*texts, ""])[:-1], signal.shape[1]
    documents = np.bincount(counts.indices, minlength=counts.shape[1])
    used = np.flatnonzero(documents > 1) if documents.max() > 1 else np.zeros(1, int)
    grams = np.sort(used[np.argsort(-documents[used], kind="stable")[:_MAX_GRAMS]]).astype(np.int32)
    idf = (np.log((1 + len(texts)) / (1 + documents[grams])) + 1).astype(np.float32)
    projection = np.zeros((scores + _TOPICS[kind], len(grams)), np.float32)
    model = TextModel(kind=kind, grams=grams, idf=idf, projection=projection, scores=scores)
    if not folds.any():
        return model, np.zeros((len(texts), len(projection)))
    matrix = _tf_idf(model, counts)
    projection[:scores], own = _cross_fit(matrix, signal, weight / weight.mean(), folds)
    if topics := min(_TOPICS[kind], *matrix.shape):
        projection[-topics:] = randomized_svd(matrix, topics, n_iter=2, random_state=0)[2]
    return model, np.column_stack([own, matrix @ projection[scores:].T])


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
