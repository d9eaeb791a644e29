"""`show`."""

import re
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastcollate
from fastcollate import Packed, show
from reference import load, needs_torch, shared

transformers = pytest.importorskip("transformers")


def text(batch, tokenizer, **options):
    """With plain angle brackets."""
    return str(show(batch, tokenizer, **options)).translate({0x2039: "<", 0x203A: ">"})


def passages(batch, tokenizer, **options):
    blocks = text(batch, tokenizer, **options).split("\n\n")[1:]
    return [block.split("\n  ", 1)[1] for block in blocks if "\n  " in block]


def labelled(tokenizer, prompt, reply):
    prompt, reply = tokenizer(prompt).input_ids, tokenizer(reply).input_ids
    return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}


def test_labels_and_padding_are_marked_in_every_framework(gpt2, framework):
    rows = [labelled(gpt2, "Why?\n", "So.<|endoftext|>"), labelled(gpt2, "Hi", " you")]
    batch = fastcollate.DataCollatorForSeq2Seq(gpt2)(rows, framework)
    assert text(batch, gpt2) == (
        "A batch of 2 rows  ⟦has a label⟧\n\n"
        "row 0: 6 tokens, 3 with a label\n  Why?↵\n  ⟦So.<|endoftext|>⟧\n\n"
        "row 1: 2 tokens, 1 with a label\n  Hi⟦␣you⟧<padding: <|endoftext|> × 4>"
    )


def test_every_container_gives_the_same_text(gpt2):
    rows = [labelled(gpt2, "a b", " c"), labelled(gpt2, "d", " e")]
    ragged = {name: [row[name] for row in rows] for name in rows[0]}
    arrays = {name: [np.array(cell, np.int32) for cell in cells] for name, cells in ragged.items()}
    for batch in (rows, ragged, arrays, transformers.BatchEncoding(ragged)):
        assert passages(batch, gpt2) == ["a b⟦␣c⟧", "d⟦␣e⟧"]
    assert passages(rows[0], gpt2) == ["a b⟦␣c⟧"]
    assert passages(rows[0]["input_ids"], gpt2) == ["a b c"]
    assert passages(np.array([rows[1]["input_ids"]] * 2), gpt2) == ["d e"] * 2


def test_left_padding_and_padding_with_labels(left_bert):
    batch = dict(left_bert(["a b c", "a"], padding=True))
    assert passages(batch, left_bert)[1] == "<padding: [PAD] × 2> [CLS] a [SEP]"
    shown = passages(batch | {"labels": batch["input_ids"]}, left_bert)[1]
    assert shown == "<padding with labels: [PAD] × 2>⟦␣[CLS] a [SEP]⟧"


def test_a_row_without_labels_stands_out(gpt2):
    assert "row 0: 2 tokens, NONE with a label" in text(
        {"input_ids": [7, 8], "labels": [-100] * 2}, gpt2
    )


def test_masked_tokens_show_their_targets_even_if_replaced_or_kept(bert):
    lists, are, mu, table, cat = bert.convert_tokens_to_ids(
        ["lists", "are", "mu", "##table", "cat"]
    )
    batch = {
        "input_ids": [[cat, are, bert.mask_token_id, table], [lists, are, mu, table]],
        "labels": [[lists, -100, mu, -100], [-100, are, -100, -100]],
    }
    assert passages(batch, bert) == ["⟦cat→lists⟧ are ⟦[MASK]→mu⟧table", "lists ⟦are→are⟧ mutable"]


def test_token_classes_pairs_and_a_class_for_each_row(bert):
    row = dict(bert("paris is", "big"))
    tagged = row | {"labels": [-100, 3, 0, -100, 0, -100]}
    assert passages(tagged, bert) == ["[CLS] ⟦paris→3⟧ ⟦is→0⟧ [SEP]<token type 1>⟦big→0⟧ [SEP]"]
    assert "row 0: 6 tokens, labels = 2\n" in text([row | {"labels": 2}], bert)
    assert "labels = [0 1 1]\n" in text([row | {"labels": [0, 1, 1]}], bert)


