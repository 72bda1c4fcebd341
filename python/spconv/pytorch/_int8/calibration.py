"""Choosing the scale of each int8 value, from a histogram of what the examples give there."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from spconv.pytorch._deploy import graph
from spconv.pytorch._deploy.fields import to_fp32
from spconv.pytorch._deploy.graph import Graph, Node
from spconv.pytorch._deploy.layered import Layered
from spconv.pytorch._ops.int8 import LARGEST, LEAST_SCALE

# A magnitude's bin is its bits as bf16, so the bins are the same for any range, and one pass over the examples will do.
_BINS, _FIRST_INFINITE = 2**15, 0x7F80
_OUTLIERS = 1e-4  # the share of the largest values that is left out: their squares could outweigh all the rest


def histogram(features: Tensor) -> Tensor:
    bins = features.bfloat16().view(torch.int16) & (_BINS - 1)
    return torch.bincount(bins.flatten(), minlength=_BINS).cpu()


def best_scale(counts: Tensor) -> float:
    """The one with the least squared error: a smaller scale rounds more finely, and clamps more values."""
    bins = counts[1:].nonzero().flatten() + 1  # zero is exact
    values, counts = bins.to(torch.int16).view(torch.bfloat16).double(), counts[bins].double()
    is_usual = counts.flip(0).cumsum(0).flip(0) > _OUTLIERS * counts.sum()
    values, counts = values[is_usual], counts[is_usual]
    scales = values[-1024:, None] / LARGEST  # each of the largest values may be the limit
    rounding = torch.minimum(values**2, scales**2 / 12)  # one far below the scale is off by only itself
    errors = (rounding + (values - LARGEST * scales).clamp(min=0) ** 2) @ counts
    return max(to_fp32(float(scales[errors.argmin()])), LEAST_SCALE)


def _groups(values: Collection[Node], held: Collection[Node]) -> list[list[Node]]:
    """An int8 concatenation and its parts have one scale."""
    group_of = {value: [value] for value in values}
    for node in held:
        if isinstance(node.step, graph.Concatenate):
            joined = list(dict.fromkeys(value for each in (node, *node.inputs) for value in group_of[each]))
            group_of.update(dict.fromkeys(joined, joined))
    return list({id(group): group for group in group_of.values()}.values())


def calibrate(
    network: Graph, model: Layered, examples: Iterable[Any], convolutions: Collection[Node], held: Collection[Node]
) -> dict[Node, float]:
    """The scales of the values in `held`, and of those that they and the convolutions read. `model` runs the graph."""
    values = {*held, *(x for node in (*convolutions, *held) for x in node.inputs)}
    counts = {node: torch.zeros(_BINS, dtype=torch.int64, device="cpu") for node in network.nodes if node in values}

    def watch(position: int, x: Any) -> None:
        if (node := network.nodes[position]) in counts:
            counts[node] += histogram(x.features)
            if counts[node][_FIRST_INFINITE:].any():
                raise ValueError(f"{node.place}an example gives features that are not finite")

    with torch.no_grad():
        for example in examples:
            model._walk(model._checked(example), watch)

    scales: dict[Node, float] = {}
    for group in _groups(counts, held):
        # A concatenation would count its parts again.
        total = torch.stack([counts[x] for x in group if x not in held or x in convolutions]).sum(0)
        if not total[1:].any():
            raise ValueError(
                f"{group[0].place}no example gives any feature but zero, so int8 has no scale there. Calibrate on real "
                "inputs, or name the layers that read these features in `keep`"
            )
        scales |= dict.fromkeys(group, best_scale(total))
    return scales
