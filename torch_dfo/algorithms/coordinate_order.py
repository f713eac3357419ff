"""The order in which a walk visits weights."""

import functools

import numpy as np

from ..core.candidates import get_matrix_shape
from ..core.parameters import IndexArray
from .base import StepContext

_RNG_STREAM = 1


@functools.lru_cache(maxsize=2)
def _draw_sweep(seed: int, index: int, shapes: tuple[tuple[int, int], ...]) -> IndexArray:
    """Every weight once: the columns of all parameters shuffled, and each column shuffled.

    A column of a layer holds the weights of one input, and visiting them together lets a backend
    select that input's non-zero rows once.
    """
    rng = np.random.default_rng([seed, _RNG_STREAM, index])
    columns: list[IndexArray] = []
    offset = 0
    for rows, width in shapes:
        columns.extend(rng.permuted(offset + np.arange(rows * width).reshape(rows, -1).T, axis=1))
        offset += rows * width
    return np.concatenate([columns[index] for index in rng.permutation(len(columns))])


def get_next_visits(context: StepContext, visit_count: int, size: int) -> tuple[IndexArray, int]:
    """The next `size` different weights after `visit_count` visits, and the new count."""
    count = context.weights.count
    shapes = tuple(get_matrix_shape(param) for param in context.weights.params)
    index, position = divmod(visit_count, count)
    visits = _draw_sweep(context.seed, index, shapes)[position : position + size]
    missing_count = min(size, count) - len(visits)
    if not missing_count:
        return visits, visit_count + len(visits)
    # A weight that ends one sweep and starts the next is visited once, for both.
    following = _draw_sweep(context.seed, index + 1, shapes)[:size]
    unvisited = np.flatnonzero(~np.isin(following, visits))[:missing_count]
    return np.concatenate([visits, following[unvisited]]), (index + 1) * count + int(
        unvisited[-1]
    ) + 1
