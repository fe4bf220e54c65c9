"""The log likelihood of sampled function values."""

from torch import Tensor

from ..data.rows import Batch
from ..distributions import Layout, Marginals
from ..likelihoods import ObservationModel


def split_noise(outputs: Tensor, noise_outputs: bool) -> tuple[Tensor, Tensor | None]:
    """The function values, and the log noise variances if the second half of the channels holds them."""
    if not noise_outputs:
        return outputs, None
    dim = 2 + (Layout.guess(tuple(outputs.shape[2:])).dim or 0)
    if outputs.shape[dim] % 2:
        raise ValueError(
            f"With noise_outputs=True, expected a value and a noise output for each target, got "
            f"{outputs.shape[dim]} outputs a row."
        )
    values, log_noise = outputs.chunk(2, dim)
    return values, log_noise


def as_marginals(values: Tensor, log_noise: Tensor | None) -> Marginals:
    """From the outputs of S functions, S×n×C or dense."""
    if values.dim() == 3:
        return Marginals(values, log_noise=log_noise)
    log_noise = None if log_noise is None else log_noise.flatten(2)
    return Marginals(values.flatten(2), log_noise=log_noise, output_shape=tuple(values.shape[2:]))


def known_noise(batch: Batch) -> dict[str, Tensor]:
    """The keyword that gives a likelihood the rows' own noise, if they have any."""
    return {} if batch.noise is None else {"noise": batch.noise}


def log_likelihood(
    observations: ObservationModel, batch: Batch, values: Tensor, log_noise: Tensor | None = None
) -> Tensor:
    """log p(y | f) times each row's weight, S×n, for function values S×n×C or dense. The targets are checked."""
    if log_noise is not None and not observations.reads_log_noise:
        raise ValueError(
            f"Expected a likelihood that reads noise outputs, such as HeteroscedasticLikelihood, got a "
            f"{observations.name}."
        )
    y, noise, rows = batch.y, known_noise(batch), values.shape[:2]
    if values.dim() > 3:
        layout = observations.layout(tuple(values.shape[2:]))
        positions = as_marginals(values, log_noise).by_position(layout)
        y, values, log_noise = observations.targets_by_position(y, layout, rows[1]), positions.loc, positions.log_noise
        noise = {name: part.repeat_interleave(len(y) // rows[1]) for name, part in noise.items()}
    log_probs = observations.log_prob(y, values, log_noise, **noise)
    if log_probs.shape != rows:
        log_probs = log_probs.reshape(*rows, -1).sum(-1)
    return log_probs if batch.weight is None else log_probs * batch.weight.to(log_probs)


def observed_weights(batch: Batch, like: Tensor) -> tuple[Tensor, Tensor]:
    """All real targets in a vector, with 0 for a missing one, and their weights, which are 0 there."""
    y = batch.y.reshape(len(batch.y), -1).to(like)
    weight = (y == y).to(like) * (1 if batch.weight is None else batch.weight.to(like).unsqueeze(-1))
    return y.nan_to_num(0).flatten(), weight.flatten()
