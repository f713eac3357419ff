"""Fine-tunes every weight of a masked language model to classify reviews through a prompt."""

import os
import tempfile

import torch
import transformers

from torch_dfo.integrations.transformers import ZerothOrderTrainer

TOPICS = ["delivery", "screen", "battery", "manual"]
OPINIONS = {
    "terrible": ["late", "broken", "flimsy", "confusing", "overpriced", "noisy"],
    "great": ["quick", "sturdy", "clear", "quiet", "reliable", "affordable"],
}

torch.manual_seed(0)
if os.environ.get("EXAMPLE_SMALL") == "1":
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *TOPICS, *OPINIONS]
    words += [*OPINIONS["terrible"], *OPINIONS["great"]]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    config = transformers.DistilBertConfig(
        vocab_size=len(words), dim=24, hidden_dim=24, n_layers=1, initializer_range=0.2
    )
    model = transformers.DistilBertForMaskedLM(config)
else:
    name = "distilbert/distilbert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForMaskedLM.from_pretrained(name)
label_ids = tokenizer.convert_tokens_to_ids([*OPINIONS])


def create_dataset(topics):
    return [
        {**tokenizer(f"The {topic} is {adjective}. It was [MASK]."), "labels": label}
        for topic in topics
        for label, adjectives in enumerate(OPINIONS.values())
        for adjective in adjectives
    ]


class PromptTrainer(ZerothOrderTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        """The cross-entropy of the two label words, at the mask."""
        logits = model(inputs["input_ids"], inputs["attention_mask"]).logits
        logits = logits[inputs["input_ids"] == tokenizer.mask_token_id][:, label_ids]
        loss = torch.nn.functional.cross_entropy(logits, inputs["labels"])
        return (loss, {"logits": logits}) if return_outputs else loss


with tempfile.TemporaryDirectory() as output_directory:
    arguments = transformers.TrainingArguments(
        output_directory,
        max_steps=20,
        per_device_train_batch_size=4,
        save_strategy="no",
        logging_steps=5,
        dataloader_pin_memory=False,
    )
    trainer = PromptTrainer(
        model,
        arguments,
        train_dataset=create_dataset(TOPICS[:3]),
        eval_dataset=create_dataset(TOPICS[3:]),
        processing_class=tokenizer,
    )
    initial_loss = trainer.evaluate()["eval_loss"]
    trainer.train()
    print(f"held-out loss {initial_loss:.3f} -> {trainer.evaluate()['eval_loss']:.3f}")
