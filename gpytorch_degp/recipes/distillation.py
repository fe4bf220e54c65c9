"""`distill`: from a trained posterior to one network that predicts as it does."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from itertools import islice
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn

from .._internal.modes import copy_module, device_of, evaluating, reads_integers, uncompiled
from .._internal.random import seeded
from .._internal.recording import recording_inputs
from .._internal.scaling import Scaling
from ..data import rows as _rows
from ..data.batches import Rows
from ..data.rows import Inputs
from ..data.sources import as_rows
from ..distributions import Marginals
from ..ensembles import Ensemble
from ..likelihoods import ObservationModel, as_observation_model
from ..models import FitDefaults, Method, as_method, fit_defaults_of
from ..prediction.grid import Grid
from ..prediction.predict import by_position, kind_of
from ..training import fit
from ..training.retraining import new_rows
from ..training.search import default_epochs
from . import assembly, members
from .imitation import Imitation, mean_and_variance
from .plan import Plan
from .sample import Sample
from .student import Form, Student, last_layer, like_a_member, run

_SAMPLE_ROWS = 512
_POINTS_A_ROW, _LEAST_EMBEDDING = 2, 0.1
_SHARE_OF_STEPS = 0.2
"""Of the teacher's steps, for a student that starts as one of its members."""
_FEWEST_STEPS, _STEPS_ON_FEATURES, _STEPS_FROM_SCRATCH = 150, 300, 1000
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 40, 2000
_NOT_FOR_STUDENTS = ("kl_weight", "regularizers", "likelihood_lr", "checkpoint", "checkpoint_every", "capture")


def distill(
    model: nn.Module,
    likelihood: Likelihood,
    data: Any,
    student: Callable[[], nn.Module] | None = None,
    **options: Any,
) -> tuple[Student, Likelihood]:
    """Train one network to predict as ``model`` does. The model and its likelihood do not change.

    The student learns the model's predictions on the rows and on twice as many measurement points, so it also learns
    where the model is unsure. Its predictions keep their epistemic and aleatoric parts, and have a ``familiarity``.

    Its noise or temperature is calibrated on the rows of ``data`` that `fit` held out from the model, or on
    ``validation``. If there are none, it keeps the model's calibration. It has no covariance between rows, so its
    draws are independent.

    Args:
        model: The teacher: a trained DE-GP, or any other `Method`.
        likelihood: The one it was trained with.
        data: The training data, in any form that `fit` takes.
        student: A function that builds a new network, with the inputs and outputs of a member. By default the student
            starts as a copy of the first member, and needs far fewer steps.
        **options: For `fit`, such as ``epochs``, ``lr``, ``validation``, ``device``, ``progress`` and ``seed``. By
            default a copy of a member takes a fifth of the model's steps, and a new network at least as many as it did.

    Returns:
        A model and a likelihood for `predict`, `calibrate`, `export` and `save`.

    Raises:
        ValueError: The model is untrained, it cannot read the data, or the student has other outputs.

    Example:
        >>> x = torch.randn(300, 4)
        >>> data = x, (x[:, 0] > 0).long()
        >>> def network():
        ...     return nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
        >>> teacher = degp.from_networks(network, data, num_members=3, verbose=False)
        >>> history = degp.fit(*teacher, data, epochs=3, progress=False)
        >>> model, likelihood = distill(*teacher, data, epochs=3, progress=False)
        >>> degp.predict(model, likelihood, x).mutual_information.shape
        torch.Size([300])
    """
    model, seed = uncompiled(model), options.get("seed")
    teacher, own = as_method(model), copy_module(as_observation_model(likelihood).likelihood).eval()
    _check_arguments(model, student, options)
    with seeded(0):
        rows = as_rows(data, options.get("batch_size") or fit_defaults_of(model).get("batch_size"), device_of(model))
        x = _first_rows(rows)
    with evaluating(teacher, model), torch.inference_mode(False):
        with torch.no_grad(), nullcontext() if seed is None else seeded(seed):
            with _blaming("the rows that the model was trained on, but it cannot read these", x):
                q = teacher.scaled_marginals(x)
            pupil = _build(model, as_observation_model(own), q, data, x, student)
            starts_near = _start_at_the_teachers_scales(pupil, q, x) and student is None
            if student is None:
                _forget_own_embeddings(pupil, model)
        imitation = pupil.imitation = Imitation(
            teacher, pupil, own, x, _POINTS_A_ROW * rows.batch_size, trained=starts_near
        )
        pupil.fit_defaults = _schedule(model, rows, starts_near, imitation.on_features)
        # Only rows that the teacher has not seen can calibrate what is learned from it.
        pupil.trained, pupil.seen_rows = True, teacher.record.seen_rows
        pupil.fit_defaults |= _held_out(teacher, pupil, own, rows, options)
        fit(pupil, own, data, **options)
    pupil.imitation, pupil.calibrated = None, pupil.calibrated or teacher.record.calibrated
    return pupil, own


