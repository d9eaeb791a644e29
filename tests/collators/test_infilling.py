"""Fill-in-the-middle, against its definition."""

import pickle
import re
import warnings
from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

import fastcollate as fc
from reference import load, values

pytestmark = pytest.mark.filterwarnings("ignore:.*no stop token follows the middle")

PAD, BOS, EOS, PREFIX, SUFFIX, MIDDLE, END, FILE = range(8)
SENTINELS = {"prefix_token": PREFIX, "suffix_token": SUFFIX, "middle_token": MIDDLE}


class Tokenizer(SimpleNamespace):
    pad_token_id, bos_token_id, eos_token_id = PAD, BOS, EOS
    __hash__ = object.__hash__

    def convert_tokens_to_ids(self, _token):
        return None


def collator(*rates, tokenizer=None, **options):
    options = {"return_tensors": "np", "seed": 0} | SENTINELS | options
    return fc.DataCollatorForFillInTheMiddle(tokenizer or Tokenizer(), *rates, **options)


def documents(batch):
    if "position_ids" in batch:
        ids, segments = batch.input_ids, batch.segment_ids
        return [
            line[own == n].tolist()
            for line, own in zip(ids, segments, strict=True)
            for n in range(1, own.max() + 1)
        ]
    return [
        ids[mask > 0].tolist()
        for ids, mask in zip(batch.input_ids, batch.attention_mask, strict=True)
    ]


def restored(ids):
    """In both orders, what lies before the suffix's sentinel and after the middle's comes first."""
    if PREFIX not in ids:
        return ids
    end = len(ids) - (ids[-1] == EOS)
    a, b, c = map(ids.index, (PREFIX, SUFFIX, MIDDLE))
    assert ids[:a] in ([], [BOS])
    return ids[:a] + ids[a + 1 : b] + ids[c + 1 : end] + ids[b + 1 : c] + ids[end:]


def random_rows(rng):
    def row():
        text = rng.integers(10, 99, rng.integers(1, 12)).tolist()
        return [BOS] * rng.integers(2) + text + [EOS] * rng.integers(2)

    return [{"input_ids": row()} for _ in range(rng.integers(1, 9))]


