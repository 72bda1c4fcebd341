"""A map from integer keys to values, on the CPU or CUDA."""

from __future__ import annotations

import torch

__all__ = ["HashTable"]


class HashTable:
    """Maps int32 or int64 keys to values, many at a time.

    It is held as a sorted array, so it never fills up, and its order is the keys' on every device. `max_size` is
    accepted for compatibility and sets no limit. When a key is given several values, the last one stays.
    Each insertion sorts the table again, so insert keys in bulk.
    """

    def __init__(
        self, device: torch.device | str, key_dtype: torch.dtype, value_dtype: torch.dtype, max_size: int = -1
    ) -> None:
        if key_dtype not in (torch.int32, torch.int64):
            raise TypeError(f"keys must be int32 or int64, not {key_dtype}")
        self.key_dtype = key_dtype
        self.value_dtype = value_dtype
        self.max_size = max_size
        self._keys = torch.empty(0, dtype=key_dtype, device=device)
        self._values = torch.empty(0, dtype=value_dtype, device=device)
        self.device = self._keys.device

    def insert(self, keys: torch.Tensor, values: torch.Tensor | None = None) -> None:
        """Adds the keys. Without `values`, new keys hold 0 and the others keep what they have."""
        self._check(keys, values)
        if values is None:
            all_keys, all_values = [keys, self._keys], [self._values.new_zeros(len(keys)), self._values]
        else:
            all_keys, all_values = [self._keys, keys], [self._values, values.detach()]
        ordered, order = torch.cat(all_keys).sort(stable=True)
        last = torch.ones_like(ordered, dtype=torch.bool)
        last[:-1] = ordered[:-1] != ordered[1:]
        self._keys, self._values = ordered[last], torch.cat(all_values)[order[last]]

    def query(self, keys: torch.Tensor, values: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the keys' values and a bool mask of the missing keys.

        The result is written into `values`, if given; there missing keys leave their entries alone. Otherwise they
        get 0.
        """
        self._check(keys, values)
        if values is None:
            values = self._values.new_zeros(len(keys))
        slots, missing = self._find(keys)
        if len(self._keys):
            values.copy_(torch.where(missing, values, self._values[slots]))
        return values, missing

    def insert_exist_keys(self, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Sets the values of the keys that are present, and returns a uint8 mask of the others."""
        self._check(keys, values)
        _, missing = self._find(keys)
        self.insert(keys[~missing], values[~missing])
        return missing.to(torch.uint8)

    def assign_arange_(self) -> torch.Tensor:
        """Numbers the keys from 0 in ascending order, and returns their count as a tensor of one element."""
        if self.value_dtype not in (torch.int32, torch.int64):
            raise TypeError(f"assign_arange_ needs int32 or int64 values, not {self.value_dtype}")
        self._values = torch.arange(len(self._keys), dtype=self.value_dtype, device=self.device)
        return self._keys.new_tensor([len(self._keys)])

    def items(self, max_size: int = -1) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Returns the keys in ascending order, their values and their count; at most `max_size`, unless that is -1."""
        count = len(self._keys) if max_size < 0 else min(max_size, len(self._keys))
        return self._keys[:count].clone(), self._values[:count].clone(), self._keys.new_tensor([count])

    def _find(self, keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        slots = torch.searchsorted(self._keys, keys.contiguous())
        if not len(self._keys):
            return slots, torch.ones_like(keys, dtype=torch.bool)
        slots.clamp_(max=len(self._keys) - 1)
        return slots, self._keys[slots] != keys

    def _check(self, keys: torch.Tensor, values: torch.Tensor | None) -> None:
        for name, tensor, dtype in (("keys", keys, self.key_dtype), ("values", values, self.value_dtype)):
            if tensor is None:
                continue
            if tensor.dtype != dtype:
                raise TypeError(f"the table's {name} are {dtype}, but these are {tensor.dtype}")
            if tensor.device != self.device:
                raise ValueError(f"the table is on {self.device}, but the {name} are on {tensor.device}")
            if tensor.dim() != 1 or len(tensor) != len(keys):
                raise ValueError(f"{name} must be a vector with one entry for each key, not {list(tensor.shape)}")
