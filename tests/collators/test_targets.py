"""Columns of targets, masks that number documents, and columns of the wrong width or type."""

import numpy as np
import pytest

import fastcollate as fc
from reference import load, values
from tiny import TOKENIZER

pytestmark = pytest.mark.filterwarnings("error::fastcollate.BatchWarning")

PADDERS = [fc.DataCollatorWithPadding, fc.DataCollatorForSeq2Seq]
PACK = {"input_ids": [11, 12, 13, 21, 22], "attention_mask": [1, 1, 1, 2, 2]}


def causal(**options):
    return fc.DataCollatorForLanguageModeling(TOKENIZER, mlm=False, return_tensors="np", **options)


def rows_with(name):
    return [
        {"input_ids": [11, 12, 13], name: [12, 13, -100]},
        {"input_ids": [21, 22], name: [22, -100]},
    ]


@pytest.mark.parametrize("name", ["shift_labels", "ner_labels", "mlm_label_ids"])
def test_targets_are_padded_with_the_ignored_label_in_any_layout(name):
    rows = rows_with(name)
    for collator in [*(kind(TOKENIZER, return_tensors="np") for kind in PADDERS), causal()]:
        assert collator(rows)[name].tolist() == [[12, 13, -100], [22, -100, -100]]
    flattening = fc.DataCollatorWithFlattening("np", capacity=6, keep_columns=[name])
    for collator in (causal(layout=fc.Packed(capacity=6)), flattening):
        assert collator(rows)[name].tolist() == [[12, 13, -100, 22, -100, -100]]


def test_gather_pads_targets_with_the_ignored_label():
    steps = [{"ner_labels": np.array([[1, 2]])}, {"ner_labels": np.array([[3]])}]
    assert fc.gather(steps)["ner_labels"].tolist() == [[1, 2], [3, -100]]


@pytest.mark.parametrize("name", ["ner_tags", "targets", "target_ids"])
def test_what_may_be_targets_gets_a_warning_whose_advice_works(name):
    with pytest.warns(fc.BatchWarning, match=f"padded with 0.* pad_values={{'{name}': -100}}"):
        assert causal()(rows_with(name))[name][1, 2] == 0
    for pad in (-100, 0):
        assert causal(pad_values={name: pad})(rows_with(name))[name][1, 2] == pad


def test_flattening_says_that_it_drops_shift_labels():
    with pytest.warns(fc.BatchWarning, match="shift_labels"):
        fc.DataCollatorWithFlattening("np")(rows_with("shift_labels"))


def test_shift_labels_follow_a_loss_mask_and_a_packs_boundaries():
    row = {"input_ids": [11, 12, 13], "shift_labels": [12, 13, -100], "completion_mask": [0, 0, 1]}
    assert causal(loss_mask="completion_mask")([row]).shift_labels.tolist() == [[-100, 13, -100]]
    batch = causal(layout=fc.Packed())([PACK | {"shift_labels": [12, 13, 21, 22, -100]}])
    assert batch.shift_labels.tolist() == [[12, 13, -100, 22, -100]]


@pytest.mark.parametrize(
    "collator",
    [
        causal(layout=fc.Packed()),
        fc.DataCollatorWithFlattening("np"),
        fc.DataCollatorForSeq2Seq(TOKENIZER, return_tensors="np", layout=fc.Packed()),
        fc.trl.DataCollatorForLanguageModeling(0, padding_free=True, return_tensors="np"),
    ],
)
def test_a_mask_that_numbers_documents_marks_their_boundaries(collator):
    batch = collator([PACK | {"labels": PACK["input_ids"]}])
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1]]
    assert batch["labels"].tolist() == [[-100, 12, 13, -100, 22]]


def test_a_padding_objective_gives_each_numbered_document_a_line():
    apart = [
        {"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in ([11, 12, 13], [21, 22])
    ]
    assert values(causal()([PACK])) == values(causal()(apart))
    with pytest.raises(fc.RowError, match="the row is a pack"):
        fc.Loader([PACK], causal(), max_tokens=64)


@pytest.mark.parametrize("marks", [{"seq_idx": [0, 0, 0, 1, 1]}, {"cu_seqlens": [0, 3, 5]}])
def test_another_librarys_boundaries_get_a_warning(marks):
    with pytest.warns(fc.BatchWarning) as caught:
        causal()([{"input_ids": PACK["input_ids"], **marks}])
    assert "in a column 'seq_lengths'" in str(caught[-1].message)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", ["position_ids", "shift_labels", "offset_mapping"])
def test_a_per_token_column_of_another_length_is_refused_in_one_row_too(name, count):
    rows = [{"input_ids": [7] * 6, name: [0, 1, 2, 3, 4]}] * count
    with pytest.raises(fc.RowError, match=f"row 0, column '{name}': 5 values for 6 input_ids"):
        fc.DataCollatorWithPadding(TOKENIZER, pad_to_multiple_of=8, return_tensors="np")(rows)


def test_complex_tensors_are_no_ids():
    torch = pytest.importorskip("torch")
    ids = torch.tensor([7 + 1j, 8 + 2j])
    for given in (ids, ids.conj(), ids.to(torch.complex128).conj()):
        with pytest.raises(fc.RowError, match="complex"):
            fc.DataCollatorWithPadding(TOKENIZER)([{"input_ids": given}])


CHATS = {
    "<|im_start|>{}\n": ("assistant", "<|im_end|>"),
    "<|{}|>\n": ("assistant", "<|end|>"),
    "### {}:\n": ("Assistant", ""),
}


@pytest.mark.parametrize("header", CHATS)
def test_a_reply_that_runs_into_a_tools_turn_gets_a_warning_whose_advice_works(header):
    (assistant, end), tokenizer = CHATS[header], load("gpt2")
    user, tool = (role.title() if assistant.istitle() else role for role in ("user", "tool"))
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    special = ["<|im_start|>", "<|im_end|>", "<|end|>", "<|user|>", "<|tool|>", "<|assistant|>"]
    tokenizer.add_tokens(special, special_tokens=True)

    def trained(turns, *others):
        text = "".join(f"{header.format(role)}{words}{end}\n" for role, words in turns)
        collator = fc.DataCollatorForCompletionOnlyLM(
            header.format(assistant), list(map(header.format, others)), tokenizer=tokenizer
        )
        labels = collator([tokenizer(text)], "np").labels
        return tokenizer.decode(labels[labels >= 0])

    turns = [(user, "why"), (assistant, "look"), (tool, "secret"), (assistant, "so")]
    with pytest.warns(fc.BatchWarning, match=r"another role's turn.*instruction_template=\["):
        assert "secret" in trained(turns, user)
    assert "secret" not in trained(turns, user, tool)
    assert "look" in trained(turns[:2] * 2, user)


@pytest.mark.parametrize("words", ["secret", "тайна"])
def test_labelled_words_after_an_eos_get_a_warning_in_any_script(gpt2, words):
    collator = fc.DataCollatorForCompletionOnlyLM("A:", tokenizer=gpt2)
    with pytest.warns(fc.BatchWarning, match="another role's turn"):
        collator([gpt2(f"Q: why\nA: so<|endoftext|>{words}")], "np")
