"""The bytecode interpreter, on each version of Python that it lists."""

import shutil
import subprocess
import sys

import follow_samples
import pytest
from blocks import Block, assert_agree, conv, prepared
from torch import nn

import spconv.pytorch as sp
from spconv.pytorch._fuse import interpreter


@pytest.mark.parametrize("version", [f"{major}.{minor}" for major, minor in interpreter.TESTED_VERSIONS])
def test_samples_give_what_python_gives(version):
    python = sys.executable if sys.version.startswith(f"{version}.") else shutil.which(f"python{version}")
    if python is None or subprocess.run([python, "-I", "-c", ""], capture_output=True).returncode:
        pytest.skip(f"there is no python{version} on the PATH")
    subprocess.run([python, "-I", follow_samples.__file__], check=True)


def test_another_version_runs_the_forward_as_written(monkeypatch):
    monkeypatch.setattr(interpreter, "TESTED_VERSIONS", ())
    model = prepared(sp.SparseSequential(Block(), conv(), nn.ReLU()))
    fused = sp.fuse(model)
    assert fused.fusion_report().left == [("0.forward", "it runs on a version of Python whose bytecode is not known")]
    assert [folded.conv for folded in fused.fusion_report().folded] == ["1"]
    assert_agree(fused, model)
