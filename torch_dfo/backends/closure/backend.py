"""Writes a candidate into the model and calls the closure. The reference for all other backends."""

import contextlib
import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.candidates import Candidates, Evaluation, get_candidate_vector
from ...core.isolation import ensure_cleanup
from ...core.parameters import ParameterVector, copy_to_host
from ...core.torch_compat import get_storage_id
from ...tracing.side_effects import SideEffectTracker, Snapshot, find_leaves

Closure = Callable[[], Any]


def validate_loss(returned: Any) -> Tensor | float:
    """What a closure returned, as one real number, without waiting for its device."""
    if not isinstance(returned, Tensor | np.ndarray):
        if isinstance(returned, numbers.Real):
            return float(returned)
        if returned is None:
            raise TypeError(
                "the closure returned None; it must return the loss. In Lightning, return the "
                "loss from training_step, or with manual optimization call optimizer.step(closure)"
            )
        raise TypeError(f"the closure must return one number, not a {type(returned).__name__}")
    loss = (returned if isinstance(returned, Tensor) else torch.as_tensor(returned)).detach()
    if loss.numel() != 1:
        raise ValueError(
            f"the closure must return a scalar loss, not one of shape {tuple(loss.shape)}; "
            "reduce it, for instance with .mean()"
        )
    if loss.is_complex():
        raise TypeError(f"the closure must return a real loss, not {loss.dtype}")
    # Kept between calls, small CPU tensors would stop malloc from reusing the large ones.
    return float(loss) if loss.is_cpu else loss.reshape(()).clone()


def gather_losses(losses: list[Tensor | float]) -> Evaluation:
    """Results of `validate_loss`, in one transfer to the host."""
    on_device = [loss for loss in losses if isinstance(loss, Tensor)]
    fetched = iter(copy_to_host(torch.stack(on_device)) if on_device else ())
    return Evaluation(np.array([next(fetched) if isinstance(x, Tensor) else x for x in losses]))


class ClosureCaller:
    """Calls the closure once as the user would, and lets a subclass call it again.

    Each further call starts from the first one's buffers and random state, and its changes to
    tensors, generators and gradients are undone.
    """

    path = "closure"
    grad_enabled = True

    def __init__(
        self, closure: Closure, weights: ParameterVector, tracker: SideEffectTracker, mode: Any
    ) -> None:
        self._closure, self._weights, self._tracker = closure, weights, tracker
        storages = [*map(get_storage_id, weights.leaves)]
        torch.clear_autocast_cache()  # a cached cast would hide which parameter it came from
        with torch.set_grad_enabled(self.grad_enabled), mode, tracker:
            self.returned = closure()
        self.first_loss = validate_loss(self.returned)
        self.rebinds_parameters = storages != [*map(get_storage_id, weights.leaves)]
        is_written = not tracker.written_storages.isdisjoint(storages)
        self.writes_parameters = self.rebinds_parameters or is_written
        devices = {"cpu", weights.device.type} - {"meta"}
        self._autocast_devices = [device for device in devices if torch.is_autocast_enabled(device)]
        self._state_after: Snapshot | None = None  # set while further calls need undoing
        self._gradients: list[tuple[Tensor, Tensor | None]] = []

    @functools.cached_property
    def _state_before(self) -> Snapshot:
        return self._tracker.create_snapshot()  # most steps make no further call

    def allow_further_calls(self) -> contextlib.AbstractContextManager[None]:
        """The block in which further calls may be made."""
        return ensure_cleanup(self._undo_further_calls)

    def _undo_further_calls(self) -> None:
        if self._state_after is not None:
            self._state_after.restore_values()
            for leaf, gradient in self._gradients:
                leaf.grad = gradient
            self._state_after = None

    def _rewind_state(self) -> None:
        if self._state_after is None:
            leaves = find_leaves([*self._tracker.grad_inputs.values(), *self._weights.leaves])
            self._gradients = [(leaf, leaf.grad) for leaf in leaves]
            self._state_after = self._state_before.capture_again()
            for leaf, gradient in self._gradients:
                if gradient is not None:
                    leaf.grad = gradient.clone()
        self._state_before.restore_values()

    def _call_closure(self) -> Tensor | float:
        with torch.set_grad_enabled(self.grad_enabled), contextlib.ExitStack() as stack:
            for device in self._autocast_devices:  # the caller may have disabled autocast since
                if not torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, torch.get_autocast_dtype(device)))
            return validate_loss(self._closure())


class ClosureBackend(ClosureCaller):
    """Writes each candidate into the model. `allow_further_calls` leaves `current` there."""

    def __init__(
        self, closure: Closure, weights: ParameterVector, tracker: SideEffectTracker, mode: Any
    ) -> None:
        super().__init__(closure, weights, tracker, mode)
        self._is_model_current = False
        self.current = weights.read()  # moves as a coordinate search accepts trials

    def _undo_further_calls(self) -> None:
        self._is_model_current = False
        if self._state_after is not None:
            self._weights.write(self.current)
        super()._undo_further_calls()

    def compute_loss(self, flat: Tensor) -> Tensor | float:
        self._rewind_state()
        self._is_model_current = False
        self._weights.write(flat)
        return self._call_closure()

    def evaluate_candidates(self, candidates: Candidates) -> Evaluation:
        indices = range(len(candidates))
        vectors = (get_candidate_vector(candidates, index) for index in indices)
        return gather_losses([*map(self.compute_loss, vectors)])

    def evaluate_trial(self, index: int, value: Tensor) -> float:
        """The loss at `current`, with `value` for the weight `index`."""
        self._rewind_state()
        if not self._is_model_current:
            self._weights.write(self.current)
        owner, position = self._weights.locate_weight(index)
        param = self._weights.params[owner].detach()
        self._is_model_current = False
        param[position] = value
        torch.clear_autocast_cache()
        loss = float(self._call_closure())
        if not self.writes_parameters:
            param[position] = self.current[index]
            self._is_model_current = True
        return loss

    def accept_trial(self, index: int, value: Tensor) -> None:
        self.current[index] = value
        if self._is_model_current:
            owner, position = self._weights.locate_weight(index)
            self._weights.params[owner].detach()[position] = value

    def reset_weights(self, flat: Tensor) -> None:
        self.current, self._is_model_current = flat.clone(), False
