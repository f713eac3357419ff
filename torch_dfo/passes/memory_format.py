"""On a CPU, large convolutions and the pooling after them are much faster with channels last."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..tracing.graph import Graph, Node


def _convolve_channels_last(image: Tensor, kernel: Tensor, *settings: Any) -> Tensor:
    return torch.convolution(image, kernel.to(memory_format=torch.channels_last), *settings)


def convert_to_channels_last(graph: Graph, min_result_bytes: float) -> Graph:
    def replace_node(node: Node, get_new: Callable[[Any], Any]) -> Node | None:
        is_2d = node.target is torch.ops.aten.convolution.default and len(node.shape) == 4
        if is_2d and node.nbytes > min_result_bytes:
            return Node(_convolve_channels_last, *node.map_arguments(get_new), like=node)
        return None

    return graph.rewrite(replace_node)
