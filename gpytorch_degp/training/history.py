"""What a call to `fit` did."""

from dataclasses import dataclass, field


@dataclass
class History:
    """The record of the run that produced the model's weights.

    Attributes:
        kl_weight: The α it used.
        loss: Each epoch's mean training loss per row.
        terms: The same for each term of the objective. The loss is minus their sum.
        validation_loss: Each epoch's negative log predictive density per row of ``validation``, uncalibrated.
        best_epoch: If the length was left to held-out rows, the index of the epoch whose weights were kept.
        trials: For each α that a short run tried, its ``kl_weight``, ``epochs`` and calibrated ``loss``.

    Example:
        >>> model = degp.DeepEnsembleGP(degp.MLPEnsemble(1, (8,), 1, num_members=4), degp.NNGPKernel(1))
        >>> x, likelihood = torch.randn(20), gpytorch.likelihoods.GaussianLikelihood()
        >>> history = degp.fit(model, likelihood, (x, x.sin()), epochs=3, kl_weight=0.1, progress=False)
        >>> len(history.loss), list(history.terms)
        (3, ['log likelihood', 'KL'])
    """

    kl_weight: float
    loss: list[float] = field(default_factory=list)
    terms: dict[str, list[float]] = field(default_factory=dict)
    validation_loss: list[float] = field(default_factory=list)
    best_epoch: int | None = None
    trials: list[dict[str, float]] = field(default_factory=list)

    def __len__(self) -> int:
        """The number of finished epochs."""
        return len(self.loss)
