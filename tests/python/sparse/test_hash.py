"""HashTable, against a dict."""

from __future__ import annotations

import pytest
import torch

from spconv.pytorch.hash import HashTable


@pytest.mark.parametrize(("dtype", "scale"), [(torch.int32, 1), (torch.int64, 2**40)])
def test_behaves_like_a_dict(device: str, dtype: torch.dtype, scale: int) -> None:
    torch.manual_seed(0)
    table, expected = HashTable(device, dtype, torch.float32, 64), {}
    for step in range(9):
        keys, values = torch.randint(-40, 40, (25,), dtype=dtype, device=device) * scale, torch.randn(25, device=device)
        pairs = list(zip(keys.tolist(), values.tolist(), strict=True))
        found, missing = table.query(keys)
        assert found.tolist() == [expected.get(key, 0) for key, _ in pairs]
        assert missing.tolist() == [key not in expected for key, _ in pairs]
        assert table.query(keys, values.clone())[0].tolist() == [expected.get(key, value) for key, value in pairs]
        if step % 3 == 0:
            torch.testing.assert_close(table.insert_exist_keys(keys, values), missing.to(torch.uint8))
            expected.update((key, value) for key, value in pairs if key in expected)
        elif step % 3 == 1:
            table.insert(keys, values)
            expected.update(pairs)
        else:
            table.insert(keys)
            expected = {key: 0 for key, _ in pairs} | expected
        keys, values, count = table.items()
        assert list(zip(keys.tolist(), values.tolist(), strict=True)) == sorted(expected.items())
        assert count.item() == len(expected)


def test_numbering(device: str) -> None:
    table, keys = HashTable(device, torch.int64, torch.int32), torch.tensor([9, -3, 9, 4], device=device)
    table.insert(keys)
    assert table.assign_arange_().item() == 3
    assert table.query(keys)[0].tolist() == [2, 0, 2, 1]
    assert [part.tolist() for part in table.items(2)] == [[-3, 4], [0, 1], [2]]


def test_bad_arguments(device: str) -> None:
    table, keys = HashTable(device, torch.int64, torch.float32), torch.arange(3, device=device)
    with pytest.raises(TypeError, match="keys must be int32 or int64"):
        HashTable(device, torch.float32, torch.int32)
    with pytest.raises(TypeError, match=r"keys are torch\.int64, but these are torch\.int32"):
        table.query(keys.int())
    with pytest.raises(ValueError, match="one entry for each key"):
        table.insert(keys, keys[:2].float())
    with pytest.raises(TypeError, match="assign_arange_ needs int32 or int64"):
        table.assign_arange_()
