"""Heads on a Hugging Face sentence encoder, trained on padded batches.

    python -m examples.worked.text

It sorts a bank's messages into four intents, and gives unrelated messages a higher mutual information. The messages
are composed from the phrases below. It needs ``transformers``, and downloads the encoder (90 MB) on its first run.
"""

import argparse
from itertools import product

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import gpytorch_degp as degp
from gpytorch_degp import metrics

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
FRAMES = ("{}", "Hello, {}.", "Sorry to bother you, but {}. Can you help?", "Urgent: {}!")
# The last two phrases of each intent are kept for the test, and the two before them for calibration.
INTENTS = {
    "lost card": (
        "I lost my card",
        "my debit card was stolen",
        "I cannot find my credit card anywhere",
        "the cash machine swallowed my card",
        "please block my card",
        "someone took my wallet with the card in it",
        "I left my card in a taxi",
        "I need a replacement card",
        "my bank card has gone missing",
        "a pickpocket got my Visa",
    ),
    "transfer": (
        "I want to send money to my sister",
        "I need to wire funds abroad",
        "my transfer has not arrived",
        "please move 200 euros to my savings",
        "I would like to pay my landlord",
        "I sent a payment to the wrong person",
        "set up a standing order for me",
        "I must get cash to my son overseas",
        "I wish to transfer funds to a friend",
        "the money I sent never got there",
    ),
    "loan": (
        "I want to apply for a mortgage",
        "I need to borrow money for a car",
        "tell me the interest rate on a personal loan",
        "I would like to repay my loan early",
        "I cannot afford this month's instalment",
        "I am looking for credit to start a business",
        "I want to refinance my house",
        "my loan application was declined",
        "I wonder how much I could borrow",
        "I need financing for my studies",
    ),
    "login": (
        "I forgot my password",
        "the app will not let me sign in",
        "I am locked out of online banking",
        "the verification code never comes",
        "I need to reset my username",
        "the website rejects my credentials",
        "fingerprint login stopped working",
        "I keep getting logged out",
        "I cannot access my online profile",
        "my passcode is not accepted",
    ),
}
UNFAMILIAR = (
    "my sourdough will not rise",
    "the volcano erupted twice last century",
    "I want to learn the cello",
    "our goalkeeper broke his wrist",
    "the tomatoes have yellow leaves",
    "Jupiter has many moons",
    "my dog barks at the postman",
    "I need a poem for a wedding",
)


class SentenceEmbedding(nn.Module):
    """The mean of the tokens' features, without the padding. Its arguments are the tokenizer's keys."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        tokens = self.encoder(input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids).last_hidden_state
        mask = attention_mask.unsqueeze(-1)
        return nn.functional.layer_norm((tokens * mask).sum(1) / mask.sum(1), tokens.shape[-1:])


def messages(phrases: slice) -> list[tuple[str, int]]:
    intents = enumerate(INTENTS.values())
    return [(frame.format(text), label) for label, texts in intents for text, frame in product(texts[phrases], FRAMES)]


def run(tokenizer, encoder: nn.Module, epochs: int = 15) -> dict[str, float]:
    def collate(rows: list[tuple[str, int]]):
        texts, labels = zip(*rows, strict=True)
        return tokenizer(list(texts), padding=True, return_tensors="pt"), torch.tensor(labels)

    def head() -> nn.Module:
        return nn.Sequential(nn.Linear(encoder.config.hidden_size, 64), nn.ReLU(), nn.Linear(64, len(INTENTS)))

    # Token numbers mean nothing to a kernel, so the prior reads the embeddings too.
    embedding = SentenceEmbedding(encoder).requires_grad_(False).eval()
    model = degp.DeepEnsembleGP(
        degp.MultiHeadEnsemble(embedding, head, num_members=10),
        degp.LogitKernel(degp.NNGPKernel(depth=1), len(INTENTS)),
        prior_inputs=embedding,
    )
    likelihood = degp.TemperedSoftmaxLikelihood(len(INTENTS))
    train = DataLoader(messages(slice(6)), batch_size=32, shuffle=True, collate_fn=collate)
    degp.fit(model, likelihood, train, epochs=epochs, lr=0.01, kl_weight=0.3, seed=0, progress=False)
    degp.calibrate(model, likelihood, *collate(messages(slice(6, 8))), spread=False)

    test = messages(slice(8, None))
    inputs, labels = collate(test)
    padded = degp.predict(model, likelihood, inputs)
    unpadded = degp.predict(model, likelihood, DataLoader(test, batch_size=1, collate_fn=collate))
    others = [frame.format(text) for text, frame in product(UNFAMILIAR, FRAMES)]
    unfamiliar = degp.predict(model, likelihood, tokenizer(others, padding=True, return_tensors="pt"))
    return {
        "accuracy": metrics.accuracy(padded, labels),
        "largest change of a probability by padding": (padded.probs - unpadded.probs).abs().max().item(),
        "mutual information, familiar": padded.mutual_information.mean().item(),
        "mutual information, unfamiliar": unfamiliar.mutual_information.mean().item(),
        "AUROC": metrics.auroc(padded.mutual_information, unfamiliar.mutual_information),
    }


def main() -> None:
    from transformers import AutoModel, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--encoder", default=ENCODER, help="a name on the Hugging Face Hub, or a folder")
    name = parser.parse_args().encoder
    torch.manual_seed(0)
    for score, value in run(AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)).items():
        print(f"{score}: {value:.3g}")


if __name__ == "__main__":
    main()
