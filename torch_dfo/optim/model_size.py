"""Decides whether ES faces a large model, from its parameters or from what a closure reads."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..backends.closure.backend import Closure
from ..core.torch_compat import FunctionMode, iterate_tensors

#: From here on, the dozen float32 copies of the weights that ES keeps otherwise exceed 200 MB.
LARGE_WEIGHT_COUNT = 2**22
# Adapters are spread over layers. One or two tensors before a frozen net are its input.
_MIN_ADAPTER_TENSOR_COUNT = 4


class LargeModelDetected(BaseException):
    """Ends a closure call early. Not an `Exception`, which the closure might catch."""


class _FrozenWeightCounter(FunctionMode):
    """Counts the frozen weights that a call reads after the first operation on a trained one."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        super().__init__()
        self._trained_ids = {*map(id, params)}
        self._counted_ids: set[int] = set()
        self._weight_count = sum(param.numel() for param in params)
        self._has_read_trained = False

    def call_function(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if not isinstance(result, Tensor):  # such as a parameter's dtype
            return result
        for tensor in iterate_tensors((*args, *kwargs.values())):
            is_weight = isinstance(tensor, nn.Parameter) and not is_lazy(tensor)
            if id(tensor) in self._trained_ids:
                self._has_read_trained = True
            elif self._has_read_trained and is_weight and id(tensor) not in self._counted_ids:
                self._counted_ids.add(id(tensor))
                self._weight_count += tensor.numel()
        if self._weight_count >= LARGE_WEIGHT_COUNT:
            raise LargeModelDetected
        return result


def add_adapter_detection(closure: Closure, params: Sequence[Tensor]) -> Closure:
    """A closure whose first call raises `LargeModelDetected` if `params` adapt a large model.

    It raises early, so that autograd has not yet saved the activations of the whole model.
    """
    if len(params) < _MIN_ADAPTER_TENSOR_COUNT:
        return closure
    counters = [_FrozenWeightCounter(params)]

    def call_closure() -> Any:
        if not counters:
            return closure()
        with counters.pop():
            return closure()

    return call_closure
