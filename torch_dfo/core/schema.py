"""Converts typed state to plain data, and validates plain data against the type annotations."""

import dataclasses
import functools
import math
import reprlib
import types
import typing
from typing import Annotated, Any, Literal, get_args, get_origin

import numpy as np
import torch
from torch import Tensor

from .deferred import get_value

#: Metadata for a value that may contain NaN or infinity.
NON_FINITE = object()
Loss = Annotated[float, NON_FINITE]
# A tuple is a shape. A name in it stands for one size throughout a state, and None for any size.
Vector = Annotated[Tensor, ("weights",)]
PopulationMatrix = Annotated[Tensor, ("population", "weights")]
Factor = Annotated[Tensor, ("population", None)]


def convert_to_plain_data(value: Any) -> Any:
    """A copy of `value` that `torch.load` accepts by default. Tensors are shared."""
    value = get_value(value)
    if isinstance(value, np.ndarray) and value.ndim and value.dtype == np.float64:
        return torch.from_numpy(value)  # a list of a large matrix takes seconds to save and load
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if dataclasses.is_dataclass(value):
        value = vars(value)
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: convert_to_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(convert_to_plain_data, value))
    return value


@functools.cache
def _get_fields(record_type: Any) -> dict[str, Any]:
    """The annotations of a TypedDict, NamedTuple or dataclass; empty for other types."""
    is_record = typing.is_typeddict(record_type) or dataclasses.is_dataclass(record_type)
    if is_record or hasattr(record_type, "_fields"):
        return typing.get_type_hints(record_type, include_extras=True)
    return {}


@dataclasses.dataclass
class StateParser:
    """Rebuilds one state from plain data. Raises ValueError with the path of an invalid value."""

    sizes: dict[str, int]  # by dimension name; a missing name is set by its first use
    require_finite: bool = True

    def parse_fields(self, value: Any, fields: dict[str, Any], path: str) -> dict[str, Any]:
        _check(isinstance(value, dict), path, value, "a dict")
        for name in fields.keys() - value.keys():
            raise ValueError(f"Invalid checkpoint: {path}.{name} is missing")
        return {n: self.parse_value(value[n], field, f"{path}.{n}") for n, field in fields.items()}

    def parse_value(self, value: Any, annotation: Any, path: str) -> Any:
        origin, arguments = get_origin(annotation), get_args(annotation)
        if origin is Annotated:
            return self._parse_annotated(value, arguments[0], arguments[1], path)
        if origin in (typing.Union, types.UnionType):
            if value is None and types.NoneType in arguments:
                return None
            keys = value.keys() if isinstance(value, dict) else None
            matches = (option for option in arguments if _get_fields(option).keys() == keys)
            return self.parse_value(value, next(matches, arguments[0]), path)
        if fields := _get_fields(annotation):
            return annotation(**self.parse_fields(value, fields, path))
        if origin is list:
            _check(isinstance(value, list), path, value, "a list")
            return [self.parse_value(v, arguments[0], f"{path}[{i}]") for i, v in enumerate(value)]
        if origin is dict:
            _check(isinstance(value, dict), path, value, "a dict")
            return self.parse_fields(value, dict.fromkeys(value, arguments[1]), path)
        if annotation is np.ndarray:
            return self.parse_value(value, Tensor, path).double().numpy(force=True)
        if origin is Literal:
            _check(value in arguments, path, value, f"one of {arguments}")
        elif annotation is not Any:
            self._check_leaf(value, annotation, path)
        return value

    def _parse_annotated(self, value: Any, annotation: Any, metadata: Any, path: str) -> Any:
        if metadata is NON_FINITE:
            return StateParser(self.sizes, False).parse_value(value, annotation, path)
        value = self.parse_value(value, annotation, path)
        shape = (len(value),) if isinstance(value, list) else tuple(value.shape)
        for dimension, size in zip(metadata, shape, strict=False):
            if isinstance(dimension, str) and size:
                self.sizes.setdefault(dimension, size)
        expected = tuple(self.sizes.get(dimension, dimension) for dimension in metadata)
        matches = all(size in (None, actual) for size, actual in zip(expected, shape, strict=False))
        is_unset = isinstance(value, list) and not value and isinstance(metadata[0], str)
        is_valid = is_unset or (matches and len(shape) == len(expected))
        _check(is_valid, f"the shape of {path}", shape, str(expected))
        return value

    def _check_leaf(self, value: Any, leaf_type: type, path: str) -> None:
        accepted_types = (int, float) if leaf_type is float else leaf_type
        _check(isinstance(value, accepted_types), path, value, f"type {leaf_type.__name__}")
        if isinstance(value, Tensor):
            _check(value.is_floating_point(), f"the dtype of {path}", value.dtype, "floating point")
            if self.require_finite and (invalid := value[~value.isfinite()]).numel():
                _check(False, f"an element of {path}", invalid[0].item(), "a finite number")
        elif isinstance(value, float) and self.require_finite:
            _check(math.isfinite(value), path, value, "a finite number")


def _check(condition: bool, name: str, value: object, expected: str) -> None:
    if not condition:
        raise ValueError(
            f"Invalid checkpoint: {name} is {reprlib.repr(value)} (expected {expected})"
        )
