"""What setup.py chooses, and what an import says when the native module does not fit."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

import spconv._native

SETUP = runpy.run_path(str(Path(__file__).parents[3] / "setup.py"))
SetupError = SETUP["SetupError"]


@pytest.mark.parametrize(
    ("arch_list", "expected"),
    [
        ("9.0", "90a-real"),
        ("9.0a+PTX", "90-virtual;90a-real"),
        ("8.6 12.0;8.6", "120-real;86-real"),
        ("6.1;7.0;7.5", "75-real"),
        ("7.0+PTX;7.5", "75-real;75-virtual"),
        ("Ampere", "80-real;86-real;86-virtual"),
        ("Ampere+Tegra", "87-real"),
        ("Maxwell+Tegra;Pascal Volta Turing", "75-real;75-virtual"),
    ],
)
def test_architectures(arch_list, expected):
    assert SETUP["cmake_architectures"](arch_list) == expected


@pytest.mark.parametrize(("arch_list", "cause"), [("sm_90", "not 'sm_90'"), ("7.0", "7.5 or later")])
def test_bad_architectures(arch_list, cause):
    with pytest.raises(SetupError, match=cause):
        SETUP["cmake_architectures"](arch_list)


@pytest.fixture
def options(tmp_path, monkeypatch):
    """setup.py's CUDA options on a machine with these CUDA versions, or None, and these GPUs."""

    def options(nvcc, pytorch, gpus=(), **environment):
        if nvcc is not None:
            script = tmp_path / "bin" / "nvcc"
            script.parent.mkdir(exist_ok=True)
            known = " ".join(f"compute_{number}" for number in (100, 75, 80, 86, 89, 90))
            script.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {nvcc}, V{nvcc}.88 {known}'\n")
            script.chmod(0o755)
        monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", nvcc and str(tmp_path))
        monkeypatch.setattr("torch.version.cuda", pytorch)
        monkeypatch.setattr("torch.cuda.device_count", gpus.__len__)
        monkeypatch.setattr("torch.cuda.get_device_capability", gpus.__getitem__)
        for name in ("SPCONV_CUDA", "TORCH_CUDA_ARCH_LIST"):
            monkeypatch.setenv(name, environment.get(name, ""))
        return SETUP["cuda_options"]()

    return options


@pytest.mark.parametrize(
    ("gpus", "arch_list", "expected"),
    [
        ([(8, 9)], "7.5", "75-real"),
        ([(9, 0), (8, 9), (9, 0)], "", "89-real;90-virtual;90a-real"),
        ([(8, 6)], "native", "86-real;86-virtual"),
        ([(6, 1), (12, 0)], "", "100-real;100-virtual"),  # too old for spconv, and too new for the toolkit
        ([], "", "75-real;80-real;80-virtual;90a-real"),
        ([], "native", "75-real;80-real;80-virtual;90a-real"),
    ],
)
def test_builds_for_the_list_or_the_gpus_or_a_default(options, gpus, arch_list, expected):
    assert options("13.0", "13.2", gpus, TORCH_CUDA_ARCH_LIST=arch_list)["CMAKE_CUDA_ARCHITECTURES"] == expected


@pytest.mark.parametrize(
    ("nvcc", "pytorch", "cause"), [(None, "13.0", "nvcc was not found"), ("13.0", None, "no CUDA")]
)
def test_builds_for_the_cpu_and_says_why(options, capsys, nvcc, pytorch, cause):
    assert options(nvcc, pytorch) == {"SPCONV_CUDA": "OFF"}
    assert cause in capsys.readouterr().err.partition("for the CPU only")[2]
    with pytest.raises(SetupError, match=cause):
        options(nvcc, pytorch, SPCONV_CUDA="1")


def test_toolkit_of_another_major_version(options):
    with pytest.raises(SetupError, match=r"is CUDA 12\.8, but PyTorch .* uses CUDA 13\.0"):
        options("12.8", "13.0")
    assert options("12.8", "13.0", SPCONV_CUDA="0") == {"SPCONV_CUDA": "OFF"}


@pytest.mark.parametrize(
    ("built_for", "cause"),
    [("2.0.1+cpu", r"built for PyTorch 2\.0\.1\+cpu, but this is PyTorch"), (torch.__version__, "cannot be loaded")],
)
def test_import_error_prints_the_command(tmp_path, monkeypatch, built_for, cause):
    (tmp_path / "_built_for.txt").write_text(built_for)
    monkeypatch.setitem(sys.modules, "spconv._C", None)  # importing it now fails
    with pytest.raises(ImportError, match=f"{cause}.*\n.* pip install --no-build-isolation"):
        runpy.run_path(shutil.copy(spconv._native.__file__, str(tmp_path)))


def test_a_wheel_has_the_gpus_that_the_toolkit_knows(options, tmp_path):
    options("13.0", "13.0")
    assert SETUP["wheel_arch_list"](str(tmp_path / "bin" / "nvcc")) == "7.5;8.0;8.6;8.9;9.0;10.0+PTX"


@pytest.mark.parametrize(
    ("version", "cuda", "cause"),
    [("2.6.0", "13.0", "2.7 and later"), ("2.10.0", "12.8", "uses CUDA 12.8"), ("2.11.0+cpu", None, "uses CUDA None")],
)
def test_a_wheel_refuses_a_pytorch_that_cannot_share_its_core(tmp_path, version, cuda, cause):
    (tmp_path / "version.py").write_text(f"__version__ = {version!r}\ncuda = {cuda!r}\n")
    with pytest.raises(SetupError, match=cause):
        SETUP["version_for_wheel"](tmp_path, "13.0")


@pytest.fixture
def import_from_wheel(tmp_path, monkeypatch):
    """Imports a stand-in for a wheel, whose bindings know their version, beside this version of PyTorch."""
    for version in ("2.9.1+cu130", "2.11.0+cu130"):
        (tmp_path / "_bindings" / version).mkdir(parents=True)
        (tmp_path / "_bindings" / version / "_C.py").write_text(f"version = {version!r}")

    def import_from_wheel(version):
        monkeypatch.setattr("torch.__version__", version)
        monkeypatch.setattr("spconv.__path__", [str(tmp_path)])
        monkeypatch.delattr(spconv, "_C")
        monkeypatch.delitem(sys.modules, "spconv._C")
        return runpy.run_path(shutil.copy(spconv._native.__file__, str(tmp_path)))["_C"]

    return import_from_wheel


@pytest.mark.parametrize("version", ["2.9.1+cu130", "2.11.0+cu130"])
def test_a_wheel_picks_the_binding(import_from_wheel, version):
    assert import_from_wheel(version).version == version


@pytest.mark.parametrize("version", ["2.10.0+cu130", "2.11.1+cu130", "2.11.0+cpu"])
def test_a_wheel_names_the_releases_that_it_serves(import_from_wheel, version):
    with pytest.raises(ImportError, match=r"for PyTorch 2\.9\.1\+cu130, 2\.11\.0\+cu130, but this is PyTorch 2\.1"):
        import_from_wheel(version)
