"""How a model from `from_networks` wants to be trained."""

import math

from torch import nn

from ..models import FitDefaults
from ..training.optimization import default_lr
from .plan import Plan
from .sample import BATCH_SIZE

_FEWEST_TO_CALIBRATE, _MOST_HELD_OUT = 200, 2000
_FEWEST_FOR_ADAPTERS = 50  # Their prior's scale is fixed, which on few rows leaves them unsure without a temperature.
_HEAD_STEPS, _FINE_TUNING_STEPS, _HEAD_LR, _HEAD_BATCH = 300, 150, 3e-3, 256


def fit_defaults(plan: Plan, model: nn.Module, network: nn.Module) -> FitDefaults:
    """For members that are trained against the prior's KL alone."""
    shared, steps = plan.route == "single", math.ceil(plan.num_rows / plan.batch_size)
    kl_weight = 0.3 if plan.kind == "images" or shared else 0.1
    if plan.reads == "tokens":  # Each token has a KL of its own, to a prior that reads only the row as a whole.
        kl_weight = 0.01
    if plan.task == "regression":  # An ordinary minibatch ELBO's, as a larger one passes signal off as noise.
        kl_weight = min(1.0, plan.batch_size / plan.num_rows)
    # Adam moves every weight by about its rate, so a large network needs a smaller one to stay near what it knows.
    reach = max(1, sum(parameter.numel() for parameter in network.parameters())) ** -0.5
    epochs, lr = plan.epochs, min(default_lr(model), 3 * reach)
    if shared:
        epochs, lr = max(3, math.ceil(_HEAD_STEPS / steps)), min(_HEAD_LR, 3 * reach) if plan.adapter_rank else _HEAD_LR
    elif plan.fitted:
        epochs, lr = math.ceil(_FINE_TUNING_STEPS / steps), min(lr / 2, reach)
    defaults = FitDefaults(kl_weight=kl_weight, epochs=epochs, batch_size=plan.batch_size, lr=lr)
    defaults |= _calibration(plan, _FEWEST_FOR_ADAPTERS if shared else _FEWEST_TO_CALIBRATE)
    return defaults


def defaults_for_closed_form(plan: Plan) -> FitDefaults:
    """Left-out rows calibrate it, so none is held out. The rest is for any gradient steps beside it."""
    # Much of a step's cost is the inducing points', whatever the batch. A loader keeps its own size.
    size = _HEAD_BATCH if plan.batch_size == BATCH_SIZE and plan.reads != "tokens" else plan.batch_size
    defaults = FitDefaults(kl_weight=min(1.0, size / plan.num_rows), batch_size=size, lr=_HEAD_LR)
    defaults |= _calibration(plan, math.inf)
    return defaults


def steps_beside_closed_form(num_rows: int, batch_size: int) -> int:
    return max(_HEAD_STEPS // 2, 3 * math.ceil(num_rows / batch_size))


def _calibration(plan: Plan, fewest_rows: float) -> FitDefaults:
    defaults, rows = FitDefaults(), plan.num_rows
    if not plan.seen and plan.splittable and rows >= fewest_rows:
        defaults["validation"] = min(0.2, min(max(0.1 * rows, 100), _MOST_HELD_OUT) / rows)
    defaults["spread"] = plan.task == "regression"
    if plan.seen:  # Errors on rows that the networks have seen must not set the noise.
        defaults |= FitDefaults(likelihood_lr=0.0, needs_validation=True)
    return defaults
