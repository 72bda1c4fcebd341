"""`to_int8`: records a model, calibrates its graph, and makes a module of the quantized graph."""

from spconv.pytorch._int8.model import to_int8

__all__ = ["to_int8"]
