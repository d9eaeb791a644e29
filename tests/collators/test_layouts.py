"""Objective × layout × kind of row: a document gets what it gets alone, or the call is refused."""

from functools import cache, partial
from itertools import chain, pairwise

import numpy as np
import pytest

import fastcollate as fc
from fastcollate import Packed, RowError
from reference import listed, shared, values

pytestmark = pytest.mark.filterwarnings(
    "error::fastcollate.BatchWarning", "ignore:.*returns no attention_mask"
)

ASKS, ANSWERS, CAPACITY = 4000, 4001, 64
SEEDED = {"seed": 3, "per_example": True}
MASKING = SEEDED | {"mlm_probability": 0.4}
WHOLE = MASKING | {"whole_word_mask": True, "mask_replace_prob": 1, "random_replace_prob": 0}

OBJECTIVES = {
    "masked": partial(fc.DataCollatorForLanguageModeling, **MASKING),
    "words": partial(fc.DataCollatorForLanguageModeling, **WHOLE),
    "bert's words": partial(fc.DataCollatorForWholeWordMask, **MASKING),
    "causal": partial(fc.DataCollatorForLanguageModeling, mlm=False),
    "own labels": partial(fc.DataCollatorForLanguageModeling, mlm=False, keep_labels=True),
    "replies": partial(fc.DataCollatorForCompletionOnlyLM, [ANSWERS], [ASKS]),
    "tags": fc.DataCollatorForTokenClassification,
    "seq2seq": fc.DataCollatorForSeq2Seq,
}
LABELLED = {"own labels", "tags", "seq2seq"}
CAUSAL = {"causal", "own labels", "replies", "seq2seq"}
# These only pad, and pass on the columns that mark a pack.
PLAIN = {"tags", "seq2seq"}

LAYOUTS = {
    "right": None,
    "left": None,
    "one line": Packed(return_segment_ids=True),
    "lines": Packed(capacity=CAPACITY, return_segment_ids=True, position_ids_start=2),
}


