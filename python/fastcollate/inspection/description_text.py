"""Lays out a report's sections, as text or as a notebook's page with a chart."""

from __future__ import annotations

import html
import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fastcollate.inspection.markup import PAGE_STYLE, escaped
from fastcollate.inspection.markup import counted as counted

PERCENTILES = {0: "shortest", 50: "median", 90: "90%", 95: "95%", 99: "99%", 100: "longest"}
_BAR_CHARACTERS, _MOST_CHARACTERS = 40, 400

Table = Sequence[Sequence[str]]


class Section(NamedTuple):
    title: str
    table: Table = ()
    # These may hold users' text.
    lines: Sequence[str] = ()
    has_histogram: bool = False
    code: str = ""


def share(part: float, whole: float) -> str:
    """Formats a percentage, which is never rounded to 0% or 100%."""
    percent = 100 * part / whole if whole else 0
    if 0 < percent < 1 or 99 < percent < 100:
        return "<1%" if percent < 1 else ">99%"
    return f"{percent:.0f}%"


def _safe(line: str) -> str:
    half = _MOST_CHARACTERS // 2
    return escaped(f"{line[:half]} … {line[-half:]}" if len(line) > _MOST_CHARACTERS else line)


def _is_figure(cell: str) -> bool:
    return cell.lstrip("<>")[:1].isdigit()


def _bar_names(histogram: Mapping[int, int]) -> list[str]:
    starts = list(histogram)
    ranges = zip(starts, starts[1:], strict=False)  # noqa: RUF007
    names = [f"{low:,}" if high == low + 1 else f"{low:,}–{high - 1:,}" for low, high in ranges]
    return [*names, f"{starts[-1]:,}+"]


def as_text(sections: Sequence[Section], histogram: Mapping[int, int]) -> str:
    blocks = []
    for section in sections:
        lines = _aligned(section.table)
        for line in section.lines:
            lines += textwrap.wrap(_safe(line), 96, subsequent_indent="  ", break_on_hyphens=False)
        if section.has_histogram:
            most, rows = max(histogram.values()), histogram.values()
            bars = [[f"{n:,}", "█" * -(-_BAR_CHARACTERS * n // most)] for n in rows]
            lines += _aligned(
                [[x, *bar] for x, bar in zip(_bar_names(histogram), bars, strict=True)]
            )
        lines += [section.code] if section.code else []
        blocks.append("\n  ".join([section.title, *lines]))
    return "\n\n".join(blocks)


def _aligned(table: Table) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "   ".join(
            cell.rjust(width) if _is_figure(cell) else cell.ljust(width)
            for cell, width in zip(line, widths, strict=True)
        ).rstrip()
        for line in table
    ]


def as_html(sections: Sequence[Section], histogram: Mapping[int, int]) -> str:
    parts = []
    for section in sections:
        inside = [_html_table(section.table)] if section.table else []
        inside += [f"<div>{html.escape(_safe(line))}</div>" for line in section.lines]
        inside += [_chart(histogram)] if section.has_histogram else []
        if section.code:
            style = "background:rgba(128,128,128,.18);padding:2px 6px;user-select:all"
            inside.append(f'<span style="{style}">{html.escape(section.code)}</span>')
        parts.append(
            f'<div style="margin-top:.8em"><b>{html.escape(section.title)}</b></div>'
            f'<div style="margin-left:1.2em">{"".join(inside)}</div>'
        )
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{PAGE_STYLE}">{"".join(parts)}</div>'


def _html_table(table: Table) -> str:
    """A grid, since each kind of notebook gives a `<table>` its own stripes and margins."""
    cells = (
        f'<span style="text-align:{"right" if _is_figure(cell) else "left"}">'
        f"{html.escape(cell)}</span>"
        for line in table
        for cell in line
    )
    style = f"display:grid;grid-template-columns:repeat({len(table[0])},max-content);gap:0 2em"
    return f'<div style="{style}">{"".join(cells)}</div>'


def _chart(histogram: Mapping[int, int]) -> str:
    step, tallest, most = 72, 90, max(histogram.values())
    shapes = []
    for at, (name, rows) in enumerate(zip(_bar_names(histogram), histogram.values(), strict=True)):
        height, middle = -(-tallest * rows // most), at * step + step // 2
        top = 16 + tallest - height
        shapes.append(
            f'<rect x="{at * step + 2}" y="{top}" width="{step - 4}" height="{height}" '
            f'fill="rgb(70,130,240)"/><text x="{middle}" y="{top - 4}">{rows:,}</text>'
            f'<text x="{middle}" y="{tallest + 31}">{name}</text>'
        )
    width = step * len(histogram)
    return (
        f'<svg role="img" aria-label="Rows by their length in tokens" width="{width}" '
        f'viewBox="0 0 {width} {tallest + 38}" fill="currentColor" font-size="10" '
        f'text-anchor="middle" style="max-width:100%;margin-top:.4em">{"".join(shapes)}</svg>'
    )
