"""The pass that folds biases, norms, additions and ReLUs into the steps before them."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from spconv.pytorch._deploy.graph import Convolution, Epilogue, Graph, Node
from spconv.pytorch._layers.folding import may_follow


def fold(graph: Graph) -> dict[Node, Node]:
    """Lets each epilogue take over the step before it, where nothing else reads that step's result.

    Returns:
        For each node that has done so, the node that first had the step.
    """
    origins: dict[Node, Node] = {}
    graph.drop_unused()
    uses = Counter([*graph.outputs.values(), *(read for node in graph.nodes for read in node.reads())])
    for node in graph.nodes:
        if not isinstance(later := node.step, Epilogue):
            continue
        terms = node.reads()  # two only for a plain sum, of which either may be the residual
        for source, *residual in terms, terms[::-1]:
            earlier = source.epilogue
            if earlier is not None and uses[source] == 1 and may_follow(earlier.parts(), later.parts()):
                added = {name: value for name, value in vars(later).items() if value is not None and value is not False}
                joined = replace(earlier, residual=residual[0]) if residual else replace(earlier, **added)
                node.step = replace(source.step, epilogue=joined) if isinstance(source.step, Convolution) else joined
                node.inputs, node.place = source.inputs, source.place
                origins[node] = origins.get(source, source)
                break
    graph.drop_unused()
    return origins
