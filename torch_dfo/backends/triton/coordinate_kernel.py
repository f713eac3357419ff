"""The kernel of MRW's exact sweep.

Each program owns a range of rows. For a visit, it evaluates all trials on its rows and stores their
partial sums. The end of the launch is the barrier: in the next launch, every program adds the same
partial sums in the same order, so all accept the same trial and update their rows' tables.
"""

import functools
import itertools
from typing import Any, NamedTuple

from ..mlp.stages import OUTER_FUNCTIONS, RANGE_RATIOS
from .layers import LayerWriter, format_block, format_units
from .layout import MIN_BLOCK_SIZE, NetLayout, pad_to_block
from .source import KernelSource, Variable, create_kernel

MAX_PROGRAM_COUNT = 256
_BLOCK_ELEMENT_COUNT = 8192  # of the widest block, `[slots * rows, units]`

#: The columns of `visits`, and the lines of `trials[visit]`, which end with each stage's penalty.
LAYER, UNIT, INPUT_LINE, WEIGHT_INDEX, VISIT_FIELD_COUNT = range(5)
VALUE, WEIGHT_CHANGE, COST, FIRST_PENALTY = range(4)
#: The columns of `results[visit + 1]`, after which each stage has its value.
CHOICE, HAS_VARIED, FIRST_STAGE = range(3)
#: The lines of `tables` that hold the input of an unused parameter, and of a bias.
ZEROS_LINE, ONES_LINE = range(2)

_PARAMETERS = """weights, tables, constants, visits, trials, settings, results, partial_sums,
    visit_offset, first_visit, end_visit, visit_count, row_count, rows_per_program"""


class TableLayout(NamedTuple):
    """For each layer, the first line of its inputs and of its preactivations in `tables`."""

    inputs: list[int]
    preactivations: list[int]
    line_count: int


class CoordinateKernel(NamedTuple):
    function: Any
    tile_row_count: int
    options: dict[str, Any]  # of a launch


def compute_table_layout(net: NetLayout) -> TableLayout:
    counts = (count for layer in net.layers for count in (layer.input_count, layer.unit_count))
    *lines, line_count = itertools.accumulate(counts, initial=ONES_LINE + 1)
    return TableLayout(lines[::2], lines[1::2], line_count)


def _feeds_dense_layer(net: NetLayout, index: int) -> bool:
    return index + 1 < len(net.layers) and net.layers[index + 1].is_dense


def get_block_layers(net: NetLayout) -> list[int]:
    """The layers whose preactivations a program holds whole. It needs one unit of the others."""
    return [*range(_feeds_dense_layer(net, 0), len(net.layers))]


