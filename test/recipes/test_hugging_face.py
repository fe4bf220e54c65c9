"""Models of `transformers` as they come, each tiny and built from its config."""

import pytest
import torch
from torch.utils.data import DataLoader

import gpytorch_degp as degp
from gpytorch_degp import metrics
from test.recipes.helpers import build, fitted

transformers = pytest.importorskip("transformers")

PAD, END = 1, 2
SIZES = dict(vocab_size=20, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.2)
MARKS = dict(bos_token_id=0, pad_token_id=PAD, eos_token_id=END)
MORE = {
    "bert": dict(intermediate_size=16),
    "gpt2": {},
    "llama": dict(intermediate_size=16),
    "bart": dict(decoder_layers=1, decoder_attention_heads=2, encoder_ffn_dim=16, decoder_ffn_dim=16, init_std=0.2),
    "t5": dict(d_ff=16, d_kv=8, num_decoder_layers=1, decoder_start_token_id=PAD),
}


def network(name, head="ForSequenceClassification", **options):
    config = transformers.AutoConfig.for_model(name, **SIZES, **MARKS, **MORE[name], **options)
    return getattr(transformers, f"AutoModel{head}").from_config(config)


def texts(count=40, left=False):
    """Pairs of sentences, whose words all come from their class's own four."""
    y, lengths = torch.arange(count) % 2, torch.randint(5, 10, (count,))
    real = torch.arange(9) < lengths.unsqueeze(-1)
    tokens = (3 + 4 * y.unsqueeze(-1) + torch.randint(4, (count, 9))).where(real, PAD)
    tokens[torch.arange(count), lengths - 1] = tokens[torch.arange(count), torch.randint(1, 3, (count,))] = END
    x = dict(input_ids=tokens, attention_mask=real.long())
    return {
        k: torch.stack([r.roll(9 - int(n)) for r, n in zip(v, lengths, strict=True)]) for k, v in x.items()
    } if left else x, y


def padded_by_batch(x, y, **options):
    def collate(rows):
        kept = x["attention_mask"][rows].any(0)
        labels = y[rows][:, kept] if y.dim() == 2 else y[rows]
        return {key: part[rows][:, kept] for key, part in x.items()} | {"labels": labels}

    return DataLoader(range(len(y)), 3, collate_fn=collate, **options)


@pytest.mark.parametrize("name", MORE)
def test_encoders_decoders_and_both_classify_sequences(name, tmp_path):
    pair, (x, y) = fitted(network(name), texts()), texts()
    prediction = degp.predict(*pair, x)
    assert metrics.accuracy(prediction, y) > 0.85
    degp.save(tmp_path / "model.pt", *pair)
    assert torch.equal(degp.predict(*degp.load(tmp_path / "model.pt", network(name)), x).probs, prediction.probs)


@pytest.mark.parametrize("left", [False, True])
def test_a_decoders_features_are_those_of_the_token_that_it_scores(left):
    own, (x, y) = network("llama").eval(), texts(left=left)
    trunk = build(own, (x, y))[0].ensemble.trunk
    torch.testing.assert_close(own.score(trunk(x)), own(**x).logits)


@pytest.mark.parametrize("name, left", [("bert", False), ("llama", True)])
def test_the_network_runs_once_for_each_row_however_a_loader_pads_it(name, left):
    (x, y), own, rows = texts(60, left), network(name), []
    own.get_input_embeddings().register_forward_hook(lambda _, __, output: rows.append(len(output)))
    pair = fitted(own, padded_by_batch(x, y, shuffle=True), 3, fit=dict(validation=0.2))
    together, apart = degp.predict(*pair, x), degp.predict(*pair, padded_by_batch(x, y))
    assert 60 <= sum(rows) <= 60 + 15  # A few rows are run to examine the network.
    torch.testing.assert_close(together.probs, apart.probs)


def test_a_token_is_held_out_from_the_same_heads_however_its_row_is_padded(monkeypatch):
    x, _ = texts(30)
    y = (x["input_ids"] % 3).where(x["attention_mask"] == 1, -100)
    model, _ = build(network("bert", "ForTokenClassification", num_labels=3).bfloat16(), (x, y), seen=False)
    strategy, found = model.train().variational_strategy, []
    posterior = strategy.posterior
    monkeypatch.setattr(strategy, "posterior", lambda rows, row_ids: found.append(row_ids) or posterior(rows))
    longer = {key: torch.nn.functional.pad(part, (0, 5)) for key, part in x.items()}
    for rows in (x, longer):
        model(rows)
    first, second = (ids[rows["attention_mask"].flatten() == 1] for ids, rows in zip(found, (x, longer), strict=True))
    assert torch.equal(first, second) and len(first.unique()) > 0.9 * len(first)


def test_a_text_is_held_out_from_the_same_heads_however_it_is_padded(monkeypatch):
    x, y = texts(30)
    model, _ = build(network("bert").bfloat16(), (x, y), seen=False)
    cross_fit, found = model.train().variational_strategy.inducing_part.cross_fit, []
    folds_of = cross_fit.folds_of
    monkeypatch.setattr(cross_fit, "folds_of", lambda keys, count: found.append(keys) or folds_of(keys, count))
    # As on a GPU, where half precision rounds each shape of batch in its own way.
    trunk = model.ensemble.trunk
    monkeypatch.setattr(trunk, "cached", lambda rows, **_: trunk(rows) + 1e-3 * rows["input_ids"].shape[1])
    for extra in (0, 5):
        model({key: torch.nn.functional.pad(part, (0, extra)) for key, part in x.items()})
    assert torch.equal(*found) and len(found[0].unique()) > 25


