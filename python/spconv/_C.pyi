"""The native module. Private: everything here may change.

Functions on features are differentiable to any order. Bad arguments raise ValueError, bad dtypes TypeError.
"""

from collections.abc import Sequence
from typing import TypeVar, overload

import torch
from torch import Tensor

from spconv.pytorch._layers.windowed import Plan
from spconv.pytorch._ops.operations import Convolve, Epilogue

_Sparse = TypeVar("_Sparse")

has_cuda: bool

SUBMANIFOLD: int
REGULAR: int
TRANSPOSED: int

class Geometry:
    """Immutable; one entry for each axis. Hashed by identity, and cannot be pickled."""

    def __init__(
        self,
        kind: int,
        kernel: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        output_padding: Sequence[int],
    ) -> None: ...
    def output_shape(self, shape: Sequence[int]) -> list[int]: ...

class Sites:
    """An immutable copy of int32 or int64 indices, with its index. Its first consumer reports bad coordinates."""

    def __init__(self, indices: Tensor, shape: Sequence[int], batch_size: int) -> None: ...
    @property
    def rows(self) -> int: ...
    @property
    def shape(self) -> list[int]: ...
    @property
    def traceable_indices(self) -> Tensor:
        """One int32 copy, not to be edited. torch.compile cannot call a native method, but can read a property."""
    def validate(self) -> None: ...
    def indices(self) -> Tensor:
        """A fresh int32 copy, which has a version counter even under inference_mode."""

def rows_and_shape(sites: Sites) -> tuple[int, list[int]]: ...

class Rulebook:
    def __init__(self, sites: Sites, geometry: Geometry) -> None: ...
    @staticmethod
    def from_table(table: Tensor, input_rows: int) -> Rulebook:
        """From int32 [taps, output rows], holding input rows or -1. Checks the entries, and has no output sites."""
    @property
    def output_sites(self) -> Sites: ...
    @property
    def input_rows(self) -> int: ...
    @property
    def output_rows(self) -> int: ...
    def table(self) -> Tensor:
        """A copy: int32 [taps, output rows]."""
    def reverse_table(self) -> Tensor:
        """A copy: int32 [taps, input rows]. Of several submanifold duplicates it names the first."""

class Stencil:
    """A box of taps: at kernel position r, the coordinate o reads (o * scale + shift + r * step) / divisor."""

    @overload
    def __init__(self, geometry: Geometry, /) -> None: ...
    @overload
    def __init__(
        self,
        kernel: Sequence[int],
        scale: Sequence[int],
        shift: Sequence[int],
        step: Sequence[int],
        divisor: Sequence[int],
        /,
    ) -> None: ...

def look_up(sites: Sites, coordinates: Tensor, stencils: Sequence[Stencil], /) -> Tensor:
    """int32 [taps, N]: the first row that each of int32 [N, 1 + axes] reads, or -1. They may hold any values."""

def rulebook_onto(input: Sites, output: Sites, stencils: Sequence[Stencil], /) -> Rulebook:
    """Of output rows that share a site, only the first reads anything."""

def sites_have_duplicates(sites: Sites, /) -> bool: ...
def bounds_of(coordinates: Tensor, units: Sequence[int], /) -> tuple[list[int], list[int], list[bool]]:
    """For each column of int32 coordinates: the least, the greatest, and whether all are multiples of its unit."""

def to_indices(coordinates: Tensor, origin: Sequence[int], unit: Sequence[int], /) -> Tensor:
    """(coordinates - origin) / unit, column by column, in int32."""

def to_coordinates(sites: Sites, origin: Sequence[int], unit: Sequence[int], sample_last: bool, /) -> Tensor:
    """origin + unit * indices, which has a version counter even under inference_mode."""

def weight_from_kernel(kernel: Tensor, sizes: Sequence[int], /) -> Tensor:
    """[out, taps, in] from [taps, in, out], whose taps have the first of `sizes` fastest; or from [in, out]."""