def documents(with_labels):
    """Each has a system prompt, a turn and a reply. Ids past 20,000 often continue a word."""
    rng, found = np.random.default_rng(0), []
    for length in (8, 14, 6, 10, 12, 6):
        ids = rng.choice([*range(2000, 2010), *range(29500, 29510)], length).tolist()
        ids[0], ids[2], ids[length // 2 + 1], ids[-1] = 101, ASKS, ANSWERS, 102
        found.append(
            {"input_ids": ids} | ({"labels": [2 + n % 5 for n in ids]} if with_labels else {})
        )
    return found


def packs(rows, mark):
    def join(group):
        pack = {name: list(chain.from_iterable(row[name] for row in group)) for name in group[0]}
        lengths = [len(row["input_ids"]) for row in group]
        positions = [at for length in lengths for at in range(length)]
        return pack | {mark: lengths if mark == "seq_lengths" else positions}

    return [join(rows[start:end]) for start, end in pairwise([0, 3, 4, 6])]


def padded(rows, width=32):
    def pad(row):
        row = row | {"attention_mask": [1] * len(row["input_ids"])}
        fill = width - len(row["input_ids"])
        return {
            name: cell if name == "seq_lengths" else cell + [-100 * (name == "labels")] * fill
            for name, cell in row.items()
        }

    return [pad(row) for row in rows]


def as_arrays(rows):
    return [{name: np.array(cell, np.int32) for name, cell in row.items()} for row in rows]


def as_table(rows):
    return pytest.importorskip("pyarrow").Table.from_pylist(rows)


DOCUMENTS = {"documents": list, "arrays": as_arrays, "padded documents": padded}
PACKS = {
    "by lengths": lambda rows: packs(rows, "seq_lengths"),
    "by positions": lambda rows: packs(rows, "position_ids"),
    "padded by lengths": lambda rows: padded(packs(rows, "seq_lengths")),
    "padded by positions": lambda rows: padded(packs(rows, "position_ids")),
    "arrays by positions": lambda rows: as_arrays(packs(rows, "position_ids")),
    "a table by lengths": lambda rows: as_table(packs(rows, "seq_lengths")),
}


def unplaced(batch):
    """Each document's ids and labels. Checks that the padding has no label."""
    ids, labels = np.array(listed(batch["input_ids"])), np.array(listed(batch["labels"]))
    numbers = np.array(listed(batch["segment_ids"])) if "segment_ids" in batch else 1 * (ids != 0)
    assert (labels[numbers == 0] == -100).all()
    return [
        (ids[line, where].tolist(), labels[line, where].tolist())
        for line in range(len(ids))
        for where in (numbers[line] == number for number in range(1, numbers[line].max() + 1))
    ]


def make(objective, side="right", **options):
    if "words" in objective:
        pytest.importorskip("transformers")
    return OBJECTIVES[objective](
        tokenizer=shared("bert", side), **{"return_tensors": "np"} | options
    )


@cache
def alone(objective, is_packed):
    found = [unplaced(make(objective)([row]))[0] for row in documents(objective in LABELLED)]
    assert sum(label != -100 for _, labels in found for label in labels) > 5
    hides_first = is_packed and objective in CAUSAL
    return [(ids, [-100, *labels[1:]] if hides_first else labels) for ids, labels in found]


@pytest.mark.parametrize("kind", DOCUMENTS | PACKS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_document_gets_what_it_gets_alone(objective, layout, kind):
    packed = LAYOUTS[layout]
    collator = make(objective, "left" if layout == "left" else "right", layout=packed)
    rows = (DOCUMENTS | PACKS)[kind](documents(objective in LABELLED))
    if packed is None and objective in PLAIN and kind in PACKS:
        return assert_marks_pass_through(collator, rows, kind)
    batch, expected = collator(rows), alone(objective, packed is not None)
    assert unplaced(batch) == expected
    assert "seq_lengths" not in batch
    if packed is None:
        assert len(batch.input_ids) == len(expected)
        assert (batch.get("attention_mask", batch.input_ids != 0) == (batch.input_ids != 0)).all()
    else:
        first = packed.position_ids_start
        counted = [first + at for ids, _ in expected for at in range(len(ids))]
        assert batch.position_ids[batch.segment_ids > 0].tolist() == counted
        assert batch.input_ids.shape[1] == (packed.capacity or len(counted))
        assert "attention_mask" not in batch


def assert_marks_pass_through(collator, rows, kind):
    if "positions" in kind:
        batch = collator(rows)
        restarts = (batch.position_ids == 0) & (batch.attention_mask == 1)
        assert restarts.sum(1).tolist() == [3, 1, 2]
        return
    with pytest.raises(RowError, match=r"'seq_lengths'.*layout=fastcollate\.Packed\(\)"):
        collator(rows)
    collator.pad_values = {"seq_lengths": 0}
    assert [[n for n in line if n] for line in collator(rows).seq_lengths.tolist()] == [
        [8, 14, 6],
        [10],
        [12, 6],
    ]


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_every_framework_gets_the_same_packed_batch(objective, framework):
    rows = packs(documents(objective in LABELLED), "seq_lengths")
    layout = Packed(capacity=CAPACITY, return_seq_idx=True, return_flash_attn_kwargs=True)
    collator = make(objective, layout=layout)
    assert values(collator(rows, framework)) == values(collator(rows))


@pytest.mark.parametrize("kind", DOCUMENTS | PACKS)
@pytest.mark.parametrize("objective", ["spans", "permutation"])
def test_objectives_without_a_packed_layout_split_packs(objective, kind):
    pytest.importorskip("transformers")
    kind_of, name = {
        "spans": (fc.DataCollatorForSpanCorruption, "t5"),
        "permutation": (fc.DataCollatorForPermutationLanguageModeling, "bert"),
    }[objective]
    build = partial(kind_of, shared(name), return_tensors="np", **SEEDED)
    with pytest.raises(ValueError, match=r"no packed layout.*leave out layout="):
        build(layout=Packed())
    rows = documents(False)
    expected = [unplaced_targets(build()([row]))[0] for row in rows]
    assert unplaced_targets(build()((DOCUMENTS | PACKS)[kind](rows))) == expected


def unplaced_targets(batch):
    return [
        (ids[ids != 0].tolist(), labels[labels != -100].tolist())
        for ids, labels in zip(batch.input_ids, batch.labels, strict=True)
    ]


@pytest.mark.slow
def test_the_second_document_of_a_pack_has_no_loss_on_its_system_prompt(gpt2):
    eos = gpt2.eos_token_id
    pack = {"input_ids": [9, 7, 7, 50, 11, 51, 12, eos] * 2, "seq_lengths": [8, 8]}
    collator = fc.DataCollatorForCompletionOnlyLM([51], [50], tokenizer=gpt2, padding_free=True)
    assert collator([pack], "np").labels.tolist() == [([-100] * 6 + [12, eos]) * 2]


@pytest.mark.parametrize("objective", ["masked", "causal"])
def test_a_pack_stays_on_its_line_if_its_own_mask_keeps_its_documents_apart(objective):
    pack = packs(documents(False), "position_ids")[2]
    numbers = np.repeat([1, 2], [12, 6])
    apart = 1 * (numbers[:, None] == numbers)
    batch = make(objective)([pack | {"attention_mask": apart}])
    assert batch.attention_mask.tolist() == [apart.tolist()]
    assert unplaced(batch | {"segment_ids": numbers[None]}) == alone(objective, True)[4:]
    with pytest.raises(RowError, match="attention_mask"):
        make(objective)([pack | {"attention_mask": np.ones_like(apart)}])


def test_a_packs_other_columns_follow_its_documents():
    rows = [
        {"input_ids": [7, 8, 9], "seq_lengths": [2, 1], "token_type_ids": [0, 1, 0], "source": 4},
        {"input_ids": [5, 6, 7], "seq_lengths": [3], "token_type_ids": [0, 1, 1], "source": 6},
    ]
    for row, weights in zip(rows, ([0.5, 2.0], [1.0]), strict=True):
        row["weight"] = weights
    batch = make("causal")(rows)
    assert batch.token_type_ids.tolist() == [[0, 1, 0], [0, 0, 0], [0, 1, 1]]
    assert (batch.source.tolist(), batch.weight.tolist()) == ([4, 4, 6], [0.5, 2.0, 1.0])


def test_truncation_cuts_each_document_of_a_pack():
    collator = make("tags", layout=Packed(), max_length=2, truncation=True)
    batch = collator([{"input_ids": [4, 5, 6, 7, 8, 9], "labels": range(6), "seq_lengths": [3, 3]}])
    assert (batch.input_ids.tolist(), batch.labels.tolist()) == ([[4, 5, 7, 8]], [[0, 1, 3, 4]])


def test_a_line_without_a_capacity_is_rounded_up():
    batch = make("causal", layout=Packed(), pad_to_multiple_of=4)([[7, 8, 9], [5, 6]])
    assert batch.labels.tolist() == [[-100, 8, 9, -100, 6, -100, -100, -100]]
    assert batch.position_ids.tolist() == [[0, 1, 2, 0, 1, 0, 1, 2]]


def test_a_lines_padding_is_one_sequence_within_the_documents_positions():
    collator = make("masked", layout=Packed(capacity=2048, return_flash_attn_kwargs=True))
    batch = collator([[2000] * 6, [2000] * 4])
    assert batch.cu_seq_lens_q.tolist() == [0, 6, 10, 2048]
    assert ((batch.position_ids == 0).sum(), batch.position_ids.max()) == (3, 5)


def test_packed_seq2seq_is_for_labels_beside_their_tokens_and_no_encoder_decoder():
    class EncoderDecoder:
        def prepare_decoder_input_ids_from_labels(self, labels):
            return labels

    rows = [{"input_ids": [7, 8], "labels": [1, 2, 3]}]
    with pytest.raises(RowError, match="3 values for 2 input_ids"):
        make("seq2seq", layout=Packed())(rows)
    collator = make("seq2seq", model=EncoderDecoder(), layout=Packed())
    with pytest.raises(ValueError, match=r"encoder-decoder can't be packed.*leave out layout="):
        collator(rows)
    collator.layout = None
    assert collator(rows).decoder_input_ids.tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("by_name", [True, False])
@pytest.mark.parametrize("flattens", [True, False])
def test_a_block_mask_has_the_dtype_asked_for(dtype, by_name, flattens, framework):
    module = __import__({"pt": "torch", "tf": "tensorflow"}.get(framework, "numpy"))
    if module is np and dtype == "bfloat16":
        module = pytest.importorskip("ml_dtypes")
    native = getattr(module, dtype)
    options = {"block_mask": "causal", "mask_dtype": dtype if by_name else native}
    collator = (
        fc.DataCollatorWithFlattening(**options)
        if flattens
        else make("causal", layout=Packed(**options))
    )
    mask = collator([{"input_ids": [7, 8]}, {"input_ids": [9]}], framework).attention_mask
    least = -{"float32": 2**128 - 2**104, "float16": 65504, "bfloat16": 2**128 - 2**120}[dtype]
    assert mask.dtype == native
    found = mask.double().tolist() if framework == "pt" else np.asarray(mask).astype(float).tolist()
    assert found == [[[[0, least, least], [0, 0, least], [least, least, 0]]]]


@pytest.mark.parametrize(
    "options",
    [{"capacity": 0}, {"block_mask": "full"}, {"mask_dtype": "int64"}, {"position_ids_start": "2"}],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_option_of_a_layout_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Packed(**options)


def test_a_layout_is_an_instance_of_packed():
    with pytest.raises(ValueError, match=r"layout must be fastcollate\.Packed\(\.\.\.\)"):
        make("masked", layout="packed")([[2000]])
