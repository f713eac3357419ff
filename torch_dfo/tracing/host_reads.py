"""The ways from a tensor to Python that bypass torch's dispatcher."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.torch_compat import FunctionMode, iterate_tensors
from .tracer import Tracer

_SCALAR_READS = {Tensor.item, Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__bool__}
_EXPORTS = {
    getattr(Tensor, name): name
    for name in (
        *("tolist", "numpy", "__array__", "__dlpack__", "__complex__", "__repr__", "__format__"),
        *("data_ptr", "storage", "__reduce_ex__", "__deepcopy__", "apply_", "map_"),
    )
}
# Given a list of tensors, they copy the numbers out one by one.
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
_HOST_READS = {*_SCALAR_READS, *_EXPORTS, *_CONSTRUCTORS}


class HostReadDetector(FunctionMode):
    """Reports the host reads of traced values to a `Tracer`."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def call_function(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if function in _HOST_READS:
            self._report_read(function, args, kwargs, result)
        return result

    def _report_read(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        tracer = self._tracer
        if function in _CONSTRUCTORS:
            lists = [value for value in (*args, *kwargs.values()) if not isinstance(value, Tensor)]
            if any(map(tracer.is_traced, iterate_tensors(lists))):
                tracer.record_escape("builds a tensor from a list of tensors (torch.stack is fast)")
        elif not any(map(tracer.is_traced, iterate_tensors(args))):
            return
        elif function in _EXPORTS:
            description = f"calls {_EXPORTS[function]}() on a value that depends on the weights"
            tracer.record_escape(description, args[0])
        else:
            tracer.record_scalar_read(args[0], result)
