"""What `capture` and `export` stand on: a model with fixed buffers and capacities, proved safe to run on them."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from spconv._native import _C
from spconv.pytorch._deploy.inputs import Clouds, Voxels
from spconv.pytorch._deploy.run import INPUT, POINTS, PaddedSites, Run
from spconv.pytorch._layers.voxelize import Voxelize, as_clouds
from spconv.pytorch._sparse.window import Window
from spconv.pytorch.core import SparseConvTensor
from spconv.pytorch.utils import _limit

_HEADROOM = 1.25
_LEAST_ROWS = 2  # one row would broadcast


class Trace:
    """A model, the buffers that hold its input, and the capacity of each set of sites that it makes."""

    def __init__(
        self,
        model: nn.Module,
        example: Any,
        max_voxels: int,
        max_points: int | None,
        capacities: Mapping[str, int] | None,
    ) -> None:
        """Runs nothing yet; `checked_run` does."""
        _check_model(model)
        self.model = model
        self.max_voxels = max(_limit("max_voxels", max_voxels), _LEAST_ROWS)
        self.capacities = {
            name: max(_limit(f"the capacity of {name}", rows), _LEAST_ROWS) for name, rows in (capacities or {}).items()
        }
        self.status = _C.Status()
        self._example = example
        voxelizes = any(isinstance(module, Voxelize) for module in model.modules())
        if isinstance(example, Mapping) or (isinstance(example, (list, tuple)) and not voxelizes):
            raise TypeError(
                f"the example is a {type(example).__name__}, but must be a SparseConvTensor, or points for a model "
                "that begins with a Voxelize. Wrap the model in a module that takes a SparseConvTensor: see "
                '"A framework\'s backbone" in docs/deployment.md'
            )
        self.inputs: Voxels | Clouds
        with torch.inference_mode(False), torch.no_grad():
            if isinstance(example, SparseConvTensor):
                if max_points is not None:
                    raise ValueError("max_points is for a model that takes points, but the example is a sparse tensor")
                self.inputs = Voxels(example, self.max_voxels)
            else:
                as_clouds(example)
                if max_points is None or not voxelizes:
                    raise ValueError("a model that takes points needs max_points, and a Voxelize as its first layer")
                self.inputs = Clouds(example, _limit("max_points", max_points))
        self._max_points = max_points
        for name, argument, limit in (INPUT, "max_voxels", max_voxels), (POINTS, "max_points", max_points):
            if limit is not None and (rows := self.capacities.pop(name, None)) not in (None, max(limit, _LEAST_ROWS)):
                raise ValueError(
                    f"capacities gives {name!r} {rows} rows, but {argument} is {limit}. Make them equal, or leave "
                    f"{name!r} out"
                )
        kind = self.inputs.device.type
        self.autocast: dict[str, Any] = {
            "device_type": kind,
            "dtype": torch.get_autocast_dtype(kind),
            "enabled": torch.is_autocast_enabled(kind),
        }

    def run(self, keeps_steps: bool = False) -> Run:
        """On whatever the buffers hold. Faults that the device finds are left in `status`."""
        return Run(self, keeps_steps)

    def checked_run(self, keeps_steps: bool = False) -> Run:
        """On the example: settles the capacities, and raises whatever is wrong with them, the example or the model."""
        run = self._finished_run(keeps_steps, self._example)
        names = [sites.name for sites in run.sites if sites.window is not None]
        if unknown := self.capacities.keys() - names:
            raise ValueError(f"capacities names {sorted(unknown)}, but the layers that create sites are {names}")
        self.capacities = {name: self.capacities[name] for name in names}

        # Python sees a capacity where it asks for a count of rows, so runs with others must do the same.
        larger = {name: rows + 1 for name, rows in self.capacities.items()}
        other = Trace(self.model, self._example, self.max_voxels + 1, self._max_points, larger)
        _compare(run, other._finished_run(keeps_steps, self._example))  # PyTorch detaches a tensor that a step holds

        # The smallest are on the other side of any threshold. Their input stays empty, so that none overflows.
        other = Trace(self.model, self._example, _LEAST_ROWS, self._max_points, dict.fromkeys(names, _LEAST_ROWS))
        try:
            twin = other._finished_run(keeps_steps)
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:
            raise run.refusal(f"using the number of rows, so that the model fails with {_LEAST_ROWS},") from error
        _compare(run, twin)
        self._example = None
        return run

    def capacity(self, name: str, parent: PaddedSites, window: Window) -> int:
        """Unless given: the example's rows here, scaled as `max_voxels` is to its voxels, with headroom."""
        if name not in self.capacities:
            self.status.check(self.inputs.device)
            voxels = self.status.rows(INPUT)
            if voxels == 0:
                raise ValueError(f"the example has no voxels, so capacities must give the rows of {name!r}")
            indices = _C.Sites.indices(parent.native)[: self.status.rows(parent.name)]
            rows = _C.Rulebook(_C.Sites(indices, parent.shape, parent.batch_size), window.native).output_rows
            wanted = math.ceil(_HEADROOM * rows * self.max_voxels / voxels) + 256  # small counts vary the most
            self.capacities[name] = max(min(wanted, _most_rows(parent, window)), _LEAST_ROWS)
        return self.capacities[name]

    def _finished_run(self, keeps_steps: bool, example: Any = None) -> Run:
        if example is not None:
            with torch.inference_mode(False), torch.no_grad():
                self.inputs.load(example)
        try:
            run = self.run(keeps_steps)
        except BaseException:
            if self.inputs.device.type == "cuda":  # kernels may yet write to the status
                torch.cuda.synchronize(self.inputs.device)
            raise
        self.status.check(self.inputs.device)
        return run


def _compare(run: Run, twin: Run) -> None:
    twin.release()
    for ours, theirs in zip(run.constants, twin.constants, strict=True):  # each ends with its result
        if ours != theirs:
            raise run.refusal(f"using the number of rows, in {ours[0]} or in a branch before it,")


def _most_rows(parent: PaddedSites, window: Window) -> int:
    steps = [stride // math.gcd(stride, d) for stride, d in zip(window.stride, window.dilation, strict=True)]
    reach = (
        window.kernel if window.kind == _C.TRANSPOSED else map(math.ceil, map(operator.truediv, window.kernel, steps))
    )
    cells = parent.batch_size * math.prod(window.native.output_shape(parent.shape))
    return min(parent.rows * math.prod(reach), cells)


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, got {type(model).__name__}")
    for name, module in model.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and (module.training or module.running_mean is None):
            raise ValueError(
                f"{name or 'the model'} normalizes by batch statistics, which padding rows would enter. Call eval() on "
                "the model; its norms need running statistics"
            )
