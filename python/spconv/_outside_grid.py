"""The verdict on rows outside the grid. The native module asks for it whenever it has found one."""

from __future__ import annotations

import warnings

from spconv import constants

_has_warned = False


def refusal(finding: str) -> str | None:
    """The message of the error to raise, or None if such rows are kept."""
    global _has_warned
    rule = constants.SPCONV_OUTSIDE_GRID
    if rule == "error":
        return (
            f"{finding}. To keep such rows, without neighbours, set the environment variable SPCONV_OUTSIDE_GRID=keep "
            "or spconv.constants.SPCONV_OUTSIDE_GRID = 'keep'"
        )
    if rule != "keep":
        return f"{finding}. SPCONV_OUTSIDE_GRID must be 'error' or 'keep', not {rule!r}"
    if not _has_warned:
        _has_warned = True
        warnings.warn(
            f"{finding}. Under SPCONV_OUTSIDE_GRID=keep such rows have no neighbours, and layers that make sites and "
            "dense() leave them out. This is reported once",
            stacklevel=2,
        )
    return None
