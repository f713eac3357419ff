"""What Lightning and accelerate do to a closure before the optimizer receives it."""

import math
import sys
from typing import Any

from ..backends.closure.backend import Closure
from ..core.torch_compat import find_calling_instance


class SkippedBatch(Exception):
    """Lightning's `training_step` returned None for the model's own weights."""


def adapt_closure(closure: Closure | None, optimizer_name: str) -> Closure:
    """Returns the closure to minimize. Raises if the caller's framework cannot provide one."""
    if not callable(closure):
        raise TypeError(
            f"{optimizer_name}.step needs a closure that computes the loss, since it "
            "tries other weights:\n"
            "    optimizer.step(lambda: loss_fn(model(x), y))\n"
            "Some tools call step() without one: the transformers Trainer (use "
            "torch_dfo.integrations.transformers.ZerothOrderTrainer), skorch's AccelerateMixin "
            "(write a plain loop), and float16 gradient scaling such as Lightning's 16-mixed "
            "(use bf16-mixed or full precision)."
        )
    if accelerate := sys.modules.get("accelerate.optimizer"):
        wrapper = find_calling_instance(accelerate.AcceleratedOptimizer, "step")
        if wrapper is not None:
            _reject_accumulation("gradient_accumulation_steps", wrapper.gradient_state.num_steps)
    # Lightning's closure is a partial, with the LightningModule among its arguments.
    for module in getattr(closure, "args", ()):
        trainer = getattr(module, "_trainer", None)
        if trainer is not None and getattr(module, "automatic_optimization", False):
            _reject_accumulation("accumulate_grad_batches", trainer.accumulate_grad_batches)
            return _adapt_training_step(closure)
    return closure


def _reject_accumulation(option_name: str, batch_count: int) -> None:
    if batch_count > 1:
        raise ValueError(
            f"Invalid {option_name}: {batch_count} (expected 1). Gradient accumulation passes only "
            "the last micro-batch of each group to the optimizer, so the others would be ignored. "
            f"Set {option_name}=1, and use a batch {batch_count} times as large or sum the "
            "micro-batches' losses in one closure."
        )


def _adapt_training_step(closure: Closure) -> Closure:
    is_first_call = True

    def run_training_step() -> Any:
        nonlocal is_first_call
        try:
            loss = closure()
        except RuntimeError as error:
            if "does not require grad" not in str(error):
                raise
            raise ValueError(
                "training_step returned a loss without a gradient, and Lightning's automatic "
                "optimization calls backward() on it. Set self.automatic_optimization = False, "
                "and call self.optimizers().step(closure) in training_step."
            ) from error
        if loss is None and is_first_call:
            raise SkippedBatch
        is_first_call = False
        return math.nan if loss is None else loss  # a skipped candidate ranks last

    return run_training_step
