"""Fake kernels and derivatives of the operators that the native module registers as `torch.ops.spconv`.

Importing this module registers them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spconv.pytorch._ops import traced_norm
from spconv.pytorch._ops.rows import fake_table
from spconv.pytorch._sparse.window import SUBMANIFOLD
from spconv.pytorch._torch_compat import check_value

ops = torch.ops.spconv


def _rulebook(
    indices: Tensor,
    shape: list[int],
    batch_size: int,
    kind: int,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    output_padding: list[int],
    least_rows: int,
    is_snapshot: bool = False,
    serial: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    traced_norm.step_in()
    context = torch.library.get_ctx()
    rows: Any = indices.shape[0]
    first_rows: Any = 0
    has_rows = not (isinstance(rows, int) and rows == 0)  # torch.compile gives an empty input a graph of its own
    if has_rows:
        if kind == SUBMANIFOLD:
            first_rows = context.new_dynamic_size()
        else:
            rows = context.new_dynamic_size(min=least_rows)
    return (
        fake_table(indices, kernel, rows, has_rows and kind != SUBMANIFOLD),
        indices.new_empty((0 if is_snapshot and kind == SUBMANIFOLD else rows, 1 + len(shape)), dtype=torch.int32),
        indices.new_empty((first_rows,), dtype=torch.int32),
    )


def _check_rows(features: Tensor, rows: int) -> None:
    """Also tells the compiler that the two counts are one."""
    check_value(features.shape[0] == rows, lambda: f"features have {features.shape[0]} rows, but indices have {rows}")


# The convolution and its two gradients end in the same arguments, called `layer` here: table, first_row, input_rows,
# output_rows, submanifold_kernel, inverse, gather_scatter, allow_tf32, groups.


def _x_and_y_rows(layer: tuple[Any, ...]) -> tuple[int, int]:
    _, _, input_rows, output_rows, _, inverse, *_ = layer
    return (output_rows, input_rows) if inverse else (input_rows, output_rows)


def _in_channels(weight: Tensor, layer: tuple[Any, ...]) -> int:
    groups: int = layer[-1]
    return weight.shape[-1] * groups


def _conv(features: Tensor, weight: Tensor, bias: Tensor | None, *layer: Any) -> Tensor:
    x_rows, y_rows = _x_and_y_rows(layer)
    _check_rows(features, x_rows)
    channels = _in_channels(weight, layer)
    check_value(
        features.shape[1] == channels,
        lambda: f"features have {features.shape[1]} channels, but the layer expects {channels}",
    )
    return features.new_empty((y_rows, weight.shape[0]))


def _conv_epilogue(features: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    return _conv(features, weight, bias, *rest[-9:])


def _conv_input_gradient(y_grad: Tensor, weight: Tensor, *layer: Any) -> Tensor:
    return y_grad.new_empty((_x_and_y_rows(layer)[0], _in_channels(weight, layer)))


def _conv_weight_gradient(features: Tensor, y_grad: Tensor, like: Tensor, *layer: Any) -> Tensor:
    return like.new_empty(like.shape)


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Keeps the first two operands and the layer."""
    ctx.save_for_backward(*inputs[:2], *inputs[-9:-7])
    ctx.scalars = inputs[-7:]


def _saved_operands(ctx: Any) -> tuple[Tensor, Tensor, tuple[Any, ...]]:
    first, second, *tables = ctx.saved_tensors
    return first, second, (*tables, *ctx.scalars)