@pytest.mark.parametrize("options", [{}, {"padding": "max_length", "max_length": 6}])
def test_a_decoder_has_a_passage_of_its_own(t5, options):
    rows = [t5("a house", text_target="ein Haus"), t5("the big house", text_target="Haus")]
    batch = fastcollate.DataCollatorForSeq2Seq(t5, **options)(rows, "np")
    shown = [passage.split("<padding")[0] for passage in passages(batch, t5)]
    assert shown == ["a house</s>", "⟦ein Haus</s>⟧", "the big house</s>", "⟦Haus</s>⟧"]


def test_choices_groups_and_preference_pairs(gpt2):
    a, b, c = (gpt2(word).input_ids for word in ("a", " b", " c"))
    assert "row 0, choice 1: 2 tokens\n  a c" in text({"input_ids": [[a + b, a + c]]}, gpt2)
    groups = {"query_input_ids": [a], "passage": {"input_ids": [b + c]}}
    assert "row 0, passage.input_ids: 2 tokens\n  ␣b c" in text(groups, gpt2)
    rows = [{"prompt_ids": a, "chosen_ids": b, "rejected_ids": c}] * 20
    batch = fastcollate.trl.DataCollatorForPreference(0, return_tensors="np")(rows)
    assert passages(batch, gpt2, max_rows=2) == ["a⟦␣b⟧", "a⟦␣c⟧"]
    assert "row 20, rejected answer of pair 0" in text(batch, gpt2)


@pytest.mark.parametrize(
    "marks",
    [
        {"return_position_ids": True},
        {"return_seq_idx": True},
        {"return_segment_ids": True},
        {"return_flash_attn_kwargs": True},
        {"block_mask": "causal"},
        {"block_mask": "bidirectional"},
    ],
)
def test_the_documents_of_a_pack_are_found_by_any_of_their_marks(gpt2, marks):
    layout = Packed(capacity=7, **{"return_position_ids": False} | marks)
    collator = fastcollate.DataCollatorForLanguageModeling(gpt2, mlm=False, layout=layout)
    rows = [gpt2(words) for words in ("a b c", "d e", "f g h", "i j k l")]
    assert passages(collator(rows, "np"), gpt2) == [
        "<document 0>a⟦␣b c⟧\n  <document 1>d⟦␣e⟧<padding: <|endoftext|> × 2>",
        "<document 0>f⟦␣g h⟧\n  <document 1>i⟦␣j k l⟧",
    ]


@pytest.mark.parametrize("marks", [{"seq_lengths": [2, 1]}, {"attention_mask": [1, 1, 2]}])
def test_a_pack_that_is_not_collated_yet(gpt2, marks):
    row = {"input_ids": gpt2("a b c").input_ids, **marks}
    assert passages(row, gpt2) == ["<document 0>a b\n  <document 1>␣c"]


@needs_torch
def test_the_batches_of_transformers(gpt2):
    rows = [gpt2("a b c"), gpt2("d e")]
    batch = transformers.DataCollatorWithFlattening()(rows)
    assert passages(batch, gpt2) == ["<document 0>a⟦␣b c⟧\n  <document 1>d⟦␣e⟧"]


@pytest.mark.parametrize("name", ["labels", "shift_labels"])
def test_shifted_labels_are_shown_on_the_tokens_that_they_predict(gpt2, name):
    ids = gpt2("a b c d").input_ids
    batch = {"input_ids": ids, name: [-100, *ids[2:], -100]}
    assert passages(batch, gpt2) == ["a b⟦␣c d⟧"]
    assert "shifted already" in text(batch, gpt2)


def test_runs_of_image_tokens_are_folded():
    tokenizer = load("gpt2")
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    row = labelled(tokenizer, "See" + "<image>" * 5000, " a cat")
    assert passages(row, tokenizer) == ["See<<image> × 5,000>⟦␣a cat⟧"]


@given(st.text("a 漢字🙂é", min_size=1, max_size=12).map(str.strip).filter(bool), st.data())
def test_characters_stay_whole_wherever_the_labels_begin_and_end(words, data):
    tokenizer = shared("gpt2")
    ids = tokenizer(words).input_ids
    has_label = data.draw(st.lists(st.booleans(), min_size=len(ids), max_size=len(ids)))
    row = {"input_ids": ids, "labels": np.where(has_label, ids, -100)}
    (shown,) = passages(row, tokenizer)
    shown = re.sub(r"<(.) × (\d+)>", lambda run: run[1] * int(run[2]), shown)
    assert re.sub("[⟦⟧]", "", shown).replace("␣", " ") == words
    assert ("⟦" in shown) == any(has_label)


