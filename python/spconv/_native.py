"""Imports the native module."""

import torch  # noqa: F401 (loads the libraries that the module links to)
from spconv import _C

__all__ = ["_C"]
