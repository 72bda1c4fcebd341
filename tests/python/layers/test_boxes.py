"""Box overlap and non-maximum suppression."""

from __future__ import annotations

import numpy as np
import pytest
import torch

from spconv import ops, utils


def box(x: float, y: float, width: float, height: float, angle: float = 0) -> np.ndarray:
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    return np.array([[-1, -1], [-1, 1], [1, 1], [1, -1]]) * [width / 2, height / 2] @ rotation + [x, y]


def test_worked_overlaps() -> None:
    square = box(0, 0, 2, 2)[None]
    others = [box(0, 0, 2, 2), box(1, 1, 2, 2), box(0, 0, 2, 2, np.pi / 4), box(0, 0, 1, 1, 1), box(2, 0, 2, 2)]
    others = np.array([*others, box(5, 1, 1, 3, 0.3), box(0, 0, 0, 1)])
    shared, areas = np.array([4, 1, 8 * (2**0.5 - 1), 1, 0, 0, 0]), np.array([4, 4, 4, 1, 4, 3, 0])
    for corners in (others, others[:, ::-1]):
        np.testing.assert_allclose(utils.rbbox_intersection(square, corners, np.ones((1, 7)), 0)[0], shared)
        np.testing.assert_allclose(
            utils.rbbox_iou(corners, square, np.ones((7, 1)), 0).T[0], shared / (4 + areas - shared)
        )
    assert utils.rbbox_iou(square, others[:2], [[0.5, 0.6]], 0.5).tolist() == [[0, pytest.approx(1 / 7)]]
    assert utils.rbbox_iou(np.float32(square), others[:0], np.ones((1, 0)), 0).dtype == np.float32


def test_overlaps_match_counted_samples() -> None:
    boxes = np.array(
        [box(*row) for row in np.random.default_rng(0).uniform([-1, -1, 1, 1, 0], [1, 1, 3, 3, 7], (70, 5))]
    )
    axis = np.arange(-3.2, 3.2, 0.02)
    x, y = (grid.ravel() for grid in np.meshgrid(axis, axis))
    inside = np.ones((len(boxes), len(x)), np.float32)
    for corner in range(4):
        (x0, y0), (x1, y1) = boxes[:, corner - 1].T[..., None], boxes[:, corner].T[..., None]
        inside *= (x1 - x0) * (y - y0) < (y1 - y0) * (x - x0)
    # A row of samples along an edge of length 3 stands for an area of 0.06.
    np.testing.assert_allclose(
        utils.rbbox_intersection(boxes, boxes, np.ones((70, 70)), 0), inside @ inside.T * 4e-4, atol=0.06
    )


# Neighbours overlap with an IoU of 1/3, or of 6/14 in inclusive pixels.
CHAIN = np.float32([[0, 0, 4, 1], [2, 0, 6, 1], [4, 0, 8, 1], [20, 0, 24, 1]])


def test_upright_suppression() -> None:
    assert utils.non_max_suppression_cpu(CHAIN, np.arange(4), 0.3, 0) == [0, 2, 3]
    assert utils.non_max_suppression_cpu(CHAIN, [3, 1, 0, 2], 0.3, 0) == [3, 1]
    assert utils.non_max_suppression_cpu(CHAIN, np.arange(4), 0.4, 0) == [0, 1, 2, 3]
    assert utils.non_max_suppression_cpu(CHAIN, np.arange(4), 0.4, 1) == [0, 2, 3]
    assert utils.non_max_suppression_cpu(CHAIN[[0, 0]], [1, 0], 1, 0) == [1]
    assert utils.non_max_suppression_cpu(CHAIN[:0], [], 0.3, 0) == []
    keep = np.full(4, -1, np.int32)
    assert utils.non_max_suppression(CHAIN, keep, 0.4, 0) == 3
    assert keep.tolist() == [0, 2, 3, -1]


def test_rotated_suppression() -> None:
    boxes = np.array([box(0, 0, 4, 1, 0.8), box(0, 0, 4, 1, -0.8), box(0.1, 0.1, 4, 1, 0.8), box(0, 0, 4, 1, -0.8)])
    assert utils.rotate_non_max_suppression_cpu(boxes, [2, 1, 0, 3], np.ones((4, 4)), 0.5) == [2, 1]
    assert utils.rotate_non_max_suppression_cpu(boxes, [2, 1, 0, 3], np.ones((4, 4)), 1) == [2, 1, 0]
    assert utils.rotate_non_max_suppression_cpu(boxes, [2, 1, 0, 3], np.eye(4), 0.5) == [2, 1, 0, 3]


def test_nms_takes_the_best_scores_first() -> None:
    boxes, scores = torch.from_numpy(CHAIN), torch.tensor([0.5, 0.9, 0.4, 0.1])
    assert ops.nms(boxes, scores, -1, -1, 0.3, 0).tolist() == [1, 3]
    assert ops.nms(boxes, scores, 3, -1, 0.3, 0).tolist() == [1]
    assert ops.nms(boxes, scores, 0, 2, 0.4, 0).tolist() == [1, 0]
    assert ops.nms(boxes[:0], scores[:0], 5, 5, 0.3, 0).dtype == torch.int64


def test_bad_arguments() -> None:
    with pytest.raises(ValueError, match=r"\[N, 4, 2\], but have shape \[4, 4\]"):
        utils.rbbox_iou(CHAIN, CHAIN, np.ones((4, 4)), 0)
    with pytest.raises(ValueError, match=r"standup_iou must be \[1, 1\]"):
        utils.rbbox_iou([box(0, 0, 1, 1)], [box(0, 0, 1, 1)], np.ones((2, 2)), 0)
    with pytest.raises(ValueError, match="rows from 0 to 3"):
        utils.non_max_suppression_cpu(CHAIN, [4], 0.3, 0)
    with pytest.raises(ValueError, match="room for 1 rows"):
        utils.non_max_suppression(CHAIN, np.zeros(1, np.int32), 0.4, 0)
    with pytest.raises(ValueError, match="4 boxes need scores"):
        ops.nms(torch.from_numpy(CHAIN), torch.ones(3), 0, 0, 0.3, 0)


def test_nms_stops_at_post_max_size(monkeypatch: pytest.MonkeyPatch) -> None:
    corners = torch.arange(500.0)[:, None] + torch.tensor([0, 0, 0.5, 0.5])
    passes, minimum = [], np.minimum
    monkeypatch.setattr(np, "minimum", lambda *arrays: (passes.append(1), minimum(*arrays))[1])
    assert ops.nms(corners, torch.arange(500.0), 0, 3, 0.5, 0).tolist() == [499, 498, 497]
    assert len(passes) == 3


@pytest.mark.parametrize("keyword", ["thresh", "nms_overlap_thresh"])
def test_keywords_of_both_releases(keyword: str) -> None:
    upright, rotated = np.array([[0, 0, 4, 4], [0, 0, 4, 3.0]]), np.array([box(0, 0, 4, 4), box(0, 0, 4, 3)])
    for limit, kept in (0.5, [0]), (0.9, [0, 1]):
        given = {keyword: limit}
        assert utils.non_max_suppression_cpu(upright, [0, 1], eps=0, **given) == kept
        assert utils.non_max_suppression(upright, np.zeros(2, int), **given) == len(kept)
        assert ops.nms(torch.tensor(upright), torch.tensor([2.0, 1]), 0, 0, eps=0, **given).tolist() == kept
        for name in "boxes", "box_corners":
            given = {keyword: limit, name: rotated}
            assert utils.rotate_non_max_suppression_cpu(order=[0, 1], standup_iou=np.ones((2, 2)), **given) == kept
