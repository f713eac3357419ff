"""Retunes the last layer of a sentiment model, for F1, to flag lukewarm reviews as well."""

import os

import torch
import transformers

from torch_dfo import AWDO

TOPICS = ["delivery", "screen", "battery"]
BAD = ["awful", "poor", "useless", "terrible"]
LUKEWARM = ["okay", "acceptable", "fine", "decent", "all right", "adequate", "not bad", "fair"]
LUKEWARM += ["passable", "reasonable", "good enough", "satisfactory"]
GOOD = ["great", "excellent", "perfect", "wonderful", "superb", "a delight", "brilliant", "lovely"]
GOOD += ["fantastic", "amazing", "outstanding", "first class"]
ADJECTIVES = BAD + LUKEWARM + GOOD

torch.manual_seed(0)
if os.environ.get("EXAMPLE_SMALL") == "1":
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *TOPICS, *ADJECTIVES]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    config = transformers.DistilBertConfig(vocab_size=40, dim=24, hidden_dim=24, n_layers=1)
    model, step_count = transformers.DistilBertForSequenceClassification(config).eval(), 8
else:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model, step_count = transformers.AutoModelForSequenceClassification.from_pretrained(name), 30


def create_f1_function(adjectives):
    """A function that gives the model's F1 on sentences with these adjectives."""
    pairs = [(topic, adjective) for topic in TOPICS for adjective in adjectives]
    tokens = tokenizer([f"the {t} was {a}" for t, a in pairs], padding=True, return_tensors="pt")
    expected = torch.tensor([adjective not in GOOD for _, adjective in pairs])

    def compute_f1():
        flagged = model(tokens.input_ids, tokens.attention_mask).logits.argmax(1) == 0
        return 2 * (flagged & expected).sum() / (flagged.sum() + expected.sum())

    return compute_f1


model.requires_grad_(False).classifier.requires_grad_(True)
train_f1, held_out_f1 = create_f1_function(ADJECTIVES[::2]), create_f1_function(ADJECTIVES[1::2])
print(f"before: F1 {train_f1():.3f}, on unseen adjectives {held_out_f1():.3f}")

forward_calls = []
hook = model.distilbert.register_forward_hook(lambda *_: forward_calls.append(1))
# Candidates cost only the last layer, so there can be many.
optimizer = AWDO(model.classifier.parameters(), population=200, maximize=True)
for _ in range(step_count):
    optimizer.step(train_f1)
hook.remove()
print(f"after: F1 {train_f1():.3f}, on unseen adjectives {held_out_f1():.3f}")
print(f"{optimizer.report.evaluations:,} candidates took {len(forward_calls)} backbone passes")
