"""The helpers in spconv.test_utils."""

from __future__ import annotations

import numpy as np
import pytest
import torch

from spconv import SparseConvTensor, test_utils


def test_generated_data_agrees_with_its_dense_form() -> None:
    data = test_utils.generate_sparse_data([3, 4], [12, 0, 5], 2, data_range=(1, 2))
    indices = torch.from_numpy(data["indices"][:, [2, 0, 1]])
    dense = SparseConvTensor(torch.from_numpy(data["features"]), indices, [3, 4], 3).dense()
    assert np.array_equal(dense.numpy(), data["features_dense"])
    assert dense[:, 0].count_nonzero((1, 2)).tolist() == [12, 0, 5]
    with pytest.raises(ValueError, match="no room for 13"):
        test_utils.generate_sparse_data([3, 4], [13], 2)


def test_params_grid() -> None:
    assert test_utils.params_grid([1, 2], "ab") == [[1, "a"], [1, "b"], [2, "a"], [2, "b"]]


def test_comparisons() -> None:
    case = test_utils.TestCase()
    case.assertAllClose([1], [1.05], atol=0.1)
    for compare in (case.assertAllEqual, case.assertAllClose):
        for other in ([1, 1.05], 1):
            with pytest.raises(AssertionError):
                compare([1, 1], other)
