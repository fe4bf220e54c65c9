"""What the regressor and the classifier share: training, updating and pickling."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict
from typing import Any, Literal

import numpy as np
import torch
from gpytorch.likelihoods import Likelihood
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from .._random import derive_seed, seeded
from ..prediction import predict
from ..training import History, fit
from ..training.search import MIN_ROWS
from ._columns import read_table
from ._model import TabularModel
from ._scaling import Scaling

_PICKLE_VERSION = 1
_MAX_KEPT_ROWS = 20_000
_UPDATE_STEPS = 200


class DEGPEstimator(BaseEstimator):
    _regression: bool

    def __init__(
        self,
        *,
        num_members: int = 8,
        hidden_features: Sequence[int] = (64, 64),
        kl_weight: float | Literal["auto"] = "auto",
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float = 0.01,
        calibrate: bool = True,
        device: str = "cpu",
        progress: bool = False,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.num_members = num_members
        self.hidden_features = hidden_features
        self.kl_weight = kl_weight
        self.epochs = epochs
        self.batch_size = batch_size
        self.lr = lr
        self.calibrate = calibrate
        self.device = device
        self.progress = progress
        self.random_state = random_state

    def _make_likelihood(self, num_outputs: int) -> Likelihood:
        raise NotImplementedError

    def _encode(self, y: np.ndarray, *, reset: bool) -> Tensor:
        """Targets as the model is trained on them."""
        raise NotImplementedError

    def _outgrew_scaling(self, y: np.ndarray) -> bool:
        """Whether these targets are too spread out for the scaling that the model was trained with."""
        return False

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """A failed or interrupted fit leaves the estimator as it was. Attributes are replaced, never changed."""
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__.clear()
            self.__dict__.update(before)
            raise

    def _start(self, x: np.ndarray, y: np.ndarray, num_outputs: int) -> None:
        """Forget everything and train on these rows."""
        state = self.random_state  # None must not draw from, and so change, NumPy's global generator.
        generator = state if isinstance(state, np.random.RandomState) else np.random.RandomState(state)
        self._seed = int(generator.randint(2**31))
        self._architecture = (x.shape[1], tuple(self.hidden_features), num_outputs, self.num_members)
        self.n_samples_seen_ = 0
        self._kept = (x[:0].astype(np.float64), y[:0])
        self._train_afresh(*self._remember(x, y))

    def _update(self, x: np.ndarray, y: np.ndarray) -> None:
        """Train on the new rows and the kept ones: afresh if they have doubled or spread out, else briefly."""
        x, y = self._remember(x, y)
        if self.n_samples_seen_ >= 2 * self._rows_at_last_fit or self._outgrew_scaling(y):
            self._train_afresh(x, y)
            return
        model, likelihood = deepcopy(self.model_).float(), deepcopy(self.likelihood_).float()
        batch_size = self.batch_size or 128
        epochs = max(3, math.ceil(_UPDATE_STEPS / math.ceil(len(x) / batch_size)))
        options = {"epochs": min(epochs, self.epochs or epochs), "batch_size": batch_size, "lr": self.lr / 3}
        # The likelihood stays as it was calibrated.
        self._train(model, likelihood, x, y, False, kl_weight=self.kl_weight_, likelihood_lr=0, **options)

    def _remember(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The kept rows followed by the new ones. What is kept stays a uniform sample of all rows seen."""
        counts = [len(self._kept[0]), len(x)]
        self.n_samples_seen_ += len(x)
        self._kept = x, y = np.concatenate([self._kept[0], x]), np.concatenate([self._kept[1], y])
        if len(x) > _MAX_KEPT_ROWS:
            generator = np.random.default_rng([self._seed, self.n_samples_seen_])
            new = generator.binomial(_MAX_KEPT_ROWS, counts[1] / self.n_samples_seen_)
            new = min(max(new, _MAX_KEPT_ROWS - counts[0]), counts[1])
            old_rows = generator.choice(counts[0], _MAX_KEPT_ROWS - new, replace=False)
            rows = np.concatenate([old_rows, counts[0] + generator.choice(counts[1], new, replace=False)])
            self._kept = x[rows], y[rows]
        return x, y

    def _build(self) -> tuple[TabularModel, Likelihood]:
        with seeded(self._seed):
            return TabularModel(*self._architecture, self._regression), self._make_likelihood(self._architecture[2])

    def _train_afresh(self, x: np.ndarray, y: np.ndarray) -> None:
        self._input_scaling = tuple(Scaling.of(x))
        self._rows_at_last_fit = self.n_samples_seen_
        options = {name: getattr(self, name) for name in ("kl_weight", "epochs", "batch_size", "lr")}
        self._train(*self._build(), x, y, True, calibrate=self.calibrate and len(x) >= MIN_ROWS, **options)

    def _train(
        self, model: TabularModel, likelihood: Likelihood, x: np.ndarray, y: np.ndarray, reset: bool, **options: Any
    ) -> None:
        data = Scaling(*self._input_scaling).squash(x).float(), self._encode(y, reset=reset)
        seed = derive_seed(self._seed, self.n_samples_seen_)
        with torch.enable_grad():
            self.history_ = fit(
                model.float(),
                likelihood.float(),
                data,
                device=self.device,
                progress=self.progress,
                seed=seed,
                **options,
            )
        self.kl_weight_ = self.history_.kl_weight
        # In float32 a row's result would vary in the last digits with the rows around it.
        self.model_, self.likelihood_ = model.double(), likelihood.double()

    def _predict(self, table: Any) -> Any:
        check_is_fitted(self)
        x = Scaling(*self._input_scaling).squash(read_table(self, table, reset=False))
        return predict(self.model_, self.likelihood_, x, batch_size=256)

    def __getstate__(self) -> dict[str, Any]:
        """Arrays and plain values only, so that a pickle depends on no class of ours or of GPyTorch but this one."""
        state = {**super().__getstate__(), "_pickle_version": _PICKLE_VERSION}
        if self.__sklearn_is_fitted__():
            for name in ("model_", "likelihood_"):
                state[name] = {key: value.cpu().numpy() for key, value in state[name].state_dict().items()}
            state["history_"] = asdict(self.history_)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (version := state.pop("_pickle_version")) > _PICKLE_VERSION:
            raise ValueError(
                f"This estimator was pickled in format {version}, and this release reads up to {_PICKLE_VERSION}. "
                "Upgrade gpytorch-degp."
            )
        super().__setstate__(state)
        if "model_" in state:
            for name, module in zip(("model_", "likelihood_"), self._build(), strict=True):
                module.double().load_state_dict({key: torch.tensor(value) for key, value in state[name].items()})
                setattr(self, name, module.eval())
            self.history_ = History(**state["history_"])
