"""Noise that varies with the row, for networks that give only means."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._internal.scaling import Scaling
from .._internal.state import Float64State

FEWEST_HELD_OUT, MAX_ROWS = 50, 8192
_WIDTH, _RATE, _BATCH = 32, 0.02, 512
_STEPS_BETWEEN_CHECKS, _MOST_CHECKS, _PATIENCE = 10, 60, 4
_LEAST_GAIN = 3.0
"""In nats, over all held-out rows. Where the noise is constant, early stopping alone gains about 1."""


class Errors(NamedTuple):
    """A regression's errors on some rows.

    Attributes:
        inputs: What the noise may depend on, n×d.
        squares: The squared errors, n×C, with NaN where a target is missing.
        variance: That of f, n×C.
    """

    inputs: Tensor
    squares: Tensor
    variance: Tensor

    def take(self, rows: Tensor) -> "Errors":
        return Errors(*(part[rows] for part in self))


class NoiseNetwork(Float64State):
    """The logarithm of a factor on each target's noise variance: log(floor + exp s(x)), for a small network s.

    Attributes:
        hidden, output: The layers of s, each with its biases as a last row. The first includes the inputs' scaling.
        limits: The least and the greatest s on the training rows, 2×C. Far from those, s could be anything.
    """

    hidden: Any
    output: Any
    limits: Any
    floor: Any

    def __init__(self) -> None:
        super().__init__("hidden", "output", "limits", "floor")

    @property
    def is_fitted(self) -> bool:
        return self.hidden is not None

    def clear(self) -> None:
        self.hidden = self.output = self.limits = self.floor = None

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.shape[1] != len(self.hidden) - 1:  # Images of another size than in training get the mean noise.
            return inputs.new_zeros(inputs.shape[0], len(self.floor))
        values = _network(inputs.double(), self.hidden, self.output).minimum(self.limits[1]).maximum(self.limits[0])
        return (self.floor + values.exp()).log()

    @torch.no_grad()
    def fit(self, training: Errors, held_out: Errors, noise: Tensor) -> None:
        """Learn from the ``training`` errors, and keep the result if the held-out rows gain over the constant noise."""
        self.clear()
        centre, scale = Scaling.of(training.inputs, damp_rare=True).tensors(training.inputs.double())
        scale = scale * len(scale) ** 0.25  # Many inputs would otherwise move each unit far in a single step.
        unit = training.squares.nanmean(0).clamp_min(1e-300)
        parts = [(((p.inputs - centre) / scale).float(), (p.squares / unit).float()) for p in (training, held_out)]
        hidden, output = (layer.double() for layer in _trained(*parts))
        hidden = torch.cat([hidden[:-1] / scale.unsqueeze(-1), hidden[-1:] - (centre / scale) @ hidden[:-1]])
        limits = torch.stack(_network(training.inputs.double(), hidden, output).aminmax(dim=0))
        shape = _network(held_out.inputs.double(), hidden, output).clamp(*limits).exp()
        if (weights := _best_weights(held_out, shape, noise)) is not None:
            shift = weights[1].clamp_min(1e-30).log()
            output[-1] += shift
            self.hidden, self.output, self.limits, self.floor = hidden, output, limits + shift, weights[0].clone()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self.clear()
        if (stored := state_dict.get(f"{prefix}hidden")) is not None:
            self.make_room(state_dict, prefix, stored.device)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _network(inputs: Tensor, hidden: Tensor, output: Tensor) -> Tensor:
    return (inputs @ hidden[:-1] + hidden[-1]).tanh() @ output[:-1] + output[-1]


@torch.enable_grad()
def _trained(training: tuple[Tensor, Tensor], held_out: tuple[Tensor, Tensor]) -> list[Tensor]:
    """The layers whose log variance best suits the held-out squared errors, up to a factor."""
    (inputs, squares), generator = training, torch.Generator().manual_seed(0)
    hidden = torch.randn(inputs.shape[1] + 1, _WIDTH, generator=generator, device="cpu") * inputs.shape[1] ** -0.25
    layers = [hidden.to(inputs).requires_grad_(), inputs.new_zeros(_WIDTH + 1, squares.shape[1]).requires_grad_()]
    optimizer = torch.optim.Adam(layers, _RATE)

    def loss(inputs: Tensor, squares: Tensor) -> Tensor:
        """Minus twice the log likelihood, with each target's best factor."""
        values, known = _network(inputs, *layers).clamp(-20, 20), ~squares.isnan()
        count = known.sum(0).clamp_min(1)
        factor = (squares.nan_to_num() / values.exp()).sum(0) / count
        return ((values * known).sum(0) / count + factor.clamp_min(1e-30).log()).sum()

    checks: list[tuple[float, list[Tensor]]] = []
    while len(checks) < _MOST_CHECKS:
        checks.append((loss(*held_out).item(), [layer.detach().clone() for layer in layers]))
        best = min(range(len(checks)), key=lambda check: checks[check][0])
        if len(checks) > 1.5 * best + _PATIENCE:
            break
        for _ in range(_STEPS_BETWEEN_CHECKS):
            rows = torch.randperm(len(inputs), generator=generator, device="cpu")[:_BATCH].to(inputs.device)
            optimizer.zero_grad()
            loss(inputs[rows], squares[rows]).backward()
            optimizer.step()
    return checks[best][1]


def _best_weights(held_out: Errors, shape: Tensor, noise: Tensor) -> Tensor | None:
    """a and b (2×C) for the likeliest noise of the form ``noise``·(a + b·``shape``), if b > 0 clearly gains."""
    sizes, shares = torch.logspace(-1, 1, 21).to(shape), shape.new_tensor([0, 0.5, 0.75, 0.9, 0.97, 1])
    weights = torch.stack([(1 - shares).outer(sizes), shares.outer(sizes)]).flatten(1).unsqueeze(-1)
    weights = weights / torch.stack([torch.ones_like(shape[0]), shape.mean(0)]).unsqueeze(1)
    variance = held_out.variance.unsqueeze(1) + noise * (weights[0] + weights[1] * shape.unsqueeze(1))
    losses = (held_out.squares.unsqueeze(1) / variance + variance.log()).nan_to_num() / 2  # n×candidates×C.
    totals, targets = losses.sum(0), torch.arange(shape.shape[1], device=shape.device)
    best, constant = totals.argmin(0), totals[: len(sizes)].argmin(0)
    gains = (losses[:, constant, targets] - losses[:, best, targets]).sum(1)
    clear = gains.sum() > max(_LEAST_GAIN, gains.std().item() * len(gains) ** 0.5)
    return weights[:, best, targets] if clear else None
