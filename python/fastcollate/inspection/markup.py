"""Makes users' text safe and visible, in a terminal and in a notebook."""

from __future__ import annotations

import os
import re
import sys
import unicodedata

# Controls, invisible formatting, surrogates, and spaces and line breaks other than the plain ones.
_INVISIBLE = {"Cc", "Cf", "Cs", "Zl", "Zp", "Zs"}
# Emoji, Persian and Indic scripts need the two joiners.
_KEPT = " \u200c\u200d"
# A view marks text with these, so the text itself may not have them.
_MARKS = "⟦⟧\u2039\u203a␣↵⇥"
# Spaces that can't be seen: several together, and those at the edge of a span or of a line.
_UNSEEN_SPACES = re.compile(r" {2,}|^ | $", re.MULTILINE)

# A notebook's theme sets the colour of the text, so ours are translucent and go behind it.
PAGE_STYLE = "color:inherit;font:13px/1.7 ui-monospace,Menlo,Consolas,monospace;max-width:72em"


def escaped(text: str, keep: str = "") -> str:
    """Writes each character that a terminal would obey or hide as Python does, as in `\\x1b`."""

    def is_safe(character: str) -> bool:
        is_invisible = unicodedata.category(character) in _INVISIBLE or character in _MARKS
        return not is_invisible or character in _KEPT or character in keep

    return "".join(one if is_safe(one) else ascii(one)[1:-1] for one in text)


def visible(text: str, is_first: bool = True, is_last: bool = True) -> str:
    """Escapes text, and marks its line breaks, tabs and spaces, but no single space between words.

    `is_first` says that nothing comes before the text, and `is_last` that nothing comes after it.
    """
    before, after = "." * (not is_first), "." * (not is_last)
    text = before + escaped(text, keep="\n\t") + after
    text = _UNSEEN_SPACES.sub(lambda spaces: "␣" * len(spaces[0]), text)
    return text[len(before) : len(text) - len(after)].replace("\t", "⇥").replace("\n", "↵\n")


def wants_colour() -> bool:
    is_terminal = bool(getattr(sys.stdout, "isatty", bool)())
    return is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
