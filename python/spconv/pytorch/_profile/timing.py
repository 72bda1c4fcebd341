"""The timing back end. Module hooks would not do, since a convolution that has one is no longer fused with its norm."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from spconv._native import _C
from spconv.pytorch._ops.backend import EAGER, Backend, thread
from spconv.pytorch._ops.int8 import Int8Convolve
from spconv.pytorch._ops.operations import Convolve, Densify, Operation
from spconv.pytorch._profile.report import Report, Row
from spconv.pytorch._sparse.sites import SiteSet
from spconv.pytorch.conv import SparseConvolution
from spconv.pytorch.core import SparseConvTensor

_Result = TypeVar("_Result")
_MOST_UNCOUNTED = 64  # rulebooks that are kept alive for their pairs to be counted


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


class Timing(Backend):
    def __init__(self, model: nn.Module) -> None:
        self._names = {id(module): name or "(model)" for name, module in model.named_modules()}
        self._rows: dict[str, Row] = {}
        self._spans: list[_Span] = []
        self._layer: _Span | None = None  # of the layer that is running
        self._convolutions: list[Convolve] = []  # that layer's
        self._uncounted: dict[_C.Rulebook, list[tuple[Row, int]]] = {}  # with the operations for each pair
        self._unused = Row("(started ahead, unused)", "")

    def layer(self, layer: nn.Module | None, body: Callable[..., _Result], *args: Any) -> _Result:
        out = self._time(layer, args[0], partial(body, self, *args))
        if isinstance(layer, SparseConvolution) and (row := self._rows.get(self._names.get(id(layer), ""))):
            _, _, norm, relu, residual = args
            parts = ("+BN", norm is not None), ("+add", residual is not None), ("+ReLU", relu)
            row.kind = type(layer).__name__ + "".join(name for name, is_present in parts if is_present)
            if not row.kernels or row.kernels == {"torch.mm"}:
                row.kernels = {"torch.mm"}
                row.flops += 2 * len(args[0]._features) * layer.in_channels * layer.out_channels
        return out

    def undeclared(self, function: Callable[..., _Result], *args: Any, **kwargs: Any) -> _Result:
        call = partial(function, *args, **kwargs)
        owner, x, *_ = *args, *kwargs.values(), None, None
        return self._time(owner, x, call) if isinstance(owner, nn.Module) else call()

    def run(self, operation: Operation) -> Tensor:
        if self._layer is not None:
            if isinstance(operation, Convolve):  # its kernel is asked for once the clock has stopped
                self._convolutions.append(operation)
            elif isinstance(operation, Int8Convolve):
                self._layer.row.kernels |= {"int8"}
                operations = 2 * len(operation.weight_scale) * operation.features.shape[1]
                self._uncounted.setdefault(operation.route.rulebook, []).append((self._layer.row, operations))
            elif isinstance(operation, Densify):
                self._layer.column = "dense_ms"
        return operation.eager()

    def build_sites(self, indices: Tensor, shape: list[int], batch_size: int) -> SiteSet:
        return self.building(EAGER.build_sites, indices, shape, batch_size)

    def start_rulebook(self, sites: SiteSet, geometry: _C.Geometry) -> Callable[[], _C.Rulebook]:
        """The search runs during an earlier layer, but belongs to the one that will finish it, if any does."""
        if self._layer is None:
            return EAGER.start_rulebook(sites, geometry)
        with self._rulebook_span(self._layer, self._unused) as span:
            finish = EAGER.start_rulebook(sites, geometry)

        def finish_and_charge() -> _C.Rulebook:
            if self._layer is not None:
                span.row = self._layer.row
            return self.building(finish)

        return finish_and_charge

    def building(self, build: Callable[..., _Result], *args: Any) -> _Result:
        if self._layer is None:
            return build(*args)
        with self._rulebook_span(self._layer, self._layer.row):
            return build(*args)

    def rows(self) -> list[Row]:
        """Waits for the spans, and adds each to its row, less the spans inside it."""
        for span in self._spans:
            own = span.milliseconds() - sum(inner.milliseconds() for inner in span.inner)
            setattr(span.row, span.column, getattr(span.row, span.column) + max(own, 0.0))
        self._count_pairs()
        self._unused.calls = sum(span.row is self._unused for span in self._spans)
        return [*self._rows.values(), *([self._unused] if self._unused.calls else [])]

    def _time(self, layer: nn.Module | None, x: Any, call: Callable[[], _Result]) -> _Result:
        name, kind = ("dense()", "") if layer is None else (self._names.get(id(layer)), type(layer).__name__)
        if self._layer is not None or name is None or not isinstance(x, SparseConvTensor):
            return call()
        row = self._rows.setdefault(name, Row(name, kind))
        span = _Span(row, "conv_ms", x._features.device)
        try:
            self._layer = span
            out = call()
        finally:
            self._layer = None
            convolutions, self._convolutions = self._convolutions, []
            span.close()
            self._spans.append(span)
        row.calls += 1
        row.voxels_in += len(x._features)
        if isinstance(out, SparseConvTensor):
            row.voxels_out = (row.voxels_out or 0) + len(out._features)
        row.kernels |= {convolution.kernel() for convolution in convolutions}
        for each in convolutions:
            operations = 2 * each.weight.shape[0] * each.weight.shape[-1]
            self._uncounted.setdefault(each.route.rulebook, []).append((row, operations))
        if len(self._uncounted) > _MOST_UNCOUNTED:
            self._count_pairs()
        return out

    def _count_pairs(self) -> None:
        """Waits for the device, so it is put off."""
        for rulebook, uses in self._uncounted.items():
            pairs = _C.count_pairs(rulebook)
            for row, operations in uses:
                row.flops += pairs * operations
        self._uncounted.clear()

    @contextmanager
    def _rulebook_span(self, layer: _Span, row: Row) -> Iterator[_Span]:
        span = _Span(row, "rulebook_ms", layer.device)
        try:
            yield span
        finally:
            span.close()
            layer.inner.append(span)
            self._spans.append(span)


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
    a clock. The GPU is waited for only at the block's two ends and, to count their pairs, after every 64 rulebooks.
    Layers run exactly as they do outside it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"profile takes a torch.nn.Module, got {type(model).__name__}")
    if thread.backend is not EAGER:
        raise RuntimeError("this thread is in a profile block or a capture already; only one can be open at a time")
    timing, report = Timing(model), Report()
    start = _synchronized_clock(model)
    try:
        thread.backend = timing
        yield report
    finally:
        thread.backend = EAGER
    report._fill((_synchronized_clock(model) - start) * 1e3, timing.rows())
