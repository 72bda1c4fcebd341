"""Blocks that networks are built from."""

from MinkowskiEngine.modules import resnet_block

__all__ = ["resnet_block"]
