"""The module paths that stored pickles name, and where their contents are now. An entry is never removed."""

import importlib
import sys

_MOVED = {
    "_capture": "_deploy.capture",
    "_checkpoint": "_layers.checkpoint",
    "_entries": "_sparse.entries",
    "_export": "_deploy.export",
    "_layer": "_layers.windowed",
    "_onto": "_toolbox.onto",
    "_points": "_toolbox.points",
    "_quantize": "_toolbox.cells",
    "_report": "_profile.report",
    "_samples": "_toolbox.samples",
    "_sites": "_sparse.sites",
    "_unpool": "_toolbox.unpool",
    "_voxelize": "_layers.voxelize",
    "_window": "_sparse.window",
}

for _old, _new in _MOVED.items():
    sys.modules[f"spconv.pytorch.{_old}"] = importlib.import_module(f"spconv.pytorch.{_new}")
