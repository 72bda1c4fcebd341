"""From a global pool's rows back to the rows of their samples."""

from __future__ import annotations

import torch

from MinkowskiEngine.MinkowskiCommon import MinkowskiModuleBase
from MinkowskiEngine.MinkowskiSparseTensor import SparseTensor
from MinkowskiEngine.MinkowskiTensor import Tensor, check_tensor
from spconv.pytorch._interop.features import Features


class MinkowskiBroadcast(MinkowskiModuleBase):
    """Each row of `input` becomes its sample's row of `input_glob`."""

    def forward(self, input: Tensor, input_glob: SparseTensor) -> Tensor:
        check_tensor(self, input)
        check_tensor(self, input_glob, SparseTensor)
        input._check_manager(input_glob)
        if any(input_glob._key.stride):
            raise ValueError(f"input_glob must be on the rows of a global pool, but has {input_glob._key!r}")
        spread = input._manager._cells(input._rows, input_glob._key).spread(input_glob._values.read())
        return input._with(Features(self._combine(input._values.read(), spread)))

    def _combine(self, features: torch.Tensor, spread: torch.Tensor) -> torch.Tensor:
        return spread


class MinkowskiBroadcastAddition(MinkowskiBroadcast):
    """Adds its sample's row to each row."""

    def _combine(self, features: torch.Tensor, spread: torch.Tensor) -> torch.Tensor:
        return features + spread


class MinkowskiBroadcastMultiplication(MinkowskiBroadcast):
    """Multiplies each row by its sample's row."""

    def _combine(self, features: torch.Tensor, spread: torch.Tensor) -> torch.Tensor:
        return features * spread


class MinkowskiBroadcastConcatenation(MinkowskiBroadcast):
    """Appends its sample's row to each row."""

    def _combine(self, features: torch.Tensor, spread: torch.Tensor) -> torch.Tensor:
        return torch.cat([features, spread], 1)
