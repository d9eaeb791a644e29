"""The `CollatorSpec` of any collator. Only this module goes by class names and fields."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal

from fastcollate.base.arguments import count
from fastcollate.base.module_names import is_ours
from fastcollate.base.protocols import CollateFn
from fastcollate.collators.shared.pad_options import LONGEST, Width, pad_options_of, width_of
from fastcollate.collators.shared.spec import PREFERENCE, REWARD, UNPAIRED, Answers, CollatorSpec

_STACKING = {"DefaultDataCollator", "default_data_collator"}
_STACKING |= {f"{name}_default_data_collator" for name in ("torch", "numpy", "tf")}
_PERMUTING = "DataCollatorForPermutationLanguageModeling"
_CAUSAL = {"DataCollatorWithFlattening", "DataCollatorForLanguageModeling"}


def spec_of(collator: CollateFn) -> CollatorSpec:
    """Asks one of our collators for its spec, or infers it from transformers' and trl's names.

    A wrapper counts as the collator that it wraps if it has `__wrapped__`, as from
    `functools.wraps`, or forwards its attributes. Any other function gets the default spec.
    """
    collator = inspect.unwrap(collator)
    if (own := getattr(collator, "_collator_spec", None)) is not None:
        try:
            if isinstance(spec := own(), CollatorSpec):
                return spec
        except (AttributeError, TypeError, ValueError):
            # A user's subclass may lack our fields, or give them another meaning.
            if is_ours(type(collator)):
                raise
    names = _names(collator)
    layout, objective = _layout(collator, names), _objective(collator, names)
    width, cut = _padding(collator, is_packed=layout == "packed")
    if (answers := _answers(collator, names)) is not None:
        return CollatorSpec(
            layout, width=width, cut=getattr(collator, "max_length", None), answers=answers
        )
    tokenizer = getattr(collator, "tokenizer", None)
    # trl's collator has the name of transformers', but no tokenizer.
    is_sft = "DataCollatorForLanguageModeling" in names and tokenizer is None
    is_lm = hasattr(collator, "mlm") and "DataCollatorForCompletionOnlyLM" not in names
    trains_on_prompt: Literal["always", "unless labelled", "never"] = "never"
    if objective == "causal" and (is_lm or "DataCollatorWithFlattening" in names):
        trains_on_prompt = "always" if is_lm else "unless labelled"
    return CollatorSpec(
        layout,
        ids=str(getattr(tokenizer, "model_input_names", ["input_ids"])[0]),
        fields=getattr(collator, "columns", None),
        reads=("seq_lengths",) if is_sft else _masking_columns(collator, names),
        width=width,
        cut=cut,
        has_choices="DataCollatorForMultipleChoice" in names,
        targets=("labels", "label") if "DataCollatorForSeq2Seq" in names else (),
        reads_packs=is_sft and layout == "packed",
        objective=objective,
        trains_on_prompt=trains_on_prompt,
    )


def own_pad_values(collator: CollateFn) -> list[str]:
    """The columns that the user gave a pad value, which may be longer than the ids."""
    chosen = getattr(inspect.unwrap(collator), "pad_values", None)
    pairs = chosen.items() if isinstance(chosen, Mapping) else ()
    return [name for name, value in pairs if value is not None]


def joining_advice(collator: CollateFn) -> str | None:
    """Advice on how to pack rows with this collator's objective; `None` if that is impossible."""
    collator = inspect.unwrap(collator)
    spec = spec_of(collator)
    # Span corruption and permutation take a `layout` only to refuse a packed one.
    if spec.shortens or spec.answers or spec.audio or _PERMUTING in _names(collator):
        return None
    if hasattr(collator, "layout"):
        return "give it layout=fastcollate.Packed()"
    if hasattr(collator, "padding_free"):
        return "give it padding_free=True"
    if getattr(collator, "mlm", False):
        return "use fastcollate's DataCollatorForLanguageModeling with layout=fastcollate.Packed()"
    # Flattening makes causal labels. It would mask nothing, and drop choices.
    if spec.objective == "masked" or spec.has_choices:
        return None
    return "for a causal language model use DataCollatorWithFlattening"


def _names(collator: CollateFn) -> set[str]:
    return {kind.__name__ for kind in type(collator).__mro__} | {getattr(collator, "__name__", "")}


def _layout(collator: CollateFn, names: set[str]) -> Literal["padded", "packed", "stacked"] | None:
    if "DataCollatorWithFlattening" in names or getattr(collator, "padding_free", False):
        return "packed"
    if names & _STACKING:
        return "stacked"
    return "padded" if _PERMUTING in names or hasattr(collator, "pad_to_multiple_of") else None


def _answers(collator: CollateFn, names: set[str]) -> Answers | None:
    if "DataCollatorForUnpairedPreference" in names:
        return UNPAIRED
    if "DataCollatorForPreference" in names:  # trl has two of this name.
        return PREFERENCE if hasattr(collator, "truncation_mode") else REWARD
    return None


def _objective(collator: CollateFn, names: set[str]) -> Literal["causal", "masked", "given"]:
    if getattr(collator, "mlm", False) or _PERMUTING in names:
        return "masked"
    return "causal" if names & _CAUSAL else "given"


def _masking_columns(collator: CollateFn, names: set[str]) -> tuple[str, ...]:
    if "DataCollatorForWholeWordMask" in names:
        return ("chinese_ref",)
    if not getattr(collator, "mlm", False):
        return ()
    words = ("offset_mapping",) if getattr(collator, "whole_word_mask", False) else ()
    return ("special_tokens_mask", *words)


def _padding(collator: CollateFn, *, is_packed: bool) -> tuple[Width, int | None]:
    """How the collator pads, and the length that it cuts rows to."""
    multiple = getattr(collator, "pad_to_multiple_of", None)
    buckets = getattr(collator, "pad_to_buckets", None)
    # In a user's own class, fields of these names may mean something else.
    with suppress(AttributeError, TypeError, ValueError):
        if hasattr(collator, "padding") and hasattr(collator, "tokenizer"):
            options = pad_options_of(
                collator.tokenizer,
                lambda _topic, _message: None,
                collator.padding,
                getattr(collator, "max_length", None),
                multiple,
                getattr(collator, "truncation", False),
                buckets,
            )
            return options.width, None if options.cut is None else options.cut.length
        capacity = getattr(collator, "capacity", None) if is_packed else None
        fixed = None if capacity is None else count("capacity", capacity)
        return width_of(multiple, buckets, fixed=fixed), None
    return LONGEST, None
