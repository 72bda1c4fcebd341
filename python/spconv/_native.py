"""Imports the native module, which works only with the PyTorch that it was built against."""

import sys
from pathlib import Path

import torch  # loads the libraries that the module links to

import spconv


def _needs_rebuilding(cause: str) -> ImportError:
    return ImportError(
        f"{cause}. To build it against the PyTorch that is installed, run this in spconv's source folder:\n"
        f"    {sys.executable} -m pip install --no-build-isolation --no-deps --force-reinstall ."
    )


# Compared before loading, because a mismatch that the linker misses can crash. setup.py writes the file.
_record = Path(__file__).with_name("_built_for.txt")
if _record.exists() and (_built_for := _record.read_text()) != str(torch.__version__):
    raise _needs_rebuilding(f"spconv was built for PyTorch {_built_for}, but this is PyTorch {torch.__version__}")

# A wheel has a binding for each of several releases, in folders named after them.
_bindings = Path(__file__).with_name("_bindings")
if _bindings.exists():
    _versions = [path.name for path in _bindings.iterdir()]
    if str(torch.__version__) not in _versions:
        _served = ", ".join(sorted(_versions, key=torch.torch_version.TorchVersion))
        raise _needs_rebuilding(
            f"this wheel of spconv is for PyTorch {_served}, but this is PyTorch {torch.__version__}. "
            "Install one of those, or build spconv"
        )
    spconv.__path__.append(str(_bindings / torch.__version__))

try:
    import spconv._C as _C
except ImportError as error:
    raise _needs_rebuilding(f"spconv's native module cannot be loaded ({error})") from None

__all__ = ["_C"]
