"""Text tasks: from a word's definition in WordNet 3.0 to its category.

WordNet is by Miller, Fellbaum and others at Princeton University. The Debian package is ``wordnet-base``.
"""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

MAX_TOKENS = 24
CATEGORIES = {
    "noun": {
        "act": 4, "animal": 5, "artifact": 6, "attribute": 7, "body": 8, "communication": 10, "food": 13, "group": 14,
        "location": 15, "person": 18, "plant": 20, "substance": 27,
    },
    "verb": {
        "body": 29, "change": 30, "cognition": 31, "communication": 32, "contact": 35, "creation": 36, "motion": 38,
        "possession": 40, "social": 41, "stative": 42,
    },
}  # fmt: skip
"""The large categories, with the numbers of their lexicographer files."""


def read_definitions(data_dirs: Sequence[Path], per_class: int, part_of_speech: str) -> tuple[list[str], Tensor]:
    """As many definitions of each category, in an order that is random but always the same."""
    paths = [Path(root) / folder / f"data.{part_of_speech}" for root in data_dirs for folder in (".", "wordnet")]
    if (path := next((path for path in paths if path.exists()), None)) is None:
        raise FileNotFoundError(f"Found no data.{part_of_speech}. Pass --data-dir with the folder of WordNet.")
    labels = {number: label for label, number in enumerate(CATEGORIES[part_of_speech].values())}
    found = {}
    for line in path.read_text(encoding="utf-8").splitlines():
        if not line.startswith(" ") and (number := int(line.split()[1])) in labels:
            found[line.partition("|")[2].partition('; "')[0].strip()] = labels[number]
    texts, y = list(found), torch.tensor(list(found.values()))
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(len(y), generator=generator)
    rows = torch.cat([order[y[order] == label][:per_class] for label in labels.values()])
    rows = rows[torch.randperm(len(rows), generator=generator)]
    return [texts[row] for row in rows], y[rows]


@cache
def _tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def tokenize(texts: list[str], name: str) -> dict[str, Tensor]:
    options = dict(padding=True, truncation=True, max_length=MAX_TOKENS, return_token_type_ids=False)
    return dict(_tokenizer(name)(texts, return_tensors="pt", **options))


class SentenceEncoder(nn.Module):
    """The pretrained encoder's mean over the tokens."""

    def __init__(self, name: str) -> None:
        from transformers import AutoModel

        super().__init__()
        self.encoder = AutoModel.from_pretrained(name, add_pooling_layer=False)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return (states * attention_mask.unsqueeze(-1)).sum(1) / attention_mask.sum(1, keepdim=True)
