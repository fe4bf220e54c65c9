"""One network that stands for a posterior: its outputs are the mean of f, and a small head gives the spread."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn

from .._internal.modes import copy_module
from .._internal.recording import recording_inputs
from .._internal.scaling import Scaling
from ..data import rows as _rows
from ..data.rows import Inputs
from ..distributions import Marginals
from ..ensembles import BaseEnsemble, Ensemble, FourierEnsemble, MLPEnsemble, MultiHeadEnsemble, ShardedEnsemble
from ..ensembles.mlp import BatchedLinear
from ..ensembles.shared import SharedEnsemble
from ..mlls import Regularizer
from ..models import FitDefaults, Method
from ..models.method import Objective, ParameterGroup, TrainingSet
from .plan import Plan

_HEAD_WIDTH, _HEAD_LR = 16, 0.01


class Form(NamedTuple):
    """What shapes a `Student`, in plain values.

    Attributes:
        num_outputs: The function values of a row, or of each of its tokens or pixels.
        channel_dim: The dimension of the network's outputs that holds them, or None if there is one and no dimension.
        classes: Whether they are logits.
        varying_noise: Whether the student also gives the logarithm of the noise.
        source: What the head reads: the ``"features"`` that the last layer reads, or else the network's ``"inputs"`` or
            ``"outputs"``.
        width: How many values that is.
        head_outputs: How many function values each such vector is for.
    """

    num_outputs: int
    channel_dim: int | None
    classes: bool
    varying_noise: bool
    source: Literal["features", "inputs", "outputs"] = "outputs"
    width: int = 0
    head_outputs: int = 0

    def channels_last(self, outputs: Tensor) -> Tensor:
        if self.channel_dim is None:
            return outputs.unsqueeze(-1)
        return outputs if self.channel_dim == outputs.dim() - 1 else outputs.movedim(self.channel_dim, -1)

    def flat(self, values: Tensor) -> Tensor:
        """From n×…×C to n×D, in the order of the network's outputs."""
        if self.channel_dim is not None and self.channel_dim != values.dim() - 1:
            values = values.movedim(-1, self.channel_dim)
        return values.flatten(1)


def last_layer(ensemble: BaseEnsemble) -> nn.Module | None:
    """The layer that turns a member's features into its outputs."""
    if isinstance(ensemble, SharedEnsemble):
        return ensemble.last_layer
    return ensemble.layers[-1] if isinstance(ensemble, MLPEnsemble) else ensemble.feature_layer


def like_a_member(model: nn.Module, x: Inputs | None = None) -> BaseEnsemble:
    """The model's ensemble with only a copy of its first member. A `FourierEnsemble` is built anew, for ``x``."""
    own = getattr(model, "ensemble", None)
    found = (module for module in (own, *model.modules()) if isinstance(module, BaseEnsemble))
    ensemble = next(found, None)
    if isinstance(ensemble, FourierEnsemble):
        rows = ensemble.bounds if x is None else ensemble.cast(x)
        return FourierEnsemble(rows, ensemble.out_features, num_members=1, width=ensemble.width).to(ensemble.bounds)
    separable = isinstance(ensemble, Ensemble | MultiHeadEnsemble | MLPEnsemble | SharedEnsemble)
    if ensemble is None or isinstance(ensemble, ShardedEnsemble) or not separable:
        raise ValueError(
            f"Expected a function that builds the student's network, as a member of this "
            f"{type(model if ensemble is None else ensemble).__name__} cannot be copied. Pass one."
        )
    copy = copy_module(ensemble)
    copy.output_units = None  # Only a KL reads them.
    if isinstance(copy, SharedEnsemble):
        copy.last_layer.requires_grad_(True)
        copy.remoteness = None
        if copy.adapters:  # They would run the network twice, so the network itself learns in their place.
            copy.adapters, copy._adapted = nn.ModuleList(), ()
            copy.trunk.requires_grad_(True)
    _keep_first_member(copy)
    return copy


def _keep_first_member(module: nn.Module) -> None:
    if isinstance(module, BaseEnsemble):
        module.num_members = 1
    if isinstance(module, Ensemble):
        module.members = module.members[:1]
    elif isinstance(module, BatchedLinear):
        for parameter in module.parameters():
            parameter.data = parameter.data[:1].clone()
    else:
        for name, child in module.named_children():
            if name != "trunk":
                _keep_first_member(child)


def run(ensemble: BaseEnsemble, form: Form, x: Inputs, extra: Inputs | None = None) -> tuple[Tensor, Tensor]:
    """The one member's function values, n×…×C, and the vector that the head reads for each row, token or pixel."""
    with recording_inputs(last_layer(ensemble) if form.source == "features" else None) as recorded:
        outputs = form.channels_last(ensemble(x, extra)[0])
    if form.source == "inputs":
        recorded = [ensemble.cast(part) for part in (x, extra) if part is not None]
    vectors = _rows.join([part.flatten(0, -2) for part in recorded or [outputs]])
    return outputs[..., : form.num_outputs], vectors


