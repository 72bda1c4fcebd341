"""Constants of spconv 2.x."""

import re

import torch

PYTORCH_VERSION: list[int] = [int(number) for number in re.findall(r"\d+", torch.__version__)[:3]]
"""Major, minor and patch."""
