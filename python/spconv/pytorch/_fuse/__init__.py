"""Folding norms, residual adds and ReLUs into the convolutions before them.

`sandbox` runs a module's forward on stand-ins, which write its steps into a `recording`. `folding` rewrites those, and
`model` runs the result in place of the forward for as long as everything that the forward read stays the same.
"""

from spconv.pytorch._fuse.model import fuse

__all__ = ["fuse"]
