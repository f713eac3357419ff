"""A closure's loss and gradient, whether or not it calls ``backward()``."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.distributed import Communicator
from ...core.parameters import ParameterVector
from ...tracing.side_effects import SideEffectTracker
from .backend import Closure, ClosureBackend


class NoGradientError(ValueError):
    """Autograd finds no way from the parameters to the closure's loss."""


class GradientEvaluator:
    """Calls the closure once as the user would, then again, without side effects, at other weights.

    Losses and gradients are the means over the ranks that share the data.
    """

    def __init__(self, closure: Closure, weights: ParameterVector, process_group: Any) -> None:
        self._closure, self._weights = closure, weights
        self.call_count = 0
        tracker = SideEffectTracker()
        self.backend = ClosureBackend(
            self._call_closure, weights, tracker, contextlib.nullcontext()
        )
        group = tracker.process_group if process_group is None else process_group
        self.communicator = Communicator(group, weights.device)
        self.first_loss = self.communicator.reduce_mean(float(self.backend.first_loss))

    def _call_closure(self) -> Any:
        params = self._weights.leaves
        saved_gradients = [param.grad for param in params]
        for param in params:  # whatever is there afterwards is this call's alone
            param.grad = None
        try:
            self.call_count += 1
            self._returned = self._closure()
            return self._returned
        finally:
            self._gradients = [param.grad for param in params]
            if _are_all_none(self._gradients):
                for param, gradient in zip(params, saved_gradients, strict=True):
                    param.grad = gradient

    @property
    def loss_eps(self) -> float:
        returned = self.backend.returned
        is_float = isinstance(returned, Tensor) and returned.is_floating_point()
        return torch.finfo(returned.dtype).eps if is_float else 0.0

    def compute_loss(self, flat: Tensor) -> tuple[Tensor, float]:
        """The weights as the closure left them, and their loss."""
        loss = self.communicator.reduce_mean(float(self.backend.compute_loss(flat)))
        return self._weights.read() if self.backend.writes_parameters else flat, loss

    def compute_gradient(self) -> Tensor:
        """Of the latest call's loss. Ask at most once a call, and only if it is needed."""
        parts = self._differentiate_loss() if _are_all_none(self._gradients) else self._gradients
        if not self.communicator.reduce_any(not _are_all_none(parts)):
            raise NoGradientError(
                "the closure's loss has no gradient. Compute it inside the closure, without "
                "no_grad, and return it as a tensor, or call backward() and keep the gradients"
            )
        dense = [
            torch.zeros_like(param) if part is None else part.to_dense()
            for param, part in zip(self._weights.leaves, parts, strict=True)
        ]
        # DistributedDataParallel has averaged them only if the closure called backward().
        return self.communicator.average_tensor(self._weights.join(dense))

    def _differentiate_loss(self) -> Sequence[Tensor | None]:
        if isinstance(self._returned, Tensor) and self._returned.requires_grad:
            try:
                return torch.autograd.grad(self._returned, self._weights.leaves, allow_unused=True)
            except RuntimeError as error:
                if "fabric.backward" in str(error):
                    raise ValueError(
                        "with this precision or strategy, Fabric allows only its own backward "
                        "pass. Call fabric.backward(loss) in the closure, before returning the loss"
                    ) from error
                if "a second time" not in str(error):  # torch's words for a graph that is spent
                    raise
        return self._gradients


def _are_all_none(gradients: Sequence[Tensor | None]) -> bool:
    return all(gradient is None for gradient in gradients)