LAYOUTS = [
    None,
    fc.Packed(return_segment_ids=True),
    fc.Packed(capacity=30, return_segment_ids=True),
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_each_document_can_be_put_back_and_has_causal_labels(layout, side):
    rng, made = (
        np.random.default_rng(0),
        collator(tokenizer=Tokenizer(padding_side=side), layout=layout),
    )
    for _ in range(50):
        rows = random_rows(rng)
        batch = made(rows)
        assert list(map(restored, documents(batch))) == [row["input_ids"] for row in rows]
        has_label = (
            batch.attention_mask > 0
            if layout is None
            else (batch.segment_ids > 0) & (batch.position_ids > 0)
        )
        np.testing.assert_array_equal(batch.labels, np.where(has_label, batch.input_ids, -100))


def test_the_rates_hold_and_the_cuts_are_uniform():
    rows = [{"input_ids": [BOS, 10, 11, EOS]}] * 9000
    counts = Counter(map(tuple, documents(collator(0.9, 0.25)(rows))))
    assert counts.pop((BOS, 10, 11, EOS)) == pytest.approx(900, rel=0.1)
    expected = Counter()
    for a in range(3):
        for b in range(3):
            low, high = sorted((a, b))
            p, m, s = [10, 11][:low], [10, 11][low:high], [10, 11][high:]
            expected[(BOS, PREFIX, *p, SUFFIX, *s, MIDDLE, *m, EOS)] += 900 * 0.75
            expected[(BOS, PREFIX, SUFFIX, *s, MIDDLE, *p, *m, EOS)] += 900 * 0.25
    assert counts == pytest.approx(expected, rel=0.2)


def test_a_document_has_one_order_in_any_layout_pack_or_framework(framework):
    rows = random_rows(np.random.default_rng(3))
    ids = [row["input_ids"] for row in rows]
    pack = {"input_ids": [one for row in ids for one in row], "seq_lengths": list(map(len, ids))}
    expected = collator(0.8, per_example=True)(rows)
    assert values(collator(0.8, per_example=True)(rows, framework)) == values(expected)
    for given in (rows, [pack]):
        for layout in LAYOUTS[:2]:
            assert documents(collator(0.8, per_example=True, layout=layout)(given)) == documents(
                expected
            )


def test_a_seed_gives_the_same_batches_in_every_release_and_resumes():
    rows, made = [{"input_ids": list(range(10, 18))}], collator(1)
    assert made(rows).input_ids.tolist() == [[3, 4, 16, 17, 5, 10, 11, 12, 13, 14, 15]]
    resumed, copied = collator(1), pickle.loads(pickle.dumps(made))
    resumed.load_state_dict(made.state_dict())
    following = [[values(one(rows)) for _ in range(4)] for one in (made, resumed, copied)]
    assert following[0] == following[1] == following[2]
    assert following[0][0] != following[0][1]


def test_what_has_nothing_to_reorder_stays():
    rows = [[BOS, EOS], [EOS], [BOS, PREFIX, 10, SUFFIX, MIDDLE, 11]]
    assert documents(collator(1)([{"input_ids": row} for row in rows])) == rows


@pytest.mark.parametrize("mask", [{}, {"attention_mask": [1, 1, 0, 0]}])
def test_a_rows_own_padding_is_no_part_of_it(mask):
    (found,) = documents(collator(1)([{"input_ids": [10, EOS, PAD, PAD], **mask}]))
    assert restored(found) == [10, EOS]


def test_an_eos_that_also_pads_keeps_its_label():
    batch = collator(0, tokenizer=Tokenizer(pad_token_id=EOS))([[10, EOS], [10, 11, EOS]])
    assert batch.labels.tolist() == [[10, EOS, -100], [10, 11, EOS]]


@pytest.mark.parametrize("column", [{"labels": [-100, 11]}, {"completion_mask": [0, 1]}])
def test_labels_that_can_not_follow_are_refused(column):
    with pytest.raises(fc.RowError, match="remove the column"):
        collator()([{"input_ids": [10, 11], **column}])
    assert len(collator()([{"input_ids": [10, 11], "labels": [10, 11]}]).labels) == 1


@pytest.mark.parametrize("spelling", ["<fim_{}>", "<|fim_{}|>", "<fim-{}>"])
def test_the_usual_sentinels_are_found_once_they_are_added(spelling):
    tokenizer = load("gpt2")
    with pytest.raises(ValueError, match="name its own in prefix_token=, or add the three"):
        fc.DataCollatorForFillInTheMiddle(tokenizer)
    names = [spelling.format(part) for part in ("middle", "prefix", "suffix")]
    tokenizer.add_tokens(names, special_tokens=True)
    batch = fc.DataCollatorForFillInTheMiddle(tokenizer, 1, 1)([tokenizer("a b c")], "np")
    assert tokenizer.decode(batch.input_ids[0]).startswith(names[1] + names[2])
    named = fc.DataCollatorForFillInTheMiddle(tokenizer, 1, prefix_token="!")
    assert named([tokenizer("a b c")], "np").input_ids[0, 0] == tokenizer.convert_tokens_to_ids("!")


@pytest.mark.parametrize(
    "options", [{"fim_rate": 2}, {"spm_rate": float("nan")}, {"suffix_token": PREFIX}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=r"must be from 0 to 1|must differ"):
        collator(**options)


@pytest.mark.parametrize(
    ("budget", "layout"), [({"max_tokens": 40}, None), ({"pack": 30}, LAYOUTS[2])]
)
def test_a_budget_leaves_room_for_the_sentinels(budget, layout):
    rng = np.random.default_rng(0)
    rows = [row for _ in range(30) for row in random_rows(rng)]
    batches = list(fc.Loader(rows, collator(1, layout=layout), **budget))
    assert max(batch.input_ids.size for batch in batches) <= max(budget.values())
    assert sum(len(documents(batch)) for batch in batches) == len(rows)


def test_a_middle_that_nothing_ends_keeps_its_tokens_and_gets_one_warning():
    rows, made = [[10, 11, EOS], [10, 11]], collator(1)
    with pytest.warns(fc.BatchWarning, match=f"in row 1, .* Pass end_token={EOS}") as caught:
        batches = [made(rows), made(rows)]
    assert len(caught) == 1
    assert list(map(restored, documents(batches[0]))) == rows
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ended = documents(collator(1, end_token=EOS)(rows))
        # A window's last document was only cut off.
        collator(1)([{"input_ids": [10, EOS, 11, 12], "seq_lengths": [2, 2]}])
    assert list(map(restored, ended)) == [[10, 11, EOS]] * 2


FAMILIES = {
    "Qwen": ("<|fim_prefix|> <|fim_suffix|> <|fim_middle|>", "<|im_end|>", "<|endoftext|>"),
    "CodeGemma": ("<|fim_prefix|> <|fim_suffix|> <|fim_middle|>", "<eos>", "<|file_separator|>"),
    "StarCoder": ("<fim_prefix> <fim_suffix> <fim_middle>", "<|endoftext|>", "<|endoftext|>"),
    "Code Llama": ("▁<PRE> ▁<SUF> ▁<MID>", "</s>", "▁<EOT>"),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_terminator_ends_the_middle(family):
    (sentinels, eos, end), tokenizer = FAMILIES[family], load("bert")
    tokenizer.add_tokens([*sentinels.split(), end], special_tokens=True)
    tokenizer.add_special_tokens({"eos_token": eos})
    text, end_id = list(range(2000, 2009)), tokenizer.convert_tokens_to_ids(end)

    def last_tokens(ids, count, **options):
        made = fc.DataCollatorForFillInTheMiddle(tokenizer, 1, seed=0, **options)
        return {tuple(line[-count:]) for line in made([ids] * 20, "np").input_ids.tolist()}

    with pytest.warns(fc.BatchWarning, match=re.escape(f"Pass end_token={end!r}")):
        last_tokens(text, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert last_tokens([*text, end_id], 1) == last_tokens(text, 1, end_token=end) == {(end_id,)}
        if family == "Code Llama":  # It does not stop a middle at its EOS.
            ids = [*text, tokenizer.eos_token_id]
            assert last_tokens(ids, 2, end_token=end) == {(end_id, tokenizer.eos_token_id)}


def test_a_gap_stays_within_one_file():
    files = [[10, 11, 12], [20, 21], [30, 31, 32, 33]]
    row = [BOS, *files[0], FILE, *files[1], FILE, *files[2], EOS]
    reordered = set()
    for ids in documents(collator(1, file_token=FILE)([row] * 100)):
        edges = [at for at, token in enumerate(ids) if token in (BOS, FILE, EOS)]
        found = [ids[start + 1 : end] for start, end in pairwise(edges)]
        assert [restored([*file, EOS])[:-1] for file in found] == files
        reordered.add(tuple(PREFIX in file for file in found))
    assert reordered == {(True, False, False), (False, True, False), (False, False, True)}


def windows_of_documents(count=60):
    rng = np.random.default_rng(0)
    tokens = np.arange(10, 10 + 16 * count)
    tokens[rng.random(len(tokens)) < 0.2] = EOS
    return fc.TokenRows.windows(tokens, 16, eos_id=EOS)


def text_of(batches):
    return sorted(int(token) for batch in batches for token in batch.input_ids.flat if token >= 10)


@pytest.mark.parametrize("form", ["windows", "stream", "positions", "mask", "mixture"])
@pytest.mark.parametrize("budget", ["pack", "max_tokens"])
def test_a_budget_leaves_room_for_the_sentinels_of_each_document(budget, form):
    windows = windows_of_documents()

    def marked(name, marks):
        return [
            {"input_ids": row["input_ids"], name: np.concatenate(marks(row["seq_lengths"]))}
            for row in windows
        ]

    data = {
        "windows": windows,
        "stream": iter(windows),
        "positions": marked("position_ids", lambda lengths: list(map(np.arange, lengths))),
        "mask": marked("attention_mask", lambda ns: [[at + 1] * n for at, n in enumerate(ns)]),
        "mixture": fc.mix([windows[:30], windows[30:]], [1, 1]),
    }[form]
    made = collator(1, layout=fc.Packed(), end_token=END)
    batches = list(fc.Loader(data, made, shuffle=True, **{budget: 60}))
    assert max(batch.input_ids.size for batch in batches) <= 60
    assert text_of(batches) == [token for token in windows.values.tolist() if token != EOS]
