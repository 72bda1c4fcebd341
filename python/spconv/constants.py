"""Switches of spconv 2.x. They are read when used, so they may be assigned at any time."""

import os

SPCONV_ALLOW_TF32: bool = False
"""Lets fp32 convolutions multiply in TF32, as `torch.backends.cuda.matmul.allow_tf32` does."""

SAVED_WEIGHT_LAYOUT: str = os.environ.get("SPCONV_SAVED_WEIGHT_LAYOUT", "")
"""'KRSC', 'RSKC' or 'RSCK': the layout of checkpoints whose shapes do not show it."""

SPCONV_OUTSIDE_GRID: str = os.environ.get("SPCONV_OUTSIDE_GRID") or "error"
"""'error' refuses a row whose coordinates lie outside the grid. 'keep' makes it a row without neighbours."""

# Frameworks read and write these. They change nothing here.
SPCONV_USE_DIRECT_TABLE: bool = True
SPCONV_FX_TRACE_MODE: bool = os.environ.get("SPCONV_FX_TRACE_MODE") == "1"
ALL_WEIGHT_IS_KRSC: bool = True
FILTER_HWIO: bool = False
