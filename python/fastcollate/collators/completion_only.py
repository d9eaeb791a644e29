"""Loss on an assistant's replies only."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import cast

from fastcollate import _native
from fastcollate.base.errors import warn
from fastcollate.base.protocols import Columns, Framework, PadValues, Rows, TextTokenizer
from fastcollate.collators.shared import joining
from fastcollate.collators.shared.objective import ObjectiveCollator, trimmed, widen
from fastcollate.collators.shared.packed import Packed, checked
from fastcollate.collators.shared.pad_options import LONGEST, Task
from fastcollate.collators.shared.padder import place
from fastcollate.collators.shared.spec import CollatorSpec
from fastcollate.collators.shared.spelling import Speller, marker_of_ids
from fastcollate.collators.shared.tokenizer_fields import eos_id_of
from fastcollate.collators.shared.turns import other_turns

# Text, or token ids.
Template = str | Sequence[int]

_PADDED = Task("replaced", has_objective=True)
_PACKED = _PADDED._replace(widens_ids=True)
# `padding_free=True` returns the same batch as trl, which drops the rows' other columns.
_PADDING_FREE = _PACKED._replace(only=(), reports_dropped=True)
_FOR_FLASH_ATTENTION = Packed(return_flash_attn_kwargs=True)
_KEEP_IT = "Pass layout=fastcollate.Packed(return_flash_attn_kwargs=True) to keep it, or remove it"
_SHOWN_CHARACTERS, _SHOWN_TOKENS = 1000, 12


@dataclass
class DataCollatorForCompletionOnlyLM(ObjectiveCollator):
    """Labels only what follows `response_template`, up to the next `instruction_template`.

    A template is text, which is found however it was tokenized, or a list of token ids.
    `instruction_template` may be a list of templates, such as the user's and a tool's.

    >>> collator = DataCollatorForCompletionOnlyLM("A:", tokenizer=tokenizer, return_tensors="np")
    >>> labels = collator([tokenizer("Q: why? A: because")]).labels
    >>> tokenizer.convert_ids_to_tokens(labels[labels != -100].tolist())
    ['because', '[SEP]']
    """

    response_template: Template
    instruction_template: Template | Sequence[Template] | None = None
    _: KW_ONLY
    tokenizer: TextTokenizer
    mlm: bool = False
    ignore_index: int = -100
    padding_free: bool = False
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"
    pad_to_buckets: Sequence[int] | None = None
    pad_values: PadValues | None = None
    columns: Sequence[str] | None = None
    remove_padding: bool = False
    concatenate: Sequence[str] = ()
    layout: Packed | None = None

    def __post_init__(self) -> None:
        self._markers()

    def _markers(self) -> tuple[_native.Marker, list[_native.Marker]]:
        if self.mlm:
            raise ValueError("replies are trained causally; pass mlm=False")
        response = self._marker("response_template", self.response_template)
        given = self.instruction_template
        if given is None:
            return response, []
        if isinstance(given, list | tuple) and given and _is_template(given[0]):
            names = (f"instruction_template[{number}]" for number in range(len(given)))
            return response, list(map(self._marker, names, given))
        return response, [self._marker("instruction_template", cast(Template, given))]

    def _marker(self, name: str, template: Template) -> _native.Marker:
        if not isinstance(template, str):
            return marker_of_ids(name, template)
        speller = self._speller()
        return self._cached(name, (speller, template), lambda: speller.marker(name, template))

    def _speller(self) -> Speller:
        tokenizer = self.tokenizer
        return self._cached("speller", tokenizer, lambda: Speller(tokenizer), Speller.is_outdated)

    def _packed_layout(self) -> Packed | None:
        if self.layout is not None:
            return checked(self.layout)
        return _FOR_FLASH_ATTENTION if self.padding_free else None

    def _collator_spec(self) -> CollatorSpec:
        spec = replace(super()._collator_spec(), objective="causal")
        return (
            replace(spec, width=LONGEST) if self._packed_layout() is _FOR_FLASH_ATTENTION else spec
        )

    def _columns(self, rows: Rows, framework: Framework) -> Columns:
        options, layout = self._pad_options(self.pad_values), self._packed_layout()
        task = _PADDED if layout is None else _PACKED
        if layout is _FOR_FLASH_ATTENTION:
            options, task = options._replace(width=LONGEST), _PADDING_FREE
        placed = place(self.tokenizer, rows, options, framework, self, task)
        if task is _PADDING_FREE and (notes := placed.notes) is not None:
            self._report_dropped(notes.dropped, _KEEP_IT)
        columns = placed.columns
        widen(columns, framework)
        real, eos_id = trimmed(placed, self.tokenizer, options.pad_id), eos_id_of(self.tokenizer)
        for row, ids in _native.reply_labels(real, *self._markers(), eos_id, self.ignore_index):
            self._warn_of_unmarked(row, ids, placed.has_packs)
        self._warn_of_other_turn(real, eos_id)
        columns.pop("special_tokens_mask", None)
        columns.pop("offset_mapping", None)
        # A reply follows its template, so no document's first token has a label to hide.
        if layout is not None:
            joining.add_boundaries(placed, layout, framework)
        return columns

    def _other_turns(self) -> _native.OtherTurns:
        speller, template = self._speller(), self.response_template
        if isinstance(template, str):
            return other_turns(self.tokenizer, speller, speller.spell("the template", template))
        return other_turns(self.tokenizer, speller, speller.spell_ids(map(int, template)))

    def _warn_of_other_turn(self, placed: _native.Placed, eos_id: int | None) -> None:
        tokenizer, template = self.tokenizer, self.response_template
        # With templates of ids, the tokenizer need not have a vocabulary.
        if not hasattr(tokenizer, "get_vocab"):
            return
        key = tokenizer, template if isinstance(template, str) else list(template)
        turns = self._cached("other turns", key, self._other_turns)
        if (found := turns.find(placed, eos_id, self.ignore_index)) is not None:
            row, start = found
            ids = placed.columns["labels"].ravel()[start : start + _SHOWN_TOKENS]
            self._warn_once(
                "other turn",
                f"row {row} has a reply that runs on into another role's turn, so the model is "
                f"trained on that turn too: {tokenizer.decode(ids[ids >= 0].tolist())!r}. Pass "
                "instruction_template=[...], with the text that begins each other role's turn",
            )

    def _warn_of_unmarked(self, row: int, ids: list[int], is_pack: bool) -> None:
        text = self.tokenizer.decode([index for index in ids if 0 <= index < 2**32])
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} [...] {text[-_SHOWN_CHARACTERS // 2 :]}"
        warn(
            f"{'a document in ' if is_pack else ''}row {row} has no response_template "
            f"{self.response_template!r}, so it gets no loss. It may have been truncated: {text!r}"
        )


def _is_template(item: object) -> bool:
    """Whether `item` is a whole template, rather than a single token id."""
    return bool(getattr(item, "ndim", isinstance(item, str | list | tuple)))
