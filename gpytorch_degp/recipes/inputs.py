"""What kind of inputs these are, and what a prior on them reads."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._internal.modes import reads_integers
from ..blending import Key, mask_key, real_tokens
from ..data import rows as _rows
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
        if embeds and part.dim() == 2 and not part.is_floating_point():
            return "text"
        return "images" if part.dim() == 4 else "sequences" if part.dim() > 2 else "vectors"

    return {key: kind(part) for key, part in sorted(parts.items(), key=lambda pair: -pair[1][0].numel())}


def padding_index(network: nn.Module) -> int | None:
    tables = (module for module in network.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    return next((table.padding_idx for table in tables if table.padding_idx is not None), None)


class Standardise(nn.Module):
    """Centres and scales each column of vectors, or each channel of images and sequences, as in some batches."""

    centre: Tensor
    scale: Tensor

    def __init__(self, batches: list[Tensor]) -> None:
        super().__init__()
        batches = [batch.unsqueeze(-1) if batch.dim() == 1 else batch for batch in batches]
        dims = batches[0].dim()
        # Of a sequence's two dimensions, the channels are the one that never varies, or else the shorter.
        candidates = [dim for dim in ((1, 2) if dims == 3 else (1,)) if len({b.shape[dim] for b in batches}) == 1]
        dim = min(candidates, key=lambda dim: batches[0].shape[dim], default=None)
        columns = [b.reshape(-1, 1) if dim is None else b.movedim(dim, -1).flatten(0, -2) for b in batches]
        values = torch.cat([part[:: 1 + len(part) // _MAX_VALUES] for part in columns]).double()
        scale, centre = torch.std_mean(values, 0, correction=0)
        varies = scale > 1e-6 * centre.abs()
        # A column that is nearly always 0, such as a rare flag or pixel, must not swamp the rest when it is not.
        scale = scale.where((values == 0).double().mean(0) < 0.95, torch.maximum(scale, values.abs().amax(0) / 4))
        shape = [-1 if index == (dim or 1) else 1 for index in range(1, dims)]
        dtype = batches[0].dtype if batches[0].is_floating_point() else torch.get_default_dtype()
        self.register_buffer("centre", centre.view(shape).to(dtype))
        self.register_buffer("scale", scale.where(varies, centre.abs().clamp_min(1)).view(shape).to(dtype))

    @property
    def matters(self) -> bool:
        """Whether a freshly initialised network would struggle with the values as they are."""
        return bool(((self.scale > 4) | (self.scale < 0.05) | (self.centre.abs() > 4 * self.scale)).any())

    def forward(self, x: Tensor) -> Tensor:
        scaled = (x - self.centre) / self.scale
        return scaled.to(x.dtype) if x.is_floating_point() else scaled


class BagOfTokens(nn.Module):
    """The normalised sum of a fixed random vector for each token, so that rows are alike if they share words."""

    table: Tensor

    def __init__(self) -> None:
        super().__init__()
        table = torch.randn(_TOKEN_BUCKETS, _TOKEN_FEATURES, generator=torch.Generator().manual_seed(0))
        self.register_buffer("table", table, persistent=False)

    def forward(self, tokens: Tensor, real: Tensor | None) -> Tensor:
        vectors = self.table[tokens.long() % _TOKEN_BUCKETS]
        total = (vectors if real is None else vectors * real.unsqueeze(-1)).sum(1)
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
        x: dict[Any, Tensor] = {**dict(enumerate(positional)), **keywords}  # type: ignore[dict-item]
        if missing := [key for key in self.kinds if key not in x]:
            raise ValueError(f"Expected inputs named as those given to from_networks, with {missing}, got {list(x)}.")
        mask, blocks = mask_key(x), []
        for (key, kind), reader in zip(self.kinds.items(), self.readers, strict=True):
            part = x[key].unsqueeze(-1) if x[key].dim() == 1 else x[key]
            if kind == "text":
                blocks.append(reader(part, real_tokens(part, x.get(mask), mask, self.padding)))
                continue
            part = reader(part)
            if kind == "images" and max(part.shape[2:]) > _MAX_SIDE:
                part = F.adaptive_avg_pool2d(part, (min(part.shape[2], _MAX_SIDE), min(part.shape[3], _MAX_SIDE)))
            blocks.append(part.flatten(1))
        if len(blocks) == 1:
            return blocks[0]
        share = sum(block.shape[1] for block in blocks) / len(blocks)
        return torch.cat([block * (share / block.shape[1]) ** 0.5 for block in blocks], 1)
