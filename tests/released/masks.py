"""Seeded collators, and the ways in which rows reach them."""

import itertools
from functools import partial

import fastcollate as fc
from released.inputs import PAD, Tokenizer, ids_of
from released.stored import digest

_masked = partial(fc.DataCollatorForLanguageModeling, mlm_probability=0.3)
_words = partial(_masked, whole_word_mask=True, mask_replace_prob=1, random_replace_prob=0)


# These three make other words than the markers do, so a collator that ignored them would show.
def _word_ids(length):
    return {"word_ids": [None if at == length - 1 else at // 3 for at in range(length)]}


def _offsets(length):
    starts = [2 * at + at // 4 for at in range(length - 1)]
    return {"offset_mapping": [*([start, start + 2] for start in starts), [0, 0]][:length]}


def _chinese_ref(length):
    return {"chinese_ref": list(range(2, length - 1, 4))}


def _special(length):
    return {"special_tokens_mask": [int(at in (0, length - 1)) for at in range(length)]}


# The collator, and the further columns of a row of some length.
OBJECTIVES = {
    "tokens": (_masked, None),
    "tokens_by_default": (fc.DataCollatorForLanguageModeling, None),
    "special_tokens_mask": (_masked, _special),
    "min_masked": (partial(_masked, mlm_probability=0.05, min_masked=3), None),
    "markers": (_words, None),
    "markers_min_masked": (partial(_words, mlm_probability=0.05, min_masked=2), None),
    "word_ids": (_words, _word_ids),
    "offset_mapping": (_words, _offsets),
    "whole_word_mask": (partial(fc.DataCollatorForWholeWordMask, mlm_probability=0.3), None),
    "chinese_ref": (partial(fc.DataCollatorForWholeWordMask, mlm_probability=0.3), _chinese_ref),
    "spans": (partial(fc.DataCollatorForSpanCorruption, noise_density=0.3), None),
    "permutation": (
        partial(fc.DataCollatorForPermutationLanguageModeling, pad_to_multiple_of=2),
        None,
    ),
}
SEEDINGS = {"seed": {"seed": 7}, "per_example": {"seed": 7, "per_example": True}}
LAYOUTS = ("right", "left", "multiple", "came_padded", "came_padded_left", "bare", "empty_row")
CASES = [
    f"{objective}-{seeding}-{layout}"
    for objective, seeding, layout in itertools.product(OBJECTIVES, SEEDINGS, LAYOUTS)
    if not (layout == "bare" and OBJECTIVES[objective][1])
]
STATE_CASES = [case for case in CASES if case.endswith("-right")]
LOADER_CASES = [*STATE_CASES, *(f"{objective}-no_seed-right" for objective in OBJECTIVES)]

_FILLS = {"input_ids": PAD, "word_ids": None, "offset_mapping": [0, 0], "special_tokens_mask": 1}
_FILLS |= {"attention_mask": 0}


def collator_for(case):
    objective, seeding, layout = case.split("-")
    options = {"return_tensors": "np", **SEEDINGS.get(seeding, {})}
    if layout == "multiple":
        options["pad_to_multiple_of"] = 16
    side = "left" if layout.endswith("left") else "right"
    return OBJECTIVES[objective][0](Tokenizer(side), **options)


def _padded(row, is_left):
    length = len(row["input_ids"])
    row, missing = row | {"attention_mask": [1] * length}, 36 - length
    for name in _FILLS.keys() & row.keys():
        fill = [_FILLS[name]] * missing
        row[name] = fill + row[name] if is_left else row[name] + fill
    if is_left and "chinese_ref" in row:
        row["chinese_ref"] = [at + missing for at in row["chinese_ref"]]
    return row


def rows_for(case, numbers):
    objective, _, layout = case.split("-")
    ids, further = [ids_of(number) for number in numbers], OBJECTIVES[objective][1]
    if layout == "bare":
        return ids
    if layout == "empty_row":
        ids.insert(1, [])
    rows = [{"input_ids": row, **(further(len(row)) if further else {})} for row in ids]
    if layout.startswith("came_padded"):
        return [_padded(row, layout.endswith("left")) for row in rows]
    return rows


def draw(collator, case):
    """Three successive batches. The last has the rows of the first."""
    groups = range(4), range(4, 9), range(4)
    return [digest(collator(rows_for(case, numbers))) for numbers in groups]


def two_epochs(case):
    collator = collator_for(case)
    first = draw(collator, case)
    collator.set_epoch(3)
    return [first, draw(collator, case)]


def two_epochs_in_a_loader(case):
    """Each epoch's batches, on the second rank of two."""
    rows, collator = rows_for(case, range(16)), collator_for(case)
    loader = fc.Loader(rows, collator, batch_size=4, seed=5, rank=1, world_size=2)
    return [[digest(batch) for batch in loader] for _ in range(2)]
