"""A whole network as one CUDA graph."""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from spconv._native import _C
from spconv.pytorch._deploy.run import INPUT, Output, Run
from spconv.pytorch._deploy.trace import Trace
from spconv.pytorch.core import SparseConvTensor

_recording_lock = threading.Lock()


@contextmanager
def _recording_alone() -> Iterator[None]:
    """PyTorch records one graph at a time, and the collector could free an old one, which CUDA forbids meanwhile."""
    with _recording_lock:
        collects = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collects:
                gc.enable()


class _Result(NamedTuple):
    """An output without its sites, which only a run needs."""

    output: Output
    counter: str | None


class Captured:
    """What `capture` returns: call it as the model. Calls from several threads take turns.

    Attributes:
        capacities: the rows that there is room for, at the input and after each layer that creates sites.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._device = trace.inputs.device
        self._lock = threading.Lock()
        trace.checked_run().release()
        self.capacities = {INPUT: trace.max_voxels, **trace.capacities}
        self._graph: torch.cuda.CUDAGraph | None = None
        if self._device.type == "cuda":
            # The graph reads this memory even if the model moves on to other.
            self._weights = [tensor.detach() for tensor in chain(trace.model.parameters(), trace.model.buffers())]
            self._stream = torch.cuda.current_stream(self._device)
            # Under inference mode PyTorch's first graph would leave it state that later ones cannot update.
            with _recording_alone(), torch.inference_mode(False):
                self._graph = self._record()

    def __call__(self, x: Any) -> Any:
        with self._lock, torch.no_grad():
            if self._graph is None:
                self._trace.inputs.load(x)
                self._keep(self._trace.run())
            else:
                self._replay(self._graph, x)
            # Whole tensors are copied while the host would otherwise wait.
            leaves = [
                leaf.output.values.clone() if isinstance(leaf, _Result) and leaf.counter is None else leaf
                for leaf in self._leaves
            ]
            self._trace.status.check(self._device)
            leaves = [self._trimmed(leaf) if isinstance(leaf, _Result) else leaf for leaf in leaves]
            return pytree.tree_unflatten(leaves, self._structure)

    def __reduce__(self) -> Any:
        raise TypeError("a captured model cannot be copied or pickled; save the model, and capture it again")

    def _record(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        stream, sites_stream = torch.cuda.Stream(self._device), torch.cuda.Stream(self._device)
        with torch.cuda.device(self._device), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            # Rulebooks need no features, so they are built beside the convolutions.
            sites_stream.wait_stream(stream)
            _C.set_sites_stream(sites_stream.cuda_stream)
            try:
                run = self._trace.run()
            finally:
                _C.set_sites_stream(0)
                stream.wait_stream(sites_stream)
        self._keep(run)
        return graph

    def _replay(self, graph: torch.cuda.CUDAGraph, x: Any) -> None:
        stream = torch.cuda.current_stream(self._device)
        if stream != self._stream:  # the last call's results may still be being copied
            stream.wait_stream(self._stream)
            self._stream = stream
        self._trace.inputs.load(x)
        graph.replay()

    def _keep(self, run: Run) -> None:
        self._structure = run.structure
        self._leaves = [
            _Result(leaf._replace(sites=None), leaf.sites.counter if leaf.sites else None)
            if isinstance(leaf, Output)
            else leaf
            for leaf in run.outputs
        ]
        run.release()

    def _trimmed(self, result: _Result) -> Tensor | SparseConvTensor:
        output, counter = result
        assert counter is not None
        rows = self._trace.status.rows(counter)
        values = output.values[:rows].clone()
        if output.indices is None or output.shape is None:
            return values
        return SparseConvTensor(values, output.indices[:rows].clone(), output.shape, output.batch_size)


def capture(
    model: nn.Module,
    example: Any,
    max_voxels: int,
    *,
    max_points: int | None = None,
    capacities: Mapping[str, int] | None = None,
) -> Captured:
    """Records a model for inference, rulebooks included, as one CUDA graph.

    Results are trimmed to their true rows and are the caller's to keep. An input or a layer with more rows than its
    capacity raises `CapacityError`, which names it and the rows needed. On the CPU there is no graph, and each
    call runs the model on padded arrays.

    Args:
        model: in `eval()`, and best made by `fuse`. It takes one argument, and returns tensors and sparse tensors,
            alone or in lists, tuples and dicts. An operation that could mix padding rows into real ones is refused.
        example: a typical `SparseConvTensor`; or a cloud or a list of clouds, if the model begins with a `Voxelize`.
        max_voxels: the most voxels of an input, over all its samples.
        max_points: the most points of an input, over all its clouds.
        capacities: rows by the name of a layer that creates sites. Other layers get the example's rows, scaled as
            `max_voxels` is to its voxels, and a quarter more. "input" and "input.points", if given, must equal
            `max_voxels` and `max_points`.
    """
    return Captured(Trace(model, example, max_voxels, max_points, capacities))
