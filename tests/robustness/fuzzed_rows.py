"""Python rows, in every container, against naive collators."""

import numpy as np

import fastcollate as fc
from robustness import naive
from robustness.collators import NAMES, Tokenizer, as_lists, make, row_for
from robustness.containers import dress, dress_batch, leaves

# Where CPython's integers gain a digit, and where dtypes end.
_EDGES = [sign * (2**n - k) for n in (7, 8, 15, 30, 31, 32, 60) for k in (0, 1) for sign in (1, -1)]
_EDGES += [0, -1, -100, 2**63 - 1, -(2**63)]


def tokens(choices, length=None):
    """Runs and counts, with a few odd values. The reader takes 16 at a time."""
    if length is None:
        length = choices.pick(3, 0, 1, 2, 15, 16, 17, 33, 64, choices.up_to(90))
    first, step = choices.pick(3, 7, 250, 500), choices.pick(1, 0, 3)
    values = [first + step * at for at in range(length)]
    for _ in range(choices.pick(0, 0, 1, 3) if length else 0):
        values[choices.up_to(length - 1)] = choices.pick(*_EDGES)
    return values


def _flags(choices, length):
    start, end = choices.up_to(length), choices.up_to(length)
    return [int((at >= start) == (at < end)) for at in range(length)]


