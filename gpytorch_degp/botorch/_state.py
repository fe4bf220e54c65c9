"""A surrogate's data, its state dict, and the posterior that follows from the two.

As in BoTorch's own models, the state dict holds what was learned and the model holds the data, so loading never
replaces them. The state names its rows by their hashes, which shows whether the members have seen other rows than the
model's.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, Self, cast

import numpy as np
import torch
from botorch.models.transforms.outcome import OutcomeTransform
from torch import Tensor, nn

from .._internal.checks import check_finite
from ..data.rows import row_hashes
from ..formats import botorch as _format
from . import _transforms
from ._data import append_rows
from ._output import OutputGP, conditioned

Data = tuple[Tensor, Tensor, Tensor | None]


class ModelState(nn.Module):
    """The part of `DEGPModel` that does not depend on BoTorch's posteriors.

    Attributes:
        row_order: The positions of the rows that were fitted, and then of the k that were conditioned on.
        added_noise: The noise of those k, …×k×m, in transformed units. It is 0 if ``train_Yvar`` holds it.
    """

    models: Any
    train_X: Tensor
    train_Y: Tensor
    train_Yvar: Tensor | None
    bounds: Tensor
    row_order: Tensor
    added_noise: Tensor
    _fitted: Tensor

    def __init__(self, X: Tensor, Y: Tensor, Yvar: Tensor | None, bounds: Tensor) -> None:
        super().__init__()
        data = {"train_X": X, "train_Y": Y, "train_Yvar": Yvar, "bounds": bounds}
        data |= {"row_order": torch.arange(len(X), device=X.device), "added_noise": Y.new_zeros(0, Y.shape[-1])}
        for name, value in data.items():
            self.register_buffer(name, value, persistent=False)
        self.register_buffer("_fitted", torch.tensor(False))
        self._posteriors: list[OutputGP] | None = None
        self._loading: tuple[Tensor, Tensor] | None = None
        self.register_load_state_dict_post_hook(_after_loading)

    def optional_transform(self, name: str) -> Any:
        """``input_transform`` or ``outcome_transform``, or None. BoTorch expects no attribute where there is none."""
        return self._modules.get(name)

    def outcome_steps(self) -> list[OutcomeTransform]:
        return _transforms.steps_of(self.optional_transform("outcome_transform"))

    def as_training_inputs(self, X: Tensor) -> Tensor:
        """After the input transform, less any part of it that is only for candidates, such as a perturbation."""
        transform = self.optional_transform("input_transform")
        return X if transform is None else transform.preprocess_transform(X)

    def transformed(self, X: Tensor, Y: Tensor, Yvar: Tensor | None) -> Data:
        Y, Yvar = _transforms.transform(self.outcome_steps(), Y, Yvar, X)
        X = self.as_training_inputs(X)
        check_finite("Y after the outcome transform", Y)
        check_finite("X after the input transform", X)
        return X, Y, Yvar

    def transformed_data(self, *, learn: bool) -> Data:
        """The training data after the transforms, which with ``learn`` are first trained on them."""
        if learn:
            _transforms.transform(self.outcome_steps(), self.train_Y, self.train_Yvar, self.train_X, learn=True)
            if (transform := self.optional_transform("input_transform")) is not None:
                transform.train()(self.train_X)
                transform.eval()
        return self.transformed(self.train_X, self.train_Y, self.train_Yvar)

    def posteriors(self) -> list[OutputGP]:
        """Each outcome's DE-GP given the data. Like an exact GP's caches, they are computed when first needed."""
        if self._posteriors is None:
            with torch.inference_mode(False), torch.no_grad():
                data, count = self.transformed_data(learn=False), self.added_noise.shape[-2]
                fitted, added = self.row_order.split([len(self.row_order) - count, count])
                X, Y, Yvar = (None if part is None else _first_fantasy(part)[fitted] for part in data)
                assert X is not None and Y is not None
                found = [gp.given(X, Y[:, i], None if Yvar is None else Yvar[:, i]) for i, gp in enumerate(self.models)]
                if count:
                    noise = self.added_noise if data[2] is None else data[2][..., added, :]
                    found = conditioned(found, data[0][..., added, :], data[1][..., added, :], noise)
            self._posteriors = found
        return self._posteriors

    def append(self, X: Tensor, Y: Tensor, noise: Tensor, targets: Tensor) -> None:
        """Record rows that have been conditioned on. ``noise`` and ``targets`` are in transformed units."""
        positions = len(self.row_order) + torch.arange(X.shape[-2], device=X.device)
        self.row_order = torch.cat([self.row_order, positions])
        self.train_X, self.train_Y = append_rows(self.train_X, X), append_rows(self.train_Y, Y)
        if self.train_Yvar is not None:
            known = _transforms.untransform(self.outcome_steps(), targets, noise.expand(targets.shape), X)[1]
            self.train_Yvar, noise = append_rows(self.train_Yvar, cast(Tensor, known)), torch.zeros_like(noise)
        self.added_noise = append_rows(self.added_noise, noise)

    def adopt_fit(self, fitted: "ModelState") -> None:
        """Take the modules of a copy that has been fitted to all the rows."""
        for name, module in fitted.named_children():
            setattr(self, name, module)
        self.row_order, self.added_noise = self.row_order.sort().values, self.added_noise[:0]
        self._fitted, self._posteriors = torch.ones_like(self._fitted), None
        self.eval()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if fn(self.bounds) is not self.bounds:  # They are computed again, on the new device and in the new dtype.
            self._posteriors = None
        return super()._apply(fn, recurse)

    def _row_keys(self) -> Tensor:
        parts = [_first_fantasy(part) for part in (self.train_X, self.train_Y, self.train_Yvar) if part is not None]
        hashes = row_hashes(torch.cat(parts, -1).double().cpu() + 0.0)  # The sum has no negative zeros.
        return torch.from_numpy(np.frombuffer(b"".join(hashes), np.int64)[::4].copy())

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:  # Tracing asks for the variables, and expects only parameters and buffers.
            destination[f"{prefix}_rows"] = self._row_keys()[self.row_order.cpu()]
            destination[f"{prefix}_added_noise"] = self.added_noise

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        _restore_names(state_dict, prefix, self.models)
        _format.upgrade(state_dict, prefix, [output.covar_module.state_dict() for output in self.models])
        rows, noise = state_dict.pop(f"{prefix}_rows", None), state_dict.pop(f"{prefix}_added_noise", None)
        self._loading, self._posteriors = None if rows is None or noise is None else (rows, noise), None
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _match_rows(self, keys: Tensor, added_noise: Tensor) -> None:
        """Relate the rows that a state names to this model's."""
        unmatched = defaultdict(list)
        for position, key in reversed(list(enumerate(self._row_keys().tolist()))):
            unmatched[key].append(position)
        positions = self.row_order.new_tensor([unmatched[key].pop() if unmatched[key] else -1 for key in keys.tolist()])
        fitted, added = positions.split([len(keys) - added_noise.shape[-2], added_noise.shape[-2]])
        has_all_fitted = bool((fitted >= 0).all())
        if has_all_fitted and not any(unmatched.values()):
            self.row_order = positions[positions >= 0]
            self.added_noise = added_noise.to(self.train_Y)[..., added >= 0, :]
            return
        for output in self.models:
            output.forget_posterior()
            if not has_all_fitted:  # The members know rows that this model must not, as in cross-validation.
                output.reset_members()
            output.correction.active.fill_(True)  # The regression brings in the rows that the members have not seen.


def _after_loading(model: Any, incompatible_keys: Any) -> None:
    loading, model._loading = model._loading, None
    if loading is not None:
        model._match_rows(*loading)


def _first_fantasy(values: Tensor) -> Tensor:
    """n×k of …×n×k. A batch of fantasies shares the rows that were fitted."""
    return values[(0,) * (values.dim() - 2)]


def _restore_names(state_dict: dict[str, Any], prefix: str, outputs: nn.ModuleList) -> None:
    """BoTorch's `ModelList` deletes ``models.i.`` from the keys of its model i wherever it occurs, also within them."""
    for index, output in enumerate(outputs):
        if not any(key.startswith(f"{prefix}models.{index}.") for key in state_dict):
            starts = tuple({prefix + key.partition(".")[0] for key in output.state_dict()})
            for key in [key for key in state_dict if key.startswith(starts)]:
                state_dict[f"{prefix}models.{index}.{key.removeprefix(prefix)}"] = state_dict.pop(key)