@pytest.mark.parametrize("most", range(2, 12))
def test_characters_stay_whole_where_a_row_is_cut(gpt2, most):
    (shown,) = passages(gpt2("漢字🙂" * 20), gpt2, max_tokens=most)
    assert re.fullmatch(r"[漢字🙂]*<\d+ tokens not shown>[漢字🙂]*", shown)


def test_a_partly_masked_character_is_whole_in_its_target():
    roberta = shared("roberta")
    ids = roberta("a漢b").input_ids
    masked = [*ids[:3], roberta.mask_token_id, *ids[4:]]
    row = {"input_ids": masked, "labels": np.where(np.equal(ids, masked), -100, ids)}
    assert passages(row, roberta) == ["<s>a⟦…<mask>…→漢⟧b</s>"]


def test_white_space_can_be_seen(gpt2):
    assert passages(gpt2(" a  b\tc \n\n\rd\u00a0e "), gpt2) == ["␣a␣␣b⇥c␣↵\n  ↵\n  \\rd\\xa0e␣"]


class Page(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *(name for name, _ in attributes)}

    def handle_data(self, data):
        self.text += data


def test_the_text_of_users_stays_text(gpt2, monkeypatch):
    hostile = '<script>a</script><img src=x onerror="b">\x1b[2J\x9b\u202e⟦'
    row = labelled(gpt2, hostile, hostile)
    view = show(
        {f"{hostile}_{name}": cell for name, cell in row.items()} | {"label": hostile}, gpt2
    )
    page = Page(view._repr_html_())
    assert page.tags <= {"div", "span", "b", "style", "class"}
    safe = '<script>a</script><img src=x onerror="b">\\x1b[2J\\x9b\\u202e\\u27e6'
    assert page.text.count(safe) == str(view).count(safe) == 4
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert not re.search("[\x1b\x9b\u202e]", re.sub("\x1b\\[[0-9;]+m", "", str(view)))


def test_colour_is_for_terminals_and_adds_nothing_else(gpt2, monkeypatch):
    view = show(labelled(gpt2, "a", " b"), gpt2)
    plain = str(view)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "a\x1b[32m⟦␣b⟧\x1b[0m" in str(view)
    assert re.sub("\x1b\\[[0-9;]+m", "", str(view)) == plain
    monkeypatch.setenv("NO_COLOR", "1")
    assert str(view) == plain


def test_a_huge_batch_is_cut_and_the_advice_shows_more(gpt2):
    ids = np.broadcast_to(np.arange(1000, 31_000), (100_000, 30_000))
    shown = text({"input_ids": ids}, gpt2)
    assert len(shown) < 40_000
    assert "99,992 more rows not shown; raise max_rows" in shown
    assert shown.count("<29,488 tokens not shown>") == 8
    assert "raise max_tokens" in shown
    assert "not shown" not in text({"input_ids": ids[:9, :600]}, gpt2, max_rows=9, max_tokens=600)


def test_ids_outside_the_vocabulary_are_named(gpt2):
    assert passages([64, 10**9, -5, 65], gpt2) == ["a<id 1000000000><id -5>b"]


def test_empty_rows_and_batches(gpt2):
    assert text({"input_ids": []}, gpt2) == "A batch of 0 rows"
    assert "row 0: 0 tokens" in text({"input_ids": [[], [64]]}, gpt2)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ("some text", "takes a batch of token ids, not a str"),
        ({"text": ["a"]}, r"no input_ids among the columns \['text'\]"),
        ({"input_ids": [["a"]]}, "not token ids"),
        ({"input_ids": [[[7], [8, 9]]]}, "ragged; collate the rows first"),
    ],
)
def test_what_is_no_batch_is_refused(gpt2, batch, message):
    with pytest.raises(ValueError, match=message):
        show(batch, gpt2)


def test_swapped_arguments_are_refused(gpt2):
    with pytest.raises(ValueError, match="a dict has no decode method"):
        show(gpt2, {"input_ids": [[7]]})
