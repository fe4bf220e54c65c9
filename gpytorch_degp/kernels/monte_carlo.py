"""The NN-GP kernel of any architecture, estimated from a few random networks."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._internal.checks import check_count, check_rows
from .._internal.layout import ChannelsLast
from .._internal.streams import side_by_side
from ..data.rows import row_hashes
from .base import NetworkKernel, for_network, inner_products, unflatten_rows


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
        autocast_dtype: If set, the networks run under `torch.autocast` with this dtype. The products
            of their features keep the inputs' precision, so the kernel stays positive semi-definite.
        **kwargs: GPyTorch's ``active_dims`` and ``batch_shape``.

    Example:
        >>> kernel = MonteCarloNNGPKernel(lambda: nn.Sequential(nn.Linear(3, 32), nn.ReLU()), num_samples=4)
        >>> kernel(torch.randn(5, 3)).to_dense().shape
        torch.Size([5, 5])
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
        autocast_dtype: torch.dtype | None = None,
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
        self.autocast_dtype = autocast_dtype
        self._layout = ChannelsLast()
        self._cache: dict[bytes, Tensor] = {}
        self.resample()

    @torch.no_grad()
    def resample(self) -> None:
        """Draw new weights. Normalisation layers keep theirs."""
        self._cache = {}
        weight_variance, bias_variance = self.weight_variance.mean().item(), self.bias_variance.mean().item()
        for module in self.networks.modules():
            parameters = dict(module.named_parameters(recurse=False))
            if all(parameter.dim() < 2 for parameter in parameters.values()) or isinstance(module, nn.LayerNorm):
                continue
            for parameter in parameters.values():
                variance = weight_variance / parameter[0].numel() if parameter.dim() > 1 else bias_variance
                parameter.normal_(0, math.sqrt(variance))

    @torch.no_grad()
    def precompute(self, x: Tensor, *, batch_size: int = 64) -> None:
        """Keep the features of the rows of ``x``, so that the networks run only on other rows from now on.

        For training on a CPU without augmentation: rows are recognised by a hash, which on a GPU
        would copy each batch to the host. It stores S feature vectors a row. They are dropped by
        `resample`, and when the kernel is loaded, converted or copied.
        """
        rows = check_rows("inputs", x).flatten(1)
        if not self.raw_weight_variance.is_cpu:
            raise ValueError(f"Expected a kernel on the CPU to precompute, got {self.raw_weight_variance.device}.")
        if self.active_dims is not None:
            rows = rows[:, self.active_dims]
        for batch in rows.split(check_count("batch_size", batch_size)):
            batch = for_network(batch.cpu(), self.networks[0], self.raw_weight_variance.dtype)
            self._cache.update(zip(row_hashes(batch), self._run(batch), strict=True))

    def _apply(self, *args: Any, **kwargs: Any) -> "MonteCarloNNGPKernel":
        before = self.raw_weight_variance.dtype, self.raw_weight_variance.device
        super()._apply(*args, **kwargs)
        if (self.raw_weight_variance.dtype, self.raw_weight_variance.device) != before:
            self._cache = {}
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # `fit` restores its own snapshots, which should not cost the features.
        if self._cache:
            own = self.networks.state_dict(prefix=f"{prefix}networks.")
            if not all(torch.equal(value, state_dict.get(name, value).cpu()) for name, value in own.items()):
                self._cache = {}
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cache": {}}

    def train(self, mode: bool = True) -> "MonteCarloNNGPKernel":
        super().train(mode)
        self.networks.eval()
        return self

    def _features(self, x: Tensor) -> Tensor:
        """All networks' features side by side, …×n×SF."""
        dtype = self.raw_weight_variance.dtype
        rows = for_network(x.flatten(0, -2), self.networks[0], dtype)
        features = self._look_up(rows) if self._cache and not rows.requires_grad else self._run(rows)
        return features.unflatten(0, x.shape[:-1]).to(torch.promote_types(x.dtype, dtype))

    def _look_up(self, rows: Tensor) -> Tensor:
        keys = row_hashes(rows)
        missing = [index for index, key in enumerate(keys) if key not in self._cache]
        computed = iter(self._run(rows[missing]) if missing else ())
        return torch.stack([self._cache[key] if key in self._cache else next(computed) for key in keys])

    def _run(self, rows: Tensor) -> Tensor:
        if self.input_shape is not None:
            rows = unflatten_rows(rows, self.input_shape)
        try:
            with torch.autocast(rows.device.type, self.autocast_dtype, enabled=self.autocast_dtype is not None):
                return self._layout(self._run_networks, rows, self.networks)
        except RuntimeError as error:
            error.add_note(f"The prior's networks got inputs of shape {tuple(rows.shape)}. Is input_shape right?")
            raise

    def _run_networks(self, rows: Tensor) -> Tensor:
        return torch.cat(side_by_side(lambda network: network(rows).flatten(1), self.networks, [rows]), -1)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        if params.get("last_dim_is_batch"):
            raise ValueError("MonteCarloNNGPKernel does not support last_dim_is_batch; use active_dims.")
        features1 = self._features(x1)
        features2 = features1 if x2 is x1 else self._features(x2)
        covariance = self.weight_variance * inner_products(features1, features2, diag) + self.bias_variance
        return covariance.squeeze(-1) if diag else covariance
