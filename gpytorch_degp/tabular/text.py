"""Free text as a few numbers: what its n-grams say of the targets, and their principal components.

N-grams of characters suit every script and forgive a slip of the hand. Those of words add phrases such as "not good".
"""

import re
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import Any, TypedDict

import numpy as np
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
from sklearn.linear_model import Ridge

from ..data.folds import Fold, Splitter, ranks
from .scores import cross_fit, inner_folds, principal_components

_COUNTS = {"alternate_sign": False, "norm": None, "dtype": np.float32}
_GRAMS = {
    "characters": HashingVectorizer(analyzer="char", ngram_range=(2, 4), preprocessor=" {} ".format, **_COUNTS),
    "words": HashingVectorizer(ngram_range=(1, 2), token_pattern=r"\w+", **_COUNTS),
}
_TOPICS = {"characters": 4, "words": 0}
_MAX_GRAMS, _MAX_CHARACTERS, _CHUNK = 2**16, 4_000_000, 2000
_RIDGES = [Ridge(penalty, fit_intercept=False, solver="sparse_cg", tol=1e-2) for penalty in (1.0, 4.0, 0.25)]
_BYTES_IN_A_WORD = 6  # Of letters, in UTF-8. It is about the same in scripts with and without spaces.
_NOT_LETTERS = re.compile(r"\b[\da-f-]{8,}\b|[\W\d_]")
_MIN_STANDARD_ERRORS = 3.5  # Of a correlation, for it to count as more than chance.


class TextModel(TypedDict):
    """For one kind of n-gram: those that are used, their inverse document frequencies, and each output's weights.

    The first ``scores`` outputs are ridge regressions on the targets, and the others principal components.
    """

    kind: str
    grams: np.ndarray
    idf: np.ndarray
    projection: np.ndarray
    scores: int


def is_prose(texts: Sequence[str], distinct: float) -> bool:
    """Whether these distinct texts, ``distinct`` of them to a row, have too many words for a category or an ID."""
    some = texts[:: max(1, len(texts) // 1000)]
    words = np.mean([key.count(" ") + 1 for key in some])
    letters = [_NOT_LETTERS.sub("", key) for key in some]
    if len(set(letters)) > len(some) / 2:  # Not one word with a serial number.
        words = max(words, np.mean([len(key.encode(errors="replace")) for key in letters]) / _BYTES_IN_A_WORD)
    return bool((distinct > 0.5 and words >= 2) or (len(texts) >= 50 and words >= 5))


def predicts(texts: Sequence[str], signal: np.ndarray) -> bool:
    """Whether the characters of these distinct texts tell something of the n×T targets of held-out ones."""
    step = max(1, len(texts) // 5000)
    texts, signal = texts[::step], signal[::step] - signal[::step].mean(0)
    scores = _learn("characters", texts, signal, np.ones(len(texts)), inner_folds(np.arange(len(texts))))[1]
    return correlates(scores[:, : signal.shape[1]], signal)


def correlates(values: np.ndarray, signal: np.ndarray) -> bool:
    """Whether some column of ``values`` rises with the same column of ``signal``, beyond chance."""
    products = (values - values.mean(0)) * (signal - signal.mean(0))
    return bool((products.sum(0) > _MIN_STANDARD_ERRORS * np.linalg.norm(products, axis=0)).any())


def hashes_of(keys: Iterable[str | bytes]) -> np.ndarray:
    """Whole numbers that a float holds exactly."""
    encoded = (key.encode(errors="replace") if isinstance(key, str) else key for key in keys)
    return np.array([int.from_bytes(blake2b(key, digest_size=6).digest()) for key in encoded], dtype=float)


def learn_text(
    texts: Sequence[str], codes: np.ndarray, signal: np.ndarray, weight: np.ndarray, units: np.ndarray
) -> tuple[list[TextModel], np.ndarray]:
    """Models of some rows' text, and their features.

    Args:
        texts: The distinct texts.
        codes: Each row's position in them.
        signal: Its centred targets, n×T.
        weight: Its weight.
        units: A row's scores come from a fit without the rows of its unit.
    """
    others, rows = np.arange(0), np.arange(len(codes))
    if (length := np.array([len(text) for text in texts], int)[codes].sum()) > _MAX_CHARACTERS:
        others, rows = Splitter(ranks([units])).fold(0, max(1, len(codes) * _MAX_CHARACTERS // length))
    some, folds = [texts[code] for code in codes[rows]], inner_folds(units[rows])
    models, own = zip(*(_learn(kind, some, signal[rows], weight[rows], folds) for kind in _GRAMS), strict=True)
    features = np.vstack([np.hstack(own), read_text(models, [texts[code] for code in codes[others]])])
    return list(models), features[np.argsort(np.append(rows, others))]


def read_text(models: Sequence[TextModel], texts: Sequence[str]) -> np.ndarray:
    features = np.empty((len(texts), sum(len(model["projection"]) for model in models)))
    for rows in (slice(start, start + _CHUNK) for start in range(0, len(texts), _CHUNK)):
        features[rows] = np.hstack([_tf_idf(model, texts[rows]) @ model["projection"].T for model in models])
    return features


def project_words(components: np.ndarray, texts: Sequence[str]) -> np.ndarray:
    """A fixed projection of which words each text holds."""
    words = HashingVectorizer(n_features=components.shape[1], token_pattern=r"\w+", alternate_sign=False, binary=True)
    return _counts(words, texts) @ components.T


def _learn(
    kind: str, texts: Sequence[str], signal: np.ndarray, weight: np.ndarray, folds: list[Fold]
) -> tuple[TextModel, np.ndarray]:
    counts, outputs = _counts(_GRAMS[kind], texts), signal.shape[1] + _TOPICS[kind]
    documents = np.bincount(counts.indices, minlength=counts.shape[1])
    used = np.flatnonzero(documents > 1) if documents.max() > 1 else np.zeros(1, int)
    grams = np.sort(used[np.argsort(-documents[used], kind="stable")[:_MAX_GRAMS]]).astype(np.int32)
    idf, projection = np.ones(len(grams), np.float32), np.zeros((outputs, len(grams)), np.float32)
    features = np.zeros((len(texts), outputs))
    if folds:
        weighting = TfidfTransformer(sublinear_tf=True)
        matrix = weighting.fit_transform(counts[:, grams])
        weights, scores = cross_fit(_RIDGES, matrix, signal, weight, folds)
        topics = principal_components(matrix, _TOPICS[kind])
        idf[:], projection[:] = weighting.idf_, np.vstack([weights, topics])
        features = np.column_stack([scores, matrix @ topics.T])
    return TextModel(kind=kind, grams=grams, idf=idf, projection=projection, scores=signal.shape[1]), features


def _tf_idf(model: TextModel, texts: Sequence[str]) -> Any:
    weighting = TfidfTransformer(sublinear_tf=True)
    weighting.idf_ = model["idf"]
    return weighting.transform(_counts(_GRAMS[model["kind"]], texts)[:, model["grams"]])


def _counts(vectorizer: HashingVectorizer, texts: Sequence[str]) -> Any:
    return vectorizer.transform([*texts, ""])[:-1]  # It refuses an empty list.
