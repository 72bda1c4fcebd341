"""The manual: its examples run, its links lead somewhere, and its generated parts are current."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import spconv.pytorch as sp
from spconv._demo.street import street_scan

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = runpy.run_path(str(ROOT / "docs" / "reference.py"))
NEEDS_TRACING = {"compile"}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.stem)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    """In a folder that has a scan, with `torch` and `sp` imported. Code generation is left to other tests."""
    if page.stem in NEEDS_TRACING and torch.__version__ < (2, 11):
        pytest.skip("sparse layers enter graphs from PyTorch 2.11")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "compile", lambda *a, run=torch.compile, **k: run(*a, **k, backend="eager"))
    points = street_scan()
    points[(abs(points[:, :2] - [6, 0]) < 1).all(1)].tofile("000001.bin")
    names = {"torch": torch, "sp": sp, "__name__": page.stem}
    for number, code in enumerate(examples(page), 1):
        exec(compile(code, f"{page.name}, example {number}", "exec"), names)


def test_every_public_name_has_a_docstring():
    names = [(path, *named) for path in REFERENCE["MODULES"] for named in REFERENCE["public_names"](path)]
    assert len(names) > 150
    assert [(path, name) for path, name, value in names if not value.__doc__] == []


@pytest.mark.skipif(torch.__version__ < (2, 11) or torch.__version__ >= (2, 12), reason="it shows PyTorch's signatures")
def test_generated_files_are_current():
    assert (ROOT / "docs" / "reference.md").read_text() == REFERENCE["reference"](), "run make docs"
    figure = runpy.run_path(str(ROOT / "docs" / "figure.py"))["figure"]
    assert (ROOT / "docs" / "tutorial.svg").read_text() == figure(), "run make docs"


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []
