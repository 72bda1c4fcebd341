"""Builds the native module with CMake, against the PyTorch that this interpreter imports.

docs/install.md lists the environment variables that steer it.
"""

from __future__ import annotations

import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import SetupError

ROOT = Path(__file__).resolve().parent
OLDEST_CAPABILITY = 75
WITHOUT_A_GPU = "7.5;8.0+PTX;9.0"
IN_A_WHEEL = [(7, 5), (8, 0), (8, 6), (8, 7), (8, 9), (9, 0), (10, 0), (12, 0)]
NAMED_ARCHITECTURES = {  # as PyTorch reads them
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0;5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0;6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;10.3;12.0;12.1+PTX",
    "Blackwell+Tegra": "11.0",
}


def say(message: str) -> None:
    print(f"spconv: {message}", file=sys.stderr, flush=True)


def cmake_architectures(arch_list: str) -> str:
    """CMake's spelling of a TORCH_CUDA_ARCH_LIST."""
    expanded = ";".join(NAMED_ARCHITECTURES.get(word, word) for word in arch_list.replace(";", " ").split())
    targets = set()
    for entry in filter(None, expanded.split(";")):
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
        if match is None:
            raise SetupError(f"TORCH_CUDA_ARCH_LIST has entries such as 8.6 or 9.0+PTX, not {entry!r}")
        capability = int(match[1] + match[2])
        if capability < OLDEST_CAPABILITY:  # containers often come with a long list
            say(f"leaving out compute capability {entry}")
            if match[3]:  # which was to serve every later GPU
                targets.add(f"{OLDEST_CAPABILITY}-virtual")
            continue
        targets.add("90a-real" if capability == 90 else f"{capability}-real")  # wgmma exists only in sm_90a
        if match[3]:
            targets.add(f"{capability}-virtual")
    if not any(target.endswith("-real") for target in targets):
        raise SetupError(f"spconv needs compute capability 7.5 or later, not {arch_list}; SPCONV_CUDA=0 omits CUDA")
    return ";".join(sorted(targets))


def toolkit_capabilities(nvcc: str) -> list[tuple[int, int]]:
    listed = subprocess.check_output([nvcc, "--list-gpu-arch"], text=True)
    return sorted(divmod(int(number), 10) for number in re.findall(r"compute_(\d+)", listed))


def native_arch_list(nvcc: str) -> str:
    """The GPUs present, with PTX for the newest. One that the toolkit does not know gets PTX of the last before it."""
    import torch

    present = sorted({torch.cuda.get_device_capability(device) for device in range(torch.cuda.device_count())})
    known = toolkit_capabilities(nvcc)
    entries = []
    for gpu in present:
        major, minor = max((each for each in known if each <= gpu), default=gpu)
        entries.append(f"{major}.{minor}" + ("+PTX" if gpu == present[-1] or gpu != (major, minor) else ""))
    return ";".join(entries) or WITHOUT_A_GPU


def wheel_arch_list(nvcc: str) -> str:
    """Every GPU that the toolkit knows, with PTX for later ones."""
    known = toolkit_capabilities(nvcc)
    return ";".join(f"{major}.{minor}" for major, minor in IN_A_WHEEL if (major, minor) in known) + "+PTX"


def cuda_options(default_arch_list: Callable[[str], str] = native_arch_list) -> dict[str, str]:
    import torch
    from torch.utils.cpp_extension import CUDA_HOME

    wanted = os.environ.get("SPCONV_CUDA", "")
    if wanted not in ("", "0", "1"):
        raise SetupError(f"SPCONV_CUDA must be 0 or 1, not {wanted!r}")
    nvcc = CUDA_HOME and shutil.which("nvcc", path=Path(CUDA_HOME, "bin"))
    if wanted == "0" or torch.version.cuda is None or not nvcc:
        lacking = f"PyTorch {torch.__version__} has no CUDA" if torch.version.cuda is None else "nvcc was not found"
        if wanted == "1":
            raise SetupError(f"SPCONV_CUDA is 1, but {lacking}")
        say(f"building for the CPU only, because {'SPCONV_CUDA is 0' if wanted else lacking}")
        return {"SPCONV_CUDA": "OFF"}

    # PyTorch's streams and cuBLAS handles mean nothing to the libraries of another major version.
    toolkit = subprocess.check_output([nvcc, "--version"], text=True).partition("release ")[2].partition(",")[0]
    if toolkit.split(".")[0] != torch.version.cuda.split(".")[0]:
        raise SetupError(
            f"{nvcc} is CUDA {toolkit}, but PyTorch {torch.__version__} uses CUDA {torch.version.cuda}. Point "
            "CUDA_HOME at a toolkit of PyTorch's major version; or install a PyTorch for this toolkit (on PyPI, 2.10 "
            "is the last for CUDA 12) and use pip's --no-build-isolation; or set SPCONV_CUDA=0 for the CPU only"
        )

    arch_list = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip() or default_arch_list(nvcc)
    architectures = cmake_architectures(native_arch_list(nvcc) if arch_list == "native" else arch_list)
    say(f"building with CUDA {toolkit} for {architectures}")
    return {"SPCONV_CUDA": "ON", "CMAKE_CUDA_COMPILER": nvcc, "CMAKE_CUDA_ARCHITECTURES": architectures}


