"""The pass that turns convolutions of a folded graph to int8. Calibration or an ONNX file gives the scales."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from spconv.pytorch._deploy import graph
from spconv.pytorch._deploy.graph import Graph, Node
from spconv.pytorch._ops.int8 import rounded_weight


class Scales(NamedTuple):
    """Of a convolution. Without those for its weight, each channel's largest becomes 127."""

    input: float
    weight: Tensor | None = None


def folded_weights(node: Node) -> tuple[Tensor, Tensor]:
    """A convolution's weight and bias with the norm in them, in fp64 on the CPU."""
    step = node.step
    assert isinstance(step, graph.Convolution)
    factor, bias = step.epilogue.affine(step.channels)
    return step.weight.cpu().double() * factor[:, None, None], bias


def may_stay_int8(network: Graph, convolutions: Collection[Node]) -> list[Node]:
    """If these are int8: the values that can be made as int8 and that nothing needs otherwise, the last one first."""
    readers, outputs = network.readers(), set(network.outputs.values())
    found: dict[Node, None] = {}
    for node in reversed(network.nodes):
        can_write = node in convolutions or isinstance(node.step, graph.Concatenate)
        if can_write and node not in outputs and all(each in convolutions or each in found for each in readers[node]):
            found[node] = None
    return list(found)


def quantize(network: Graph, convolutions: Mapping[Node, Scales], held: Mapping[Node, float]) -> dict[Node, Node]:
    """Replaces the graph's nodes.

    Args:
        held: the values that exist as int8 alone, from `may_stay_int8`. Each has the scale that all its readers expect.
            Any other is quantized for those that need it, and serves as a residual as it is.

    Returns:
        The new node for each old one.
    """
    nodes: list[Node] = []
    new: dict[Node, Node] = {}
    copies: dict[tuple[Node, float], Node] = {}

    def as_int8(value: Node, scale: float) -> Node:
        if value in held:
            assert held[value] == scale
            return new[value]
        if (value, scale) not in copies:
            nodes.append(replace(value, step=graph.Quantize(scale), inputs=[new[value]]))
            copies[value, scale] = nodes[-1]
        return copies[value, scale]

    for node in network.nodes:
        step: Any = node.step
        residual = node.residual and new[node.residual]
        if node in convolutions:
            inputs = [as_int8(node.inputs[0], convolutions[node].input)]
            step = _int8_step(node, convolutions[node].weight, residual, held.get(node))
        else:
            inputs = [as_int8(x, held[node]) if node in held else new[x] for x in node.inputs]
            if node.epilogue is not None:
                epilogue = replace(node.epilogue, residual=residual)
                step = replace(step, epilogue=epilogue) if isinstance(step, graph.Convolution) else epilogue
        new[node] = replace(node, step=step, inputs=inputs)
        nodes.append(new[node])
    network.nodes, network.outputs = nodes, {name: new[node] for name, node in network.outputs.items()}
    return new


def _int8_step(
    node: Node, weight_scale: Tensor | None, residual: Node | None, output_scale: float | None
) -> graph.Int8Convolution:
    step = node.step
    assert isinstance(step, graph.Convolution)
    weight, bias = (tensor.float() for tensor in folded_weights(node))
    if not (weight.isfinite().all() and bias.isfinite().all()):
        raise ValueError(f"{node.place}a weight or a bias, with its norm folded in, is not finite")
    weight, weight_scale = rounded_weight(weight, weight_scale)
    epilogue = bias, residual, step.epilogue.relu, output_scale
    return graph.Int8Convolution(step.rulebook, step.channels, weight, weight_scale, step.inverse, *epilogue)
