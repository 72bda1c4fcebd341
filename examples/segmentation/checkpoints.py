"""Saving and resuming a run, so that a good checkpoint is never lost and a bad one never used."""

from __future__ import annotations

import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def is_finite(state: Any) -> bool:
    if isinstance(state, dict):
        return all(map(is_finite, state.values()))
    return not isinstance(state, Tensor) or bool(state.isfinite().all())


def save_checkpoint(state: dict[str, Any], path: Path) -> None:
    """Whenever the process dies, and whoever else writes there, `path` is a whole checkpoint."""
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load_checkpoint(path: Path, recipe: dict[str, Any], parts: dict[str, Any]) -> tuple[int, Tensor]:
    """Loads the state of each part. Returns the number of steps done, and the losses."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
            if archive.testzip() is not None:
                raise ValueError("a checksum is wrong")
        state = torch.load(path, "cpu", weights_only=True)
        changes = [f"{name} {state['recipe'][name]}" for name in recipe if state["recipe"][name] != recipe[name]]
        if not changes:
            step, losses = state["step"], state["losses"]
            if step not in range(recipe["steps"] + 1) or losses.shape != (recipe["steps"],):
                raise ValueError("the step or the losses do not fit the run")
            for name, part in parts.items():
                if not is_finite(state[name]):
                    raise ValueError(f"the {name} is not finite")
                part.load_state_dict(state[name])
            return int(step), losses
    except Exception as error:  # loading raises many kinds
        raise ValueError(f"{path} is damaged, or is not a checkpoint of this script") from error
    raise ValueError(f"{path} is from a run with {', '.join(changes)}; give another --out to start afresh")