class _SweepWriter:
    """Writes the effect of adding `weight_change` to the visited weight, on `size` `rows`."""

    def __init__(self, writer: LayerWriter, size: int, should_store: bool) -> None:
        self._writer, self._source, self._net = writer, writer.source, writer.net
        self._size, self._should_store = size, should_store
        self._lines = compute_table_layout(writer.net)

    def _store_values(self, addresses: str, mask: str, values: Variable) -> None:
        if self._should_store:  # after a barrier, since several threads may load one element
            self._source.write("tl.debug_barrier()", f"tl.store({addresses}, {values}, {mask})")

    def _store_block(self, first_line: int, count: int, values: Variable) -> None:
        self._store_values(*format_block("tables", first_line, count), values)

    def _load_preactivations(self, index: int) -> Variable:
        count = self._net.layers[index].unit_count
        return self._writer.load_block("tables", self._lines.preactivations[index], count)

    def _change_next_layer(self, index: int, shift: Variable) -> Variable:
        """The next layer's preactivations, when `shift` is added to one unit of layer `index`."""
        source, writer, lines = self._source, self._writer, self._lines
        layer, following = self._net.layers[index : index + 2]

        def format_line(table: str, first_line: int) -> str:
            return f"{table} + ({first_line} + unit) * row_count + rows"

        old = source.assign(
            f"tl.load({format_line('tables', lines.preactivations[index])}, is_row, 0.0)"
        )
        new = old + shift
        outputs = [writer.apply_activation(layer, z) for z in (old, new)]
        if layer.mask >= 0:
            mask = source.assign(f"tl.load({format_line('constants', layer.mask)}, is_row, 0.0)")
            outputs = [output * mask for output in outputs]
        offsets = following.offsets
        address = f"weights + {offsets.weight} + unit * {offsets.input_stride}"
        outgoing = writer.load_vector(address, following.unit_count, offsets.unit_stride)
        change = source.assign(f"{outputs[1] - outputs[0]}[:, None]")
        z = self._load_preactivations(index + 1) + change * outgoing
        self._store_values(format_line("tables", lines.preactivations[index]), "is_row", new)
        self._store_values(format_line("tables", lines.inputs[index + 1]), "is_row", outputs[1])
        return z

    def write_changes(self) -> Variable:
        """Returns the last layer's preactivations."""
        source, writer, net, lines = self._source, self._writer, self._net, self._lines
        inputs = source.assign("tl.load(tables + input_line * row_count + rows, is_row, 0.0)")
        shift = source.assign(f"weight_change * {inputs}")
        blocks: dict[int, Variable] = {}
        for index in get_block_layers(net):
            layer, units = net.layers[index], format_units(net.layers[index].unit_count)
            shape = f"({self._size}, {pad_to_block(layer.unit_count)})"
            z = blocks[index] = source.assign(f"tl.zeros({shape}, {source.dtype})")
            # The first layer whose whole block changes, and the last visited layer that changes it.
            last_source = index - _feeds_dense_layer(net, index)
            if index - 1 in blocks:
                with source.open_block(f"if layer < {index - layer.is_dense}"):
                    x = writer.compute_outputs(net.layers[index - 1], blocks[index - 1])
                    x = writer.normalize_inputs(layer, x)
                    source.write(f"{z} = {writer.apply_weights(layer, 'weights', x)}")
                    self._store_block(lines.inputs[index], layer.input_count, x)
            if index and layer.is_dense:
                with source.open_block(f"if layer == {index - 1}"):
                    source.write(f"{z} = {self._change_next_layer(index - 1, shift)}")
            if last_source == index:
                with source.open_block(f"if layer == {index}"):
                    change = f"tl.where({units}[None, :] == unit, {shift}[:, None], 0.0)"
                    source.write(f"{z} = {self._load_preactivations(index)} + {change}")
            if self._should_store:
                with source.open_block(f"if layer <= {last_source}"):
                    self._store_block(lines.preactivations[index], layer.unit_count, z)
        return z


def _write_visit_fields(source: KernelSource, visit: str) -> None:
    fields = {"layer": LAYER, "unit": UNIT, "input_line": INPUT_LINE}
    source.write(f"fields = visits + ({visit}) * {VISIT_FIELD_COUNT}")
    source.write(*(f"{name} = tl.load(fields + {column})" for name, column in fields.items()))


def _write_choice(writer: LayerWriter, slot_count: int) -> None:
    """Defines `choice` for the previous visit, and stores its `results`."""
    source, functions = writer.source, writer.net.outer_functions
    result_size = FIRST_STAGE + len(functions)

    def load_trials(line: int) -> Variable:
        return source.assign(f"tl.load(previous_trials + {line * slot_count} + slots)")

    index = f"((visit - 1) % 2 * {MAX_PROGRAM_COUNT} + programs) * {slot_count} + slots[None, :]"
    source.write(
        f"previous_trials = trials + (visit - 1) * {(FIRST_PENALTY + len(functions)) * slot_count}",
        f"programs = tl.arange(0, {MAX_PROGRAM_COUNT})[:, None]",
        f"parts = tl.load(partial_sums + {index}, programs < tl.num_programs(0), 0.0)",
        f"result = results + visit * {result_size}",
    )
    change, values, changes = source.assign("tl.sum(parts, 0).to(tl.float64)"), [], []
    for stage, (name, *settings) in enumerate(functions):
        values.append(source.assign(f"tl.load(result - {result_size} + {FIRST_STAGE + stage})"))
        if stage:
            before = values[-2] + source.assign(f"tl.zeros(({slot_count},), tl.float64)")
            old, new = (
                source.apply_formula(OUTER_FUNCTIONS[name], x, *settings)
                for x in (before, before + change)
            )
            is_finite = abs(new) * RANGE_RATIOS[writer.net.dtype] < float("inf")
            change = source.assign(f'tl.where({is_finite}, {new - old}, float("nan"))')
            change = change * source.assign(f"tl.load(settings + {stage})")
        changes.append(change := change + load_trials(FIRST_PENALTY + stage))
    cost = load_trials(COST)
    is_finite = " & ".join(f'(tl.abs({value}) < float("inf"))' for value in changes)
    source.write(
        f"is_lower = (tl.load(settings) * {change} + {cost} < 0.0) & {is_finite}",
        f"choice = tl.min(tl.where(is_lower, slots, {slot_count - 1}))",
    )
    with source.open_block("if program == 0"):
        has_varied = f'(slots <= choice) & ({cost} < float("inf")) & ~({change} == 0.0)'
        source.write(
            f"tl.store(result + {CHOICE}, choice.to(tl.float64))",
            f"tl.store(result + {HAS_VARIED}, tl.max(({has_varied}).to(tl.float64)))",
        )
        for stage, (value, stage_change) in enumerate(zip(values, changes, strict=True)):
            accepted = f"tl.sum(tl.where(is_lower & (slots == choice), {stage_change}, 0.0))"
            source.write(f"tl.store(result + {FIRST_STAGE + stage}, {value} + {accepted})")


