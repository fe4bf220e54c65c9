"""The NN-GP kernel of any architecture, estimated from a few random networks."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._checks import check_count
from .base import NetworkKernel, inner_products


class MonteCarloNNGPKernel(NetworkKernel):
    """k(x, x′) = σw²·mean(h(x)·h(x′)) + σb², over the features h of S random networks (Eq. 6).

    The networks' weights are drawn from the prior and stay fixed until `resample`. They are part
    of the ``state_dict``, are never trained, and always run in evaluation mode.

    Args:
        factory: Builds the feature network: everything up to and including the last activation.
        num_samples: S.
        weight_variance: σw². Weights are N(0, σw²/fan-in).
        bias_variance: σb². Biases are N(0, σb²).
        input_shape: The shape of one input, such as (3, 32, 32). GPyTorch kernels take flat rows,
            which are given this shape again before they enter the networks.
        learn_variances: Whether the variances get gradients. They reach the readout only, until
            the next `resample`.
        **kwargs: GPyTorch's ``active_dims`` and ``batch_shape``.
    """

    def __init__(
        self,
        factory: Callable[[], nn.Module],
        *,
        num_samples: int = 10,
        weight_variance: float = 2.0,
        bias_variance: float = 0.01,
        input_shape: Sequence[int] | None = None,
        learn_variances: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight_variance, bias_variance, learn_variances, **kwargs)
        if isinstance(factory, nn.Module) or not callable(factory):
            raise TypeError(
                f"Expected a function that builds the feature network, got a {type(factory).__name__}. Pass "
                "`lambda: MyNetwork()`."
            )
        self.input_shape = None if input_shape is None else tuple(input_shape)
        self.networks = nn.ModuleList(factory() for _ in range(check_count("num_samples", num_samples)))
        if len({id(network) for network in self.networks}) < num_samples:
            raise ValueError("Expected the factory to build a new network on each call, got the same one twice.")
        self.networks.requires_grad_(False).eval()
        self.resample()

    @torch.no_grad()
    def resample(self) -> None:
        """Draw new weights. Normalisation layers keep theirs."""
        weight_variance, bias_variance = self.weight_variance.mean().item(), self.bias_variance.mean().item()
        for module in self.networks.modules():
            parameters = dict(module.named_parameters(recurse=False))
            if all(parameter.dim() < 2 for parameter in parameters.values()) or isinstance(module, nn.LayerNorm):
                continue
            for parameter in parameters.values():
                variance = weight_variance / parameter[0].numel() if parameter.dim() > 1 else bias_variance
                parameter.normal_(0, math.sqrt(variance))

    def train(self, mode: bool = True) -> "MonteCarloNNGPKernel":
        super().train(mode)
        self.networks.eval()
        return self

    def _features(self, x: Tensor) -> Tensor:
        """All networks' features side by side, …×n×SF."""
        rows = x.flatten(0, -2).to(self.raw_weight_variance.dtype)
        if self.input_shape is not None:
            if rows.shape[-1] != math.prod(self.input_shape):
                raise ValueError(
                    f"Expected flat rows of {math.prod(self.input_shape)} values for input_shape="
                    f"{self.input_shape}, got shape {tuple(x.shape)}. Pass x.flatten(1)."
                )
            rows = rows.unflatten(-1, self.input_shape)
        try:
            features = torch.cat([network(rows).flatten(1) for network in self.networks], -1)
        except RuntimeError as error:
            error.add_note(f"The prior's networks got inputs of shape {tuple(rows.shape)}. Is input_shape right?")
            raise
        return features.unflatten(0, x.shape[:-1]).to(torch.promote_types(x.dtype, features.dtype))

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        if params.get("last_dim_is_batch"):
            raise ValueError("MonteCarloNNGPKernel does not support last_dim_is_batch; use active_dims.")
        features1 = self._features(x1)
        features2 = features1 if x2 is x1 else self._features(x2)
        covariance = self.weight_variance * inner_products(features1, features2, diag) + self.bias_variance
        return covariance.squeeze(-1) if diag else covariance