def _check_arguments(model: nn.Module, student: Any, options: dict[str, Any]) -> None:
    record = as_method(model).record
    if not (record.trained or record.calibrated):
        raise ValueError(f"Expected a trained model to learn from, got an untrained {type(model).__name__}. Fit it.")
    if student is not None and (isinstance(student, nn.Module) or not callable(student)):
        raise TypeError(
            f"Expected student to be a function that builds a network, got a {type(student).__name__}. Pass "
            "`lambda: MyNetwork()`."
        )
    if refused := [name for name in _NOT_FOR_STUDENTS if name in options]:
        raise TypeError(f"Expected options of fit that act on a student, got {refused}. Leave them out.")


def _first_rows(rows: Rows) -> Inputs:
    """Up to eight batches of random rows, as far as their shapes agree."""
    batches = [
        batch.x for batch in islice(rows.sample(_SAMPLE_ROWS), min(8, math.ceil(_SAMPLE_ROWS / rows.batch_size)))
    ]
    return _rows.join([x for x in batches if _rows.row_shapes(x) == _rows.row_shapes(batches[0])])


@contextmanager
def _blaming(expected: str, x: Inputs) -> Iterator[None]:
    """Name the cause of a network's own error."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"Expected {expected}, of shape {_rows.row_shapes(x)}: {error}") from error


def _build(
    model: nn.Module, observations: ObservationModel, q: Marginals, data: Any, x: Inputs, factory: Any
) -> Student:
    """The student before training, for a teacher that predicts ``q`` at ``x``."""
    shape = q.output_shape or tuple(q.loc.shape[2:])
    dim = 0 if q.output_shape is None else observations.layout(shape).dim
    classes = kind_of(observations, by_position(observations, q, Grid())) != "values"
    form = Form(1 if dim is None else shape[dim], None if dim is None else dim + 1, classes, q.log_noise is not None)
    plan: Plan | None = deepcopy(getattr(model, "plan", None))
    if factory is None:
        ensemble = like_a_member(model, x)
    else:
        ensemble = members.whole_networks("factory", factory, 1, device_of(model))
        ensemble.joins_pairs = form.varying_noise  # type: ignore[assignment]

    with (
        _blaming("a student that reads the data's rows", x),
        evaluating(ensemble),
        recording_inputs(last_layer(ensemble)) as recorded,
    ):
        outputs = ensemble(x)[0]
    with_noise = tuple(size * (1 + (form.varying_noise and place == dim)) for place, size in enumerate(shape))
    if outputs.shape[1:] not in (shape, with_noise):
        raise ValueError(
            f"Expected a student with the model's outputs, of shape {shape} a row, got {tuple(outputs.shape[1:])}. "
            "Change its last layer."
        )
    if factory is not None and plan is not None:  # It gets the standardisation that from_networks gives a network.
        plan, sample, _ = members.plan_for_whole("factory", ensemble, Sample.of(data, _SAMPLE_ROWS), plan.task)
        assembly.put_in_units(ensemble, plan, sample)
    return Student(ensemble, _with_source(form, x, recorded, outputs), plan).to(device_of(model))


def _with_source(form: Form, x: Inputs, recorded: list[Tensor], outputs: Tensor) -> Form:
    """The head reads the last layer's input, if that is one vector for each row or position, or for each output."""
    outputs = form.channels_last(outputs)
    positions = outputs[..., 0].numel()
    vectors = recorded[0][..., 0].numel() if len(recorded) == 1 else 0
    if vectors in (positions, positions * form.num_outputs):
        each = positions * form.num_outputs // vectors
        return form._replace(source="features", width=recorded[0].shape[-1], head_outputs=each)
    if isinstance(x, Tensor) and x.dim() <= 2 and x.is_floating_point() and outputs.dim() == 2:
        return form._replace(source="inputs", width=x[0].numel(), head_outputs=form.num_outputs)
    return form._replace(source="outputs", width=outputs.shape[-1], head_outputs=form.num_outputs)