def test_padding_that_changes_a_row_is_not_ignored():
    (x, y), own = texts(left=True), network("gpt2").eval()  # Its positions count the padding.
    model, _ = build(own, (x, y))
    shorter = {key: part[x["attention_mask"][:, 0] == 0, 1:] for key, part in x.items()}
    torch.testing.assert_close(own.score(model.ensemble.trunk.cached(shorter)), own(**shorter).logits)


@pytest.mark.parametrize("route", ["single", "bare", "adapters", "factory"])
def test_a_class_for_each_token(route):
    def data():
        x, _ = texts(30)
        return x, (x["input_ids"] % 3).where(x["attention_mask"] == 1, -100)

    def tagger():
        return network("bert", "" if route == "bare" else "ForTokenClassification", num_labels=3)

    options = {"bare": dict(num_outputs=3), "adapters": dict(adapter_rank=2)}.get(route, {})
    networks, (x, y) = tagger if route == "factory" else tagger(), data()
    pair = fitted(networks, padded_by_batch(*data(), shuffle=True), 8, num_members=2, **options)
    prediction = degp.predict(*pair, x)
    assert prediction.probs.shape == (30, 9, 3) and prediction.familiarity.shape == (30,)
    assert metrics.accuracy(prediction, y) > 0.8
    assert metrics.nll(degp.predict(*pair, padded_by_batch(x, y)), y) == pytest.approx(metrics.nll(prediction, y), 0.1)
    assert len(degp.select_batch(*pair, x, 3).unique()) == 3


@pytest.mark.parametrize("single", [True, False])
def test_multiple_choice(single):
    def questions():
        """The right choice is the one text of class 1."""
        x, y = texts(120)[0], torch.randint(3, (30,))
        rows = 2 * torch.randint(60, (30, 3)) + (torch.arange(3) == y.unsqueeze(-1))
        return {key: part[rows] for key, part in x.items()}, y

    def chooser():
        return network("bert", "ForMultipleChoice")

    pair, (x, y) = fitted(chooser() if single else chooser, questions(), 15, num_members=2), questions()
    prediction = degp.predict(*pair, x)
    assert metrics.accuracy(prediction, y) > 0.8 and prediction.familiarity.shape == (30,)


@pytest.mark.parametrize("name, head", [("bert", ""), ("gpt2", "ForCausalLM")])
def test_a_model_without_a_classifier_gets_one(name, head):
    with pytest.raises(ValueError, match="num_outputs"):
        build(network(name, head), texts())
    x, y = texts()
    assert metrics.accuracy(degp.predict(*fitted(network(name, head), texts(), num_outputs=2), x), y) > 0.9


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rank", [None, 2])
def test_half_precision_stays_inside_the_network(dtype, rank):
    pair, (x, y) = fitted(network("bert").to(dtype), texts(), 20, num_members=2, adapter_rank=rank), texts()
    prediction = degp.predict(*pair, x)
    assert {p.dtype for p in pair[0].ensemble.trunk.parameters()} == {dtype} and prediction.probs.dtype == torch.float32
    assert metrics.accuracy(prediction, y) > 0.85 and (prediction.mutual_information > 0).all()


@pytest.mark.parametrize("name, task", [("bert", "SEQ_CLS"), ("llama", "SEQ_CLS"), ("bert", None)])
def test_peft_models(name, task):
    peft = pytest.importorskip("peft")
    layers = ["q_proj"] if name == "llama" else ["query"] if task else ["query", "classifier"]
    config = peft.LoraConfig(task_type=task, r=2, target_modules=layers, init_lora_weights=False)
    (x, y), tuned = texts(), [peft.get_peft_model(network(name), config).eval() for _ in range(2)]
    labels = tuned[0](**x).logits.diff(dim=1)[:, 0]
    pair = fitted(tuned[0], (x, y))
    assert metrics.accuracy(degp.predict(*pair, x), y) > 0.9
    own = build(tuned[0], (x, tuned[0](**x).logits.detach()), seen=False)[0].ensemble
    torch.testing.assert_close(own.last_layer(own.trunk(x)).diff(dim=1)[:, 0], labels, rtol=0, atol=1e-4)
    members = fitted(tuned, (x, y), 1)[0].ensemble.members
    assert [p.requires_grad for p in members[0].parameters()] == [p.requires_grad for p in tuned[0].parameters()]


def test_blends_keep_the_end_marks_of_sentence_pairs():
    x, y = texts()
    blends = degp.TokenBlendSampler(50)(x)["input_ids"]
    assert ((blends == END).sum(1) == 2).all() and not (blends.unsqueeze(1) == x["input_ids"]).all(-1).any(1).all()
    assert degp.predict(*fitted(lambda: network("bart", num_labels=2), (x, y), 1, num_members=2), x).probs.shape == (
        40,
        2,
    )


def test_an_export_takes_any_length_and_gives_familiarity():
    pair, (x, _) = fitted(network("bert"), texts()), texts(7)
    program = degp.export(*pair, x, outputs=["probs", "familiarity"]).module()
    longer = {key: part.repeat(1, 2)[:3] for key, part in x.items()}
    expected = degp.predict(*pair, longer)
    for name, values in program(longer).items():
        torch.testing.assert_close(values, getattr(expected, name), rtol=0, atol=1e-4)
