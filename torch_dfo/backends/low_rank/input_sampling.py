"""Observes which parameters one closure call reads, and the inputs that reach each matrix."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.low_rank import LayerInputs, ParameterUse
from ...core.torch_compat import OpOverload
from ...passes.perturb_activations import LOOKUPS, PRODUCTS, get_row_indices
from .interception import Alias, ParameterInterceptor

_MAX_ROW_COUNT = 1024  # of one input; a larger one is subsampled, to bound the temporaries


@dataclasses.dataclass
class _InputSums:
    dimension: int
    table: Tensor  # the sum of the rows, then random combinations of the centered rows
    row_count: int = 0


class InputSampler(ParameterInterceptor):
    """Changes no result, and keeps `sample_count + 1` vectors for each matrix."""

    def __init__(self, params: Sequence[Tensor], sample_count: int, seed: int) -> None:
        super().__init__(params)
        self._params, self._sample_count, self._seed = params, sample_count, seed
        self._generators: dict[torch.device, torch.Generator] = {}
        self._sums: dict[int, _InputSums] = {}
        self._row_masks: dict[int, Tensor] = {}
        self._wholly_read: set[int] = set()
        self._read_order: dict[int, None] = {}

    def substitute_tensor(self, tensor: Tensor, aliases: list[Alias]) -> Tensor:
        self._wholly_read.update(alias.parameter_index for alias in aliases)
        self._read_order.update((alias.parameter_index, None) for alias in aliases)
        return tensor

    def run_layer(self, op: OpOverload, args: list[Any], index: int, is_transposed: bool) -> Tensor:
        result, self._read_order[index] = op(*args), None
        if op in LOOKUPS and not is_transposed:
            if index not in self._row_masks:
                self._row_masks[index] = args[0].new_zeros(len(args[0]), dtype=torch.bool)
            mask = self._row_masks[index]
            rows = get_row_indices(op, args).reshape(-1).to(mask.device, torch.int64)
            self._row_masks[index] = mask.index_fill(0, rows, True)
            return result
        self._wholly_read.add(index)
        inputs = args[PRODUCTS[op] - 1] if op in PRODUCTS else None
        if inputs is not None and inputs.numel() and inputs.layout is torch.strided:
            self._record_inputs(index, int(is_transposed), inputs)
        return result

    def _record_inputs(self, index: int, dimension: int, inputs: Tensor) -> None:
        device = self._params[index].device
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        generator = self._generators[device]
        if len(inputs) > _MAX_ROW_COUNT:
            chosen = torch.randint(
                len(inputs), [_MAX_ROW_COUNT], generator=generator, device=device
            )
            inputs = inputs[chosen.to(inputs.device)]
        rows = inputs.to(device, torch.float32)
        mixing = rows.new_empty(1 + self._sample_count, len(rows)).normal_(generator=generator)
        if len(rows) > 1:
            mixing -= mixing.mean(1, keepdim=True)
        mixing[0].fill_(1)
        table = mixing @ rows
        if (sums := self._sums.get(index)) is None:
            self._sums[index] = _InputSums(dimension, table, len(rows))
        elif sums.dimension == dimension:
            sums.table, sums.row_count = sums.table + table, sums.row_count + len(rows)

    def collect_uses(self) -> list[ParameterUse | None]:
        """None for a parameter that no operation has read."""
        uses: list[ParameterUse | None] = [None] * len(self._params)
        for position, index in enumerate(self._read_order):
            inputs = None
            if (sums := self._sums.pop(index, None)) is not None:
                mean, deviations = sums.table[0], sums.table[1:] / sums.row_count**0.5
                inputs = LayerInputs(
                    sums.dimension, mean / sums.row_count, deviations, sums.row_count
                )
            row_mask = None if index in self._wholly_read else self._row_masks[index]
            uses[index] = ParameterUse(position / len(self._read_order), inputs, row_mask)
        return uses