def _start_at_the_teachers_scales(student: Student, q: Marginals, x: Inputs) -> bool:
    """Set the buffers that give all that is learned a unit size. Returns whether the network already fits ``q``."""
    form = student.form
    with evaluating(student):
        values, vectors = run(student.ensemble, form, x)
    student.standardize_head(vectors)

    def by_channel(flat: Tensor) -> Tensor:
        return form.channels_last(flat.unflatten(1, q.output_shape or (-1,))).flatten(0, -2)

    values, (mean, variance) = values.flatten(0, -2), map(by_channel, mean_and_variance(q))
    logs = [variance.log(), *([] if q.log_noise is None else [by_channel(q.log_noise.mean(0))])]
    if not form.classes:
        student.typical = torch.cat([part.reshape(len(vectors), -1).mean(0) for part in logs]).to(student.typical)
    fits = bool((values - mean).square().sum() < 0.5 * (mean - mean.mean(0)).square().sum())
    if not fits and not form.classes:
        (center, scale), own = (Scaling.of(part).tensors(student.output_center) for part in (mean, values))
        # A network that already works in the targets' units keeps its scale.
        student.output_scale = torch.where((own[1] > 0.01 * scale) & (own[1] < 10 * scale), 1.0, scale)
        student.output_center = center - student.output_scale * own[0]
    return fits


def _forget_own_embeddings(student: Student, model: nn.Module) -> None:
    """Shrink each table of embeddings to the share that members have in common, as pretrained ones have all of it.

    The rest is one member's random start and what it has memorised, which the ensemble averages out.
    """
    networks = next((list(module.members) for module in model.modules() if isinstance(module, Ensemble)), [])
    for name, table in student.ensemble.named_modules():
        if isinstance(table, nn.Embedding | nn.EmbeddingBag) and name.startswith("members.0.") and len(networks) > 1:
            other = dict(networks[1].named_parameters()).get(name.removeprefix("members.0.") + ".weight")
            if other is not None and other.shape == table.weight.shape and table.weight.requires_grad:
                shared = torch.cosine_similarity(table.weight.flatten(), other.flatten(), 0)
                table.weight *= shared.clamp_min(_LEAST_EMBEDDING)


def _schedule(model: nn.Module, rows: Rows, starts_near: bool, frozen: bool) -> FitDefaults:
    own = fit_defaults_of(model)
    steps = as_method(model).record.steps or own.get("epochs", default_epochs(rows)) * rows.steps
    if frozen:
        steps = _STEPS_ON_FEATURES
    else:
        steps = max(round(_SHARE_OF_STEPS * steps), _FEWEST_STEPS) if starts_near else max(steps, _STEPS_FROM_SCRATCH)
    defaults = FitDefaults(epochs=math.ceil(steps / rows.steps), batch_size=rows.batch_size, likelihood_lr=0.0)
    defaults |= FitDefaults(spread=False)  # The epistemic part stays the teacher's.
    if "lr" in own and (starts_near or frozen):
        # At the teacher's rate, a network on tokens would memorise the few rows that hold each rare one.
        defaults["lr"] = own["lr"] / (3 if reads_integers(model) and not frozen else 1)
    return defaults


def _held_out(
    teacher: Method, student: Student, likelihood: Likelihood, rows: Rows, options: dict[str, Any]
) -> FitDefaults:
    """Some rows are held out for familiarity. They also calibrate if the teacher has not seen them."""
    size = min(max(rows.num_rows // 10, 100), rows.num_rows // 5, _MOST_HELD_OUT)
    if options.get("validation") is not None or not rows.splittable or size < _FEWEST_HELD_OUT:
        return FitDefaults()
    unseen = all(new_rows(method, likelihood, rows) is not None for method in (teacher, student))
    return FitDefaults(validation=size / rows.num_rows, calibrate=unseen)
