"""The one name of the original's native module that programs call."""

from torchsparse import _interface

__getattr__ = _interface.names_of_2_1(__name__, "GPUHashTable")
