"""Folding norms, residual adds and ReLUs into the convolutions before them.

`interpreter` follows a forward's bytecode, `tracing` and `surroundings` say what each operation means, and `steps`
writes those that depend on the input into a `recording`. `folding` rewrites that, and `model` runs the resulting
`program` in place of the forward for as long as everything that the forward read stays the same.
"""

from spconv.pytorch._fuse.model import fuse

__all__ = ["fuse"]
