"""The package's shape: imports point one way, and private PyTorch names stand in one module."""

import ast
import graphlib
import re
from pathlib import Path

import torch

import spconv

ROOT = Path(spconv.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix("__init__").rstrip("."): ast.parse(
        path.read_text()
    )
    for path in ROOT.rglob("*.py")
}

# From the bottom up. A module belongs to the longest prefix that it has, and imports nothing from a later level.
LEVELS = [
    ["_native", "core", "constants", "pytorch._torch_compat"],
    ["pytorch._sparse"],
    ["pytorch._ops"],
    ["pytorch.core"],
    ["pytorch"],  # the layers: upstream's modules, _layers and _toolbox
    ["pytorch._deploy", "pytorch._fuse", "pytorch._int8", "pytorch._profile"],
    ["pytorch._moved", ""],
]
PACKAGES = ("", "pytorch")  # which only gather public names


def level_of(module):
    matches = [
        (len(p), i) for i, level in enumerate(LEVELS) for p in level if not p or f"{module}.".startswith(f"{p}.")
    ]
    return max(matches)[1]


def imports_of(node, in_function=False):
    """The package's modules that are imported at run time, each with whether a function does that."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "spconv":
        parent = node.module.partition(".")[2]
        for name in node.names:
            child = f"{parent}.{name.name}".lstrip(".")
            yield child if child in MODULES else parent, in_function
    for child in ast.iter_child_nodes(node):
        yield from imports_of(child, in_function or isinstance(node, ast.FunctionDef))


IMPORTS = {module: set(imports_of(tree)) for module, tree in MODULES.items() if module not in PACKAGES}


def test_imports_point_down():
    upward = [(a, b) for a, imports in IMPORTS.items() for b, _ in imports if level_of(b) > level_of(a)]
    assert upward == []


def test_there_is_no_cycle_but_the_one_that_loads_the_compiler_late():
    late = {(a, b) for a, imports in IMPORTS.items() for b, is_late in imports if is_late and a.startswith("pytorch")}
    assert late == {("pytorch._ops.backend", "pytorch._ops.symbolic")}
    graph = {a: {b for b, _ in imports if (a, b) not in late} for a, imports in IMPORTS.items()}
    graphlib.TopologicalSorter(graph).prepare()


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_torch_names(tree):
    members = {name for name in (*dir(torch.nn.Module()), *dir(torch.Tensor), "_schema") if is_private(name)}
    # Hooks that PyTorch asks subclasses to override, and names that our own classes have too.
    members -= {"_load_from_state_dict", "_get_name", "_apply", "_indices", "_values"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            path = ast.unparse(node)
            if node.attr in members or (path.startswith(("torch.", "nn.")) and is_private(node.attr)):
                yield path
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            for name in node.names:
                path = f"{getattr(node, 'module', '')}.{name.name}".lstrip(".")
                if path.startswith("torch.") and any(map(is_private, path.split("."))):
                    yield path


def test_private_pytorch_names_stand_in_one_module():
    found = {module: names for module, tree in MODULES.items() if (names := set(private_torch_names(tree)))}
    assert found.pop("pytorch._torch_compat") >= {"tensor._version", "torch._check", "torch.utils._pytree"}
    assert found == {}


def test_every_kernel_begins_by_waiting_for_earlier_ones():
    """One that did not would race with them, and only now and then."""
    checkout = Path(__file__).parents[2]
    text = "".join(path.read_text() for folder in ("cuda", "src") for path in (checkout / folder).rglob("*.*"))
    kernels = re.findall(r"__global__[^{]*?(\w+)\([^()]*\) \{\s*(?:cuda::)?(\w*)", text)
    assert len(kernels) == text.count("__global__")
    assert [name for name, first in kernels if first != "wait_for_earlier_kernels"] == ["probe"]
