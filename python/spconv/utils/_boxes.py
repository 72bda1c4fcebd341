"""Overlap of upright and rotated 2-D boxes, and greedy non-maximum suppression, in NumPy."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

_Array = NDArray[Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_PAIRS_AT_ONCE = 4096


def _also_takes(**keywords: str) -> Callable[[_Function], _Function]:
    """Accepts each of these keywords for the one that it maps to: spconv's releases differ in them."""

    def decorate(function: _Function) -> _Function:
        @wraps(function)
        def call(*args: Any, **given: Any) -> Any:
            for other, own in keywords.items():
                if other in given and own not in given:
                    given[own] = given.pop(other)
            return function(*args, **given)

        return cast(_Function, call)

    return decorate


def _cross(a: _Array, b: _Array) -> _Array:
    product: _Array = a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
    return product


def _signed_area(polygons: _Array) -> _Array:
    local = polygons - polygons[:, :1]
    return _cross(local, np.roll(local, -1, 1)).sum(1) / 2  # type: ignore[no-any-return]


def _clip(polygons: _Array, start: _Array, direction: _Array) -> _Array:
    """Keeps what lies to the left of each polygon's line. All are [pairs, vertices, 2].

    A vertex on the right moves to `start`: a path along the line encloses nothing, so any point of it will do. Every
    edge then gives two vertices, and the arrays stay rectangular.
    """
    side = _cross(direction, polygons - start)[..., None]
    following, following_side = np.roll(polygons, -1, 1), np.roll(side, -1, 1)
    crosses = (side < 0) != (following_side < 0)
    crossing = polygons + (following - polygons) * side / np.where(crosses, side - following_side, 1)
    first = np.where(side < 0, start, polygons)
    return np.stack([first, np.where(crosses, crossing, first)], 2).reshape(len(polygons), -1, 2)


def _overlaps(a: _Array, b: _Array, as_iou: bool) -> _Array:
    """The area, or IoU, that each convex quadrilateral a[i] shares with b[i]. Corners may run either way."""
    area_a, area_b = np.abs(_signed_area(a)), _signed_area(b)
    turn = np.sign(area_b)[:, None, None]
    for corner in range(4):
        start = b[:, None, corner]
        a = _clip(a, start, turn * (b[:, None, (corner + 1) % 4] - start))
    smaller = np.minimum(area_a, np.abs(area_b))
    shared = np.abs(_signed_area(a))
    # Rounding must not make disjoint boxes overlap, nor equal boxes differ.
    shared = np.where(shared < 1e-10 * smaller, 0, np.where(shared > (1 - 1e-10) * smaller, smaller, shared))
    return shared / np.where(shared > 0, area_a + np.abs(area_b) - shared, 1) if as_iou else shared


def _corners(boxes: ArrayLike) -> _Array:
    corners = np.asarray(boxes, np.float64)
    if corners.shape[1:] != (4, 2):
        raise ValueError(f"box corners must be [N, 4, 2], but have shape {list(corners.shape)}")
    return corners


def _standup(standup_iou: ArrayLike, rows: int, columns: int) -> _Array:
    standup = np.asarray(standup_iou)
    if standup.shape != (rows, columns):
        raise ValueError(f"standup_iou must be [{rows}, {columns}], but has shape {list(standup.shape)}")
    return standup


def _overlap_matrix(boxes: ArrayLike, others: ArrayLike, standup_iou: ArrayLike, least: float, as_iou: bool) -> _Array:
    a, b = _corners(boxes), _corners(others)
    rows, columns = np.nonzero(_standup(standup_iou, len(a), len(b)) > least)
    result = np.zeros((len(a), len(b)), np.result_type(np.asarray(boxes).dtype, np.float32))
    for first in range(0, len(rows), _PAIRS_AT_ONCE):
        i, j = rows[first : first + _PAIRS_AT_ONCE], columns[first : first + _PAIRS_AT_ONCE]
        result[i, j] = _overlaps(a[i], b[j], as_iou)
    return result


def rbbox_iou(box_corners: ArrayLike, qbox_corners: ArrayLike, standup_iou: ArrayLike, standup_thresh: float) -> _Array:
    """The IoU [N, K] of rotated boxes [N, 4, 2] and [K, 4, 2]; 0 where `standup_iou <= standup_thresh`."""
    return _overlap_matrix(box_corners, qbox_corners, standup_iou, standup_thresh, as_iou=True)


def rbbox_intersection(
    box_corners: ArrayLike, qbox_corners: ArrayLike, standup_iou: ArrayLike, standup_thresh: float
) -> _Array:
    """As rbbox_iou, but the shared area."""
    return _overlap_matrix(box_corners, qbox_corners, standup_iou, standup_thresh, as_iou=False)