class Student(Method):
    """What `distill` returns. It runs one network.

    For real targets, f is normal with the network's mean and the head's variance. For classes the network gives the
    predictive probabilities, so that nothing is left to integrate, and the head the epistemic share of their entropy.

    Attributes:
        ensemble: Of one member. ``ensemble.members[0]`` is the network, if the student was built as one.
        plan: If the network came through `from_networks`, what `load` needs to build it again.
        imitation: While `distill` runs, the objective.
        typical: For real targets, the logarithms of the variance and of any noise where the head gives 0.
    """

    takes_sample_weight = True
    familiarity_centers = 64  # Fewer than an ensemble's, for a small file and a short time.
    output_center: Tensor
    output_scale: Tensor
    head_center: Tensor
    head_scale: Tensor
    typical: Tensor

    def __init__(self, ensemble: BaseEnsemble, form: Form, plan: Plan | None) -> None:
        super().__init__()
        self.ensemble, self.form, self.plan = ensemble, form, plan
        self.imitation: Objective | None = None
        self.fit_defaults = FitDefaults()
        outputs = form.head_outputs * (1 + form.varying_noise)
        self.hidden, self.output = nn.Linear(form.width, _HEAD_WIDTH), nn.Linear(_HEAD_WIDTH, outputs)
        for parameter in self.output.parameters():
            nn.init.zeros_(parameter)
        dtype = torch.promote_types(ensemble.dtype, torch.float32)
        for layer in (self.hidden, self.output):
            layer.to(dtype)
        self.register_buffer("head_center", torch.zeros(form.width, dtype=dtype))
        self.register_buffer("head_scale", torch.ones(form.width, dtype=dtype))
        self.register_buffer("typical", torch.zeros(outputs, dtype=dtype))
        output_dtype = dtype if plan is None else plan.output_dtype or dtype
        self.register_buffer("output_center", torch.zeros(form.num_outputs, dtype=output_dtype))
        self.register_buffer("output_scale", torch.ones_like(self.output_center))

    def standardize_head(self, vectors: Tensor) -> None:
        scaling = Scaling.of(vectors, robust=False, pooled=self.form.source == "features")
        self.head_center, self.head_scale = scaling.tensors(self.head_center)

    def _head(self, vectors: Tensor) -> Tensor:
        # With the standardisation in the weights, an exported graph spends no time on it.
        weight = self.hidden.weight / self.head_scale
        hidden = F.linear(vectors.to(weight.dtype), weight, self.hidden.bias - weight @ self.head_center).relu()
        return self.output(hidden).to(self.output_center.dtype)

    def marginals(self, x: Inputs, extra: Inputs | None = None) -> Marginals:
        """At the rows of ``x``, and then at any ``extra`` points."""
        form, (values, vectors) = self.form, run(self.ensemble, self.form, x, extra)
        head, shape = self._head(vectors), None
        if values.dim() > 2:
            row = values[0, ..., 0] if form.channel_dim is None else values[0].movedim(-1, form.channel_dim - 1)
            shape = tuple(row.shape)

        def flat(part: Tensor) -> Tensor:
            return form.flat(part.reshape(values.shape))

        if form.classes:
            return Marginals(flat(values)[None], output_shape=shape, epistemic_share=flat(head.sigmoid()))
        # Far from the data, the variance then grows as the square of the distance, as that of the members does.
        logs = torch.add(self.typical, head.asinh(), alpha=2)
        log_noise = flat(logs[:, form.head_outputs :])[None] if form.varying_noise else None
        mean = torch.addcmul(self.output_center, self.output_scale, values)
        return Marginals(flat(mean)[None], None, flat(logs[:, : form.head_outputs].exp()), log_noise, shape)

    def objective(
        self, likelihood: Likelihood, data: TrainingSet, kl_weight: float, regularizers: Sequence[Regularizer]
    ) -> Objective:
        assert self.imitation is not None
        return self.imitation

    def prepare(self, likelihood: Likelihood, data: TrainingSet) -> None:
        if self.imitation is None:
            raise TypeError("Expected a model that learns from targets, got a student. Fit its teacher, and distill.")

    def parameter_groups(self, lr: float, data: TrainingSet) -> list[ParameterGroup]:
        return [ParameterGroup(params=[*self.hidden.parameters(), *self.output.parameters()], lr=_HEAD_LR)]

    @property
    def feature_layer(self) -> nn.Module | None:
        return last_layer(self.ensemble)
