"""Everything that a run did, but for its numbers of rows. Two runs that differ in it are two different programs."""

from __future__ import annotations

from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from spconv._native import _C
from spconv.pytorch._deploy.aten import storage_of, tensors_in
from spconv.pytorch._deploy.padding import PaddedSites, Padding
from spconv.pytorch._sparse.sites import SiteSet


class Fingerprint:
    """The calls of one run, with their operands and sizes.

    Attributes:
        kept: the tensors that the run read but did not make: weights, and whatever else the model holds.
    """

    def __init__(self, padding: Padding) -> None:
        self.kept: list[Tensor] = []
        self._padding = padding
        self._made: dict[StorageWeakRef, int] = {}
        self._entries: list[tuple[str, Any, Any]] = []

    def note_made(self, tensor: Tensor) -> None:
        self._made.setdefault(storage_of(tensor), len(self._made))

    def was_made(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._made

    def note(self, what: Any, arguments: Any, result: Any = None) -> None:
        given = {storage_of(tensor) for tensor in tensors_in(arguments)}
        for tensor in tensors_in(result):
            if storage_of(tensor) not in given:
                self.note_made(tensor)
        self._entries.append((str(what), self._label(arguments), self._label(result)))

    def difference(self, other: Fingerprint) -> str | None:
        """The first call in which the two differ. Each run ends with its result, so neither can just stop short."""
        pairs = zip(self._entries, other._entries, strict=False)
        return next((ours[0] for ours, theirs in pairs if ours != theirs), None)

    def _label(self, value: Any) -> Any:
        """What stands for a value in any run."""
        if isinstance(value, Tensor):
            storage = storage_of(value)
            if storage in self._made:
                is_padded = self._padding.sites_of(value) is not None
                return self._made[storage], value.dtype, value.shape[is_padded:], value.storage_offset()
            self.kept.append(value.detach())
            return storage, value.dtype, value.shape, value.stride(), value.storage_offset()
        if isinstance(value, (list, tuple, dict)):
            return tuple(map(self._label, value.items() if isinstance(value, dict) else value))
        if is_dataclass(value):
            return self._label([getattr(value, field.name) for field in fields(value)])
        if isinstance(value, SiteSet):
            return value.name if isinstance(value, PaddedSites) else id(value), tuple(value.shape), value.batch_size
        return None if isinstance(value, _C.Rulebook) else repr(value)
