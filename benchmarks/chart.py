"""Draws a table of a Markdown page as an SVG chart, so that the chart cannot disagree with the page.

The table's first column names the cases. Each case gets a panel, with a bar for each chosen column that has a number.
"""

from __future__ import annotations

import argparse
import math
import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def read_table(page: str, columns: list[str]) -> dict[str, dict[str, float]]:
    """Case, then column, then figure; from the first table that has all the columns."""
    for table in re.findall(r"(?:^\|.*\n?)+", page, re.MULTILINE):
        header, _, *rows = ([cell.strip(" *`") for cell in line.strip("|").split("|")] for line in table.splitlines())
        if set(columns) <= set(header):
            cells = {row[0]: {column: row[header.index(column)] for column in columns} for row in rows}
            return {
                case: {column: float(cell) for column, cell in row.items() if re.fullmatch(r"\d+(\.\d+)?", cell)}
                for case, row in cells.items()
            }
    raise ValueError(f"no table has the columns {columns}")


def draw(figures: dict[str, dict[str, float]], ours: str, title: str) -> Figure:
    rows = math.ceil(len(figures) / 2)
    most_bars = max(map(len, figures.values()))
    figure = Figure(figsize=(9, 0.4 + rows * (0.45 + 0.24 * most_bars)), layout="constrained")
    figure.suptitle(title, fontsize=11)
    for position, (case, times) in enumerate(figures.items()):
        axes = figure.add_subplot(rows, 2, position + 1, frameon=False)
        colours = ["#1f6feb" if name == ours else "#adb5bd" for name in times]
        axes.bar_label(axes.barh(list(times), list(times.values()), color=colours), fmt="%g", padding=3)
        axes.set(xticks=[], xmargin=0.15, ylim=(most_bars - 0.5, -0.5))
        axes.set_title(case, loc="left", fontsize=10, fontweight="bold")
        axes.tick_params(length=0)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("svg", type=Path)
    parser.add_argument("columns", nargs="+", help="headings of the columns to draw; the first is highlighted")
    parser.add_argument("--only", metavar="REGEX", default="", help="the cases whose names match")
    parser.add_argument("--title", default="Milliseconds; shorter is faster")
    args = parser.parse_args()
    try:
        table = read_table(args.page.read_text(), args.columns)
        figures = {case: times for case, times in table.items() if re.search(args.only, case)}
    except (OSError, ValueError, re.error) as error:
        parser.error(str(error))
    if not figures:
        parser.error(f"no case matches {args.only!r}")
    # Text stays text and nothing varies between runs, so the file is small and changes only with the figures.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "spconv", "font.size": 9}):
        draw(figures, args.columns[0], args.title).savefig(args.svg, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