class Waiting:
    """A convolution without gradients that has not run yet. It has its own copy of the weight, but not of features."""

    @staticmethod
    def of(
        features: Tensor, kernel: Tensor, sizes: Sequence[int], rulebook: Rulebook, inverse: bool, allow_tf32: bool, /
    ) -> Waiting | None:
        """None if gradients are on, or the call would fail or cast its features."""
    def with_norm(
        self, parameters: dict[str, Tensor | None], buffers: dict[str, Tensor | None], epsilon: float, copies: bool, /
    ) -> Waiting | None:
        """None if it cannot join, or a wrapper has taken a vector out of the norm's dicts.

        Unless it `copies` the vectors, `run` refuses them once they have been edited.
        """
    def with_residual(self, residual: Tensor, /) -> Waiting | None: ...
    def run(self, relu: bool, /) -> Tensor:
        """Gives what it would have given when it was made, whatever modes are on now."""

class PlainCall:
    """A `__call__` for subclasses of `base`, which goes straight to `forward` if `base.__call__` would do no more.

    That is so while it is `original`, and the module's dict and `globals` hold at most empty dicts under these names.
    """

    def __new__(
        cls,
        base: type,
        original: object,
        own_names: tuple[str, ...],
        global_names: tuple[str, ...],
        globals: dict[str, object],
        /,
    ) -> PlainCall: ...
    def runs_only(self, module: object, forward: object, /) -> bool:
        """Whether calling the module would do nothing but run this function."""

class RulebookBuilder:
    """A regular or transposed Rulebook in two halves: work queued between them hides the wait for the row count."""

    def __init__(self, sites: Sites, geometry: Geometry) -> None: ...
    def finish(self) -> Rulebook: ...

class CapacityError(ValueError): ...

class Status:
    """Collects the faults of sites with a capacity. It must outlive the work that reports to it."""

    def check(self, device: torch.device) -> None:
        """Waits for the current stream, and raises the first fault since the last check."""
    def rows(self, name: str) -> int:
        """The rows in use of the named sites, after a check."""

def sites_with_capacity(
    indices: Tensor, shape: Sequence[int], batch_size: int, count: Tensor, name: str, status: Status
) -> Sites:
    """Only the first `count` rows, int32 [1], are in use. Nothing on such sites waits for the device."""

def rulebook_with_capacity(sites: Sites, geometry: Geometry, rows: int, name: str, status: Status) -> Rulebook: ...
def load_voxels(features: Tensor, indices: Tensor, all_features: Tensor, all_indices: Tensor, count: Tensor) -> None:
    """Copies the first two to the start of the next two, and their rows to `count`, in one launch."""

def count_of(sites: Sites) -> Tensor:
    """A copy of the count of sites with a capacity: int32 [1]."""

def set_sites_stream(stream: int) -> None:
    """Lets this thread's layers be captured, with the work that depends on sites alone on this stream. 0 ends that."""

def has_none(names: tuple[str, ...], owner: object) -> bool:
    """True if `vars(owner)` has nothing under these names, or only empty dicts."""

def with_features(x: _Sparse, features: Tensor) -> _Sparse:
    """A shallow copy of a sparse tensor, with a list of its own for its shape."""

def conv(operation: Convolve) -> Tensor:
    """Without its epilogue. Follows autocast, and PyTorch's own TF32 switch."""

def conv_norm(operation: Convolve) -> Tensor:
    """With its epilogue; in one kernel when no batch statistics and no gradient are needed."""

def conv_shortcut(
    layer: object,
    plan: Plan,
    parameters: object,
    backend: object,
    x: _Sparse,
    epilogue: Epilogue | None,
    allow_tf32: bool,
) -> _Sparse | None:
    """The whole result of a layer whose plan has a shortcut, or None if the call is unusual. It may call `_build`."""

