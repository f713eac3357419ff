"""Which operations a change of one parameter reaches."""

from ..tracing.graph import Graph, Node, Value


def find_dependent_nodes(graph: Graph, source: Node) -> list[Node]:
    """The nodes that depend on `source`, in the graph's order."""
    reached = {source: None}
    for node in graph.nodes:
        if not reached.keys().isdisjoint(node.inputs):
            reached[node] = None
    return [*reached][1:]


def find_external_values(nodes: list[Node]) -> list[Value]:
    """The nodes and placeholders that `nodes` read but do not compute."""
    operands: dict[Value, None] = {}
    for node in nodes:
        node.map_arguments(operands.setdefault)
    computed = set(nodes)
    return [value for value in operands if value not in computed]
