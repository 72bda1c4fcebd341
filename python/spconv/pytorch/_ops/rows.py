"""The few kernels that the toolbox is made of, with derivatives of any order and the same bits on every run.

Row numbers and ids are int32, and -1 stands for none. Values are [rows, channels]. Sums, weights and statistics are
`widened`. A call that needs no derivative goes straight to the native module, and others to a registered operator.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spconv._native import _C
from spconv.pytorch._ops.backend import is_traced

_ops = torch.ops.spconv

_ROW_ALIGNMENT = 256  # Table::kRowAlignment
_LEAST_IMPLIED_TAPS = 32  # kLeastImpliedTaps


def wide_dtype(values: Tensor) -> torch.dtype:
    """The one that sums of these values are kept in."""
    if not values.is_floating_point():
        raise TypeError(f"features must be floating point, got {values.dtype}")
    return torch.float64 if values.dtype is torch.float64 else torch.float32


def widened(values: Tensor) -> Tensor:
    return values.to(wide_dtype(values))


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _kernels(*differentiable: Tensor | None) -> Any:
    return _ops if is_traced() or needs_gradient(*differentiable) else _C


def take_rows(values: Tensor, rows: Tensor) -> Tensor:
    """values[rows], with zeros for none. The values may have any dtype, and any axes after the first."""
    if values.is_complex():
        return torch.view_as_complex(take_rows(torch.view_as_real(values.resolve_conj()), rows))
    if values.dim() != 2:
        return take_rows(values[..., None].flatten(1), rows).view(rows.shape[0], *values.shape[1:])
    return _kernels(values).take_rows(values, rows)  # type: ignore[no-any-return]


def blend_rows(values: Tensor, table: Tensor, weights: Tensor) -> Tensor:
    """out[i] = the sum over taps of weights[tap, i] * values[table[tap, i]]."""
    return _kernels(values, weights).blend_rows(values, table, weights)  # type: ignore[no-any-return]


def scale_rows(values: Tensor, ids: Tensor, centres: Tensor, scales: Tensor, shifts: Tensor | None) -> Tensor:
    """(values - centres[ids]) * scales[ids] + shifts[ids], rounded once."""
    kernels = _kernels(values, centres, scales, shifts)
    return kernels.scale_rows(values, ids, centres, scales, shifts)  # type: ignore[no-any-return]


def unpool(values: Tensor, pooled: Tensor | None, table: Tensor, rows: int) -> Tensor:
    """Each row's mean over the windows that hold it or, with `pooled`, that it won. `table` is as operators take it."""
    pool = table, rows, values.shape[0]
    winners = None if pooled is None else _kernels().find_winners(pooled.detach(), *pool)
    return _kernels(values).unpool(values, winners, *pool, False)  # type: ignore[no-any-return]


