"""`Activation`, the type of a convolution's `act_type`."""

from spconv.core import Activation

__all__ = ["Activation"]
