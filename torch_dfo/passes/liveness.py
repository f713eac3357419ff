"""When a replay can free each value, and how much memory it needs."""

from collections.abc import Collection, Sequence

from ..tracing.graph import Graph, Node


def find_last_uses(nodes: Sequence[Node], outputs: Collection[Node]) -> list[list[Node]]:
    """For each operation, the values that nothing after it needs."""
    last_users = {parent: index for index, node in enumerate(nodes) for parent in node.inputs}
    last_uses: list[list[Node]] = [[] for _ in nodes]
    for node, index in last_users.items():
        if node not in outputs:
            last_uses[index].append(node)
    return last_uses


def estimate_peak_bytes(graph: Graph) -> int:
    """An upper estimate of the memory that one replay holds at a time."""
    live_bytes = peak_bytes = sum(node.nbytes for node in graph.parameters)
    last_uses = find_last_uses(graph.nodes, {graph.loss, *graph.guards})
    for node, freed_nodes in zip(graph.nodes, last_uses, strict=True):
        live_bytes += node.nbytes
        peak_bytes = max(peak_bytes, live_bytes)
        live_bytes -= sum(freed.nbytes for freed in freed_nodes)
    return max(peak_bytes, 1)
