"""Writes reference.md from the docstrings of the public names."""

import enum
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODULES = [
    "spconv.pytorch",
    *(f"spconv.pytorch.{name}" for name in "core conv pool modules functional ops spatial tables hash utils".split()),  # noqa: SIM905
    *(f"spconv.{name}" for name in ("core", "models", "utils", "test_utils")),
    "spconv",
    *(f"spconv.{name}" for name in ("conv", "pool", "functional", "ops")),
]
HEAD = """# Reference

`make docs` writes this page from the docstrings. [API rules](api.md) has what the layers share. A class that exists for
several numbers of axes is shown for three. The modules from `spconv` on are the API of spconv 1.x.
"""


def public_names(path: str) -> Iterator[tuple[str, Any]]:
    module = importlib.import_module(path)
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
    for name in getattr(module, "__all__", own):
        if not name.startswith("_") and callable(value := getattr(module, name)):
            yield name, value


def members(kind: type) -> Iterator[tuple[str, Any]]:
    """The methods and properties that the package gives a class, and describes."""
    for name in dir(kind):
        owner = next((base for base in kind.__mro__ if name in vars(base)), object)
        is_public = not name.startswith("_") or name == "__call__"
        is_inherited = owner is not kind and not owner.__name__.startswith("_")
        is_inherited |= name.startswith("register_full_backward") and kind.__name__ != "SparseModule"
        if is_public and owner.__module__.startswith("spconv") and not is_inherited:
            member = getattr(kind, name)
            if (callable(member) or isinstance(member, property)) and member.__doc__:
                yield name, member


def signature(name: str, value: Any) -> str:
    if isinstance(value, (property, enum.EnumMeta)) or (inspect.isclass(value) and issubclass(value, Exception)):
        return name
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values() if p.name != "self"
    ]
    return name + re.sub(r"<([\w.]+): \d+>", r"\1", str(inspect.Signature(parameters)))


def markdown(docstring: str) -> str:
    """Sections such as "Args:" become lists, and "Example:" a block of code."""

    def section(match: re.Match[str]) -> str:
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title == "Example":
            return f"```python\n{body}\n```\n\n"
        if title == "Returns":
            return f"Returns: {body}\n\n"
        return re.sub(r"^(\S[^:]*):", r"- `\1`:", body, flags=re.M) + "\n\n"

    return re.sub(r"^(\w+):\n((?:    .*\n|\n)+)", section, inspect.cleandoc(docstring) + "\n", flags=re.M).strip()


def entry(name: str, value: Any) -> str:
    head = textwrap.fill(signature(name, value), 116, subsequent_indent="    ")
    parts = [f"### {name}", f"```text\n{head}\n```", markdown(value.__doc__)]
    if isinstance(value, enum.EnumMeta):
        parts.append("Members: " + ", ".join(f"`{member}`" for member in value.__members__) + ".")
    elif inspect.isclass(value):
        parts += [f"**`{signature(*member)}`** {markdown(member[1].__doc__)}" for member in members(value)]
    return "\n\n".join(parts)


def reference() -> str:
    parts, shown = [HEAD.strip()], set()
    for path in MODULES:
        parts.append(f"## {path}")
        names = dict(public_names(path))
        for name, value in names.items():
            if value not in shown and not (re.search(r"[124]d$", name) and f"{name[:-2]}3d" in names):
                parts.append(entry(name, value))
            shown.add(value)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference())
