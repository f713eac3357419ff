"""A kernel for each activation's formula."""

from typing import Any

from ..mlp.formulas import ACTIVATIONS, Formula
from .compilation import add_name_suffix, create_dispatcher, kernel
from .simd import get_lane_count, load, store
from .vector_math import compile_formula

IDENTITY = 0  # an activation's id is its position in `ACTIVATIONS`


def _create_kernel(formula: Formula) -> Any:
    compiled = compile_formula(formula)

    def apply(a: Any, b: Any, source: Any, stride: int, destination: Any, count: int) -> None:
        for unit in range(count):
            value = compiled(load(source + unit * stride), a, b)
            store(destination + unit * get_lane_count(destination), value)

    return kernel(add_name_suffix(apply, formula.__name__))


#: `(id, first_setting, second_setting, source, stride, destination, count)`, for `count` vectors.
apply_activation = create_dispatcher(
    "apply_activation", [*map(_create_kernel, ACTIVATIONS.values())]
)
