"""Reading JSON that may be damaged: each access checks the type and the range, and an error says where it was."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch

_Choice = TypeVar("_Choice")
MAX_FLOAT = torch.finfo(torch.float32).max


def quoted(text: object) -> str:
    """For a message. A name in a damaged file may have any length, and any characters."""
    shown = ascii(text)
    return shown if len(shown) <= 100 else f"{shown[:100]}..."


def to_fp32(number: float) -> float:
    return float(np.float32(number))


class Field:
    def __init__(self, value: Any, path: str) -> None:
        self._value, self.path = value, path

    @staticmethod
    def parse(text: str, path: str) -> Field:
        try:
            return Field(json.loads(text), path)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None

    def __contains__(self, key: str) -> bool:
        return key in self._as(dict, "an object")

    def __getitem__(self, key: str) -> Field:
        if key not in self:
            raise ValueError(f'{self.path} has no "{key}"')
        return Field(self._value[key], f"{self.path}.{key}")

    def items(self, most: int) -> list[Field]:
        values = self._as(list, "a list")
        if len(values) > most:
            raise ValueError(f"{self.path} has {len(values):,} entries; the limit is {most:,}")
        return [Field(value, f"{self.path}[{i}]") for i, value in enumerate(values)]

    def text(self) -> str:
        text: str = self._as(str, "a string")
        return text

    def choice(self, choices: Mapping[str, _Choice]) -> _Choice:
        if self.text() not in choices:
            raise ValueError(f"{self.path} is {quoted(self._value)}, which is unknown")
        return choices[self._value]

    def position_in(self, choices: list[_Choice]) -> _Choice:
        if (position := self.integer()) >= len(choices):
            raise ValueError(f"{self.path} refers to nothing: it is {position}, and there are {len(choices)} so far")
        return choices[position]

    def flag(self, key: str) -> bool:
        """False if the key is absent."""
        return key in self and bool(self[key]._as(bool, "true or false"))

    def integer(self, low: int = 0, high: int = 2**63 - 1) -> int:
        value: int = self._as(int, "an integer")
        if not low <= value <= high:
            raise ValueError(f"{self.path} is {quoted(value)}; it must be from {low} to {high}")
        return value

    def integers(self, most: int) -> list[int]:
        return [item.integer() for item in self.items(most)]

    def number(self) -> float:
        if type(self._value) not in (int, float) or not abs(self._value) <= MAX_FLOAT:
            raise ValueError(f"{self.path} must be a number within the range of fp32")
        return float(self._value)

    def fp32(self) -> float:
        return to_fp32(self.number())

    def _as(self, kind: type, words: str) -> Any:
        if type(self._value) is not kind:
            raise ValueError(f"{self.path} must be {words}")
        return self._value