def find_tool(name: str) -> str:
    # The environment's own scripts count even when it is not activated.
    path = shutil.which(name, path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    if path is None:
        raise SetupError(f"{name} was not found; install it with: {sys.executable} -m pip install {name}")
    return path


def run_cmake(*arguments: str) -> None:
    if subprocess.run([find_tool("cmake"), *arguments]).returncode != 0:
        raise SetupError("CMake failed; its own messages are above")


def configure(folder: Path, options: dict[str, str]) -> None:
    arguments = ["-S", str(ROOT), "-B", str(folder), "-GNinja", *(f"-D{k}={v}" for k, v in options.items())]

    # The folder is kept for the next build, but CMake's cache does not survive a change of toolchain.
    record = folder / "configure.txt"
    if not record.exists() or record.read_text() != repr(arguments):
        record.unlink(missing_ok=True)
        run_cmake(*arguments, "--fresh")
        record.write_text(repr(arguments))


def build(folder: Path) -> None:
    jobs = os.environ.get("MAX_JOBS", str(len(os.sched_getaffinity(0))))
    run_cmake("--build", str(folder), "--target", "_C", "--parallel", jobs)


def copy_library(source: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / source.name).unlink(missing_ok=True)  # a running process may have the old one mapped
    shutil.copy(source, folder)


def version_for_wheel(torch_folder: Path, cuda: str) -> str:
    """The version of the PyTorch in this folder, if it can share a core that is built for this CUDA."""
    described = runpy.run_path(str(torch_folder / "version.py"))
    version = described["__version__"]
    if tuple(map(int, version.split(".")[:2])) < (2, 7):
        raise SetupError(f"a wheel serves PyTorch 2.7 and later, which have one C++ ABI, not {version}")
    if str(described["cuda"]).split(".")[0] != cuda.split(".")[0]:
        raise SetupError(f"the wheel is for CUDA {cuda}, but PyTorch {version} uses CUDA {described['cuda']}")
    return version


class CMakeBuild(build_ext):
    def run(self) -> None:
        try:
            import torch
        except ModuleNotFoundError as error:
            raise SetupError(f"a build without isolation needs PyTorch installed first ({error})") from error

        folder = ROOT / os.environ.get("SPCONV_BUILD_DIR", "build/extension")
        module = Path(self.get_ext_fullpath("spconv._C"))
        torch_folders = os.environ.get("SPCONV_WHEEL_TORCH_DIRS")
        if torch_folders:
            self.build_for_wheel(folder, module, map(Path, torch_folders.split(os.pathsep)), torch.version.cuda)
            return

        options = {
            "SPCONV_PYTHON": "ON",
            "Python_EXECUTABLE": sys.executable,
            "SPCONV_TORCH_DIR": str(Path(torch.__file__).parent),
            "SPCONV_TORCH_VERSION": str(torch.__version__),
            "SPCONV_TORCH_CXX11_ABI": str(int(torch.compiled_with_cxx11_abi())),
            "CMAKE_MAKE_PROGRAM": find_tool("ninja"),
            **cuda_options(),
        }
        configure(folder, options)
        build(folder)
        copy_library(folder / module.name, module.parent)
        module.with_name("_built_for.txt").write_text(torch.__version__)

    def build_for_wheel(self, folder: Path, module: Path, torch_folders: Iterable[Path], cuda: str | None) -> None:
        """The core once, and a binding for each PyTorch."""
        options = {
            "SPCONV_PYTHON": "ON",
            "SPCONV_WHEEL": "ON",
            "Python_EXECUTABLE": sys.executable,
            "CMAKE_MAKE_PROGRAM": find_tool("ninja"),
            **cuda_options(wheel_arch_list),
        }
        versions = {each: version_for_wheel(each, str(cuda)) for each in torch_folders}
        configure(folder, options)
        for torch_folder, version in versions.items():
            say(f"building the binding for PyTorch {version}")
            run_cmake(f"-DSPCONV_TORCH_DIR={torch_folder}", f"-DSPCONV_TORCH_VERSION={version}", str(folder))
            build(folder)
            copy_library(folder / module.name, module.parent / "_bindings" / version)
        copy_library(folder / "libspconv.so", module.parent)


if __name__ == "__main__":
    setup(ext_modules=[Extension("spconv._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
