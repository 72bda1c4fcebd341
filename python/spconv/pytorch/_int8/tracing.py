"""A model as a graph that is not tied to its example's batch size and grid, where the model itself is not."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from spconv.pytorch._deploy import writer
from spconv.pytorch._deploy.assembly import sites_of
from spconv.pytorch._deploy.export import lowered
from spconv.pytorch._deploy.folding import fold
from spconv.pytorch._deploy.forms import frozen, inherits, set_by_model
from spconv.pytorch._deploy.graph import DenseStep
from spconv.pytorch._deploy.layers import keeps_axes
from spconv.pytorch._deploy.lowering import Lowering
from spconv.pytorch._deploy.padded import PaddedModel
from spconv.pytorch._deploy.recording import Output, Recording
from spconv.pytorch._layers.voxelize import as_clouds
from spconv.pytorch._torch_compat import pytree
from spconv.pytorch.core import SparseConvTensor

_SIZES = ("view", "axes", "shape")  # of dense steps


@dataclass
class Slot:
    """The place of an output in a model's result. Saved models name this class."""

    attributes: dict[str, Any] | None  # those that the model gave a sparse tensor; None for a plain tensor
    kind: type | None  # the class of a sparse tensor that does not descend from the input


def _slot(output: Output) -> Slot:
    if (x := output.sparse) is None:
        return Slot(None, None)
    attributes = set_by_model(x)
    for name, value in attributes.items():
        if frozen(value) is None:
            raise ValueError(f"the result's attribute {name!r}, a {type(value).__name__}, cannot be kept")
    return Slot(copy.deepcopy(attributes), None if inherits(x) else type(x))


class Run:
    """The folded `graph` of a recording, and the model's `result` with a `Slot` for each of its outputs."""

    def __init__(self, recording: Recording) -> None:
        outputs, structure = recording.outputs[:], recording.structure
        self.graph = lowered(recording)
        self.result = pytree.tree_unflatten([_slot(x) if isinstance(x, Output) else x for x in outputs], structure)
        writer.check(self.graph)
        fold(self.graph)

        network, self._tensors = writer.describe(self.graph)
        windows = [{key: value for key, value in each.items() if key != "capacity"} for each in network["rulebooks"]]
        steps = [{key: value for key, value in each.items() if key not in _SIZES} for each in network["steps"]]
        self._outline = windows, steps, network["outputs"], repr(self.result)

    def is_like(self, other: Run | None) -> bool:
        """True if the two differ at most in the sizes of dense values."""
        return (
            other is not None
            and self._outline == other._outline
            and [*map(keeps_axes, self.graph.nodes)] == [*map(keeps_axes, other.graph.nodes)]
            and all(torch.equal(tensor, other._tensors[name]) for name, tensor in self._tensors.items())
        )

    def sizes(self) -> list[list[int]]:
        """The lists that the dense steps hold, themselves."""
        nodes = (node for node in self.graph.nodes if isinstance(node.step, DenseStep) and not keeps_axes(node))
        return [vars(node.step)[key] for node in nodes for key in _SIZES if key in vars(node.step)]


def rows_of(example: Any) -> int:
    if isinstance(example, SparseConvTensor):
        return len(example.features)
    if not isinstance(example, (torch.Tensor, list, tuple)):
        raise TypeError(
            f"an example is a {type(example).__name__}, but must be a SparseConvTensor, or points for a model that "
            'begins with a Voxelize. See "A framework\'s backbone" in docs/deployment.md'
        )
    return sum(map(len, as_clouds(example)))


class Trace:
    """What a model does to inputs like the example.

    Attributes:
        shape, batch_size: the example's, or None if the graph stands for the model on any.
    """

    def __init__(self, model: nn.Module, example: Any) -> None:
        has_points = not isinstance(example, SparseConvTensor)
        rows = rows_of(example)
        self.padded = PaddedModel(model, example, rows, rows if has_points else None, None)
        self.run = Run(self.padded.checked(example, Lowering()))
        sites = sites_of(self.run.graph.nodes[0])

        takes_any_grid = not has_points and self._is_alike_on_other_grids(sites.shape, sites.batch_size)
        self.shape = None if takes_any_grid else sites.shape[:]
        self.batch_size = None if self._free_batch_axis(sites.shape, sites.batch_size) else sites.batch_size

    def _probe(self, shape: list[int], batch_size: int) -> Run | None:
        try:
            return Run(self.padded.on_other_grid(shape, batch_size, Lowering()))
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception:  # the model does not take this input, or does something else with it
            return None

    def _is_alike_on_other_grids(self, shape: list[int], batch_size: int) -> bool:
        """Models ask whether a size is odd, a multiple of their stride, or too small for another level."""

        def is_alike(run: Run | None) -> bool:
            return run is not None and self.run.is_like(run) and self.run.sizes() == run.sizes()

        larger = [2 * size + 1 for size in shape], [(size // 64 + 1) * 128 for size in shape]
        if not all(is_alike(self._probe(other, batch_size)) for other in larger):
            return False
        smaller = (self._probe([-(-size // divisor) for size in shape], batch_size) for divisor in (2, 8))
        return all(run is None or is_alike(run) for run in smaller)  # the layers themselves may need more cells

    def _free_batch_axis(self, shape: list[int], batch_size: int) -> bool:
        """Writes -1 for the sizes that follow the batch size, if the model lets it."""
        runs: dict[int, Any] = {batch_size: self.run}
        for size in sorted({1, 2, 3} - {batch_size}):
            runs[size] = self._probe(shape, size)
            if not self.run.is_like(runs[size]):
                return False
        # A permutation leaves out the axes of size 1, so for one sample only the results' shapes can be compared.
        patterns = [_pattern(lists) for lists in zip(*(run.sizes() for n, run in runs.items() if n > 1), strict=True)]
        outputs = zip(*(run.graph.outputs.values() for run in runs.values()), strict=True)
        shapes = [_pattern([node.shape for node in nodes]) for nodes in outputs if nodes[0].sites is None]
        if None in (*patterns, *shapes):
            return False
        for sizes, pattern in zip(self.run.sizes(), patterns, strict=True):
            sizes[:] = pattern or ()
        return True


def _pattern(lists: Sequence[Sequence[int]]) -> list[int] | None:
    """With -1 for the size in which they differ, or None if they differ in more. Axes differ in two or none."""
    if len({*map(len, lists)}) > 1:
        return None
    pattern = [sizes[0] if len({*sizes}) == 1 else -1 for sizes in zip(*lists, strict=True)]
    return pattern if pattern.count(-1) <= 1 else None
