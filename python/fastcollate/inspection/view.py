"""What `show` returns: a batch's rows as marked text, for a terminal or a notebook."""

from __future__ import annotations

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fastcollate.base.module_names import pickled_from_package
from fastcollate.inspection.marked_line import Mark, Span
from fastcollate.inspection.markup import PAGE_STYLE, escaped, visible, wants_colour

_OPEN, _CLOSE = "\u2039", "\u203a"
_LEGEND = {
    Mark.LABELLED: Span(Mark.LABELLED, "has a label"),
    Mark.TARGET: Span(Mark.TARGET, "input", "label"),
}
_COLOURS = {
    Mark.LABELLED: "32",
    Mark.TARGET: "1;35",
    Mark.PADDING: "2",
    Mark.LABELLED_PADDING: "1;31",
    Mark.NOTE: "36",
    Mark.DOCUMENT: "36",
}
_CHIP = "border-radius:3px;padding:1px 5px;margin:0 2px;font-size:85%;white-space:nowrap;"
_STYLES = {
    Mark.LABELLED: "background:rgba(40,170,90,.24);border-bottom:2px solid rgb(40,160,90)",
    Mark.TARGET: "background:rgba(240,150,20,.28);border-radius:3px;padding:1px 3px",
    Mark.PADDING: f"{_CHIP}border:1px dashed gray;opacity:.7",
    Mark.LABELLED_PADDING: f"{_CHIP}border:1px dashed red;background:rgba(240,50,50,.3)",
    Mark.NOTE: f"{_CHIP}background:rgba(70,130,240,.25)",
    Mark.DOCUMENT: f"{_CHIP}background:rgba(70,130,240,.25)",
}


@pickled_from_package
class Passage(NamedTuple):
    """One sequence of one row."""

    title: str
    spans: list[Span]


@pickled_from_package
@dataclass(frozen=True, repr=False)
class BatchView:
    _heading: str
    _passages: Sequence[Passage]
    _notes: Sequence[str]

    def __repr__(self) -> str:
        has_colour = wants_colour()

        def written(span: Span) -> str:
            text = _as_text(span)
            is_coloured = has_colour and span.mark in _COLOURS
            return f"\x1b[{_COLOURS[span.mark]}m{text}\x1b[0m" if is_coloured else text

        lines = ["  ".join([self._heading, *map(written, self._legend())])]
        for title, spans in self._passages:
            text = "".join(map(written, _with_breaks(spans))).removesuffix("\n")
            lines += ["", escaped(title), "  " + text.replace("\n", "\n  ")]
        return "\n".join([*lines, *([""] if self._notes else []), *map(escaped, self._notes)])

    def _repr_html_(self) -> str:
        legend = " &nbsp; ".join(map(_as_html, self._legend()))
        parts = [f"<div><b>{html.escape(self._heading)}</b> &nbsp; {legend}</div>"]
        for title, spans in self._passages:
            parts.append(
                f'<div style="margin-top:.7em;opacity:.75">{html.escape(escaped(title))}</div>'
                '<div style="white-space:pre-wrap;overflow-wrap:anywhere;padding-left:.8em;'
                f'border-left:3px solid rgba(128,128,128,.4)">'
                f"{''.join(map(_as_html, _with_breaks(spans)))}</div>"
            )
        for note in self._notes:
            parts.append(f'<div style="margin-top:.7em">{html.escape(escaped(note))}</div>')
        # The CSS classes keep Jupyter's MathJax from reading a `$` in the text.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore" style="{PAGE_STYLE};text-align:left">'
            f"{''.join(parts)}</div>"
        )

    def _legend(self) -> list[Span]:
        used = {span.mark for passage in self._passages for span in passage.spans}
        return [span for mark, span in _LEGEND.items() if mark in used]


def _with_breaks(spans: list[Span]) -> Iterator[Span]:
    """Makes the text visible, and begins a new line for each document."""
    is_at_start = True
    for at, span in enumerate(spans):
        if span.mark == Mark.DOCUMENT and not is_at_start:
            yield Span(Mark.PLAIN, "\n")
        if span.mark in (Mark.NOTE, Mark.DOCUMENT):
            is_at_start = span.mark == Mark.DOCUMENT
            yield span
            continue
        is_marked = span.mark != Mark.PLAIN or span.repeats > 0
        is_last = at + 1 == len(spans) or spans[at + 1].mark >= Mark.PADDING
        text = visible(span.text, is_marked or is_at_start, is_marked or is_last)
        target = visible(span.target).replace("\n", "")
        is_at_start = text.endswith("\n") and not span.repeats
        # The break comes after the closing bracket.
        text = text.replace("\n", "") if span.repeats else text.removesuffix("\n")
        yield span._replace(text=text, target=target)
        if is_at_start:
            yield Span(Mark.PLAIN, "\n")


def _words(span: Span, text: str) -> str:
    counted = f"{text} × {span.repeats:,}" if span.repeats else text
    if span.mark == Mark.PADDING:
        return f"padding: {counted}"
    return f"padding with labels: {counted}" if span.mark == Mark.LABELLED_PADDING else counted


def _as_text(span: Span) -> str:
    text = _words(span, f"{span.text}→{span.target}" if span.target else span.text)
    if span.repeats or span.mark >= Mark.PADDING:
        text = f"{_OPEN}{text}{_CLOSE}"
    return f"⟦{text}⟧" if span.mark in (Mark.LABELLED, Mark.TARGET) else text


def _as_html(span: Span) -> str:
    text = html.escape(span.text)
    text = _words(span, f"{text}→<b>{html.escape(span.target)}</b>" if span.target else text)
    if span.repeats and span.mark < Mark.PADDING:
        text = f'<span style="{_CHIP}border:1px solid gray">{text}</span>'
    return f'<span style="{_STYLES[span.mark]}">{text}</span>' if span.mark in _STYLES else text
