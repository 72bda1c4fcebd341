"""Sites with a capacity, and which tensors have a row for each.

Such a tensor is padded: its rows past the count hold anything, and must never reach a real row.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from spconv._native import _C
from spconv.pytorch._deploy.aten import storage_of, tensors_in
from spconv.pytorch._sparse.sites import SiteSet
from spconv.pytorch._sparse.window import Window
from spconv.pytorch._torch_compat import version_of, without_dispatch_modes

INPUT = "input"
POINTS = "input.points"


def refusal(what: str) -> ValueError:
    return ValueError(
        f"{what} cannot be captured or exported: features have padding rows there, and it could mix them with real "
        "ones or needs their count on the host. Apply it to the result instead"
    )


class PaddedSites(SiteSet):
    """Sites whose `rows` is a capacity.

    Attributes:
        name: `INPUT`, or the layer that made them.
        window: what made them. Sites that the model made from `indices` have none.
        counter: the name of the sites whose count these have: their own, or for such sites their parent's.
    """

    is_padded = True

    def __init__(
        self,
        name: str,
        native: _C.Sites,
        batch_size: int,
        counter: str,
        window: Window | None,
        on_indices: Callable[[Tensor, PaddedSites], None],
    ) -> None:
        super().__init__(native, batch_size)
        self.name, self.counter, self.window = name, counter, window
        self._on_indices = on_indices

    def indices(self) -> Tensor:
        with without_dispatch_modes():
            indices = self.native.indices()
            self._on_indices(indices, self)
        return indices

    def check_readable(self, what: str) -> None:
        raise refusal(what)

    def rulebook(self, *_: Any, **__: Any) -> Any:
        raise refusal("a rulebook that no layer on this thread asked for")


class Padding:
    """Follows tensors by their storage."""

    def __init__(self) -> None:
        self._sites: dict[StorageWeakRef, PaddedSites] = {}
        self._from_input: set[StorageWeakRef] = set()  # padded or dense; the rest is made from weights alone
        self._copies: dict[StorageWeakRef, tuple[Tensor, int]] = {}  # of coordinates, and their first versions

    def sites_of(self, tensor: Tensor) -> PaddedSites | None:
        """The sites that a tensor has a row for, or None if it is not padded."""
        return self._sites.get(storage_of(tensor))

    def is_from_input(self, values: Any) -> bool:
        return any(storage_of(tensor) in self._from_input for tensor in tensors_in(values))

    def mark(self, tensor: Tensor, sites: PaddedSites | None) -> None:
        """As made from the input, and with sites as padded too."""
        self._from_input.add(storage_of(tensor))
        if sites is not None:
            self._sites[storage_of(tensor)] = sites

    def note_copy(self, indices: Tensor) -> None:
        self._copies[storage_of(indices)] = indices, version_of(indices)

    def note_edit(self, tensor: Tensor) -> None:
        """One through `data` leaves the version as it was."""
        self._copies.pop(storage_of(tensor), None)

    def is_unedited_copy(self, indices: Tensor) -> bool:
        copy, version = self._copies.get(storage_of(indices), (None, 0))
        return copy is indices and version_of(indices) == version

    def clear(self) -> None:
        self._sites.clear()
        self._copies.clear()
