"""Puts a graph together from what a file says, and refuses whatever would not run. Both readers stand on this."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from spconv.pytorch._deploy import graph
from spconv.pytorch._deploy.fields import quoted
from spconv.pytorch._deploy.format import check_limits, require
from spconv.pytorch._deploy.graph import Node
from spconv.pytorch._ops.int8 import why_not_int8
from spconv.pytorch._sparse.checks import MAX_ROWS
from spconv.pytorch._sparse.sites import Route, SiteSet
from spconv.pytorch._sparse.window import Window, one_tap
from spconv.pytorch._toolbox.levels import joined_shape


@contextmanager
def at(place: object) -> Iterator[None]:
    """Adds the place to errors."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


class StoredSites(SiteSet):
    """Sites as a file describes them: a grid, and a capacity with a name. They have no coordinates."""

    is_padded = True

    def __init__(self, name: str, rows: int, shape: list[int], batch_size: int) -> None:
        require(f"the capacity of {quoted(name)}", rows, 1, MAX_ROWS)
        one_tap(len(shape)).native.output_shape(shape)  # which checks the axes
        if batch_size * math.prod(shape) >= 2**63:
            raise ValueError("the grid is too large: batch_size times the spatial shape must be below 2^63")
        self.name, self.rows, self.shape, self.batch_size = name, rows, shape, batch_size


def stored_route(sites: SiteSet, window: Window, name: str = "", rows: int = 0) -> Route:
    """The name and the rows are those of the sites that it creates, if it does."""
    shape = window.native.output_shape(sites.shape)
    output = sites if window.is_submanifold else StoredSites(name, rows, shape, sites.batch_size)
    return Route(window, sites, output, None)  # type: ignore[arg-type]


def stored_join(levels: list[SiteSet], scales: list[int], name: str, rows: int) -> graph.Join:
    shape = joined_shape([sites.shape for sites in levels], scales)
    require("the number of rows that are joined", sum(sites.rows for sites in levels), 1, MAX_ROWS)
    return graph.Join(levels, scales, StoredSites(name, rows, shape, levels[0].batch_size))


def sites_of(x: Node) -> SiteSet:
    if x.sites is None:
        raise ValueError("an input is dense, but must be sparse")
    return x.sites


def _require_on(sites: Any, x: Node) -> None:
    own: Any = sites_of(x)
    if own is not sites:
        raise ValueError(f"an input must lie on the sites of {quoted(sites.name)}, not those of {quoted(own.name)}")


def _require_like(sites: SiteSet | None, channels: int, x: Node) -> None:
    _require_on(sites, x)
    if x.shape[1] != channels:
        raise ValueError(f"an input must have {channels} channels, not {x.shape[1]}")


def _reached(route: Route, inverse: bool, x: Node) -> SiteSet:
    if inverse and route.window.is_submanifold:
        raise ValueError("it is the inverse of a submanifold layer")
    _require_on(route.output if inverse else route.input, x)
    return route.input if inverse else route.output


def _holding(shape: Sequence[int], elements: int) -> tuple[int, ...]:
    if min(shape, default=1) < 1 or math.prod(shape) != elements:
        raise ValueError(f"the shape {quoted(list(shape))} does not hold the input's {elements:,} elements")
    return tuple(shape)


class Assembly:
    def __init__(self, step: graph.Input, sites: SiteSet, channels: int, dtype: torch.dtype) -> None:
        self.nodes = [Node(step, [], sites, dtype, (sites.rows, channels))]
        self.dtype = dtype
        check_limits(self.nodes[0])

    def add(self, step: graph.Step, inputs: list[Node]) -> Node:
        if len(inputs) != _count_inputs(step, len(inputs)):
            raise ValueError(f"there are {len(inputs)} inputs")
        _check_scales(step, inputs)
        sites, shape = _result_of(step, inputs)
        node = Node(step, inputs, sites, self.dtype, shape if sites is None else (sites.rows, *shape))
        check_limits(node)
        if (epilogue := node.epilogue) is not None:
            _check_vectors(epilogue, shape[0])
            if epilogue.residual is not None and epilogue.residual.scale is not None:
                raise ValueError("the residual is int8, which this step does not take")
        if node.residual is not None:
            _require_like(sites, shape[0], node.residual)
        self.nodes.append(node)
        return node


