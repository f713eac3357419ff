"""A dispatch mode that finds each operation that reads a parameter, through any view or cast."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ...core import torch_compat
from ...core.torch_compat import DispatchMode, FunctionMode, OpOverload, get_storage_id
from ...passes.perturb_activations import find_weight_position
from ...tracing.aliasing import Region, get_region
from ...tracing.functionalization import ignores_first_argument

aten = torch.ops.aten

_BACKWARD_FUNCTIONS = {Tensor.backward, torch.autograd.backward}
# These read a tensor's memory without the dispatcher.
_EXPORTS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}


class Alias(NamedTuple):
    """Memory that holds a parameter's values: its own, or that of a cast."""

    parameter_index: int
    region: Region
    span: range  # of bytes in the storage
    cast_reference: StorageWeakRef | None = None  # prevents reuse of a cast's storage id


def get_byte_span(tensor: Tensor) -> range:
    first, size = int(tensor.storage_offset()), tensor.element_size()
    extent = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(first * size, (first + extent + 1 if tensor.numel() else first) * size)


class ParameterInterceptor(DispatchMode):
    """A subclass implements `run_layer` and `substitute_tensor`. An instance serves one call."""

    supports_higher_order_operators = True

    def __init__(self, params: Sequence[Tensor]) -> None:
        super().__init__()
        self._aliases: dict[int | None, list[Alias]] = {}  # by storage
        for index, param in enumerate(params):
            alias = Alias(index, get_region(param), get_byte_span(param))
            self._aliases.setdefault(get_storage_id(param), []).append(alias)

    def run_layer(self, op: OpOverload, args: list[Any], index: int, is_transposed: bool) -> Tensor:
        """Runs an operation that has parameter `index` at its `find_weight_position`."""
        raise NotImplementedError

    def substitute_tensor(self, tensor: Tensor, aliases: list[Alias]) -> Tensor:
        """What any other operation reads in place of `tensor`, which overlaps `aliases`."""
        raise NotImplementedError

    @contextlib.contextmanager
    def intercept_call(self) -> Iterator[None]:
        """Also skips `backward()`, and covers the reads that bypass the dispatcher."""
        with _FunctionInterceptor(self), self:
            yield

    def find_aliases(self, tensor: Any) -> list[Alias]:
        if not isinstance(tensor, Tensor):
            return []
        if not (aliases := self._aliases.get(get_storage_id(tensor))):
            return []
        span = get_byte_span(tensor)
        return [a for a in aliases if max(a.span.start, span.start) < min(a.span.stop, span.stop)]

    def _find_whole_parameter(self, tensor: Tensor) -> tuple[int, bool] | None:
        """The index of the parameter that `tensor` is, and whether it is its transpose."""
        if len(aliases := self.find_aliases(tensor)) != 1:
            return None
        region, alias = get_region(tensor), aliases[0]
        if region == alias.region:
            return alias.parameter_index, False
        transposed = region._replace(shape=region.shape[::-1], stride=region.stride[::-1])
        is_transposed = tensor.ndim == 2 and transposed == alias.region
        return (alias.parameter_index, True) if is_transposed else None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = torch_compat.iterate_tensors((*args, *kwargs.values()) if kwargs else args)
        if not any(get_storage_id(tensor) in self._aliases for tensor in inputs):
            return op(*args, **kwargs)
        kept: list[Tensor] = []
        if isinstance(op, OpOverload):
            if all(map(torch_compat.is_plain_tensor, inputs)):
                if torch_compat.get_schema(op).is_composite:  # as under inference_mode
                    with self:
                        return torch_compat.decompose_op(op, args, kwargs)
                if (result := self._run_on_whole_parameter(op, args, kwargs)) is not None:
                    return result
            if op.is_view or torch.Tag.inplace_view in op.tags:
                return op(*args, **kwargs)
            kept = torch_compat.find_written_tensors(op, args, kwargs)
            for tensor in kept:
                self._release_cast(tensor)
            if ignores_first_argument(op):
                kept = [*kept, args[0]]
        values = self._substitute_arguments(kwargs.values(), kept)
        return op(*self._substitute_arguments(args, kept), **dict(zip(kwargs, values, strict=True)))

    def _run_on_whole_parameter(self, op: OpOverload, args: Any, kwargs: Any) -> Tensor | None:
        """None unless `op` is a layer that has a parameter as its weight, or a cast of a matrix."""
        is_cast = op is aten._to_copy.default and args[0].ndim > 1
        position = 0 if is_cast else find_weight_position(op, args, kwargs)
        if position is None or (found := self._find_whole_parameter(args[position])) is None:
            return None
        if not is_cast:
            others = self._substitute_arguments([*args[:position], *args[position + 1 :]], [])
            return self.run_layer(
                op, [*others[:position], args[position], *others[position:]], *found
            )
        if not kwargs.get("dtype", args[0].dtype).is_floating_point:
            return None
        cast = op(*args, **kwargs)  # as autocast makes; its uses count as the parameter's
        region = get_region(cast.t() if found[1] else cast)
        reference = StorageWeakRef(cast.untyped_storage())
        self._aliases[get_storage_id(cast)] = [
            Alias(found[0], region, get_byte_span(cast), reference)
        ]
        return cast

    def _release_cast(self, written: Tensor) -> None:
        """A cast that is about to be modified becomes an ordinary tensor."""
        aliases = self.find_aliases(written)
        if aliases and aliases[0].cast_reference is not None:
            cast = written.as_strided(*aliases[0].region[:3])
            cast.copy_(self.substitute_tensor(cast, aliases))
            del self._aliases[get_storage_id(written)]

    def _substitute_arguments(self, arguments: Any, kept: list[Tensor]) -> list[Any]:
        substituted = []
        for argument in arguments:
            if type(argument) in (list, tuple):
                argument = type(argument)(self._substitute_arguments(argument, kept))
            elif (aliases := self.find_aliases(argument)) and all(argument is not t for t in kept):
                argument = self.substitute_tensor(argument, aliases)
            substituted.append(argument)
        return substituted


class _FunctionInterceptor(FunctionMode):
    def __init__(self, interceptor: ParameterInterceptor) -> None:
        super().__init__()
        self._interceptor = interceptor

    def call_function(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if function in _BACKWARD_FUNCTIONS:  # gradients would take as much memory as the weights
            return None
        if function in _EXPORTS and self._interceptor.find_aliases(args[0]):
            args = (args[0].clone(), *args[1:])
        return function(*args, **kwargs)
