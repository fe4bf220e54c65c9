"""A remainder that corrects each member, so that q passes through exact observations."""

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..distributions.moments import Moments
from ..gp.regression import Basis, Regression
from ..variational.remainder import Remainder, observed_groups, usual_variance

LEAST_VARIANCE = 0.1


def rarity(deviation: Tensor, prior_variance: Tensor | float) -> Tensor:
    """Near 0 for an outcome that the prior expects, ½ at three of its standard deviations, and near 1 beyond."""
    return 1 - 1 / (1 + (deviation.square() / (9 * prior_variance)) ** 3)


class CorrectingRemainder(Remainder):
    """Replaces each member g by w·g + GP(y − w·g), where GP is the prior's regression on the training rows.

    The prior's conditional covariance is added to theirs. With w = 0 that is the exact GP. It needs the
    observations' noise, and w needs members that have not seen some rows, so the adapters set it up themselves.
    """

    member_weight: Tensor  # w, C.
    root_weights: Tensor  # The regression of the members' root, Z×C×K.
    inflation: Tensor  # A factor on the whole covariance, C.
    rare_amplitude: Tensor  # The least factor on the prior's conditional variance at rare outcomes, C.
    _own_state = ("member_weight", "root_weights", "inflation", "rare_amplitude")

    def fit(self, kernel: Kernel, rows: Tensor, mean: Tensor, targets: Tensor, variance_scale: Tensor) -> None:
        raise TypeError("This remainder is set up by the adapter that owns it. Refit that instead.")

    def correct(
        self,
        basis: Basis,
        q: Moments,
        targets: Tensor,
        noise: Tensor | float,
        *,
        offset: float = 0.0,
        member_weight: float = 1.0,
        amplitude: float = 1.0,
        inflation: float = 1.0,
        rare_amplitude: float = 0.0,
    ) -> None:
        """Fit the correction to the members' uncalibrated ``q`` at the basis's inputs.

        Args:
            basis: The training rows and the kernel.
            q: The members alone.
            targets: n×C, NaN where unknown.
            noise: Their variance: a number, or one for each row.
            offset: The prior's constant mean.
            member_weight: w.
            amplitude: A factor on the kernel. Below 1 the correction follows the rows less closely, but the
                variance far from them is still at least the prior's.
            inflation: A factor on q's covariance.
            rare_amplitude: The least factor on the prior's conditional variance where the mean is a rare outcome.
        """
        numbers = {"offset": offset, "member_weight": member_weight, "amplitude": amplitude}
        numbers |= {"inflation": inflation, "rare_amplitude": rare_amplitude}
        residuals, parts = targets - offset - member_weight * (q.mean.double() - offset), []
        for columns, seen in observed_groups(targets):
            values = torch.cat([residuals[:, columns, None], q.root[:, columns].double()], -1)
            plain = Regression(basis, values.flatten(1), noise, seen)
            damped = plain if amplitude == 1 else Regression(basis, values.flatten(1), noise / amplitude, seen)
            weights = damped.weights().unflatten(1, values.shape[1:])
            parts.append(
                {
                    "explained": plain.explained().unsqueeze(0),
                    "weights": weights[..., 0],
                    "root_weights": weights[..., 1:],
                    "usual_variance": usual_variance(plain.leave_one_out()[1]),
                    **{name: values.new_full(values.shape[1:2], number) for name, number in numbers.items()},
                }
            )
        self._store(basis, torch.ones(()), parts)

    def _combine(
        self, members: Moments, cross: Tensor, variance: Tensor, novelty: Tensor, unexplained: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        mean = self.offset + self.member_weight * (members.mean - self.offset) + cross @ self.weights
        root = members.root - (cross @ self.root_weights.flatten(1)).unflatten(-1, self.root_weights.shape[1:])
        near = self.inflation * self.amplitude.clamp_min(LEAST_VARIANCE)
        usual, rare = near + (1 - near).clamp_min(0) * novelty, rarity(mean - self.offset, variance / unexplained)
        own = (usual + (self.rare_amplitude - usual).clamp_min(0) * rare) * variance
        return mean, root * (self.member_weight * self.inflation.sqrt()).unsqueeze(-1), own
