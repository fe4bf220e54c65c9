"""The steps of one call to `fit`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from torch import nn

from .._internal import processes
from .._internal.random import seeded
from ..data.batches import Rows
from ..data.folds import MIN_ROWS
from ..data.sources import as_rows
from ..data.splits import make_folds, split
from ..likelihoods import as_observation_model
from ..models import as_method, fit_defaults_of
from ..prediction.readings import MAX_ROWS, learn_familiarity
from . import distributed, identity, retraining
from .checkpoint import Checkpoint
from .forecasts import Timeline
from .history import History
from .loop import Plan, State, Trainer, snapshot
from .options import Options
from .runs import Journal, RunsInTurn
from .search import default_epochs, default_kl_weight, search
from .targets import Sample, check_against
from .units import TargetUnits


class Job:
    """Reads and checks the rows when it is made, and trains in `run`.

    Attributes:
        options: The caller's, completed from the model's defaults.
        rows: All of the data.
        validation: The caller's own validation rows, if there are any.
        units: The targets', if the model has to follow them.
        timeline: The time among the inputs, if there is one, and this is not one plain run.
        keeps_elbo: Whether α stays the ordinary ELBO's B/N, because that takes this method to the posterior.
        tunes: Whether α is searched for.
        calibrates: Whether held-out rows calibrate the result.
        can_hold_out: Whether there are validation rows, or enough rows to split.
        splits: Whether some of ``rows`` are held out.
    """

    def __init__(
        self,
        model: nn.Module,
        likelihood: Likelihood,
        options: Options,
        device: torch.device,
        data: Any,
        columns: dict[str, Any],
    ) -> None:
        self.model, self.likelihood, self._given, self._device = model, likelihood, options, device
        self.modules = nn.ModuleDict({"model": model, "likelihood": likelihood})
        size = options.batch_size or fit_defaults_of(model).get("batch_size")
        own = options.validation is not None and options.fraction is None
        with seeded(options.seed or 0, device):  # Counting a loader's rows draws random numbers.
            self.rows = as_rows(data, size, device, columns).in_order()
            self.validation = as_rows(options.validation, size, device) if own else None
        self.modules.to(device)
        as_method(model).prepare(likelihood, self.rows)
        check_against(as_observation_model(likelihood), self.rows, self.validation)
        self.sample = sample = Sample(self.rows)
        self.units = TargetUnits(model, likelihood, sample) if TargetUnits.apply_to(model, likelihood) else None
        corrects = options.kl_weight == "auto" or options.validation is not None or "times" in self.rows.columns
        corrects = corrects if options.calibrate is None else options.calibrate
        self.timeline = Timeline.find(model, likelihood, self.rows, sample) if corrects else None
        self._decide()
        self._warn_of_unused_input()

    def _decide(self) -> None:
        """Complete the options, and find which rows are held out and for what."""
        self.method = method = as_method(self.model)
        self.options = options = self._given.with_defaults(fit_defaults_of(self.model))
        self.rows = rows = self.rows.in_batches_of(options.batch_size or method.default_batch_size(self.rows.num_rows))
        if "sample_weight" in rows.columns and not method.takes_sample_weight:
            raise TypeError(f"{type(self.model).__name__} takes no sample_weight. Leave it out, or repeat the rows.")
        if options.patience is not None and options.validation is None:
            raise ValueError("Early stopping needs validation data. Pass validation=0.1, or rows of your own.")

        automatic = options.kl_weight == "auto" and method.tunes_kl_weight
        self.keeps_elbo = automatic and (method.reaches_posterior or method.validates_itself)
        self.tunes = automatic and not self.keeps_elbo
        # Members cannot overfit if the method cross-fits them, or if each step takes the KL on half of the rows.
        cannot_overfit = self.keeps_elbo and (method.validates_itself or rows.num_rows <= 2 * rows.batch_size)
        # Past the data such a method is its prior, whose forecasts are tried without holding any rows out.
        backtests = method.validates_itself and self.timeline is not None
        dependent_rows = "groups" in rows.columns or ("times" in rows.columns and not backtests)
        wanted = (automatic and not cannot_overfit) or dependent_rows or options.validation is not None
        self.calibrates = wanted if options.calibrate is None else options.calibrate

        can_split = rows.splittable and rows.num_rows >= (2 if options.fraction else MIN_ROWS)
        if not can_split and (options.fraction or (options.calibrate and self.validation is None)):
            raise ValueError(
                f"Cannot hold rows out of this data: that needs at least {MIN_ROWS} rows (2 for a fraction) that can "
                "be read by position. Pass validation data of your own."
            )
        self.can_hold_out = self.validation is not None or can_split
        self.splits = can_split and self.validation is None and bool(self.tunes or self.calibrates or options.fraction)

    def _warn_of_unused_input(self) -> None:
        names = ("groups", "times") if self.timeline is None else ("groups",)
        if not self.splits and (unused := [name for name in names if name in self.rows.columns]):
            warnings.warn(
                f"{' and '.join(unused)} decide which rows are held out, and this call holds none out of its data.",
                stacklevel=4,
            )
        uncalibrated = self._given.validation is None and self._given.calibrate is None
        if uncalibrated and fit_defaults_of(self.model).get("needs_validation"):
            warnings.warn(
                "The networks already fit these rows and may have been trained on them, so nothing here can calibrate "
                "them. Pass validation=(x, y) with rows that they have not seen. If they have not seen these, pass "
                "seen=False to from_networks. To go without, pass calibrate=False.",
                stacklevel=4,
            )

    def run(self, file: Checkpoint, callback: Callable[[History], bool | None] | None, progress: bool) -> History:
        """Train, or resume what ``file`` holds."""
        if file.path is None:
            return self._run(file, None, callback, progress)
        with identity.of_model(self.model, self.likelihood, file.path) as model_settings:
            settings = model_settings | identity.of_call(self.model, self.options, self.rows, self.validation)
            open_to_change = self._given.left_open() & ({"batch_size"} | fit_defaults_of(self.model).keys())
            file.probe = probe = identity.Probe(self.model, self.sample.x)
            if (saved := file.load(settings, open_to_change)) is not None:
                self._load(saved, probe, file)
            return self._run(file, saved, callback, progress)

    def _load(self, saved: State, probe: identity.Probe, file: Checkpoint) -> None:
        """Take a checkpoint's latest weights, unless they are for other networks."""
        latest = saved.get("result") or saved["current"] or next(reversed(saved["finished"]), None)
        weights = saved["initial"] if latest is None else latest["weights"]
        found, overwritten = snapshot(self.modules), identity.frozen_weights_that_differ(self.modules, weights)
        try:
            self.modules.load_state_dict(weights)
            if not all(torch.equal(weight, value) for weight, value in overwritten):
                raise ValueError("its frozen weights differ; seed those that are random")
            if "probe" in saved and any(processes.gather(probe.contradicts(saved["probe"]))):
                raise ValueError("with the same weights, it predicted otherwise")
        except (RuntimeError, ValueError) as error:
            self.modules.load_state_dict(found)
            for weight, value in overwritten:
                weight.copy_(value)
            raise file.refusal(f"it is from a run with a different model ({error})") from error
        self._decide()  # The weights may be of a form of the model that has other defaults.

    def _run(
        self, file: Checkpoint, saved: State | None, callback: Callable[[History], bool | None] | None, progress: bool
    ) -> History:
        scaled = self.units.stepped() if self.units else []
        self.trainer = Trainer(self.modules, self.method, self.likelihood, self.options, callback, progress, scaled)
        distributed.synchronize([*self.modules.parameters(), *self.modules.buffers()])
        if saved is not None and "result" in saved:
            self.modules.eval()
            return History(**saved["result"]["history"])
        # Otherwise the run draws from the global generators as they are, like any other loop.
        repeatable = self.options.seed is not None or file.path is not None or processes.count() > 1
        with self._undone_on_failure():
            state = saved or self._begin()
            with seeded(state["seed"], self._device) if repeatable else nullcontext():
                journal = Journal(self.trainer, file, self.options.checkpoint_every, state)
                history, trained_on, held_out = self._train(journal)
        self.method.record.steps = len(history) * trained_on.steps
        if state.get("seen_rows") is not None and (keys := trained_on.keys()) is not None:
            self.method.record.seen_rows = torch.cat([state["seen_rows"], keys]).unique()
        distributed.synchronize([*self.modules.parameters(), *self.modules.buffers()])
        self.modules.eval()
        if self.timeline is not None:
            self.timeline.store(trained_on)
        self.method.after_calibration(self.likelihood, trained_on, held_out)
        if self.options.familiarity is not False:
            learn_familiarity(
                self.method, self.likelihood, trained_on.sample(MAX_ROWS), held_out and held_out.sample(MAX_ROWS)
            )
        if file.path is not None:
            result = {"weights": self.modules.state_dict(), "history": vars(history)}
            file.save({"seed": state["seed"], "result": result})
        return history

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        """A search stops at weights that nobody asked for. One plain run keeps its steps, if it has taken any."""
        found, modes = self.trainer.snapshot(), [(module, module.training) for module in self.modules.modules()]
        self._searching = False
        try:
            yield
        except BaseException:
            if self._searching or not self.trainer.has_stepped:
                self.trainer.restore(found)
                self.options.optimizer.rewind()
                self.modules.zero_grad()
                for module, training in modes:
                    module.training = training
            raise

    def _begin(self) -> State:
        """The `Journal`'s first ``progress``: the seed, the first weights and the rows that may be held out."""
        record, seed = self.method.record, self.options.seed
        seed = processes.agree(int(torch.randint(2**31, (), device="cpu")) if seed is None else seed)
        state: State = {"seed": seed, "finished": [], "current": None}
        state["seen_rows"] = record.seen_rows if record.trained else torch.empty(0, dtype=torch.long, device="cpu")
        if record.calibrated and self.options.optimizer.likelihood_lr != 0:
            as_observation_model(self.likelihood).forget_calibration()
        if self.validation is not None and self.calibrates:
            retraining.check_validation_rows(self.method, self.rows, self.validation)
        was_trained = record.trained
        if record.trained and self.splits:
            state["eligible"] = retraining.new_rows(self.method, self.likelihood, self.rows)
            if state["eligible"] is None and (self.tunes or self.calibrates):
                self._restart(state)
        starts = not record.trained
        record.note_training()  # The first weights that it keeps do not depend on the targets.
        if starts:
            if self.units is not None:
                self.units.start(again=was_trained)
            observations = as_observation_model(self.likelihood)
            if observations.adapts or self.rows.targets is not None:
                observations.adapt(self.sample.y)
            if self.splits and self.calibrates and self.method.tunes_kl_weight and not self.method.validates_itself:
                retraining.check_first_weights(self.method, self.likelihood, self.rows)
        return state | {"initial": self.trainer.snapshot()}

    def _restart(self, state: State) -> None:
        """Search from the first weights. If the present ones know other rows, the final run goes on from them."""
        if keeps_weights := retraining.knows_other_rows(self.method, self.rows):
            self.method.record.note_training()
            state["inherited"] = {"weights": self.trainer.snapshot(), "history": {}, "best": None}
        else:
            state["seen_rows"] = torch.empty(0, dtype=torch.long, device="cpu")
        retraining.restart(self.method, warn=not keeps_weights)

    def _train(self, journal: Journal) -> tuple[History, Rows, Rows | None]:
        """Make the one run or the search. Returns the final weights' training rows too, and any held out from them."""
        options, rows, held_out = self.options, self.rows, self.validation
        seed, eligible = journal.progress["seed"], journal.progress.get("eligible")
        if options.fraction:
            most = rows.num_rows - 1 if eligible is None else int(eligible.sum())
            rows, held_out = split(rows, min(max(1, round(options.fraction * rows.num_rows)), most), seed, eligible)
        self.trainer.validation = held_out
        plan = Plan(self._first_kl_weight(rows), options.epochs or self._default_epochs(rows))
        if not (self.tunes or self.calibrates) or not self.can_hold_out:
            return journal.run(rows, plan, "training", final=True).history, rows, held_out

        folds, refit = ([(rows, held_out)], False) if held_out else make_folds(rows, seed, eligible)
        refit = refit or bool(journal.progress.get("inherited"))
        stop_early = options.epochs is None and options.patience is None
        self._searching = self.tunes or stop_early or refit
        runs = RunsInTurn(journal, folds, rows if refit else None, self.calibrates, self.keeps_elbo, self.timeline)
        trials = search(runs, plan, tune_kl_weight=self.tunes, stop_early=stop_early, calibrate=self.calibrates)
        training, held_out = (rows, held_out) if refit else folds[0]
        return replace(runs.finish(), trials=trials), training, held_out

    def _first_kl_weight(self, rows: Rows) -> float:
        if self.options.kl_weight != "auto":
            return self.options.kl_weight
        if not self.method.tunes_kl_weight:
            return 1.0
        return default_kl_weight(rows, searching=self.tunes and self.can_hold_out)

    def _default_epochs(self, rows: Rows) -> int:
        steps = self.method.default_steps(rows.num_rows, rows.batch_size)
        return default_epochs(rows, self.options.optimizer.accumulate, steps)