class Segments(NamedTuple):
    """Rows sorted by an id. A reduction gives a row for each id, which is 0 if no row has it.

    Attributes:
        order, starts: segment s has the rows order[starts[s]:starts[s + 1]], which ascend.
    """

    ids: Tensor
    order: Tensor
    starts: Tensor

    def sum(self, values: Tensor, mean: bool = False) -> Tensor:
        return _kernels(values).sum_segments(values, *self, mean)  # type: ignore[no-any-return]

    def max(self, values: Tensor) -> Tensor:
        """NaN is largest. The first row that holds the maximum gets the gradient."""
        kernels = _kernels(values)
        return kernels.max_segments(values, self.order, self.starts, kernels is _ops)[0]  # type: ignore[no-any-return]

    def moments(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the biased variance."""
        return _kernels(values).segment_moments(values, *self)  # type: ignore[no-any-return]

    def first_rows(self) -> Tensor:
        return take_rows(self.order, self.starts[:-1]).where(self.starts.diff() > 0, -1)


def segments_of(ids: Tensor, count: int) -> Segments:
    """Of the ids from 0 to `count` - 1."""
    return Segments(ids, *_kernels().sort_into_segments(ids, count))


# Derivatives. Each is made of the operators again, so it has derivatives too.


def _save_arguments(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*(value for value in inputs if value is None or isinstance(value, Tensor)))


def _save_for_take(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.rows = inputs[0].shape[0]
    ctx.save_for_backward(inputs[1])


def _take_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (rows,) = ctx.saved_tensors
    return _ops.sum_segments(gradient, rows, *_ops.sort_into_segments(rows, ctx.rows), False), None


def _save_for_table(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, table, weights = inputs[:3]
    ctx.rows = values.shape[0]
    ctx.save_for_backward(values if weights.requires_grad else None, table, weights)


def _dots(own: Tensor, table: Tensor, named: Tensor) -> Tensor:
    """[taps, rows]: own[i] . named[table[tap, i]]"""
    own, named = widened(own), widened(named)
    return torch.stack([(own * _ops.take_rows(named, rows)).sum(1) for rows in table]).where(table >= 0, 0)


def _blend_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    values, table, weights = ctx.saved_tensors
    of_values = _ops.spread_rows(gradient, table, weights, ctx.rows) if ctx.needs_input_grad[0] else None
    return of_values, None, _dots(gradient, table, values) if ctx.needs_input_grad[2] else None


def _spread_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    values, table, weights = ctx.saved_tensors
    of_values = _ops.blend_rows(gradient, table, weights) if ctx.needs_input_grad[0] else None
    return of_values, None, _dots(values, table, gradient) if ctx.needs_input_grad[2] else None, None


def _scale_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    values, ids, centres, scales, shifts = ctx.saved_tensors
    segments = ids, *_ops.sort_into_segments(ids, scales.shape[0])
    centred = widened(values) if centres is None else widened(values) - _ops.take_rows(centres, ids)
    sums = _ops.sum_segments(widened(gradient), *segments, False)
    return (
        _ops.scale_rows(gradient, ids, None, scales, None) if ctx.needs_input_grad[0] else None,
        None,
        None if centres is None else -scales * sums,
        _ops.sum_segments(gradient * centred, *segments, False),
        None if shifts is None else sums,
    )


def _sizes(starts: Tensor) -> Tensor:
    return starts.diff().clamp(min=1)[:, None]


def _save_for_sum(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ids, _, starts, ctx.mean = inputs
    ctx.save_for_backward(ids, starts)


def _sum_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    ids, starts = ctx.saved_tensors
    shares = (widened(gradient) / _sizes(starts)).to(gradient.dtype) if ctx.mean else gradient
    return _ops.take_rows(shares, ids), None, None, None, None


def _save_for_moments(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    values, ids, _, starts = inputs
    ctx.save_for_backward(values, ids, starts, output[0])


def _moments_backward(ctx: Any, of_means: Tensor, of_variances: Tensor) -> tuple[Tensor | None, ...]:
    values, ids, starts, means = ctx.saved_tensors
    sizes = _sizes(starts)
    return _ops.scale_rows(values, ids, means, 2 * of_variances / sizes, of_means / sizes), None, None, None


def _save_for_max(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.rows = inputs[0].shape[0]
    ctx.save_for_backward(output[1])


def _max_backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    (chosen,) = ctx.saved_tensors  # names no row twice, but for the spare one
    with_spare = gradient.new_zeros(ctx.rows + 1, gradient.shape[1]).scatter(0, chosen, gradient)
    return with_spare.narrow(0, 0, ctx.rows), None, None, None


def _save_for_unpool(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, winners, table, *ctx.rows, ctx.backwards = inputs
    ctx.save_for_backward(winners, table)


def _unpool_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return _ops.unpool(gradient, *ctx.saved_tensors, *ctx.rows, not ctx.backwards), None, None, None, None, None


# Fake kernels


def _rows_like(values: Tensor, count: Any, dtype: torch.dtype | None = None) -> Tensor:
    return values.new_empty((count, values.shape[1]), dtype=dtype)


def _numbers(like: Tensor, *shape: Any) -> Tensor:
    return like.new_empty(shape, dtype=torch.int32)


def _sort(ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return _numbers(ids, ids.shape[0]), _numbers(ids, count + 1)


def _moments(values: Tensor, ids: Tensor, order: Tensor, starts: Tensor) -> tuple[Tensor, ...]:
    return tuple(_rows_like(values, starts.shape[0] - 1, wide_dtype(values)) for _ in range(2))


def _max(values: Tensor, order: Tensor, starts: Tensor, with_chosen: bool) -> tuple[Tensor, Tensor]:
    count = starts.shape[0] - 1
    return _rows_like(values, count), _rows_like(values, count if with_chosen else 0, torch.int64)


def _unpool(values: Tensor, winners: Tensor | None, table: Tensor, rows: int, windows: int, backwards: bool) -> Tensor:
    return _rows_like(values, windows if backwards else rows)


def fake_table(like: Tensor, kernel: list[int], rows: Any, may_be_implied: bool) -> Tensor:
    """An implied table travels as its reverse, so its pitch depends on data."""
    taps = math.prod(kernel)
    if may_be_implied and taps >= _LEAST_IMPLIED_TAPS:
        return _numbers(like, taps, torch.library.get_ctx().new_dynamic_size())
    return _numbers(like, taps, (rows + _ROW_ALIGNMENT - 1) // _ROW_ALIGNMENT * _ROW_ALIGNMENT)


def _rulebook_onto(*arguments: Any) -> tuple[Tensor, Tensor]:
    targets, kernel = arguments[4], arguments[10]
    return fake_table(targets, kernel, targets.shape[0], True), _numbers(targets, targets.shape[0])


def _find_samples(indices: Tensor, shape: list[int], batch_size: int, is_snapshot: bool) -> tuple[Tensor, ...]:
    return _numbers(indices, indices.shape[0]), _numbers(indices, indices.shape[0]), *_sort(indices, batch_size)


def _locate(
    indices: Tensor,
    shape: list[int],
    batch_size: int,
    is_snapshot: bool,
    positions: Tensor,
    stride: list[int],
    weight_type: torch.dtype | None,
    normalize: bool,
) -> tuple[Tensor, Tensor]:
    count, corners = positions.shape[0], 0 if weight_type is None else 2 ** len(shape)
    weights = positions.new_empty((corners, count), dtype=weight_type or torch.float32)
    return _numbers(positions, max(corners, 1), count), weights


_OPERATORS: dict[str, tuple[Callable[..., Any], Any, Any]] = {
    "take_rows": (lambda values, rows: _rows_like(values, rows.shape[0]), _save_for_take, _take_backward),
    "blend_rows": (lambda values, table, _: _rows_like(values, table.shape[1]), _save_for_table, _blend_backward),
    "spread_rows": (lambda values, _, __, count: _rows_like(values, count), _save_for_table, _spread_backward),
    "scale_rows": (lambda values, *_: _rows_like(values, values.shape[0]), _save_arguments, _scale_backward),
    "sum_segments": (lambda values, *rest: _rows_like(values, rest[2].shape[0] - 1), _save_for_sum, _sum_backward),
    "segment_moments": (_moments, _save_for_moments, _moments_backward),
    "max_segments": (_max, _save_for_max, _max_backward),
    "unpool": (_unpool, _save_for_unpool, _unpool_backward),
    "find_winners": (lambda pooled, _, __, windows: _rows_like(pooled, windows, torch.int32), None, None),
    "rulebook_onto": (_rulebook_onto, None, None),
    "sort_into_segments": (_sort, None, None),
    "find_samples": (_find_samples, None, None),
    "locate": (_locate, None, None),
}
for _name, (_fake, _save, _backward) in _OPERATORS.items():
    torch.library.register_fake(f"spconv::{_name}", _fake)
    if _backward is not None:
        torch.library.register_autograd(f"spconv::{_name}", _backward, setup_context=_save)
