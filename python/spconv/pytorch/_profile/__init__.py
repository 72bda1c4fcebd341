"""Timing each layer where it runs."""

from spconv.pytorch._profile.timing import profile

__all__ = ["profile"]
