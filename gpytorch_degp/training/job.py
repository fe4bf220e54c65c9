"""The steps of one call to `fit`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from .._internal.random import seeded
from ..data.folds import MIN_ROWS
from ..data.rows import digest
from ..likelihoods import as_observation_model
from ..models import as_method
from ..prediction.familiar import learn_familiarity
from . import distributed, identity
from .checkpoint import Checkpoint
from .data import Rows, as_rows, check_against
from .history import History
from .loop import Plan, State, Trainer
from .options import Options
from .runs import Journal, RunsInTurn
from .search import default_epochs, default_kl_weight, search
from .splits import make_folds, split, unseen

_POSTERIOR_BATCH_SIZE = 256  # The KL on a batch stands for that on all rows only if the batch spans the function.


@dataclass
class Job:
    """A model, a likelihood and checked options. Call `read`, and then `run`."""

    model: nn.Module
    likelihood: Any
    options: Options
    device: torch.device

    def read(self, data: Any, validation: Any, columns: dict[str, Any]) -> None:
        """Count and check the rows, and find whether some can be held out. Nothing has changed if this fails."""
        options, self.method = self.options, as_method(self.model)
        if any(map(nn.parameter.is_lazy, self.model.parameters())):
            raise ValueError(
                "Expected every layer's size to be known, got lazy layers. Call model(x) on a batch first."
            )
        with seeded(options.seed or 0):  # Counting a loader's rows draws random numbers.
            self.rows = rows = self._rows(data, columns, validated=validation is not None)
            own = validation is not None and options.fraction is None
            self.held_out = as_rows(validation, options.batch_size, self.device) if own else None
        check_against(as_observation_model(self.likelihood), rows, self.held_out)
        if "sample_weight" in rows.columns and not self.method.takes_sample_weight:
            raise TypeError(f"{type(self.model).__name__} takes no sample_weight. Leave it out, or repeat the rows.")
        automatic = self.options.kl_weight == "auto" and self.method.tunes_kl_weight
        self.on_trust = automatic and self._aims_at_the_posterior()
        self.tunes = automatic and not self.on_trust
        # A KL on all rows cannot be cheated between them. That guard and a method's own take rows for independent.
        guarded = self.method.validates_itself or rows.num_rows <= rows.batch_size
        guarded = self.on_trust and guarded and not rows.columns.keys() & {"groups", "times"}
        wanted = (automatic and not guarded) or validation is not None
        self.calibrates = wanted if options.calibrate is None else options.calibrate
        can_split = rows.splittable and rows.num_rows >= (2 if options.fraction else MIN_ROWS)
        if not can_split and (options.fraction or (options.calibrate and not own)):
            raise ValueError(
                f"Cannot hold rows out of this data: that needs at least {MIN_ROWS} rows (2 for a fraction), and no "
                "custom sampler. Pass validation data of your own."
            )
        self.can_hold_out = own or can_split
        self.splits = can_split and not own and bool(self.tunes or self.calibrates or options.fraction)
        if not self.splits and (unused := [name for name in ("groups", "times") if name in rows.columns]):
            warnings.warn(
                f"{' and '.join(unused)} decide which rows are held out, and this call holds none out of its data.",
                stacklevel=3,
            )
        self.modules = nn.ModuleDict({"model": self.model, "likelihood": self.likelihood})

    def _rows(self, data: Any, columns: dict[str, Any], *, validated: bool) -> Rows:
        usual = _POSTERIOR_BATCH_SIZE if self.method.reaches_posterior else None
        return as_rows(data, self.options.batch_size or usual, self.device, columns).in_order()

    def _aims_at_the_posterior(self) -> bool:
        return self.method.reaches_posterior or self.method.validates_itself

    def load(self, file: Checkpoint) -> State | None:
        """What ``file`` holds of this run, with its weights put in place."""
        saved = file.load(self._settings() if file.path else {}, self.options.left_to_defaults)
        self.modules.to(self.device)
        if saved is not None:
            self._load(saved["result"]["weights"] if "result" in saved else saved["initial"], file)
        return saved

    def run(
        self, file: Checkpoint, saved: State | None, callback: Callable[[History], bool | None] | None, progress: bool
    ) -> History:
        """Train, or resume what was ``saved``."""
        self.trainer = trainer = Trainer(self.modules, self.method, self.likelihood, self.options, callback, progress)
        distributed.synchronize([*self.modules.parameters(), *self.modules.buffers()])
        if saved is not None and "result" in saved:
            self.modules.eval()
            return History(**saved["result"]["history"])
        with self._undone_on_failure():
            state = self._begin() if saved is None else self._resume(saved)
            with seeded(state["seed"], self.device):
                history, trained_on, unseen_rows = self._train(
                    Journal(trainer, file, self.options.checkpoint_every, state)
                )
        if state.get("seen_rows") is not None and (keys := trained_on.keys()) is not None:
            self.method.record.seen_rows = torch.cat([state["seen_rows"], keys]).unique()
        distributed.synchronize([*self.modules.parameters(), *self.modules.buffers()])
        self.modules.eval()
        if self.options.familiarity:
            learn_familiarity(self.method, self.likelihood, trained_on, unseen_rows)
        file.save({"seed": state["seed"], "result": {"weights": self.modules.state_dict(), "history": vars(history)}})
        return history

    def _settings(self) -> State:
        """Everything that makes this run the one that it is."""
        options, optimizer, held_out = self.options, self.options.optimizer, self.held_out
        further = {
            "weights, noise, groups or times": self.rows.columns,
            "order of rows": self.rows.sampler,
            "validation rows": held_out and [held_out.digest(), held_out.columns],
            "regularizers": options.regularizers,
            "optimizer settings": optimizer.choices(self.model),
            "max_grad_norm": optimizer.max_grad_norm and float(optimizer.max_grad_norm),
        }
        return {
            **identity.describe_model(self.model, self.likelihood),
            "data": self.rows.outline(),
            "rows": self.rows.digest(),
            "validation": options.fraction if held_out is None else held_out.outline(),
            "batch_size": self.rows.batch_size,
            "processes": distributed.world_size(),
            "optimizer": [option is not None for option in (optimizer.optimizer, optimizer.scheduler)],
            "lr": [None if rate is None else float(rate) for rate in (optimizer.lr, optimizer.likelihood_lr)],
            **{name: getattr(options, name) for name in ("epochs", "kl_weight", "calibrate", "patience", "seed")},
            **{name: getattr(options, name) for name in ("mixed_precision", "spread")},
            "accumulate": optimizer.accumulate,
            **{name: identity.describe(value) for name, value in further.items()},
        }

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        """A search stops at weights that nobody asked for. One plain run keeps its steps, if it has taken any."""
        record, modes = self.method.record, [(module, module.training) for module in self.modules.modules()]
        found, known = self.trainer.snapshot(), (record.seen_rows, record.ordinary_rows)
        self.searching = False
        try:
            yield
        except BaseException:
            if self.searching or not self.trainer.has_stepped:
                self.trainer.restore(found)
                self.options.optimizer.rewind()
                self.modules.zero_grad()
                record.seen_rows, record.ordinary_rows = known
                for module, training in modes:
                    module.training = training
            raise

    def _begin(self) -> State:
        """Choose the seed, the first weights and the rows that may be held out."""
        record, seed = self.method.record, self.options.seed
        seed = distributed.agree(int(torch.randint(2**31, ())) if seed is None else seed)
        plan = self._keep_held_out_rows_unseen() if record.trained else {}
        seen_rows = record.seen_rows if record.trained else torch.empty(0, dtype=torch.long)
        if record.calibrated and self.options.optimizer.likelihood_lr != 0:
            as_observation_model(self.likelihood).forget_calibration()
        if not record.trained:
            self._adapt_likelihood()
        record.note_training()
        initial = self.trainer.snapshot()
        return {"seed": seed, "initial": initial, "finished": [], "current": None, "seen_rows": seen_rows, **plan}

    def _adapt_likelihood(self) -> None:
        """Show it the targets, or if it takes its unit from them and they are not at hand, a few batches of them."""
        rows, observations = self.rows, as_observation_model(self.likelihood)
        if rows.targets is not None:
            observations.adapt(torch.cat(list(rows.each_target())), rows.column("sample_weight"))
        elif hasattr(self.likelihood, "adapt"):
            with seeded(0):
                batches = list(islice(rows, 1 + 1000 // rows.batch_size))
            parts = [(b.y if b.weight is None else b.y[b.weight > 0]).cpu() for b in batches]
            parts = parts if len({part.shape[1:] for part in parts}) == 1 else [part.flatten() for part in parts]
            observations.adapt(distributed.gather(torch.cat(parts))[0])

    def _keep_held_out_rows_unseen(self) -> State:
        """Rows that the weights have seen would make them look better than they are, and the intervals too narrow."""
        record = self.method.record
        if self.held_out is not None and self.calibrates:
            new = unseen(self.held_out, record.seen_rows)
            if new is not None and new.double().mean() < 0.5:
                warnings.warn(
                    "The model has been trained on most of the validation rows, so calibrating on them makes its "
                    "intervals too narrow. Pass rows that it has not seen.",
                    stacklevel=5,
                )
        if not self.splits:
            return {}
        new = unseen(self.rows, record.seen_rows)
        if new is not None and new.all():
            return {}
        if new is not None and new.sum() >= 2 * MIN_ROWS:
            return {"eligible": new}
        if not (self.tunes or self.calibrates):
            return {}
        problem = (
            f"The model {'may have' if new is None else 'has'} been trained on these rows, so none can be held out "
            "from its weights."
        )
        remedy = "pass validation data that it has not seen, or give kl_weight a number for one run without calibration"
        remedy += ", and pass calibrate=False" if self.options.fraction else ""
        if record.has_first_weights:
            warnings.warn(
                f"{problem} It starts again from its first weights. To go on instead, {remedy}.", stacklevel=5
            )
            record.restart()
            return {}
        raise ValueError(f"{problem} Its first weights are not known either. Build it afresh, or {remedy}.")

    def _resume(self, saved: State) -> State:
        """Move a checkpoint's held-out predictions to the device. Weights move when they are restored."""

        def move(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: move(item) for key, item in value.items()}
            return value.to(self.device) if isinstance(value, Tensor) else value

        for result in saved["finished"]:
            result["held_out"] = move(result["held_out"])
        return saved

    def _load(self, weights: State, file: Checkpoint) -> None:
        """Take a checkpoint's weights, unless they are for other networks."""
        frozen = [weight for weight in identity.network_weights(self.model) if not weight.requires_grad]
        found, before = deepcopy(self.modules.state_dict()), digest(*frozen)
        try:
            self.modules.load_state_dict(weights)
        except (RuntimeError, ValueError) as error:
            self.modules.load_state_dict(found)
            raise file.refusal(f"it is from a run with a different model ({error})") from error
        if digest(*frozen) != before:
            self.modules.load_state_dict(found)
            raise file.refusal("it is from a run with different frozen weights (seed those that are random)")

    def _train(self, journal: Journal) -> tuple[History, Rows, Rows | None]:
        """Make the one run or the search. Returns the final weights' training rows too, and any held out from them."""
        options, rows, held_out = self.options, self.rows, self.held_out
        seed, eligible = journal.progress["seed"], journal.progress.get("eligible")
        if options.fraction:
            most = rows.num_rows - 1 if eligible is None else int(eligible.sum())
            size = min(max(1, round(options.fraction * rows.num_rows)), most)
            rows, held_out = split(rows, size, seed, eligible=eligible)
        self.trainer.validation = held_out
        plan = Plan(self._first_kl_weight(rows), options.epochs or default_epochs(rows, options.optimizer.accumulate))
        if not (self.tunes or self.calibrates) or not self.can_hold_out:
            result = journal.run(rows, plan, "training", final=True)
            self.trainer.restore(result["weights"])
            return History(**result["history"]), rows, held_out

        folds, refit = ([(rows, held_out)], False) if held_out else make_folds(rows, seed, eligible)
        refit = refit or bool(journal.progress.get("inherited"))
        stop_early = options.epochs is None and options.patience is None
        self.searching = self.tunes or stop_early or refit
        runs = RunsInTurn(journal, folds, rows if refit else None, self.calibrates, self.on_trust)
        trials = search(runs, plan, tune_kl_weight=self.tunes, stop_early=stop_early, calibrate=self.calibrates)
        training, held_out = (rows, None) if refit else folds[0]
        return replace(runs.finish(), trials=trials), training, held_out

    def _first_kl_weight(self, rows: Rows) -> float:
        if self.options.kl_weight != "auto":
            return self.options.kl_weight
        if not self.method.tunes_kl_weight:
            return 1.0
        return default_kl_weight(rows, searching=self.tunes and self.can_hold_out)
