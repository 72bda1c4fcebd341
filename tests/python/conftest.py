"""Devices, and the global switches that every test starts from."""

import pytest
import torch

from spconv._native import _C


def pytest_collection_modifyitems(items):
    if _C.has_cuda and torch.cuda.is_available():
        return
    reason = "PyTorch finds no GPU" if _C.has_cuda else "spconv was built without CUDA"
    for item in items:
        if item.get_closest_marker("cuda"):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _repeatable():
    torch.manual_seed(0)
