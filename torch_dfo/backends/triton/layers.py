"""Source for the parts of a net. A value is a block `[rows, units]`, with zeros as padding.

The surrounding source defines `constants`, `row_count`, and the vectors `rows` and `is_row`.
"""

from dataclasses import dataclass

import torch

from ..mlp.formulas import ACTIVATIONS, ELEMENTWISE_LOSSES
from .layout import LayerLayout, NetLayout, pad_to_block
from .source import KernelSource, Variable


def format_units(count: int) -> str:
    return f"tl.arange(0, {pad_to_block(count)})"


def format_block(table: str, first_line: int, count: int) -> tuple[str, str]:
    """The addresses and the mask of `count` lines of a table."""
    units = f"{format_units(count)}[None, :]"
    addresses = f"{table} + ({first_line} + {units}) * row_count + rows[:, None]"
    return addresses, f"is_row[:, None] & ({units} < {count})"


@dataclass(frozen=True)
class LayerWriter:
    source: KernelSource
    net: NetLayout

    def load_block(self, table: str, first_line: int, count: int) -> Variable:
        addresses, mask = format_block(table, first_line, count)
        return self.source.assign(f"tl.load({addresses}, {mask}, 0.0)")

    def load_vector(self, address: str, count: int, stride: int = 1) -> Variable:
        """With shape `[1, units]`."""
        units = format_units(count)
        values = f"tl.load({address} + {units} * {stride}, {units} < {count}, 0.0)"
        return self.source.assign(f"{values}[None, :]")

    def load_matrix(self, layer: LayerLayout, weights: str, inputs: str = "") -> Variable:
        """With shape `[inputs, units]`, by default for all inputs."""
        offsets, units = layer.offsets, f"{format_units(layer.unit_count)}[None, :]"
        inputs = f"{inputs or format_units(layer.input_count)}[:, None]"
        index = f"{inputs} * {offsets.input_stride} + {units} * {offsets.unit_stride}"
        mask = f"({inputs} < {layer.input_count}) & ({units} < {layer.unit_count})"
        return self.source.assign(f"tl.load({weights} + {offsets.weight} + {index}, {mask}, 0.0)")

    def format_product(self, left: object, right: object) -> str:
        # Plain TF32 would round the perturbations away; three passes give float32's precision.
        precision = "tf32x3" if self.net.dtype is torch.float32 else "ieee"
        return f'tl.dot({left}, {right}, input_precision="{precision}")'

    def sum_units(self, values: Variable) -> Variable:
        return self.source.assign(f"tl.sum({values}, 1)[:, None]")

    def fill_padding(self, values: Variable, count: int, fill: str = "0.0") -> Variable:
        if count == pad_to_block(count):
            return values
        mask = f"{format_units(count)}[None, :] < {count}"
        return self.source.assign(f"tl.where({mask}, {values}, {fill})")

    def add_bias(self, layer: LayerLayout, weights: str, values: Variable) -> Variable:
        if layer.offsets.bias < 0:
            return values
        return values + self.load_vector(f"{weights} + {layer.offsets.bias}", layer.unit_count)

    def apply_weights(
        self, layer: LayerLayout, weights: str, x: Variable, matrix: Variable | None = None
    ) -> Variable:
        """The preactivations. `matrix` is a dense layer's, if it has been loaded."""
        if layer.is_dense:
            matrix = matrix or self.load_matrix(layer, weights)
            x = self.source.assign(self.format_product(x, matrix))
        elif layer.offsets.weight >= 0:
            x = x * self.load_vector(f"{weights} + {layer.offsets.weight}", layer.unit_count)
        return self.add_bias(layer, weights, x)

    def apply_activation(self, layer: LayerLayout, z: Variable) -> Variable:
        name, *settings = layer.activation
        return self.source.apply_formula(ACTIVATIONS[name], z, *settings)

    def compute_outputs(self, layer: LayerLayout, z: Variable) -> Variable:
        outputs = self.apply_activation(layer, z)
        if layer.mask >= 0:
            outputs = outputs * self.load_block("constants", layer.mask, layer.unit_count)
        return self.fill_padding(outputs, layer.unit_count)

    def normalize_inputs(self, layer: LayerLayout, x: Variable) -> Variable:
        count = layer.input_count
        if layer.eps is not None:
            x = self.fill_padding(x - self.sum_units(x) / count, count)
            x = x / self.source.assign(f"tl.sqrt({self.sum_units(x * x) / count + layer.eps})")
        if layer.normalization >= 0:
            x = x * self.load_block("constants", layer.normalization, count)
            x = x + self.load_block("constants", layer.normalization + count, count)
        return x

    def load_loss_tables(self) -> tuple[Variable, Variable]:
        """The targets and the loss weights, which are 0 in all padding."""
        count = self.net.layers[-1].unit_count
        return self.load_block("constants", 0, count), self.load_block("constants", count, count)

    def compute_row_losses(self, z: Variable, targets: Variable, weights: Variable) -> Variable:
        """A float64 vector, from the last layer's preactivations."""
        source, net, last = self.source, self.net, self.net.layers[-1]
        outputs = self.apply_activation(last, z)
        if net.loss_name == "cross_entropy":
            padded = self.fill_padding(outputs, last.unit_count, 'float("-inf")')
            shifted = padded - source.assign(f"tl.max({padded}, 1)[:, None]")
            total = self.sum_units(source.assign(f"tl.exp({shifted})"))
            losses = source.assign(f"tl.log({total})") - shifted
            weights = weights * targets
        else:
            formula = ELEMENTWISE_LOSSES[net.loss_name]
            losses = source.apply_formula(formula, outputs, targets, net.loss_setting)
        weighted = f"tl.where({weights} == 0.0, 0.0, {losses} * {weights})"
        return source.assign(f"tl.sum({weighted}, 1).to(tl.float64)")
