"""What kind of inputs these are, and what a prior on them reads."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._internal.modes import reads_integers
from .._internal.scaling import Scaling
from .._internal.settings import StoresSettings
from .._internal.state import Resizable
from ..data import rows as _rows
from ..data.padding import Key, mask_key, real_tokens
from ..data.rows import Inputs

Kind = Literal["images", "text", "sequences", "vectors"]
_MAX_SIDE, _MAX_VALUES = 32, 10_007
_TOKEN_BUCKETS, _TOKEN_FEATURES = 4093, 128
_BESIDE_TOKENS = ("token_type_ids", "position_ids")


def content(x: Inputs, network: nn.Module) -> dict[Key, Kind]:
    """The tensors that describe a row, unlike masks and lengths, each with its kind. The largest comes first."""
    mask, embeds = mask_key(x), reads_integers(network)
    parts = {key: part for key, part in _rows.items(x) if key != mask and key not in _BESIDE_TOKENS}
    parts = {key: part for key, part in parts.items() if part.is_floating_point() or part.dim() > 1} or parts
    parts = parts or dict(_rows.items(x))

    def kind(part: Tensor) -> Kind:
        if embeds and part.dim() in (2, 3) and not part.is_floating_point():
            return "text"
        return "images" if part.dim() == 4 else "sequences" if part.dim() > 2 else "vectors"

    return {key: kind(part) for key, part in sorted(parts.items(), key=lambda pair: -pair[1][0].numel())}


def padding_index(network: nn.Module) -> int | None:
    tables = (module for module in network.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    configured = getattr(getattr(network, "config", None), "pad_token_id", None)
    return next((table.padding_idx for table in tables if table.padding_idx is not None), configured)


class Standardise(StoresSettings, Resizable):
    """Centres and scales each column of vectors, or each channel of images and sequences, as in some batches.

    Steps of a sequence that are all zero stay so, unless the batches show that they are values rather than padding.
    """

    _adopted_settings = ("padded",)
    padded = False
    centre: Tensor
    scale: Tensor

    def __init__(self, batches: list[Tensor], *, find_padding: bool = True) -> None:
        super().__init__()
        batches = [batch.unsqueeze(-1) if batch.dim() == 1 else batch for batch in batches]
        dims = batches[0].dim()
        # Of a sequence's two dimensions, the channels are the one that never varies, or else the shorter.
        candidates = [dim for dim in ((1, 2) if dims == 3 else (1,)) if len({b.shape[dim] for b in batches}) == 1]
        padding = [dim for dim in candidates if dims == 3 and find_padding and _pads(batches, dim)]
        shown = [dim for dim in padding if any((batch == 0).all(dim).any() for batch in batches)]
        dim = min(shown or candidates, key=lambda dim: batches[0].shape[dim], default=None)
        self.padded = dim in padding
        columns = [b.reshape(-1, 1) if dim is None else b.movedim(dim, -1).flatten(0, -2) for b in batches]
        values = torch.cat([part[:: 1 + len(part) // _MAX_VALUES] for part in columns])
        values = values[(values != 0).any(1)] if self.padded and values.any() else values
        centre, scale = map(torch.from_numpy, Scaling.of(values, robust=False, damp_rare=True))
        if self.padded:  # A real step of constant channels must not become a zero.
            centre = centre * torch.from_numpy(Scaling.of(values, 0.0, robust=False).scale > 0)
        shape = [-1 if index == (dim or 1) else 1 for index in range(1, dims)]
        self.register_buffer("centre", centre.view(shape).to(exact_dtype(batches)))
        self.register_buffer("scale", scale.view(shape).to(self.centre))

    @property
    def matters(self) -> bool:
        """Whether a freshly initialised network would struggle with the values as they are."""
        return bool(((self.scale > 4) | (self.scale < 0.05) | (self.centre.abs() > 4 * self.scale)).any())

    @property
    def channel_dim(self) -> int:
        """Of a sequence with several channels."""
        return 1 if self.centre.shape[0] > 1 else 2

    def real_steps(self, x: Tensor) -> Tensor:
        return (x != 0).any(self.channel_dim, keepdim=True) if self.centre.numel() > 1 else x != 0

    def forward(self, x: Tensor) -> Tensor:
        if any(own > 1 and size == 1 for size, own in zip(x.shape[:0:-1], self.centre.shape[::-1], strict=False)):
            raise ValueError(
                f"Expected rows with {self.centre.numel()} columns or channels, as in training, got the shape "
                f"{tuple(x.shape)}."
            )
        scaled = (x - self.centre) / self.scale
        scaled = scaled * self.real_steps(x) if self.padded else scaled
        return scaled.to(x.dtype) if x.is_floating_point() else scaled


def _pads(batches: list[Tensor], channels: int) -> bool:
    """Whether no step of zeros lies between two others."""
    real = [(batch != 0).any(channels) for batch in batches]
    return all(bool((steps[:, 0] + (steps[:, 1:] & ~steps[:, :-1]).sum(1) <= 1).all()) for steps in real)


def exact_dtype(parts: list[Tensor]) -> torch.dtype:
    """float32, unless these values have more digits, as times in seconds do."""
    long = any(not part.is_floating_point() and part.numel() and part.double().abs().max() > 2**24 for part in parts)
    return torch.float64 if long or parts[0].dtype == torch.float64 else torch.float32


class BagOfTokens(nn.Module):
    """The normalised sum of a fixed random vector for each token, so that rows are alike if they share words."""

    table: Tensor

    def __init__(self) -> None:
        super().__init__()
        table = torch.randn(_TOKEN_BUCKETS, _TOKEN_FEATURES, generator=torch.Generator().manual_seed(0))
        self.register_buffer("table", table, persistent=False)

    def forward(self, tokens: Tensor, real: Tensor | None) -> Tensor:
        vectors = self.table[tokens.long() % _TOKEN_BUCKETS]
        total = (vectors if real is None else vectors * real.unsqueeze(-1)).flatten(1, -2).sum(1)
        return F.normalize(total, dim=1) * _TOKEN_FEATURES**0.5


class PriorInputs(nn.Module):
    """Each row as a vector with a mean square near 1, in which each tensor of the row has an equal say."""

    def __init__(self, batches: list[Inputs], kinds: dict[Key, Kind], padding: int | None) -> None:
        super().__init__()
        self.kinds, self.padding = kinds, padding
        self.readers = nn.ModuleList(
            BagOfTokens() if kind == "text" else Standardise([dict(_rows.items(x))[key] for x in batches])
            for key, kind in kinds.items()
        )

    def describe(self) -> str:
        names = {"images": "the standardised pixels", "text": "a bag of the tokens"}
        return " and ".join(dict.fromkeys(names.get(kind, "the standardised inputs") for kind in self.kinds.values()))

    def forward(self, *positional: Tensor, **keywords: Tensor) -> Tensor:
        return self._read({**dict(enumerate(positional)), **keywords}, pooled=False)

    def row_summary(self, x: Inputs) -> Tensor:
        """The same, but of one width for sequences of any length."""
        return self._read(dict(_rows.items(x)), pooled=True)

    def _read(self, x: dict[Any, Tensor], *, pooled: bool) -> Tensor:
        if missing := [key for key in self.kinds if key not in x]:
            raise ValueError(f"Expected inputs named as those given to from_networks, with {missing}, got {list(x)}.")
        mask, blocks = mask_key(x), []
        for (key, kind), reader in zip(self.kinds.items(), self.readers, strict=True):
            part = x[key].unsqueeze(-1) if x[key].dim() == 1 else x[key]
            if kind == "text":
                blocks.append(reader(part, real_tokens(part, x.get(mask), mask, self.padding)))
                continue
            if kind == "sequences" and pooled and part.dim() == 3:
                blocks.append(_moments_over_time(part, reader))
                continue
            part = reader(part)
            if kind == "images" and max(part.shape[2:]) > _MAX_SIDE:
                part = F.adaptive_avg_pool2d(part, (min(part.shape[2], _MAX_SIDE), min(part.shape[3], _MAX_SIDE)))
            blocks.append(part.flatten(1))
        if len(blocks) == 1:
            return blocks[0]
        share = sum(block.shape[1] for block in blocks) / len(blocks)
        return torch.cat([block * (share / block.shape[1]) ** 0.5 for block in blocks], 1)


def _moments_over_time(x: Tensor, reader: Any) -> Tensor:
    """Each channel's mean, spread and typical change from step to step, without any padding."""
    values = reader(x)
    real = (reader.real_steps(x) if reader.padded else torch.ones_like(x)).to(values).expand_as(values)
    if reader.centre.numel() == 1:
        values, real = values.flatten(1).unsqueeze(-1), real.flatten(1).unsqueeze(-1)
    elif reader.channel_dim == 1:
        values, real = values.mT, real.mT

    def mean(parts: Tensor, counted: Tensor) -> Tensor:
        return (parts * counted).sum(1) / counted.sum(1).clamp_min(1)

    centre, change = mean(values, real), mean((values[:, 1:] - values[:, :-1]).abs(), real[:, 1:] * real[:, :-1])
    return torch.cat([centre, mean((values - centre.unsqueeze(1)).abs(), real), change], 1)
