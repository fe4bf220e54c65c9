"""The worked examples, with tiny random networks and no download."""

import torch
from transformers import BatchEncoding, BertConfig, BertModel

from examples.benchmarks import targets
from examples.worked import counts, segmentation, text


class WordTokenizer:
    def __init__(self):
        self.vocabulary = {"[PAD]": 0}

    def __call__(self, texts, padding, return_tensors):
        rows = [[self.vocabulary.setdefault(word, len(self.vocabulary)) for word in line.split()] for line in texts]
        ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
        return BatchEncoding({"input_ids": ids, "token_type_ids": 0 * ids, "attention_mask": (ids > 0).long()})


def test_padding_changes_no_prediction_of_a_text_encoder():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    scores = text.run(WordTokenizer(), BertModel(BertConfig(vocab_size=512, **sizes)), epochs=2)
    assert scores["largest change of a probability by padding"] < 1e-5
    assert scores["mutual information, unfamiliar"] > 0


def test_a_segmentation_network_learns_and_draws_its_map(tmp_path):
    scores = segmentation.run(size=8, epochs=15, figure=tmp_path / "map.png")
    assert scores["accuracy on labelled pixels"] > 0.9 and scores["mutual information, familiar"] > 0
    assert (tmp_path / "map.png").stat().st_size > 0


def test_overdispersed_counts_suit_the_negative_binomial():
    scores = counts.run(num_rows=150, epochs=20)
    best = scores["negative binomial"]
    assert best["NLL"] < min(
        scores["Poisson"]["NLL"], scores["normal"]["NLL"], scores["the true distribution"]["NLL"] + 0.15
    )
    assert best["intervals that reach below 0"] == 0 < scores["normal"]["intervals that reach below 0"]


def test_the_benchmark_runs():
    assert targets.segmentation_steps("DE-GP", 2, 4).keys() == targets.segmentation_steps("plain", 2, 4).keys()
    assert targets.calibration_time(2, 20, epochs=1, repeats=1).keys() == {"with", "without"}
