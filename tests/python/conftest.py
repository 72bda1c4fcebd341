"""Devices, and the global switches that every test starts from."""

import pytest
import torch

from gpus import GPUS, described_as
from spconv._native import _C


def pytest_addoption(parser):
    parser.addoption(
        "--gpu", action="append", choices=GPUS, help="run the cuda tests as if on this GPU; may be repeated"
    )


def pytest_generate_tests(metafunc):
    if names := metafunc.config.getoption("gpu"):
        metafunc.parametrize("described_gpu", names, indirect=True)


def pytest_collection_modifyitems(items):
    if _C.has_cuda and torch.cuda.is_available():
        return
    reason = "PyTorch finds no GPU" if _C.has_cuda else "spconv was built without CUDA"
    for item in items:
        if item.get_closest_marker("cuda"):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On Turing, whichever test reaches an int8 kernel."""
    try:
        return (yield)
    except ValueError as error:
        if "int8 needs compute capability 8.0" in str(error) and _C.gpu(0).capability < 80:
            pytest.skip("this GPU has no int8 kernels")
        raise


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def described_gpu(request):
    if hasattr(request, "param") and request.node.get_closest_marker("cuda"):
        with described_as(request.param):
            yield
    else:
        yield


@pytest.fixture(autouse=True)
def _repeatable():
    torch.manual_seed(0)
