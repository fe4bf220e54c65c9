"""A remainder that corrects each member, so that q passes through exact observations."""

import torch
from torch import Tensor, nn

from ..distributions.moments import Moments
from ..gp.regression import Basis, Regression
from ..variational.remainder import ConditionedPrior, usual_variance

LEAST_INFLATION = 1.6
"""Even the exact GP is too sure, as it takes its fitted hyperparameters for known."""
LEAST_VARIANCE = 0.1
"""However small the amplitude, the prior's conditional variance counts at least this much."""


def rarity(deviation: Tensor, prior_variance: Tensor | float) -> Tensor:
    """Near 0 for an outcome that the prior expects, ½ at three of its standard deviations, and near 1 beyond."""
    return 1 - 1 / (1 + (deviation.square() / (9 * prior_variance)) ** 3)


class Correction(nn.Module):
    """The settings of a `CorrectingRemainder`. By default they give the exact GP.

    Attributes:
        active: If False, the members are the whole posterior.
        noise: The regression's noise variance, where it is not known.
        member_weight: w.
        amplitude: A factor on the kernel. Below 1 the correction follows the rows less closely, but the variance far
            from them is still at least the prior's.
        inflation: A factor on q's covariance.
        rare_amplitude: The least factor on the prior's conditional variance where the mean is a rare outcome.
    """

    active: Tensor
    noise: Tensor
    member_weight: Tensor
    amplitude: Tensor
    inflation: Tensor
    rare_amplitude: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("active", torch.tensor(True))
        for name in ("noise", "member_weight", "amplitude", "inflation", "rare_amplitude"):
            self.register_buffer(name, torch.zeros(()))
        self.set(noise=1e-2)

    def set(
        self,
        *,
        noise: float,
        active: bool = True,
        member_weight: float = 0.0,
        amplitude: float = 1.0,
        inflation: float = LEAST_INFLATION,
        rare_amplitude: float = 1.0,
    ) -> None:
        self.active.fill_(active)
        self.noise.fill_(noise)
        self.member_weight.fill_(member_weight)
        self.amplitude.fill_(amplitude)
        self.inflation.fill_(inflation)
        self.rare_amplitude.fill_(rare_amplitude)


class CorrectingRemainder(ConditionedPrior):
    """Replaces each member g by w·g + GP(y − w·g), where GP is the prior's regression on the training rows.

    The prior's conditional covariance is added to theirs. With w = 0 that is the exact GP. There is one output.
    """

    member_weight: Tensor
    root_weights: Tensor  # The regression of the members' root, Z×1×K.
    inflation: Tensor
    rare_amplitude: Tensor

    def __init__(self, max_rows: int) -> None:
        super().__init__(None, max_rows, "member_weight", "root_weights", "inflation", "rare_amplitude")

    def correct(
        self, basis: Basis, q: Moments, y: Tensor, noise: Tensor | None, offset: Tensor, settings: Correction
    ) -> None:
        """Regress what the members leave of the outcomes.

        Args:
            basis: The training rows and the kernel.
            q: The members alone, at those rows.
            y: The outcomes, n.
            noise: Their variances, if they are known.
            offset: The prior's constant mean.
            settings: They are copied.
        """
        offset, noise = offset.double(), (settings.noise if noise is None else noise).double()
        residuals = y.unsqueeze(-1) - offset - settings.member_weight * (q.mean.double() - offset)
        values = torch.cat([residuals, q.root[:, 0].double()], -1)
        plain = Regression(basis, values, noise)
        damped = plain if settings.amplitude == 1 else Regression(basis, values, noise / settings.amplitude)
        weights = damped.weights()
        state = {
            "explained": plain.explained().unsqueeze(0),
            "weights": weights[:, :1],
            "root_weights": weights[:, None, 1:],
            "usual_variance": usual_variance(plain.leave_one_out()[1]),
            "offset": offset.view(1),
        }
        for name in ("member_weight", "amplitude", "inflation", "rare_amplitude"):
            state[name] = settings.get_buffer(name).double().view(1)
        self._store(basis, torch.ones(()), [state])

    def _combine(
        self, members: Moments, cross: Tensor, variance: Tensor, novelty: Tensor, unexplained: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        mean = self.offset + self.member_weight * (members.mean - self.offset) + cross @ self.weights
        root = members.root - (cross @ self.root_weights.flatten(1)).unflatten(-1, self.root_weights.shape[1:])
        near = self.inflation * self.amplitude.clamp_min(LEAST_VARIANCE)
        usual, rare = near + (1 - near).clamp_min(0) * novelty, rarity(mean - self.offset, variance / unexplained)
        own = (usual + (self.rare_amplitude - usual).clamp_min(0) * rare) * variance
        return mean, root * (self.member_weight * self.inflation.sqrt()).unsqueeze(-1), own
