"""Fine-tunes a language model on a reward that Python computes from its generated text."""

import os
import string

import torch
import transformers

from torch_dfo import ES

PROMPTS = ["The weather", "My neighbor", "This morning", "Our team", "A good book", "In the end"]
PROMPTS += ["The city", "Last year"]

torch.manual_seed(0)
if os.environ.get("EXAMPLE_SMALL") == "1":
    symbols = ["<|endoftext|>", "Ġ", *string.ascii_letters]
    tokenizer = transformers.GPT2Tokenizer({s: i for i, s in enumerate(symbols)}, merges=[])
    config = transformers.GPT2Config(vocab_size=len(symbols), n_embd=16, n_layer=1, n_head=2)
    config.bos_token_id = config.eos_token_id = 0
    model, token_count, step_count = transformers.GPT2LMHeadModel(config).eval(), 2, 8
else:
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    token_count, step_count = 6, 12
tokenizer.pad_token = tokenizer.eos_token
batch = tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt")


def generate_texts():
    ids = model.generate(**batch, max_new_tokens=token_count, pad_token_id=tokenizer.pad_token_id)
    return tokenizer.batch_decode(ids[:, batch.input_ids.shape[1] :], skip_special_tokens=True)


def compute_reward():
    """The fraction of the generated characters that are vowels."""
    text = "".join(generate_texts()).lower()
    return sum(character in "aeiou" for character in text) / max(len(text), 1)


initial_reward = compute_reward()
# Strings cannot be traced, so each candidate calls the closure. No weight is written for that.
optimizer = ES(model.parameters(), maximize=True, evaluate="closure", fine_tune=True)
for _ in range(step_count):
    optimizer.step(compute_reward)
print(f"reward {initial_reward:.3f} -> {compute_reward():.3f}")
print(*map(str.__add__, PROMPTS, generate_texts()), sep="\n")
