"""A sparse tensor's features, which in inference may be a convolution that has not run yet.

Programs call a convolution, a norm, `+` and a ReLU one by one, and the engine runs all four as one kernel. So without
gradients a convolution waits, later steps join it, and it runs at the ReLU or when anything reads it. What it will read
cannot change meanwhile: it has a copy of its weight, and of features that the program has held.

With gradients nothing waits. But a norm that a ReLU followed the last time applies that too, which gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from spconv import constants
from spconv._native import _C
from spconv.pytorch._interop import engine
from spconv.pytorch._interop.taps import Axes
from spconv.pytorch._layers.norm import epilogue_of
from spconv.pytorch._ops.backend import current
from spconv.pytorch._ops.operations import Epilogue, Normalize
from spconv.pytorch._torch_compat import BUFFERS, PARAMETERS, SHARDED

_FOLLOWED = "_was_followed"  # set on a norm once a sum or a ReLU has joined it
_RECTIFIED = "_was_rectified"  # True on a norm once a ReLU has followed it, and False for good once that was not all


class _Rectified:
    """A norm that has run with a ReLU. It stands in for a waiting convolution, and runs again after a wrong guess."""

    def __init__(self, features: Tensor, norm: nn.Module, epilogue: Epilogue) -> None:
        self.features, self.norm, self.epilogue = features, norm, epilogue
        epilogue.relu = True
        self.result: Tensor | None = current().run(Normalize(features, epilogue))
        # Copies, since an optimizer may step before the norm's own result is read.
        vectors = epilogue.scale, epilogue.shift
        epilogue.scale, epilogue.shift = (None if each is None else each.clone() for each in vectors)

    def with_norm(self, *_: Any) -> None:
        pass

    with_residual = with_norm

    def run(self, relu: bool) -> Tensor:
        result, self.result = self.result, None
        if not relu or result is None:
            self.norm.__dict__[_RECTIFIED] = False
            again = replace(self.epilogue, relu=relu, mean=None, variance=None, batches_tracked=None)
            with torch.inference_mode(False), torch.enable_grad():
                result = current().run(Normalize(self.features, again))
        return result.detach() if relu and not torch.is_grad_enabled() else result


def _may_guess() -> bool:
    """Not under activation checkpointing, whose second run must save the tensors that the first did."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return torch.is_grad_enabled()
    except RuntimeError:
        return False


class Features:
    """Sparse tensors that alias one another's features share one of these."""

    __slots__ = ("_is_held", "_is_lent", "_norm", "_tensor", "_waiting")

    def __init__(
        self,
        tensor: Any,
        is_held: bool = False,
        waiting: _C.Waiting | _Rectified | None = None,
        norm: nn.Module | None = None,
    ) -> None:
        self._tensor = tensor
        self._is_held = is_held  # the program has the tensor, or may have
        self._is_lent = False  # a waiting convolution may read the tensor
        self._waiting = waiting
        self._norm = norm  # that was the last step

    def __reduce__(self) -> tuple[Any, ...]:
        return Features, (self.take(), True)

    def read(self) -> Tensor:
        """The values, for a use that neither changes them nor lets them out."""
        if self._waiting is not None:
            self._tensor, self._waiting = self._waiting.run(False), None
        tensor: Tensor = self._tensor
        return tensor

    def edit(self) -> Tensor:
        """The values, to be changed in place."""
        if self._is_lent:  # then nobody else has the tensor, so a copy can take its place
            with torch.inference_mode(self._tensor.is_inference()):
                self._tensor, self._is_lent = self._tensor.clone(), False
        return self.read()

    def take(self) -> Tensor:
        """The values, for the program to do anything with."""
        self._is_held = True
        return self.edit()

    def convolved(
        self, kernel: Tensor, sizes: Axes, bias: Tensor | None, rulebook: _C.Rulebook, inverse: bool = False
    ) -> Features:
        """`kernel` is [taps, in, out], and its taps fill a box of `sizes` with the first axis fastest."""
        features = self._tensor if self._waiting is None else self.read()
        if bias is None and not torch.is_grad_enabled():
            source = features.clone() if self._is_held else features
            waiting = _C.Waiting.of(source, kernel, sizes, rulebook, inverse, constants.SPCONV_ALLOW_TF32)
            if waiting is not None:
                self._is_lent = not self._is_held
                return Features(None, False, waiting)
        return Features(engine.convolve(features, kernel, sizes, bias, rulebook, inverse))

    def multiplied(self, kernel: Tensor, bias: Tensor | None, identity: Callable[[], _C.Rulebook]) -> Features:
        """By a `kernel` [in, out]. `identity` gives the rulebook in which each row reads itself."""
        features = self.read()
        if engine.prefers_rulebook(features):
            return self.convolved(kernel, (1,), bias, identity())
        if features.shape[1] != len(kernel):
            raise ValueError(f"features have {features.shape[1]} channels, but the layer expects {len(kernel)}")
        return Features(features.mm(kernel) if bias is None else torch.addmm(bias, features, kernel))

    def normalized(self, norm: nn.BatchNorm1d) -> Features | None:
        """What `BatchNorm1d.forward` gives, or None in the odd cases that are left to PyTorch."""
        state = norm.__dict__
        if self._waiting is not None and not state["training"]:
            copies = _FOLLOWED not in state or SHARDED in state  # they may be changed or freed before they are read
            waiting = self._waiting.with_norm(state[PARAMETERS], state[BUFFERS], state["eps"], copies)
            if waiting is not None:
                return Features(None, False, waiting, norm)
        features = self.read()
        epilogue = epilogue_of(norm, False, None, features.shape[0]) if features.dim() == 2 else None
        if epilogue is None:
            return None
        expects_relu = state.get(_RECTIFIED) and SHARDED not in state
        if expects_relu and epilogue.use_batch_statistics and not self._is_held and _may_guess():
            self._is_lent = True
            return Features(None, False, _Rectified(features, norm, epilogue))
        return Features(current().run(Normalize(features, epilogue)), False, None, norm)

    def rectified(self, in_place: bool) -> Features:
        if self._waiting is None:
            if self._norm is not None and not self._is_held:
                self._norm.__dict__.setdefault(_RECTIFIED, True)
            if not in_place:
                return Features(self._tensor.relu())
            self.edit().relu_()
            return self
        if self._norm is not None:
            self._norm.__dict__[_FOLLOWED] = True
        if not in_place:
            return Features(self._waiting.run(True))
        self._tensor, self._waiting = self._waiting.run(True), None
        return self

    def plus(self, other: Features) -> Features:
        waiting = self._joined_by(other) or other._joined_by(self)
        return Features(self.read() + other.read()) if waiting is None else Features(None, False, waiting)

    def add(self, other: Features) -> None:
        """In place."""
        waiting = self._joined_by(other)
        if waiting is None:
            self.edit().add_(other.read())
            self._norm = None
        else:
            self._waiting = waiting

    def _joined_by(self, other: Features) -> _C.Waiting | None:
        if self._waiting is None or other is self or other._is_held:
            return None
        for norm in self._norm, other._norm:
            if norm is not None:
                norm.__dict__[_FOLLOWED] = True
        waiting = self._waiting.with_residual(other.read())
        other._is_lent |= waiting is not None
        return waiting