def _count_inputs(step: graph.Step, given: int) -> int:
    match step:
        case graph.Concatenate():
            return max(given, 1)
        case graph.JoinLevels():
            return len(step.rulebook.levels)
        case graph.Unpool(op="max_unpool"):
            return 2
    return 1


def _check_scales(step: graph.Step, inputs: list[Node]) -> None:
    scales = {x.scale for x in inputs}
    if isinstance(step, graph.Concatenate):
        if len(scales) > 1:
            raise ValueError("the inputs must all be int8 with one scale, or none may be int8")
    elif isinstance(step, (graph.Int8Convolution, graph.Dequantize)):
        if None in scales:
            raise ValueError("the input must be int8")
    elif scales != {None}:
        raise ValueError("an input is int8, which this step does not take")


def _result_of(step: graph.Step, inputs: list[Node]) -> tuple[SiteSet | None, tuple[int, ...]]:
    """Its sites and its channels; or if it is dense, its shape."""
    x = inputs[0]
    if isinstance(step, graph.Permute):
        if x.sites is not None:
            raise ValueError("the input is sparse, but must be dense")
        if sorted(step.axes) != list(range(len(step.view))):
            raise ValueError(f"{quoted(step.axes)} must name each of {len(step.view)} axes once")
        return None, _holding(step.shape, math.prod(_holding(step.view, math.prod(x.shape))))
    sites, channels = sites_of(x), x.shape[1]
    match step:
        case graph.Convolution():
            if channels % step.groups or step.channels % step.groups:
                raise ValueError(f"{step.groups} groups do not divide {channels} and {step.channels} channels")
            _check_weight(step, channels // step.groups)
            return _reached(step.rulebook, step.inverse, x), (step.channels,)
        case graph.Int8Convolution():
            _check_weight(step, channels)
            _check_vectors(step, step.channels)
            if reason := why_not_int8(step.weight.shape):
                raise ValueError(f"it cannot be int8: {reason}")
            return _reached(step.rulebook, step.inverse, x), (step.channels,)
        case graph.Pool():
            return _reached(step.rulebook, False, x), (channels,)
        case graph.Concatenate():
            for part in inputs:
                _require_on(sites, part)
            return sites, (sum(part.shape[1] for part in inputs),)
        case graph.Dense():
            return None, _holding(step.shape, sites.batch_size * math.prod(sites.shape) * channels)
        case graph.GlobalPool():
            return None, _holding(step.shape, sites.batch_size * channels)
        case graph.Unpool():
            for pooled in inputs[1:]:
                _require_like(step.rulebook.input, channels, pooled)
            return _reached(step.rulebook, True, x), (channels,)
        case graph.JoinLevels():
            for level, part in zip(step.rulebook.levels, inputs, strict=True):
                _require_like(level, channels, part)
            return step.rulebook.output, (channels,)
        case graph.SumChannels():
            if channels % step.channels:
                raise ValueError(f"{channels} channels cannot be summed to {step.channels}")
            return sites, (step.channels,)
        case graph.LayerNorm():
            _check_vectors(step, channels)
    return sites, (channels,)


def _check_weight(step: graph.Convolution | graph.Int8Convolution, in_channels: int) -> None:
    shape = step.channels, math.prod(step.rulebook.window.kernel), in_channels
    if step.weight.shape != shape:
        raise ValueError(f"the weight must have the shape {list(shape)}, not {quoted(list(step.weight.shape))}")


def _check_vectors(step: Any, channels: int) -> None:
    for name, vector in vars(step).items():
        if name != "weight" and isinstance(vector, torch.Tensor) and vector.shape != (channels,):
            raise ValueError(f"the {name} must have the shape [{channels}], not {quoted(list(vector.shape))}")