def _suppress(order: ArrayLike, count: int, suppresses: Callable[[int, _Array], _Array], most: int = 0) -> list[int]:
    """Keeps each row of `order` that no row kept before it suppresses, until there are `most`, if that is positive."""
    waiting = np.asarray(order, np.int64)
    if waiting.ndim != 1 or ((waiting < 0) | (waiting >= count)).any():
        raise ValueError(f"order must be a vector of rows from 0 to {count - 1}")
    kept: list[int] = []
    while len(waiting) and not 0 < most <= len(kept):
        kept.append(int(waiting[0]))
        waiting = waiting[1:][~suppresses(kept[-1], waiting[1:])]
    return kept


def _suppress_upright(
    boxes: ArrayLike, order: ArrayLike, eps: float, too_much: Callable[[_Array], _Array], most: int = 0
) -> list[int]:
    boxes = np.asarray(boxes)
    if boxes.ndim != 2 or boxes.shape[1] < 4:
        raise ValueError(f"boxes must be [N, 4 or more], from x1, y1, x2, y2 on, but have shape {list(boxes.shape)}")
    low, high = boxes[:, :2], boxes[:, 2:4]
    areas = (high - low + eps).prod(1)

    def suppresses(row: int, others: _Array) -> _Array:
        shared = (np.minimum(high[row], high[others]) - np.maximum(low[row], low[others]) + eps).clip(min=0).prod(1)
        mask: _Array = (shared > 0) & too_much(shared / np.where(shared > 0, areas[row] + areas[others] - shared, 1))
        return mask

    return _suppress(order, len(boxes), suppresses, most)


@_also_takes(nms_overlap_thresh="thresh")
def non_max_suppression_cpu(boxes: ArrayLike, order: ArrayLike, thresh: float, eps: float = 0) -> list[int]:
    """Goes through upright boxes (x1, y1, x2, y2) in `order`, suppresses at IoU >= `thresh`, and lists the kept rows.

    `eps` is added to every width and height: 1 for inclusive pixel coordinates.
    """
    return _suppress_upright(boxes, order, eps, lambda iou: iou >= thresh)


@_also_takes(thresh="nms_overlap_thresh")
def non_max_suppression(boxes: ArrayLike, keep_out: _Array, nms_overlap_thresh: float, device_id: int = 0) -> int:
    """Suppresses at IoU > `nms_overlap_thresh` among upright boxes in inclusive pixel coordinates, best first.

    Writes the kept rows to the front of `keep_out` and returns their count. Runs on the CPU, whatever `device_id` is.
    """
    kept = _suppress_upright(boxes, np.arange(len(np.asarray(boxes))), 1, lambda iou: iou > nms_overlap_thresh)
    if len(keep_out) < len(kept):
        raise ValueError(f"keep_out has room for {len(keep_out)} rows, but {len(kept)} are kept")
    keep_out[: len(kept)] = kept
    return len(kept)


@_also_takes(nms_overlap_thresh="thresh", box_corners="boxes")
def rotate_non_max_suppression_cpu(
    boxes: ArrayLike, order: ArrayLike, standup_iou: ArrayLike, thresh: float
) -> list[int]:
    """As non_max_suppression_cpu, for rotated boxes [N, 4, 2]. Pairs with `standup_iou <= 0` count as disjoint."""
    corners = _corners(boxes)
    standup = _standup(standup_iou, len(corners), len(corners))

    def suppresses(row: int, others: _Array) -> _Array:
        iou = _overlap_matrix(corners[None, row], corners[others], standup[None, row, others], 0, as_iou=True)[0]
        mask: _Array = (iou > 0) & (iou >= thresh)
        return mask

    return _suppress(order, len(corners), suppresses)


@_also_takes(nms_overlap_thresh="thresh")
def nms(
    boxes: torch.Tensor, scores: torch.Tensor, pre_max_size: int, post_max_size: int, thresh: float, eps: float
) -> torch.Tensor:
    """The int64 rows that non_max_suppression_cpu keeps, best score first, on the device of `scores`.

    Only the `pre_max_size` best take part, and at most `post_max_size` are returned; 0 or less means no limit.
    """
    if scores.shape != boxes.shape[:1]:
        raise ValueError(f"{len(boxes)} boxes need scores of shape [{len(boxes)}], not {list(scores.shape)}")
    order = scores.argsort(descending=True, stable=True)[: pre_max_size if pre_max_size > 0 else None]
    best = boxes.detach()[order.to(boxes.device)].to("cpu", torch.promote_types(boxes.dtype, torch.float32))
    return order[_suppress_upright(best.numpy(), np.arange(len(best)), eps, lambda iou: iou >= thresh, post_max_size)]
