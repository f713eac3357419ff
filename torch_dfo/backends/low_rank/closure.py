"""Calls the closure with each read of a parameter perturbed, so that no weight is written."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.allocator import release_freed_memory
from ...core.candidates import Evaluation
from ...core.low_rank import LowRankCandidates, Offset
from ...core.parameters import ParameterVector
from ...core.torch_compat import OpOverload
from ...passes.perturb_activations import build_perturbed_weight, run_with_offset
from ...tracing.aliasing import get_region, view_whole_storage
from ...tracing.side_effects import SideEffectTracker
from ..closure.backend import Closure, ClosureCaller, gather_losses
from .interception import Alias, ParameterInterceptor, get_byte_span


class PerturbationMode(ParameterInterceptor):
    """Operations give what they would give with `offsets` added to `params`."""

    def __init__(self, params: Sequence[Tensor], offsets: Sequence[Offset]) -> None:
        super().__init__(params)
        self._offsets = offsets

    def run_layer(self, op: OpOverload, args: list[Any], index: int, is_transposed: bool) -> Tensor:
        offset = self._offsets[index]
        return run_with_offset(op, args, *(offset.transpose() if is_transposed else offset))

    def substitute_tensor(self, tensor: Tensor, aliases: list[Alias]) -> Tensor:
        if any(alias.region.dtype != tensor.dtype for alias in aliases):
            raise ValueError(
                f"the closure reads a parameter's memory as {tensor.dtype}, which fine-tuning "
                "cannot perturb. Pass fine_tune=False"
            )
        if len(aliases) == 1 and aliases[0].region == get_region(tensor) and tensor.is_contiguous():
            return build_perturbed_weight(tensor, *self._offsets[aliases[0].parameter_index])
        # The copy has the same layout, which a view that follows this operation may rely on.
        spans, size = [get_byte_span(tensor), *(a.span for a in aliases)], tensor.element_size()
        start, stop = min(s.start for s in spans) // size, max(s.stop for s in spans) // size
        memory = view_whole_storage(tensor)[start:stop].clone()
        for alias in aliases:
            weight = alias.region._replace(offset=alias.region.offset - start).create_view(memory)
            weight.copy_(self._offsets[alias.parameter_index].add_to(weight))
        return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() - start)


class PerturbedClosureBackend(ClosureCaller):
    """The reference for `LowRankBackend`, and the path of a closure that cannot be traced."""

    grad_enabled = False

    def __init__(
        self, closure: Closure, weights: ParameterVector, tracker: SideEffectTracker, mode: Any
    ) -> None:
        super().__init__(closure, weights, tracker, mode)
        if self.rebinds_parameters:
            raise ValueError(
                "the closure assigns to a parameter's `data`, so fine-tuning cannot tell which "
                "operations read the parameter. Modify it in place, or pass fine_tune=False"
            )

    def compute_loss(self, candidate: LowRankCandidates) -> Tensor | float:
        self._rewind_state()
        release_freed_memory(self._weights.device)
        torch.clear_autocast_cache()  # the mode must see each cast being made
        with PerturbationMode(self._weights.leaves, candidate.get_offsets()).intercept_call():
            return self._call_closure()

    def evaluate_candidates(self, candidates: LowRankCandidates) -> Evaluation:
        indices = range(len(candidates))
        return gather_losses([self.compute_loss(candidates[i : i + 1]) for i in indices])
