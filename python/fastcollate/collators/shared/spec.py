"""What a collator tells `Loader` and `attach` about itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fastcollate.collators.shared.pad_options import LONGEST, Width


class Answers(NamedTuple):
    """The columns of preference rows. A line is the prompt, if there is one, and an answer."""

    prompt: str | None
    # All but the first may be missing.
    names: tuple[str, ...]
    # How many lines of the batch's ids each row gives.
    lines: int


PREFERENCE = Answers("prompt_ids", ("chosen_ids", "rejected_ids"), 2)
REWARD = PREFERENCE._replace(prompt=None)
UNPAIRED = Answers("prompt_ids", ("completion_ids", "KL_completion_ids"), 1)


@dataclass(frozen=True)
class CollatorSpec:
    """How a collator treats rows. Ours build it from their current fields, in `_collator_spec`."""

    # How the collator arranges rows. `None` if that is not known, as for a function.
    layout: Literal["padded", "packed", "stacked"] | None = None
    # The column of ids, and the names of the fields of rows that are tuples.
    ids: str = "input_ids"
    fields: Sequence[str] | None = None
    # Columns that the collator needs but models don't take, so that a `Trainer` would drop them.
    reads: tuple[str, ...] = ()

    # How it chooses a line's width, and the length that it truncates rows to.
    width: Width = LONGEST
    cut: int | None = None
    # Whether a row's ids are several sequences, and give (rows, choices, width).
    has_choices: bool = False
    # Whether it also pads each `..._input_ids` and each nested mapping, to a width of its own.
    has_groups: bool = False
    # Labels that are a sequence of their own, and are padded as the ids are.
    targets: tuple[str, ...] = ()
    # What `max_tokens` counts in rows that have no ids: answers, or a column of samples or frames.
    answers: Answers | None = None
    audio: str | None = None
    # Whether a row may come out shorter than it went in.
    shortens: bool = False
    # The most tokens by which each document of a row may come out longer.
    added_tokens: int = 0
    # Whether it reads `seq_lengths`: a packed layout joins the documents of a pack, and a padded
    # one gives each a line of its own.
    reads_packs: bool = False

    # What the model learns: each next token, masked tokens, or the labels that the rows bring.
    objective: Literal["causal", "masked", "given"] = "given"
    # Whether the collator labels every token, prompt included: always, only if the rows have no
    # labels, or never.
    trains_on_prompt: Literal["always", "unless labelled", "never"] = "never"
