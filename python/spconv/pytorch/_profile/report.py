"""What `profile` measured, and its table."""

from __future__ import annotations

from dataclasses import dataclass, field

_TIMES = ("rulebook_ms", "conv_ms", "dense_ms")
_HEADER = ("Layer", "Kind", "Calls", "Voxels in", "Voxels out", "Rulebook ms", "Conv ms", "Dense ms", "MFLOP", "Kernel")
_TEXT_COLUMNS = (0, 1, 9)


@dataclass
class Row:
    """One layer. Counts and times are sums over its calls."""

    name: str
    kind: str
    calls: int = 0
    voxels_in: int = 0
    voxels_out: int | None = None  # None for a layer that gives a plain tensor
    rulebook_ms: float = 0.0
    conv_ms: float = 0.0
    dense_ms: float = 0.0
    kernels: set[str] = field(default_factory=set)
    flops: int = 0  # two for each product of a feature and a weight, as FlopCounterMode counts


class Report:
    """Filled when its `profile` block ends."""

    def __init__(self) -> None:
        self._result: tuple[float, list[Row]] | None = None

    @property
    def rows(self) -> list[Row]:
        """The layers, in the order of their first calls."""
        return self._finished()[1]

    @property
    def total_ms(self) -> float:
        """The whole block by the host's clock, with the GPU waited for at both ends."""
        return self._finished()[0]

    def __str__(self) -> str:
        sums = [sum(getattr(row, column) for row in self.rows) for column in _TIMES]
        flops = _millions(sum(row.flops for row in self.rows))
        lines = [_HEADER, *map(_cells, self.rows), ("Sum", "", "", "", "", *map(_time, sums), flops, "")]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = [
            "  ".join(c.ljust(widths[i]) if i in _TEXT_COLUMNS else c.rjust(widths[i]) for i, c in enumerate(line))
            for line in lines
        ]
        outside = max(self.total_ms - sum(sums), 0)
        summary = f"The block took {self.total_ms:.3f} ms, {outside:.3f} ms of it outside these rows."
        return "\n".join([*(line.rstrip() for line in table), summary])

    def _fill(self, total_ms: float, rows: list[Row]) -> None:
        self._result = total_ms, rows

    def _finished(self) -> tuple[float, list[Row]]:
        if self._result is None:
            raise RuntimeError("the report is filled when its profile block ends without an error")
        return self._result


def _time(milliseconds: float) -> str:
    return f"{milliseconds:.3f}" if milliseconds else "-"


def _millions(flops: int) -> str:
    return f"{flops / 1e6:,.1f}" if flops else "-"


def _cells(row: Row) -> tuple[str, ...]:
    counts = (row.calls, row.voxels_in if row.voxels_in or row.kind else None, row.voxels_out)
    return (
        row.name,
        row.kind,
        *("-" if count is None else f"{count:,}" for count in counts),
        *(_time(getattr(row, column)) for column in _TIMES),
        _millions(row.flops),
        ", ".join(sorted(row.kernels)),
    )