def conv_on(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    rulebook: Rulebook,
    inverse: bool,
    gather_scatter: bool,
    allow_tf32: bool,
    weight_is_transposed: bool,
    groups: int = 1,
) -> Tensor:
    """As `conv`, on a rulebook that has no route.

    The weight's shape is [out, *kernel, in / groups]. If it is transposed, its memory is [in, *kernel, out / groups].
    """

def int8_pack(weight: Tensor, /) -> Tensor:
    """int8 [out_channels, taps, in_channels] as int8_conv reads it on any device. That form is not for storing."""

def int8_unpack(packed: Tensor, /) -> Tensor: ...
def int8_conv(
    features: Tensor,
    input_scale: float,
    packed: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    rulebook: Rulebook,
    inverse: bool,
    residual: Tensor | None,
    residual_scale: float | None,
    relu: bool,
    output_scale: float | None,
    like: Tensor,
) -> Tensor:
    """include/spconv/int8.h has the arithmetic. A residual or a result without a scale has the dtype of `like`."""

def int8_quantize(features: Tensor, scale: float, sites: Sites | None = None) -> Tensor:
    """Skips the rows past the count of `sites`."""

def int8_dequantize(features: Tensor, scale: float, like: Tensor, sites: Sites | None = None) -> Tensor: ...
def set_device_to_itself(value: bool) -> bool:
    """Lets this thread's norms, and their gradients, assume that nothing else runs on the GPU. Gives the old value."""

def batch_norm(
    features: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches_tracked: Tensor | None,
    use_batch_statistics: bool,
    momentum: float,
    epsilon: float,
    relu: bool,
) -> Tensor:
    """torch.nn.functional.batch_norm and an optional ReLU. Adds one to batches_tracked, if given."""

def max_pool(features: Tensor, rulebook: Rulebook, floor_at_zero: bool) -> Tensor: ...
def avg_pool(features: Tensor, rulebook: Rulebook) -> Tensor: ...
def sum_pool(features: Tensor, rulebook: Rulebook) -> Tensor: ...
def dense(features: Tensor, sites: Sites, channels_first: bool) -> Tensor: ...
def voxel_grid_shape(voxel_size: Sequence[float], bounds: Sequence[float]) -> list[int]:
    """In xyz order, like the arguments. `bounds` is the lower corner, then the upper."""

