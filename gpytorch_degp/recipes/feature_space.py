"""Where a prior on frozen features measures its distances, and its mean there."""

import torch
from gpytorch.means import Mean
from torch import Tensor, nn

from .._internal.state import Resizable
from ..ensembles.shared import FEWEST_ANGULAR, LastLayer


class FeatureSpace(nn.Module):
    """Many features become their direction and the logarithm of their length. A few are only centred and scaled.

    A network's features say what an input is by their direction, and their length varies for reasons that matter
    little. On a logarithmic scale it counts only where it is far from usual.
    """

    centre: Tensor
    scale: Tensor
    longest: Tensor

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.angular = len(like) >= FEWEST_ANGULAR
        self.register_buffer("centre", torch.zeros_like(like))
        self.register_buffer("scale", like.new_ones(()))
        self.register_buffer("longest", like.new_ones(()))

    def fit(self, features: Tensor, *, extend: bool = False) -> None:
        """With ``extend``, the features are further ones, and points that exist stay where they are."""
        if not extend:
            self.centre.copy_(0 if self.angular else features.double().mean(0))  # type: ignore[arg-type]
        lengths = (features - self.centre).double().norm(dim=1)
        if not extend:
            self.scale.copy_(lengths.square().mean().sqrt() if lengths.any() else 1)  # type: ignore[arg-type]
        self.longest.copy_((lengths.max() / self.scale).maximum(self.longest * extend))

    def forward(self, features: Tensor) -> Tensor:
        scaled = ((features - self.centre) / self.scale).double()
        if not self.angular:
            return scaled.to(features)
        length = scaled.square().sum(-1, keepdim=True).add(1e-12).sqrt()
        return torch.cat([scaled / length, length.log()], -1).to(features)

    def features(self, points: Tensor, *, capped: bool) -> Tensor:
        """The inverse. If ``capped``, features are no longer than the longest in training."""
        scaled = points[..., :-1] * points[..., -1:].exp() if self.angular else points
        if capped:
            scaled = scaled * (self.longest / scaled.square().sum(-1, keepdim=True).add(1e-12).sqrt()).clamp_max(1)
        return self.centre + self.scale * scaled


class LastLayerMean(Mean, Resizable):
    """A linear layer on the features, …×n×C.

    Args:
        capped: Whether it stops growing beyond the training features. Logits that went on would be most confident
            where least is known.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, layer: LastLayer, *, capped: bool, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.space, self.capped = FeatureSpace(layer.weight[0]), capped
        self.register_buffer("weight", layer.weight.detach().clone())
        self.register_buffer("bias", layer.bias.detach().to(dtype or layer.bias.dtype, copy=True))

    def forward(self, points: Tensor) -> Tensor:
        features = self.space.features(points, capped=self.capped)
        return features @ self.weight.to(features).T + self.bias
