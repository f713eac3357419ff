"""The trainable parameters, seen as one flat vector."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, no_grad

from .torch_compat import copy_tensors

FloatArray = NDArray[np.float64]
IndexArray = NDArray[np.int64]
Limit = float | Tensor | None
Bounds = tuple[Limit, Limit] | None

_MAX_LIST_SIZE = 1024  # a few values reach NumPy sooner through `tolist`


class ParameterVector:
    """Reads and writes parameters through a flat vector of at least single precision.

    The vector follows each parameter's logical order, whatever its memory layout. A complex
    number is two consecutive weights: its real and its imaginary part.
    """

    def __init__(self, params: Sequence[Tensor], bounds: Sequence[Bounds] = ()) -> None:
        self.leaves = list(params)  # as the model holds them
        self._has_complex = any(param.is_complex() for param in params)
        params = self.params
        self.sizes = [param.numel() for param in params]
        self.offsets: IndexArray = np.array([0, *itertools.accumulate(self.sizes)])
        self.count = sum(self.sizes)
        self.device = params[0].device
        self.dtypes = {param.dtype for param in params}
        self.dtype = torch.float64 if torch.float64 in self.dtypes else torch.float32
        self.narrow_dtypes = self.dtypes - {self.dtype}
        # Whether no part of the vector needs a conversion, which is the usual case.
        self._is_uniform = not (self.narrow_dtypes or self._has_complex) and all(
            param.device == self.device for param in params
        )
        self.limits: tuple[Tensor, Tensor] | None = None
        if any(pair is not None for pair in bounds):
            self.limits = self._join_limits(bounds, 0), self._join_limits(bounds, 1)

    @property
    def params(self) -> list[Tensor]:
        """The parameters, with real views in place of complex ones."""
        # Not cached, since a closure may assign a parameter's `data`.
        return [*map(view_as_real, self.leaves)] if self._has_complex else self.leaves

    @property
    def is_constrained(self) -> bool:
        """Whether `constrain` can change a value."""
        return self.limits is not None or bool(self.narrow_dtypes)

    def _join_limits(self, bounds: Sequence[Bounds], side: int) -> Tensor:
        """The lower (`side` 0) or upper (`side` 1) bound of every weight."""
        parts, unbounded = [], math.inf if side else -math.inf
        for leaf, param, pair in zip(self.leaves, self.params, bounds, strict=True):
            limit = unbounded if pair is None or pair[side] is None else pair[side]
            values = torch.as_tensor(limit, dtype=param.dtype)
            values = values.to(self.device, non_blocking=self.device.type == "cuda")
            parts.append((values[..., None] if leaf.is_complex() else values).expand(param.shape))
        return self.join(parts)

    def create_tensor(self, values: object) -> Tensor:
        """Host values in the vector's dtype, on its device."""
        return copy_to_device(values, self.device, self.dtype)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """One tensor per parameter, as a new flat vector."""
        reals = (view_as_real(part.detach().resolve_conj()) for part in parts)
        return torch.cat([part.reshape(-1).to(self.device, self.dtype) for part in reals])

    def split(self, flat: Tensor) -> list[Tensor]:
        """Vectors `[..., count]` as one tensor `[..., *shape]` per parameter."""
        pairs = zip(self.params, flat.split_with_sizes(self.sizes, -1), strict=True)
        batch_shape = tuple(flat.shape)[:-1]
        if self._is_uniform:
            return [
                part.view(*batch_shape, *p.shape) if p.ndim else part[..., 0] for p, part in pairs
            ]
        return [part.reshape(batch_shape + p.shape).to(p.device, p.dtype) for p, part in pairs]

    def split_like_leaves(self, flat: Tensor) -> list[Tensor]:
        """As `split`, with a complex tensor for each complex parameter."""
        pairs = zip(self.leaves, self.split(flat), strict=True)
        return [join_complex_parts(part) if leaf.is_complex() else part for leaf, part in pairs]

    def read(self) -> Tensor:
        if not self._is_uniform:
            return self.join(self.params)
        with no_grad():
            return torch.cat([param.flatten() for param in self.leaves])

    def write(self, flat: Tensor) -> None:
        params, parts = self.params, self.split(flat)
        with no_grad():
            copy_tensors(params, parts)
        # Autocast would otherwise go on using its casts of the old weights.
        torch.clear_autocast_cache()

    def find_owners(self, indices: IndexArray) -> IndexArray:
        """The index of the parameter that holds each weight."""
        return self.offsets.searchsorted(indices, side="right") - 1

    def locate_weight(self, index: int) -> tuple[int, tuple[int, ...]]:
        """The index of the parameter that holds a weight, and the weight's position in it."""
        owner = int(self.offsets.searchsorted(index, side="right")) - 1
        position = np.unravel_index(index - self.offsets[owner], self.params[owner].shape)
        return owner, tuple(map(int, position))

    def expand_per_parameter(
        self, values: Sequence[float], indices: IndexArray | None = None
    ) -> Tensor:
        """One value per parameter, as a tensor that broadcasts over (the indexed) weights."""
        if len(set(values)) == 1:
            return self.create_tensor(values[0])
        array = np.asarray(values)
        if indices is None:
            return self.create_tensor(array.repeat(self.sizes))
        return self.create_tensor(array[self.find_owners(indices)])

    def constrain(self, values: Tensor, indices: IndexArray | None = None) -> Tensor:
        """The nearest values that the model may hold: within bounds, in each parameter's dtype."""
        if self.limits is not None:
            index = slice(None) if indices is None else copy_to_device(indices, self.device)
            values = values.clamp(self.limits[0][index], self.limits[1][index])
        for dtype in self.narrow_dtypes:
            has_dtype = [param.dtype == dtype for param in self.params]
            is_narrow = self.expand_per_parameter(has_dtype, indices) > 0
            values = torch.where(is_narrow, values.to(dtype).to(self.dtype), values)
        return values


def allocate_matrix(row_count: int, vector: Tensor) -> Tensor:
    """Uninitialized rows like `vector`."""
    if not vector.is_cpu:
        return vector.new_empty(row_count, len(vector))
    # NumPy asks for huge pages, without which first touching them costs more than filling them.
    return torch.from_numpy(np.empty((row_count, len(vector)), f"float{8 * vector.itemsize}"))


def view_as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor


def join_complex_parts(pairs: Tensor) -> Tensor:
    """The inverse of `view_as_real`, for any strides."""
    return torch.complex(pairs[..., 0], pairs[..., 1])


def copy_to_device(
    values: object, device: torch.device, dtype: torch.dtype | None = None
) -> Tensor:
    """Host values, without waiting for a CUDA device. On the CPU it may share their memory."""
    return torch.as_tensor(values, dtype=dtype, device="cpu").to(
        device, non_blocking=device.type == "cuda"
    )


def copy_to_host(values: Tensor) -> FloatArray:
    """Waits for the device. `fetch_array` does not."""
    if values.numel() > _MAX_LIST_SIZE:
        return values.detach().cpu().to(torch.float64, copy=True).numpy()
    return np.array(values.tolist(), dtype=np.float64)


def are_vectors_equal(first: Tensor, second: Tensor) -> bool:
    """As `torch.equal`, except that NaN equals NaN."""
    if torch.equal(first, second):
        return True
    return first.shape == second.shape and bool(
        ((first == second) | (first.isnan() & second.isnan())).all()
    )
