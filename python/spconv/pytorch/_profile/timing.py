"""Timing each layer where it runs.

The layers know nothing of this, so it costs nothing until used: for the length of the block, their entry points are
replaced by timed ones. Module hooks would not do, since a convolution that has one is no longer fused with its norm.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from spconv._native import _C
from spconv.pytorch import pool
from spconv.pytorch._profile.report import Report, Row
from spconv.pytorch._replace import replaced
from spconv.pytorch._toolbox import onto
from spconv.pytorch._toolbox.unpool import _SparseAvgUnpool, _SparseMaxUnpool
from spconv.pytorch.conv import SparseConvolution
from spconv.pytorch.core import SparseConvTensor
from spconv.pytorch.modules import ToDense

_POOLS = (
    *(pool._SparseMaxPool, pool._SparseAvgPool, pool._SparseSumPool),
    *(pool.SparseGlobalMaxPool, pool.SparseGlobalAvgPool, pool.SparseGlobalSumPool),
    *(_SparseMaxUnpool, _SparseAvgUnpool),
)
_UNUSED = "(started ahead, unused)"
_in_use = threading.Lock()


class _Span:
    """A stretch of a device's current stream, or of the host's clock. It starts when made."""

    def __init__(self, row: Row, column: str, device: torch.device) -> None:
        self.row, self.column, self.device = row, column, device
        self.inner: list[_Span] = []
        self.start = self.end = self._mark()

    def close(self) -> None:
        self.end = self._mark()

    def milliseconds(self) -> float:
        if self.device.type != "cuda":
            return float(self.end - self.start) * 1e3
        self.end.synchronize()
        return float(self.start.elapsed_time(self.end))

    def _mark(self) -> Any:
        if self.device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event


class _Recorder:
    """The timed entry points. Each takes the function that it stands in for, then that function's arguments."""

    def __init__(self, model: nn.Module) -> None:
        self._names = {id(module): name or "(model)" for name, module in model.named_modules()}
        self._rows: dict[str, Row] = {}
        self._spans: list[_Span] = []
        self._layer: _Span | None = None  # of the layer that is running
        self._convolutions: list[tuple[Any, ...]] = []  # that layer's native calls
        self._started: dict[int, _Span] = {}  # by the id of a builder
        self._unused = Row(_UNUSED, "")

    def entry_points(self) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
        yield SparseConvolution, "_forward", self._run_conv
        for layer_type in (*_POOLS, onto._SparseConvOnto):
            yield layer_type, "forward", partial(self._run_layer, "conv_ms")
        yield ToDense, "forward", partial(self._run_layer, "dense_ms")
        yield SparseConvTensor, "dense", self._run_dense
        yield onto, "_table", self._build
        yield _C.Sites, "__init__", self._build
        yield _C.Rulebook, "__init__", self._build
        yield _C.RulebookBuilder, "__init__", self._start_ahead
        yield _C.RulebookBuilder, "finish", self._finish_ahead
        yield _C, "conv", self._note_convolution
        yield _C, "conv_norm", self._note_convolution

    def rows(self) -> list[Row]:
        """Waits for the spans, and adds each to its row, less the spans inside it."""
        for span in self._spans:
            own = span.milliseconds() - sum(inner.milliseconds() for inner in span.inner)
            setattr(span.row, span.column, getattr(span.row, span.column) + max(own, 0.0))
        self._unused.calls = sum(span.row is self._unused for span in self._spans)
        return [*self._rows.values(), *([self._unused] if self._unused.calls else [])]

    def _row(self, name: str, kind: str) -> Row:
        return self._rows.setdefault(name, Row(name, kind))

    def _time(self, row: Row, column: str, x: SparseConvTensor, call: Callable[[], Any]) -> Any:
        span = self._layer = _Span(row, column, x._features.device)
        try:
            out = call()
        finally:
            span.close()
            self._spans.append(span)
            self._layer = None
            convolutions, self._convolutions = self._convolutions, []
        row.calls += 1
        row.voxels_in += len(x._features)
        if isinstance(out, SparseConvTensor):
            row.voxels_out = (row.voxels_out or 0) + len(out._features)
            for features, weight, rulebook, inverse, gather, tf32 in convolutions:
                groups = features.shape[1] // weight.shape[-1]
                row.kernels |= {_C.chosen_kernel(features, weight, rulebook, inverse, gather, tf32, groups)}
        return out

    def _run_layer(self, column: str, run: Callable[..., Any], layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        x = next(chain(args, kwargs.values()), None)
        call = partial(run, layer, *args, **kwargs)
        if id(layer) not in self._names or not isinstance(x, SparseConvTensor):
            return call()
        return self._time(self._row(self._names[id(layer)], type(layer).__name__), column, x, call)

    def _run_conv(
        self,
        run: Callable[..., Any],
        layer: SparseConvolution,
        x: Any,
        add_input: Any,
        norm: Any,
        relu: bool,
        residual: Any = None,
    ) -> Any:
        if isinstance(layer, onto._SparseConvOnto):  # timed from its forward, which builds the table first
            return run(layer, x, add_input, norm, relu, residual)
        out = self._run_layer("conv_ms", run, layer, x, add_input, norm, relu, residual)
        if (row := self._rows.get(self._names.get(id(layer), ""))) is not None:
            row.kernels = row.kernels or {"torch.mm"}
            fused = ("+BN", norm is not None), ("+add", residual is not None), ("+ReLU", relu)
            row.kind = type(layer).__name__ + "".join(name for name, present in fused if present)
        return out

    def _run_dense(self, run: Callable[..., Any], x: SparseConvTensor, *args: Any, **kwargs: Any) -> Any:
        call = partial(run, x, *args, **kwargs)
        return call() if self._layer is not None else self._time(self._row("dense()", ""), "dense_ms", x, call)

    def _note_convolution(self, run: Callable[..., Any], features: Any, weight: Any, bias: Any, *args: Any) -> Any:
        if self._layer is not None:  # the kernel is asked for once the clock has stopped
            self._convolutions.append((features, weight, *args[:4]))
        return run(features, weight, bias, *args)

    @contextmanager
    def _rulebook_span(self, layer: _Span, row: Row) -> Iterator[_Span]:
        span = _Span(row, "rulebook_ms", layer.device)
        try:
            yield span
        finally:
            span.close()
            layer.inner.append(span)
            self._spans.append(span)

    def _build(self, run: Callable[..., Any], *args: Any) -> Any:
        if self._layer is None:
            return run(*args)
        with self._rulebook_span(self._layer, self._layer.row):
            return run(*args)

    def _start_ahead(self, run: Callable[..., None], builder: _C.RulebookBuilder, *args: Any) -> None:
        """The search runs during an earlier layer, but belongs to the one that will finish it, if any does."""
        self._started.pop(id(builder), None)  # that of a dead builder at the same address
        if self._layer is None:
            return run(builder, *args)
        with self._rulebook_span(self._layer, self._unused) as span:
            self._started[id(builder)] = span
            return run(builder, *args)

    def _finish_ahead(self, run: Callable[..., Any], builder: _C.RulebookBuilder) -> Any:
        span = self._started.pop(id(builder), None)
        if span is not None and self._layer is not None:
            span.row = self._layer.row
        return self._build(run, builder)


def _synchronized_clock(model: nn.Module) -> float:
    devices = {tensor.device for tensor in chain(model.parameters(), model.buffers()) if tensor.is_cuda}
    if not devices and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    for device in devices:
        torch.cuda.synchronize(device)
    return time.perf_counter()


@contextmanager
def profile(model: nn.Module) -> Iterator[Report]:
    """Times the forward calls that this thread makes to `model`'s sparse layers, and to `dense()`, inside the block.

    The report is filled when the block ends; printing it gives a table. Times come from CUDA events, or on the CPU from
    a clock. The GPU is waited for only at the block's two ends, and layers run exactly as they do outside it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"profile takes a torch.nn.Module, got {type(model).__name__}")
    if not _in_use.acquire(blocking=False):
        raise RuntimeError("another spconv.pytorch.profile block is open; only one can be at a time")
    with ExitStack() as stack:
        stack.callback(_in_use.release)
        recorder, report = _Recorder(model), Report()
        for entry_point in recorder.entry_points():
            stack.enter_context(replaced(*entry_point))
        start = _synchronized_clock(model)
        yield report
        report._fill((_synchronized_clock(model) - start) * 1e3, recorder.rows())
