"""Other GPUs, as descriptions that stand in for the one that is present."""

import contextlib

from spconv._native import _C

# Compute capability, multiprocessors, and the KiB of shared memory that a block can have.
GPUS = {
    "t4": (75, 40, 64),
    "a100": (80, 108, 163),
    "rtx3090": (86, 82, 99),
    "orin-nano": (87, 8, 163),
    "rtx5090": (120, 170, 99),
}


@contextlib.contextmanager
def described_as(name):
    capability, multiprocessors, kib = GPUS[name]
    _C.describe_gpus(_C.Gpu(capability, False, multiprocessors, kib * 1024))
    try:
        yield
    finally:
        _C.describe_gpus(None)


def has_int8(device):
    return device == "cpu" or _C.gpu(0).capability >= 80