def _padded(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    """The gradients of the leading arguments, and None for the others."""
    return gradients + (None,) * (len(ctx.needs_input_grad) - len(gradients))


def _conv_backward(ctx: Any, y_grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, layer = _saved_operands(ctx)
    needs = ctx.needs_input_grad
    return _padded(
        ctx,
        ops.conv_input_gradient(y_grad, weight, *layer) if needs[0] else None,
        ops.conv_weight_gradient(x, y_grad, weight.detach(), *layer) if needs[1] else None,
        y_grad.sum(0, dtype=torch.promote_types(y_grad.dtype, torch.float32)) if needs[2] else None,
    )


def _conv_input_gradient_backward(ctx: Any, x: Tensor) -> tuple[Tensor | None, ...]:
    y_grad, weight, layer = _saved_operands(ctx)
    needs = ctx.needs_input_grad
    return _padded(
        ctx,
        ops.conv(x, weight, None, *layer) if needs[0] else None,
        ops.conv_weight_gradient(x, y_grad, weight.detach(), *layer) if needs[1] else None,
    )


def _conv_weight_gradient_backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
    x, y_grad, layer = _saved_operands(ctx)
    needs = ctx.needs_input_grad
    return _padded(
        ctx,
        ops.conv_input_gradient(y_grad, weight, *layer) if needs[0] else None,
        ops.conv(x, weight, None, *layer) if needs[1] else None,
    )


# The pools end in table, input_rows, output_rows and a flag. `backwards` leads from the output rows to the input rows.


def _max_pool(features: Tensor, table: Tensor, input_rows: int, output_rows: int, floor_at_zero: bool) -> Tensor:
    return _pool(features, table, input_rows, output_rows, False)


def _max_pool_derivative(values: Tensor, x: Tensor, y: Tensor, *pool: Any) -> Tensor:
    return _pool(values, *pool)


def _pool(values: Tensor, table: Tensor, input_rows: int, output_rows: int, backwards: bool) -> Tensor:
    _check_rows(values, output_rows if backwards else input_rows)
    return values.new_empty((input_rows if backwards else output_rows, values.shape[1]))


def _save_max_pool(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, table, *ctx.rows, ctx.floor_at_zero = inputs
    ctx.save_for_backward(x, table)


def _save_derivative(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """For the pooling operators that are linear in their first argument."""
    ctx.save_for_backward(*inputs[1:-3])
    *ctx.rows, ctx.backwards = inputs[-3:]


def _max_pool_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The winners follow from the input alone: a saved output may have been rounded or compressed."""
    x, table = ctx.saved_tensors
    y = ops.max_pool(x.detach(), table, *ctx.rows, ctx.floor_at_zero)
    return _padded(ctx, ops.max_pool_derivative(gradient, x.detach(), y, table, *ctx.rows, True))


def _max_pool_derivative_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, y, table = ctx.saved_tensors
    return _padded(ctx, ops.max_pool_derivative(gradient, x.detach(), y.detach(), table, *ctx.rows, not ctx.backwards))


def _linear_pool_backward(operator: Any, ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return _padded(ctx, operator(gradient, *ctx.saved_tensors, *ctx.rows, not ctx.backwards))


def _dense(
    features: Tensor,
    indices: Tensor,
    shape: list[int],
    batch_size: int,
    channels_first: bool,
    is_snapshot: bool = False,
) -> Tensor:
    _check_rows(features, indices.shape[0])
    channels = features.shape[1]
    return features.new_empty((batch_size, channels, *shape) if channels_first else (batch_size, *shape, channels))


def _dense_gradient(
    array: Tensor, indices: Tensor, shape: list[int], batch_size: int, channels_first: bool, is_snapshot: bool = False
) -> Tensor:
    return array.new_empty((indices.shape[0], array.shape[1 if channels_first else -1]))


def _save_sites(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.scalars = inputs[2:]


def _dense_backward(ctx: Any, array: Tensor) -> tuple[Tensor | None, ...]:
    return _padded(ctx, ops.dense_gradient(array, *ctx.saved_tensors, *ctx.scalars))


def _dense_gradient_backward(ctx: Any, features: Tensor) -> tuple[Tensor | None, ...]:
    return _padded(ctx, ops.dense(features, *ctx.saved_tensors, *ctx.scalars))


def _normalize(x: Tensor, scale: Tensor, shift: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    return x.new_empty(x.shape), scale.new_empty((2, x.shape[1])), scale.new_empty((2, x.shape[1]))


def _normalize_gradient(y_grad: Tensor, x: Tensor, scale: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return x.new_empty(x.shape), scale.new_empty(scale.shape), scale.new_empty(scale.shape)


def _save_norm(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.epsilon = inputs[3]
    ctx.mark_non_differentiable(*output[1:])


def _normalize_backward(ctx: Any, y_grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return _padded(ctx, *ops.normalize_gradient(y_grad, *ctx.saved_tensors, ctx.epsilon))


def _register(name: str, fake: Callable[..., Any], save: Callable[..., None], backward: Callable[..., Any]) -> None:
    torch.library.register_fake(f"spconv::{name}", fake)
    torch.library.register_autograd(f"spconv::{name}", backward, setup_context=save)


torch.library.register_fake("spconv::rulebook", _rulebook)
torch.library.register_fake("spconv::conv_epilogue", _conv_epilogue)
torch.library.register_fake("spconv::normalize_gradient", _normalize_gradient)
_register("normalize", _normalize, _save_norm, _normalize_backward)
_register("conv", _conv, _save_operands, _conv_backward)
_register("conv_input_gradient", _conv_input_gradient, _save_operands, _conv_input_gradient_backward)
_register("conv_weight_gradient", _conv_weight_gradient, _save_operands, _conv_weight_gradient_backward)
_register("max_pool", _max_pool, _save_max_pool, _max_pool_backward)
_register("max_pool_derivative", _max_pool_derivative, _save_derivative, _max_pool_derivative_backward)
_register("avg_pool", _pool, _save_derivative, partial(_linear_pool_backward, ops.avg_pool))
_register("sum_pool", _pool, _save_derivative, partial(_linear_pool_backward, ops.sum_pool))
_register("dense", _dense, _save_sites, _dense_backward)
_register("dense_gradient", _dense_gradient, _save_sites, _dense_gradient_backward)