def join_rows(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat` of matrices, without a gradient. On the CPU it takes one thread, so it works after a fork."""

def voxelize(
    points: Tensor,
    voxel_size: Sequence[float],
    bounds: Sequence[float],
    max_voxels: int,
    max_points: int,
    pad_with_mean: bool,
    with_ids: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Voxels, zyx coordinates, counts and each point's voxel. Not differentiable."""

def voxel_means(
    points: Tensor,
    ends: Tensor,
    voxel_size: Sequence[float],
    bounds: Sequence[float],
    capacity: int,
    max_points: int,
    like: Tensor,
    max_voxels: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Features in the dtype of `like` and indices, of `capacity` rows, and int32 [1]: how many voxels there are.

    `ends` is int32 [batch]: where each cloud ends. A `max_points` of 0 takes every point. Does not wait for the device.
    """

# The toolbox's kernels, which are not differentiable: _ops/rows.py says what they do, and adds their derivatives.

def take_rows(values: Tensor, rows: Tensor, /) -> Tensor: ...
def blend_rows(values: Tensor, table: Tensor, weights: Tensor, /) -> Tensor: ...
def spread_rows(values: Tensor, table: Tensor, weights: Tensor, count: int, /) -> Tensor:
    """The transpose of blend_rows, onto `count` rows."""

def scale_rows(
    values: Tensor, ids: Tensor, centres: Tensor | None, scales: Tensor, shifts: Tensor | None, /
) -> Tensor: ...
def sort_into_segments(ids: Tensor, count: int, /) -> tuple[Tensor, Tensor]: ...
def sum_segments(values: Tensor, ids: Tensor, order: Tensor, starts: Tensor, mean: bool, /) -> Tensor: ...
def segment_moments(values: Tensor, ids: Tensor, order: Tensor, starts: Tensor, /) -> tuple[Tensor, Tensor]: ...
def max_segments(values: Tensor, order: Tensor, starts: Tensor, with_chosen: bool, /) -> tuple[Tensor, Tensor]: ...
def find_winners(pooled: Tensor, table: Tensor, input_rows: int, output_rows: int, /) -> Tensor: ...
def unpool(
    values: Tensor, winners: Tensor | None, table: Tensor, input_rows: int, output_rows: int, backwards: bool, /
) -> Tensor: ...
def table_of(rulebook: Rulebook) -> Tensor:
    """The table as operators take it. It is no copy, and keeps the rulebook alive."""

def find_rows(sites: Sites, indices: Tensor, /) -> Tensor:
    """int32 [N]: the first row on each of int32 or int64 [N, 1 + ndim], or -1. They may lie outside the grid."""

def find_samples(sites: Sites, /) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's sample; the same with -1 for rows that do not stand for their site; and the latter's segments."""

def locate(
    sites: Sites, positions: Tensor, stride: Sequence[int], features: Tensor | None, normalize: bool, may_wait: bool, /
) -> tuple[Tensor, Tensor, Tensor]:
    """For float64 [N, 1 + ndim]: a table, its weights, and int32 [1]: the first bad position, or -1.

    The table is [1, N], or to interpolate `features` [2^ndim, N]. With `may_wait`, a bad position is an error.
    """

def place_points(points: Tensor, ends: Sequence[int], origin: Sequence[int], /) -> tuple[Tensor, Tensor]:
    """float64 positions and int32 indices, [N, 1 + ndim], of points in cells. `ends` says where each cloud ends."""

def current_stream(tensor: Tensor, /) -> int:
    """The address of the current stream on the tensor's device."""

def chosen_kernel(
    features: Tensor,
    weight: Tensor,
    rulebook: Rulebook,
    inverse: bool,
    gather_scatter: bool,
    allow_tf32: bool = False,
    groups: int = 1,
) -> str:
    """'gather-scatter', 'narrow', 'mma', 'wgmma' or 'depthwise': what conv takes for these arguments."""

class Gpu:
    """What the launchers know of a GPU. This and the two functions below are for tests, and need a build with CUDA."""

    capability: int
    has_wgmma: bool
    multiprocessors: int
    shared_bytes: int
    def __init__(self, capability: int, has_wgmma: bool, multiprocessors: int, shared_bytes: int, /) -> None: ...

def gpu(device: int) -> Gpu:
    """The current device, whose number this is, as it is described."""

def describe_gpus(description: Gpu | None) -> None:
    """While no layer runs: every GPU then takes the kernels, grids and limits that this one would."""

def override_tiling(rows: int, columns: int, splits: int, multiprocessors: int) -> None:
    """For tests, while no layer runs: how the wgmma kernels divide their work. Zero leaves a choice to them."""

def override_choice(kernel: str, row_order: str) -> None:
    """For tests and benchmarks; process-wide. A kernel that cannot do a job is not taken.

    kernel: 'auto', 'narrow', 'mma', 'wgmma' or 'depthwise'. row_order: 'auto', 'natural' or 'sorted'.
    """

def count_pairs(rulebook: Rulebook) -> int:
    """The pairs of an input and an output row, over all taps. Waits for the device."""

def has_duplicates(rulebook: Rulebook) -> bool:
    """True for a submanifold rulebook on duplicate coordinates."""

def is_jit_tracing() -> bool: ...
def pack_hooks() -> list[object]:
    """Those of the saved-tensor hooks that are active, innermost first."""

def may_be_reentrant() -> bool:
    """True in the forward of any autograd Function, and in backward."""

def note_read(sparse: object) -> None:
    """Wherever a checkpoint may be at work, calls `recomputation.guard`."""

def read_features(sparse: object) -> Tensor:
    """`note_read`, and then `sparse._features`."""