def _write_acceptance(writer: LayerWriter, slot_count: int, size: int) -> None:
    source = writer.source
    _write_visit_fields(source, "visit - 1")
    value, change = (
        f"tl.load(previous_trials + {line * slot_count} + choice).to({source.dtype})"
        for line in (VALUE, WEIGHT_CHANGE)
    )
    # Every program stores the same value, so that none depends on another one's progress.
    source.write(
        f"weight_change = {change}",
        f"tl.store(weights + tl.load(fields + {WEIGHT_INDEX}), {value})",
    )
    with source.open_block(f"for start in tl.range(first_row, end_row, {size}, num_stages=1)"):
        source.write(f"rows = start + tl.arange(0, {size})", "is_row = rows < end_row")
        _SweepWriter(writer, size, should_store=True).write_changes()


def _write_evaluation(writer: LayerWriter, slot_count: int, tile_row_count: int) -> None:
    """The last slot changes nothing, so a weight without effect gives a change of exactly 0."""
    source, size = writer.source, slot_count * tile_row_count
    trial_size = (FIRST_PENALTY + len(writer.net.outer_functions)) * slot_count
    _write_visit_fields(source, "visit")
    index = f"{WEIGHT_CHANGE * slot_count} + tl.arange(0, {size}) // {tile_row_count}"
    source.write(
        f"weight_change = tl.load(trials + visit * {trial_size} + {index}).to({source.dtype})",
        f"losses = tl.zeros(({size},), tl.float64)",
    )
    tiles = f"tl.range(first_row, end_row, {tile_row_count}, num_stages=1)"
    with source.open_block(f"for start in {tiles}"):
        source.write(f"rows = start + tl.arange(0, {size}) % {tile_row_count}")
        source.write("is_row = rows < end_row")
        tables = writer.load_loss_tables()
        z = _SweepWriter(writer, size, should_store=False).write_changes()
        source.write(f"losses += {writer.compute_row_losses(z, *tables)}")
    index = f"(visit % 2 * {MAX_PROGRAM_COUNT} + program) * {slot_count} + slots"
    source.write(
        f"sums = tl.sum(tl.reshape(losses, ({slot_count}, {tile_row_count})), 1)",
        f"sums -= tl.sum(tl.where(slots == {slot_count - 1}, sums, 0.0))",
        f"tl.store(partial_sums + {index}, sums.to({source.dtype}))",
    )


@functools.cache
def generate_coordinate_kernel(net: NetLayout, slot_count: int) -> CoordinateKernel:
    """`slot_count` is a power of two that exceeds the number of trials per visit.

    Several visits per launch are valid only with one program.
    """
    source = KernelSource("search_coordinates", _PARAMETERS, net.dtype)
    writer = LayerWriter(source, net)
    width = max(pad_to_block(net.layers[index].unit_count) for index in get_block_layers(net))
    tile_row_count = max(_BLOCK_ELEMENT_COUNT // (width * slot_count), 1)
    source.write(
        "program = tl.program_id(0)",
        f"slots = tl.arange(0, {slot_count})",
        "first_row = program * rows_per_program",
        "end_row = tl.minimum(first_row + rows_per_program, row_count)",
        "offset = tl.load(visit_offset)",
        "end = tl.minimum(offset + end_visit, visit_count + 1)",
    )
    with source.open_block("for visit in tl.range(offset + first_visit, end, num_stages=1)"):
        with source.open_block("if visit > 0"):
            _write_choice(writer, slot_count)
            with source.open_block(f"if choice < {slot_count - 1}"):
                _write_acceptance(writer, slot_count, max(tile_row_count, MIN_BLOCK_SIZE))
        source.write("tl.debug_barrier()")
        with source.open_block("if visit < visit_count"):
            _write_evaluation(writer, slot_count, tile_row_count)
        source.write("tl.debug_barrier()")
    # With 128 registers per thread, two programs fit one multiprocessor.
    options = {"num_warps": 8, "maxnreg": 128 if len(get_block_layers(net)) == 1 else None}
    return CoordinateKernel(create_kernel(str(source)), tile_row_count, options)
