"""SST-2 with a prompt, and the methods that `finetune.py` compares on it."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from torch_dfo import ES

Sentences = list[tuple[str, int]]
Step = Callable[[Callable[[], Tensor]], object]
LABEL_WORDS = (" terrible", " great")
VALIDATION_COUNT = 200


def load_splits(directory: Path, test_count: int) -> dict[str, Sentences]:
    """The validation sentences are taken out of the training file."""
    splits = {}
    for name in ("train", "test"):
        lines = (directory / f"stsa.binary.{name}").read_text(encoding="utf-8").splitlines()
        order = torch.randperm(len(lines), generator=torch.Generator().manual_seed(0))
        splits[name] = [(lines[index][2:], int(lines[index][0])) for index in order]
    return {
        "train": splits["train"][VALIDATION_COUNT:],
        "validation": splits["train"][:VALIDATION_COUNT],
        "test": splits["test"][:test_count],
    }


class PromptClassifier(nn.Module):
    """Compares the logits of the label words after "SENTENCE It was"."""

    def __init__(self, name: str, use_lora: bool = False) -> None:
        super().__init__()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.is_encoder = self.tokenizer.mask_token is not None
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.tokenizer.padding_side = "right"
        loader = "AutoModelForMaskedLM" if self.is_encoder else "AutoModelForCausalLM"
        self.model = getattr(transformers, loader).from_pretrained(name, dtype=torch.float32)
        words = self.tokenizer([*LABEL_WORDS], add_special_tokens=False).input_ids
        self.register_buffer("label_ids", torch.tensor([ids[0] for ids in words]))
        # Only the answer's position needs logits, for every method alike.
        self.model.get_output_embeddings().register_forward_pre_hook(self._select_answer)
        if use_lora:
            import peft

            is_gpt2 = self.model.config.model_type == "gpt2"
            targets = ["c_attn", "q_lin", "v_lin", "query", "value", "q_proj", "v_proj"]
            config = peft.LoraConfig(
                r=8, lora_alpha=16, target_modules=targets, fan_in_fan_out=is_gpt2
            )
            peft.inject_adapter_in_model(config, self.model)
        self.eval()

    def _select_answer(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        return inputs[0][torch.arange(len(self.positions)).to(self.positions), self.positions]

    def encode_batch(self, sentences: Sentences) -> tuple[Tensor, ...]:
        suffix = f" It was {self.tokenizer.mask_token}." if self.is_encoder else " It was"
        texts, labels = zip(*sentences, strict=True)
        tokens = self.tokenizer([t + suffix for t in texts], padding=True, return_tensors="pt")
        ids, mask = tokens.input_ids, tokens.attention_mask
        positions = mask.sum(1) - 1
        if self.is_encoder:
            positions = (ids == self.tokenizer.mask_token_id).int().argmax(1)
        batch = ids, mask, positions, torch.tensor(labels)
        return tuple(tensor.to(self.label_ids.device) for tensor in batch)

    def forward(self, ids: Tensor, mask: Tensor, positions: Tensor) -> Tensor:
        self.positions = positions
        options = {} if self.is_encoder else {"use_cache": False}
        return self.model(ids, attention_mask=mask, **options).logits[:, self.label_ids].float()

    def create_closure(self, batch: tuple[Tensor, ...]) -> Callable[[], Tensor]:
        return lambda: F.cross_entropy(self(*batch[:-1]), batch[-1])

    def create_typical_closure(self, sentences: Sentences, batch_size: int) -> Callable[[], Tensor]:
        """For the batch whose padded length is nearest to the mean over all batches."""
        batches = [self.encode_batch([*part]) for part in itertools.batched(sentences, batch_size)]
        lengths = torch.tensor([float(batch[0].shape[1]) for batch in batches])
        return self.create_closure(batches[int((lengths - lengths.mean()).abs().argmin())])

    def generate_closures(
        self, sentences: Sentences, batch_size: int, seed: int
    ) -> Iterator[Callable[[], Tensor]]:
        """One closure for each batch of shuffled epochs."""
        generator = torch.Generator().manual_seed(seed)
        while True:
            for rows in torch.randperm(len(sentences), generator=generator).split(batch_size):
                yield self.create_closure(self.encode_batch([sentences[row] for row in rows]))

    @torch.no_grad()
    def compute_metrics(self, sentences: Sentences) -> dict[str, float]:
        ordered = sorted(sentences, key=lambda pair: len(pair[0]))  # for little padding
        batches = [self.encode_batch([*part]) for part in itertools.batched(ordered, 10)]
        logits = torch.cat([self(*batch[:-1]) for batch in batches])
        labels = torch.cat([batch[-1] for batch in batches])
        accuracy = (logits.argmax(1) == labels).float().mean()
        return {"loss": F.cross_entropy(logits, labels).item(), "accuracy": accuracy.item()}


class Float32Products(TorchDispatchMode):
    """Half-precision matrix products by float32 kernels, with the result rounded once.

    Hardware with half-precision instructions accumulates alike. On a CPU without them, torch's own
    kernels are 8 to 90 times slower than in float32. The temporaries are a few MiB.
    """

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_product = op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        if not is_product or kwargs or args[0].element_size() > 2:
            return op(*args, **(kwargs or {}))
        *bias, left, right = args
        result, left = left.new_empty(len(left), right.shape[1]), left.float()
        width = max(2**19 // max(left.shape), 1)
        for start in range(0, right.shape[1], width):
            columns = slice(start, start + width)
            product = left @ right[:, columns].float()
            result[:, columns] = product.add_(bias[0][..., columns]) if bias else product
        return result


def create_mezo_step(params: list[Tensor], lr: float, seed: int, epsilon: float) -> Step:
    """Algorithm 1 of Malladi et al. (2023). Its last two passes over the weights are one here."""
    seeds = itertools.count(seed * 2**24)
    generator = torch.Generator(params[0].device)

    @torch.no_grad()
    def step(closure: Callable[[], Tensor]) -> None:
        step_seed = next(seeds)

        def perturb_parameters(scale: float) -> None:
            generator.manual_seed(step_seed)
            for param in params:
                param.add_(torch.empty_like(param).normal_(generator=generator), alpha=scale)

        perturb_parameters(epsilon)
        loss_above = closure()
        perturb_parameters(-2 * epsilon)
        projected_gradient = (loss_above - closure()).item() / (2 * epsilon)
        perturb_parameters(epsilon - lr * projected_gradient)

    return step


def create_step(method: str, model: nn.Module, lr: float, seed: int, use_lora: bool) -> Step:
    """ES takes its default options, and ignores `lr`."""
    params = [param for param in model.parameters() if param.requires_grad]
    if method == "MeZO":  # with the paper's perturbation sizes
        return create_mezo_step(params, lr, seed, 1e-2 if use_lora else 1e-3)
    if method == "ES":
        return ES(params, seed=seed).step
    adam = torch.optim.Adam(params, lr)

    def step(closure: Callable[[], Tensor]) -> None:
        closure().backward()
        adam.step()
        adam.zero_grad()

    return step
