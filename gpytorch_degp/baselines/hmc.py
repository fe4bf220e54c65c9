"""Hamiltonian Monte Carlo over a small network's weights, through Pyro's NUTS."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn

from .._internal.checks import check_count, require
from ..data import rows as _rows
from ..data.rows import Inputs
from ..likelihoods import as_observation_model
from ..mlls import Regularizer
from ..models import Batch, Objective, TrainingSet
from .observations import log_likelihood, observed_weights, split_noise
from .post_hoc import PostHocMethod
from .prior import DEFAULT_PRIOR, WeightPrior

_LOG_NOISE_STDDEV = 3.0
_DIAGNOSED_ROWS = 64
_MAX_R_HAT = 1.1
# In a shorter warm-up, Pyro leaves only a tenth of it to fit the step size to the new mass matrix, and chains diverge.
_MIN_WARMUP_FOR_MASS = 150


class HMC(PostHocMethod):
    """Posterior samples of the weights: the reference on small problems. Needs the extra ``hmc``.

    `fit` first finds the MAP weights, and each chain starts there. A `GaussianLikelihood`'s trainable noise
    is sampled too, under a log-normal prior with median var(y)/10, and left at its posterior mean. Other
    parameters of the likelihood, and normalisation layers, keep their MAP values. Checkpoints cover the MAP
    phase and the finished result; an interrupted chain starts again.

    Args:
        network: Maps n inputs to n×C outputs. It is left at the MAP weights.
        prior: p(w).
        num_samples: Samples kept from each chain.
        warmup_steps: Steps of each chain that adapt the sampler, and are dropped.
        num_chains: They run one after another.
        max_tree_depth: A sample takes at most 2 to this power gradients on all rows.
        max_parameters: The most weights that it agrees to sample.
        max_rows: The most rows that it agrees to sample on.
        noise_outputs: As for `DeepEnsemble`.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        prior: WeightPrior = DEFAULT_PRIOR,
        num_samples: int = 300,
        warmup_steps: int = 200,
        num_chains: int = 1,
        max_tree_depth: int = 8,
        max_parameters: int = 10_000,
        max_rows: int = 20_000,
        noise_outputs: bool = False,
    ) -> None:
        super().__init__(network, prior, noise_outputs)
        self.num_samples = check_count("num_samples", num_samples, minimum=4)
        self.warmup_steps = check_count("warmup_steps", warmup_steps)
        self.num_chains = check_count("num_chains", num_chains)
        self.max_tree_depth = check_count("max_tree_depth", max_tree_depth)
        self.max_rows = check_count("max_rows", max_rows)
        size = sum(weight.numel() for weight in self._weights().values())
        if size > check_count("max_parameters", max_parameters):
            raise ValueError(
                f"HMC is for small networks: expected at most max_parameters={max_parameters:,} trainable weights, "
                f"got {size:,}. Freeze all but the last layers, use Laplace or an ensemble, or raise the limit."
            )
        require("pyro", "hmc")

    @property
    def diagnostics(self) -> dict[str, float]:
        """``r_hat`` (the largest split R̂) and ``effective_samples`` (the median) of f at some training rows,
        and the count of ``divergences``. The weights themselves have symmetries, and never look converged.
        """
        return dict(self._fitted()["diagnostics"])

    def objective(
        self, likelihood: Likelihood, data: TrainingSet, kl_weight: float, regularizers: Sequence[Regularizer]
    ) -> Objective:
        if data.num_rows > self.max_rows:
            raise ValueError(
                f"Each HMC gradient takes all rows at once: expected at most max_rows={self.max_rows:,}, got "
                f"{data.num_rows:,}. Use a subset or another method, or raise the limit."
            )
        if not as_observation_model(likelihood).gradient_is_exact:
            raise ValueError("HMC needs the true gradient of the likelihood. Build it with noise_weighting=0.")
        return super().objective(likelihood, data, kl_weight, regularizers)

    def finalize(self, likelihood: Likelihood, data: TrainingSet) -> None:
        observations, parts, stddevs = as_observation_model(likelihood), _joined_by_shape(data), self._prior_stddevs()
        # The chains move in units of the prior's standard deviations.
        start = {"weights": nn.utils.parameters_to_vector(self._weights().values()).detach() / stddevs}
        typical_noise, free = None, observations.free_noise()
        if free is not None and free.raw_noise.requires_grad:
            y = torch.cat([rows.y.flatten() for rows in parts]).to(stddevs)
            typical_noise = (y[y == y].var(correction=0) / 10).clamp_min(1e-6)
            start["noise"] = (free.noise.detach() / typical_noise).log().to(stddevs) / _LOG_NOISE_STDDEV

        def noise(point: dict[str, Tensor]) -> Tensor:
            assert typical_noise is not None
            return typical_noise * (_LOG_NOISE_STDDEV * point["noise"]).exp()

        def misfit(point: dict[str, Tensor], rows: Batch) -> Tensor:
            values, log_noise = split_noise(self._outputs_at(point["weights"] * stddevs, rows.x), self.noise_outputs)
            if typical_noise is None:
                return -log_likelihood(observations, rows, values, log_noise).sum()
            y, weight = observed_weights(rows, values)
            return (weight * ((y - values.flatten()).square() / noise(point) + noise(point).log())).sum() / 2

        def potential(point: dict[str, Tensor]) -> Tensor:
            energy = torch.stack([part.square().sum() for part in point.values()]).sum() / 2
            return sum((misfit(point, rows) for rows in parts), energy)

        chains, divergences = zip(*(self._chain(potential, start) for _ in range(self.num_chains)), strict=True)
        samples = {name: torch.cat([chain[name] for chain in chains]) for name in start}
        if free is not None and typical_noise is not None:
            free.noise = noise(samples).mean().clamp_min(1.01 * free.raw_noise_constraint.lower_bound)
        weights = samples["weights"] * stddevs
        some_rows = _rows.take(parts[0].x, slice(None, None, -(-len(parts[0].y) // _DIAGNOSED_ROWS)))
        diagnostics = self._diagnose(weights, some_rows, sum(divergences))
        self.set_extra_state({"weights": weights, "diagnostics": diagnostics})

    def _chain(self, potential: Callable[[dict[str, Tensor]], Tensor], start: dict[str, Tensor]) -> tuple[Any, int]:
        """One chain's samples, and how many of them diverged."""
        infer = require("pyro.infer", "hmc")
        # With fewer draws than weights, an adapted mass matrix is noisier than the prior's own scale.
        adapt_mass = self.warmup_steps >= max(len(start["weights"]), _MIN_WARMUP_FOR_MASS)
        nuts = infer.NUTS(potential_fn=potential, max_tree_depth=self.max_tree_depth, adapt_mass_matrix=adapt_mass)
        first = {name: value.clone() for name, value in start.items()}
        mcmc = infer.MCMC(nuts, self.num_samples, self.warmup_steps, initial_params=first, disable_progbar=True)
        with torch.enable_grad():
            mcmc.run()
        return mcmc.get_samples(), len(mcmc.diagnostics()["divergences"]["chain 0"])

    @torch.no_grad()
    def _diagnose(self, weights: Tensor, x: Inputs, divergences: int) -> dict[str, float]:
        stats = require("pyro.ops.stats", "hmc")
        values = torch.cat([self._outputs_at(sample, x) for sample in weights]).double().cpu()
        values = values.reshape(self.num_chains, self.num_samples, -1)
        r_hat = stats.split_gelman_rubin(values).nan_to_num(torch.inf).max().item()
        if r_hat > _MAX_R_HAT or divergences > 0.05 * len(weights):
            warnings.warn(
                f"HMC has not converged (R̂ = {r_hat:.2f}, {divergences} divergences). Raise warmup_steps, "
                "num_samples or max_tree_depth.",
                stacklevel=2,
            )
        effective_samples = stats.effective_sample_size(values).median().item()
        return {"r_hat": r_hat, "effective_samples": effective_samples, "divergences": divergences}

    def _outputs_at(self, vector: Tensor, x: Inputs) -> Tensor:
        """The network's outputs, 1×n×C, with these weights."""
        shapes = self._weights()
        parts = vector.split([weight.numel() for weight in shapes.values()])
        weights = {name: part.view_as(weight) for (name, weight), part in zip(shapes.items(), parts, strict=True)}
        return self._outputs_with(weights, x)

    def _predictive_outputs(self, x: Inputs) -> Tensor:
        if self._posterior is None:
            return self._outputs(x)
        samples = self._posterior["weights"].to(_rows.first(x).device, self.ensemble.dtype)
        twin = self._twin()
        return torch.cat([twin._outputs_at(sample, x) for sample in samples])


def _joined_by_shape(data: TrainingSet) -> list[Batch]:
    """All rows in as few batches as their shapes allow."""
    groups: dict[str, list[Batch]] = {}
    for batch in data:
        groups.setdefault(repr((_rows.row_shapes(batch.x), batch.y.shape[1:])), []).append(batch)
    return [Batch.join(group) for group in groups.values()]
