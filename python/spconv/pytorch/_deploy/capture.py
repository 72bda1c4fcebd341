"""A whole network as one CUDA graph."""

from __future__ import annotations

import copy
import gc
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from spconv._native import _C
from spconv.pytorch._deploy.forms import added_to, frozen, inherits, set_by_model
from spconv.pytorch._deploy.padded import PaddedModel
from spconv.pytorch._deploy.padding import INPUT
from spconv.pytorch._deploy.recording import Output, Recording
from spconv.pytorch._torch_compat import pytree
from spconv.pytorch.core import SparseConvTensor

_recording_lock = threading.Lock()


@contextmanager
def _recording_alone() -> Iterator[None]:
    """PyTorch records one graph at a time, and the collector could free an old one, which CUDA forbids meanwhile."""
    with _recording_lock:
        collects = gc.isenabled()
        try:
            gc.disable()
            yield
        finally:
            if collects:
                gc.enable()


class _Result:
    """Where an output lies after each call. It does not hold the output's sites, which only a recording needs."""

    def __init__(self, output: Output) -> None:
        self.values, self._indices = output.values, output.indices
        self.counter = output.sites.counter if output.sites else None
        if (x := output.sparse) is not None:
            self._kind, self._grid = type(x), (x._shape[:], x.batch_size)
            self._inherits, self._attributes = inherits(x), set_by_model(x)
            for name, value in self._attributes.items():
                if frozen(value) is None:
                    raise ValueError(
                        f"the result's attribute {name!r}, a {type(value).__name__}, cannot be captured. Return it "
                        "beside the sparse tensor"
                    )

    def trimmed(self, rows: int, x: Any) -> Tensor | SparseConvTensor:
        """A copy, for the input `x`."""
        values = self.values[:rows].clone()
        if self._indices is None:
            return values
        out: SparseConvTensor = object.__new__(self._kind)
        SparseConvTensor.__init__(out, values, self._indices[:rows].clone(), *self._grid)
        if self._inherits:
            vars(out).update(added_to(x))
        if self._attributes:
            vars(out).update(copy.deepcopy(self._attributes))
        return out


class Captured:
    """What `capture` returns: call it as the model. Calls from several threads take turns.

    Attributes:
        capacities: the rows that there is room for, at the input and after each layer that creates sites.
    """

    def __init__(self, padded: PaddedModel, example: Any) -> None:
        self._padded = padded
        self._device = padded.inputs.device
        self._lock = threading.Lock()
        _results_of(padded.checked(example))
        self.capacities = {INPUT: padded.max_voxels, **padded.capacities}
        self._graph: torch.cuda.CUDAGraph | None = None
        if self._device.type == "cuda":
            self._stream = torch.cuda.current_stream(self._device)
            # Under inference mode PyTorch's first graph would leave it state that later ones cannot update.
            with _recording_alone(), torch.inference_mode(False):
                self._graph = self._record()

    def __call__(self, x: Any) -> Any:
        with self._lock, torch.no_grad():
            if self._graph is None:
                self._load(x)
                self._keep(self._padded.record())
            else:
                self._replay(self._graph, x)
            # Whole tensors are copied while the host would otherwise wait.
            leaves = [
                leaf.values.clone() if isinstance(leaf, _Result) and leaf.counter is None else leaf
                for leaf in self._leaves
            ]
            self._padded.status.check(self._device)
            leaves = [
                leaf.trimmed(self._padded.status.rows(leaf.counter), x)
                if isinstance(leaf, _Result) and leaf.counter
                else leaf
                for leaf in leaves
            ]
            return pytree.tree_unflatten(leaves, self._structure)

    def __reduce__(self) -> Any:
        raise TypeError("a captured model cannot be copied or pickled; save the model, and capture it again")

    def _record(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        stream, sites_stream = torch.cuda.Stream(self._device), torch.cuda.Stream(self._device)
        with torch.cuda.device(self._device), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            # Rulebooks need no features, so they are built beside the convolutions.
            sites_stream.wait_stream(stream)
            try:
                _C.set_sites_stream(sites_stream.cuda_stream)
                self._keep(self._padded.record())
            finally:
                sites_stream.wait_stream(stream)  # ending frees the rulebooks, on their own stream
                _C.set_sites_stream(0)
                stream.wait_stream(sites_stream)
        if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
            # There a graph's memory exists only once it has run, and to free it before that aborts the process.
            graph.replay()
            self._padded.status.check(self._device)
        return graph

    def _replay(self, graph: torch.cuda.CUDAGraph, x: Any) -> None:
        stream = torch.cuda.current_stream(self._device)
        if stream != self._stream:  # the last call's results may still be being copied
            stream.wait_stream(self._stream)
            self._stream = stream
        self._load(x)
        graph.replay()

    def _load(self, x: Any) -> None:
        self._padded.inputs.load(x)
        self._padded.admit(x)

    def _keep(self, recording: Recording) -> None:
        self._structure = recording.structure
        self._leaves = _results_of(recording)
        self._weights = recording.fingerprint.kept  # the graph reads this memory even if the model moves on to other


def _results_of(recording: Recording) -> list[Any]:
    try:
        return [_Result(leaf) if isinstance(leaf, Output) else leaf for leaf in recording.outputs]
    finally:
        recording.release()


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
    return Captured(PaddedModel(model, example, max_voxels, max_points, capacities), example)
