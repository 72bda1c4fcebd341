"""Every operation that layers run on features, declared once.

A declaration names the arguments, says how to run them now (`eager`) and in a compiler's graph (`symbolic`), and says
whose rows the features and the result have (`source`, `target`). Recording and timing need no more than that.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from spconv._native import _C
from spconv.pytorch._sparse.sites import Route, SiteSet

_ops = torch.ops.spconv


@dataclass(slots=True)
class Epilogue:
    """relu(batch_norm(x) + residual). Without statistics of either kind there is no norm."""

    relu: bool
    residual: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    mean: Tensor | None = None
    variance: Tensor | None = None
    epsilon: float = 0.0
    use_batch_statistics: bool = False
    momentum: float = 0.0
    batches_tracked: Tensor | None = None

    def composed(self, x: Tensor) -> Tensor:
        """In PyTorch's own operators."""
        if self.batches_tracked is not None:
            self.batches_tracked.add_(1)
        if self.use_batch_statistics or self.variance is not None:
            x = torch.nn.functional.batch_norm(
                x,
                self.mean,
                self.variance,
                self.scale,
                self.shift,
                self.use_batch_statistics,
                self.momentum,
                self.epsilon,
            )
        if self.residual is not None:
            x = x + self.residual
        return torch.relu(x) if self.relu else x


@dataclass(slots=True)
class Operation:
    features: Tensor

    @property
    def source(self) -> SiteSet | None:
        """The sites that `features` has a row for, or None if any will do, and the result keeps them."""
        return None

    @property
    def target(self) -> SiteSet | None:
        """The sites that the result has a row for, or None if it is dense."""
        return None

    def companions(self) -> list[Tensor]:
        """The other arguments that may have a row for each of the result's."""
        return []

    def eager(self) -> Tensor:
        raise NotImplementedError

    def symbolic(self) -> Tensor:
        raise NotImplementedError


@dataclass(slots=True)
class Composed(Operation):
    """Made of the kernels in `rows` and of PyTorch's own, so that a compiler traces the same code. See `_toolbox`."""

    def symbolic(self) -> Tensor:
        return self.eager()


@dataclass(slots=True)
class Convolve(Operation):
    """Follows autocast. The weight is [out, *kernel, in / groups]; if transposed, its memory is [in, *kernel, out]."""

    weight: Tensor
    bias: Tensor | None
    route: Route
    inverse: bool
    gather_scatter: bool
    allow_tf32: bool
    weight_is_transposed: bool
    groups: int
    epilogue: Epilogue | None

    @property
    def source(self) -> SiteSet:
        return self.route.output if self.inverse else self.route.input

    @property
    def target(self) -> SiteSet:
        return self.route.input if self.inverse else self.route.output

    def companions(self) -> list[Tensor]:
        return [] if self.epilogue is None or self.epilogue.residual is None else [self.epilogue.residual]

    def eager(self) -> Tensor:
        return _C.conv(self) if self.epilogue is None else _C.conv_norm(self)

    def symbolic(self) -> Tensor:
        route: Any = self.route
        e = self.epilogue
        operands = (*_cast(self.features, self.weight_by_tap()), self.bias)
        kernel = route.window.kernel if route.window.is_submanifold else (0,)  # AOTInductor drops an empty list
        rows = route.input.rows, route.output.rows
        layer = (*route.rulebook, *rows, kernel, self.inverse, self.gather_scatter, self.allow_tf32, self.groups)
        # This operator has no derivative.
        if e is not None and not (torch.is_grad_enabled() or e.use_batch_statistics or e.residual is not None):
            epilogue = e.scale, e.shift, e.mean, e.variance, e.epsilon, e.relu
            y: Tensor = _ops.conv_epilogue(*operands, *epilogue, *layer)
        else:
            y = _ops.conv(*operands, *layer)
            y = y if e is None else e.composed(y)
        return y

    def weight_by_tap(self) -> Tensor:
        """[out, ..., in / groups], whatever its memory."""
        weight = self.weight
        if self.weight_is_transposed:
            return weight.reshape(weight.shape[-1], -1, weight.shape[0]).permute(2, 1, 0)
        return weight

    def kernel(self) -> str:
        """The name of the one that `eager` takes."""
        flags = self.inverse, self.gather_scatter, self.allow_tf32
        return _C.chosen_kernel(self.features, self.weight, self.route.rulebook, *flags, self.groups)


def _cast(features: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """As the native convolution does under autocast: an fp32 weight is left for the kernel to round."""
    device = features.device.type
    if torch.is_autocast_enabled(device) and torch.float64 not in (features.dtype, weight.dtype):
        dtype = torch.get_autocast_dtype(device)
        return features.to(dtype), weight if weight.dtype is torch.float32 else weight.to(dtype)
    if features.dtype is not weight.dtype:
        raise TypeError(f"features are {features.dtype}, but the weight is {weight.dtype}")
    return features, weight


@dataclass(slots=True)
class Normalize(Operation):
    """An epilogue that has a norm and no residual, with no convolution to join."""

    epilogue: Epilogue

    def eager(self) -> Tensor:
        e = self.epilogue
        return _C.batch_norm(
            self.features,
            e.scale,
            e.shift,
            e.mean,
            e.variance,
            e.batches_tracked,
            e.use_batch_statistics,
            e.momentum,
            e.epsilon,
            e.relu,
        )

    def symbolic(self) -> Tensor:
        return self.epilogue.composed(self.features)


@dataclass(slots=True)
class Pool(Operation):
    """From the rows in each window to one."""

    step: ClassVar[str]
    """Its `op` in a network file."""

    route: Route

    @property
    def source(self) -> SiteSet:
        return self.route.input

    @property
    def target(self) -> SiteSet:
        return self.route.output

    def _through(self, operator: Any, flag: bool) -> Tensor:
        route: Any = self.route
        y: Tensor = operator(self.features, route.rulebook.table, route.input.rows, route.output.rows, flag)
        return y


@dataclass(slots=True)
class MaxPool(Pool):
    step = "max_pool"

    floor_at_zero: bool

    def eager(self) -> Tensor:
        return _C.max_pool(self.features, self.route.rulebook, self.floor_at_zero)

    def symbolic(self) -> Tensor:
        # Backward needs the result, which the next layer may overwrite.
        return self._through(_ops.max_pool, self.floor_at_zero).clone()


@dataclass(slots=True)
class AveragePool(Pool):
    step = "average_pool"

    def eager(self) -> Tensor:
        return _C.avg_pool(self.features, self.route.rulebook)

    def symbolic(self) -> Tensor:
        return self._through(_ops.avg_pool, False)


@dataclass(slots=True)
class SumPool(Pool):
    step = "sum_pool"

    def eager(self) -> Tensor:
        return _C.sum_pool(self.features, self.route.rulebook)

    def symbolic(self) -> Tensor:
        return self._through(_ops.sum_pool, False)


@dataclass(slots=True)
class Densify(Operation):
    sites: SiteSet
    channels_first: bool

    @property
    def source(self) -> SiteSet:
        return self.sites

    def eager(self) -> Tensor:
        return _C.dense(self.features, self.sites.native, self.channels_first)

    def symbolic(self) -> Tensor:
        sites: Any = self.sites
        array: Tensor = _ops.dense(
            self.features, sites.tensor, sites.shape, sites.batch_size, self.channels_first, sites.is_snapshot
        )
        return array