_COLUMNS = {
    "labels": tokens,
    "attention_mask": _flags,
    "token_type_ids": _flags,
    "special_tokens_mask": _flags,
    "word_ids": lambda _, length: [at // 2 for at in range(length)],
    "offset_mapping": lambda _, length: [[at, at + 1] for at in range(length)],
    "score": lambda choices, _: choices.pick(0.5, 3, -2.25, 0),
}


def rows_of(choices, without=()):
    names = [name for name in _COLUMNS if choices.one_in(4) and name not in without]
    return [
        {"input_ids": ids, **{name: _COLUMNS[name](choices, len(ids)) for name in names}}
        for ids in [tokens(choices) for _ in range(1 + choices.up_to(3))]
    ]


def _layout(choices, can_cut):
    """A naive collator, with the tokenizer and the options that should equal it."""
    model = naive.Naive(choices.pick(0, 999, 2**40), choices.pick("right", "left"))
    model.multiple, model.cut = choices.pick(1, 1, 2, 8), choices.pick("right", "left")
    options = {"pad_to_multiple_of": model.multiple}
    if can_cut and choices.one_in(3):
        model.limit = 1 + choices.up_to(40)
        options |= {"truncation": True, "max_length": model.limit}
    sides = {"padding_side": model.side, "truncation_side": model.cut}
    return model, Tokenizer(pad_token_id=model.pad_id, **sides), options


def padding(choices):
    name = choices.pick("padding", "pad_batch", "tagging", "seq2seq", "causal", "choices")
    model, tokenizer, options = _layout(choices, can_cut=name != "causal")
    # With a mask of its own, a row loses padding first, which the kernels' target checks.
    without = ["attention_mask"] * bool(model.limit) + ["labels"] * (name == "causal")
    rows = rows_of(choices, without)
    if name == "choices":
        rows = [{"input_ids": [r["input_ids"], tokens(choices, len(r["input_ids"]))]} for r in rows]
    expected = {"causal": model.causal, "choices": model.choices}.get(name, model.padding)(rows)
    if name == "seq2seq":
        expected.setdefault("labels", None)
    given = dress_batch(choices, rows)
    if name == "pad_batch" and isinstance(given, dict):
        given = rows
    assert as_lists(make(name, tokenizer, **options)(given)) == expected, (name, model, rows)


def one_array(choices):
    model = naive.Naive(side=choices.pick("right", "left"), multiple=choices.pick(1, 4))
    rows = [tokens(choices) for _ in range(1 + choices.up_to(3))]
    value, dtype = choices.pick(*_EDGES), choices.pick(None, None, "i8", "i4", "u2", "i1", "u8")
    expected, given = model.pad(rows, value), [dress(choices, row) for row in rows]
    limits = np.iinfo(dtype or "i8")
    fits = all(limits.min <= number <= limits.max for number in [value, *leaves(rows)])
    try:
        found = fc.pad(given, value, side=model.side, multiple_of=model.multiple, dtype=dtype)
    except ValueError:
        assert not fits, (given, value, dtype)
    else:
        assert found.tolist() == expected, (given, value, dtype)
        assert dtype is None or found.dtype == dtype


def stacking(choices):
    shape = [1 + choices.up_to(2) for _ in range(choices.up_to(3))]
    has_floats = choices.one_in(3)

    def cell(dims):
        if dims:
            return [cell(dims[1:]) for _ in range(dims[0])]
        return choices.pick(1, 0.5, -7, 96.0) if has_floats else choices.pick(*_EDGES)

    rows = [{"x": cell(shape)} for _ in range(1 + choices.up_to(3))]
    given = dress_batch(choices, rows)
    assert as_lists(make("default")(given)) == naive.stack(rows), given


def flattening(choices):
    rows = rows_of(choices)
    expected = naive.flatten(rows)
    found = outcome(make("flattening"), dress_batch(choices, rows))
    assert found == (expected if expected["input_ids"][0] else ValueError), rows


def masking(choices):
    """Putting the labels back gives the padded rows, and only ordinary tokens have labels."""
    model, tokenizer, options = _layout(choices, can_cut=False)
    tokenizer.pad_token_id = model.pad_id = 0
    rows, chance = rows_of(choices), choices.pick(0.15, 1.0)
    padded = model.padding(rows)
    batch = make("masked", tokenizer, mlm_probability=chance, **options)(dress_batch(choices, rows))
    ids, is_target = np.array(padded["input_ids"], np.int64), batch["labels"] != -100
    is_ordinary = (ids > 2) & (np.array(padded["attention_mask"]) == 1)
    is_ordinary &= np.array(padded.get("special_tokens_mask", 0)) == 0
    assert np.array_equal(np.where(is_target, batch["labels"], batch["input_ids"]), ids), rows
    assert np.array_equal(is_target, is_ordinary & (is_target | (chance == 1))), rows


def outcome(collate, rows):
    try:
        return as_lists(collate(rows))
    except ValueError:
        return ValueError


def containers(choices):
    """Whatever a collator makes of plain lists, it makes of any container."""
    name = choices.pick("words", "spans", "permutation", "replies", "sft", "preference", "reward")
    rows = [row_for(name, tokens(choices)) for _ in range(1 + choices.up_to(3))]
    collate = _SHARED[name]
    assert outcome(collate, dress_batch(choices, rows)) == outcome(collate, rows), (name, rows)


def junk(choices):
    """One token that is no number is refused, wherever it is."""
    name, ids = choices.pick(*NAMES), tokens(choices, 2 + choices.up_to(50))
    bad = list(ids)
    bad[choices.up_to(len(ids) - 1)] = choices.pick(
        None, "7", b"7", [7, 8], {}, 7j, 2**64, -(2**70)
    )
    rows = [row_for(name, dress(choices, ids)), row_for(name, choices.pick(list, tuple)(bad))]
    assert outcome(_SHARED[name], rows) is ValueError, (name, rows)


_KEYS = ("input_ids", "label", "label_ids", "position_ids", "seq_lengths", "chinese_ref", *_COLUMNS)
_KEYS += ("completion_mask", "chosen_ids", "rejected_ids", "prompt_ids", "a_input_ids", "margin")


def _any_cell(choices, length, depth=0):
    match choices.up_to(11 if depth < 3 else 5):
        case 0:
            return dress(choices, [choices.pick(1, 0, 2, 7, -1) for _ in range(length)])
        case 1:
            return dress(choices, tokens(choices, choices.pick(length, length, None)))
        case 2:
            return dress(choices, choices.pick(length, 0.5, *_EDGES))
        case 3:
            return choices.pick(None, "text", True, float("nan"), 1e300, 2**63, [], [None] * length)
        case 4 | 5:
            shape = [choices.pick(length, 1, 2, 0) for _ in range(choices.up_to(3))]
            return np.ones(shape, choices.pick("i8", "?", "f2", "f8", "u1", "U1", "c8", "O", "g"))
        case 6:
            return {"input_ids": _any_cell(choices, length, depth + 1)}
        case 7 | 8:
            return [_any_cell(choices, length, depth + 1)] * choices.pick(1, 2, length)
    return [_any_cell(choices, length, depth + 1) for _ in range(choices.up_to(2))]


_OPTIONS = {
    "padding": [{"padding": False}, {"pad_values": {"labels": None, "score": -1}}],
    "tagging": [{"truncation": True, "max_length": 2}, {"label_pad_token_id": 0.5}],
    "seq2seq": [{"padding": "max_length", "max_length": 4}, {"truncation": True, "max_length": 0}],
    "choices": [{"truncation": True, "max_length": 1}, {"pad_to_buckets": (2, 8)}],
    "flattening": [
        {"capacity": 8, "block_mask": "causal", "return_segment_ids": True},
        {"return_flash_attn_kwargs": True, "return_seq_idx": True, "loss_mask": "completion_mask"},
    ],
    "causal": [{"keep_labels": True, "loss_mask": "completion_mask"}, {"keep_eos": True}],
    "masked": [{"whole_word_mask": True, "mask_replace_prob": 1, "random_replace_prob": 0}],
    "replies": [{"padding_free": True}, {"instruction_template": [1]}],
    "sft": [{"padding_free": True}, {"return_position_ids": True, "pad_to_multiple_of": 4}],
    "preference": [{"max_length": 3}, {"max_length": 2, "truncation_mode": "keep_end"}],
}
_SHARED = {name: make(name) for name in NAMES}
_ALL = [*_SHARED.items(), *((n, make(n, **one)) for n, all in _OPTIONS.items() for one in all)]


def anything(choices):
    """Rows with no meaning get a batch or a `ValueError`, and get the same again.

    Buffers are reused, so an element that is never written would differ the second time.
    """
    name, collate = choices.pick(*_ALL)
    keys, rows = [choices.pick(*_KEYS) for _ in range(choices.up_to(3))], []
    for _ in range(1 + choices.up_to(2)):
        length = choices.pick(3, 3, 1, 2, 0, 6)
        row = row_for(name, tokens(choices, length))
        rows.append(row | {key: _any_cell(choices, length) for key in keys})
    first = outcome(collate, rows)
    dirt = [fc.pad([[-1] * size]) for size in (1, 1, 8, 8, 24, 24, 60, 60)]
    del dirt
    assert repr(outcome(collate, rows)) == repr(first), (name, rows)


CHECKS = (padding, one_array, stacking, flattening, masking, containers, junk, anything)


def check(choices):
    choices.pick(*CHECKS)(choices)
