"""GPUs that are partitioned, busy, or under another allocator. Settings of a whole process get one of their own."""

import os
import subprocess
import sys
import threading

import pytest
import torch

import spconv.pytorch as sp
from cases import random_sites, sparse

pytestmark = [pytest.mark.cuda, pytest.mark.slow]

# Rows enough for more blocks than a partition holds, in the index build and in the sort.
PRELUDE = """
import gc, torch, spconv.pytorch as sp
torch.manual_seed(0)
def scan(share):
    rows = (torch.rand(1, 64, 128, 128) < share).nonzero().int().cuda()
    features = torch.randn(len(rows), 16).cuda().half()
    return lambda: sp.SparseConvTensor(features, rows.clone(), [64, 128, 128], 1)
first, second = scan(0.2), scan(0.15)
model = sp.SparseSequential(
    sp.SubMConv3d(16, 64, 3), torch.nn.BatchNorm1d(64), torch.nn.ReLU(),
    sp.SparseConv3d(64, 64, 3, 2, 1, indice_key="down"), sp.SparseInverseConv3d(64, 64, 3, "down"),
).cuda().half().eval()
"""

GREEN = """
torch.autograd.set_multithreading_enabled(False)  # a context is current on one thread
def outcome():
    y = model(first()).features
    return y, *torch.autograd.grad(y, list(model.parameters()), y.detach() / 256)
def check(results):
    torch.cuda.current_stream().synchronize()
    assert all(map(torch.equal, results, want))
green = torch.cuda.GreenContext.create(num_sms=16, device_id=0)
want = outcome()
torch.cuda.synchronize()
with torch.cuda.stream(green.Stream()):
    check(outcome())
green.set_context()
torch.cuda._sleep(20_000_000)  # so that the wait for a count asks the stream
check(outcome())
green.pop_context()  # fails if another context has become current
check(outcome())
with torch.no_grad():  # the norm is then folded, as in a capture, and rounds otherwise
    want = [model(first()).features]
green.set_context()
check([sp.capture(model, first(), 250_000)(first()).features])
green.pop_context()
"""

ASYNC = """
assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
torch.set_grad_enabled(False)
sp.capture(model, first(), 250_000)  # dropped without a call
gc.collect()
captured = sp.capture(model, first(), 250_000)
for x in first, second, first:
    assert torch.equal(captured(x()).features, model(x()).features)
del captured
gc.collect()
model(second())
torch.cuda.synchronize()
"""


def run_apart(code, **environment):
    subprocess.run([sys.executable, "-c", PRELUDE + code], env=os.environ | environment, check=True, timeout=120)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="this PyTorch has no streams of green contexts")
def test_a_green_context_gives_the_same_bits():
    run_apart(GREEN)


def test_capture_with_the_async_allocator():
    run_apart(ASYNC, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")


def test_other_threads_run_during_a_wait_for_a_count():
    layer, sites = sp.SparseConv3d(4, 4, 3, 2).cuda(), random_sites(500, (12, 14, 16), 2, 0, "cuda")
    layer(sparse(sites, 4))  # loads the kernels, which would wait for the device
    x, busy, ran_meanwhile = sparse(sites, 4), torch.cuda.Event(), []
    other = threading.Timer(0.1, lambda: ran_meanwhile.append(not busy.query()))
    torch.cuda._sleep(2_000_000_000)  # cycles
    busy.record()
    other.start()
    layer(x)
    assert busy.query()
    other.join()
    assert ran_meanwhile == [True]
