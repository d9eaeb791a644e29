"""Permutation, span corruption and replies only."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastcollate as fc
from reference import load, needs_torch, sentences, shared, values


@needs_torch
def test_permutation_agrees_with_transformers_in_distribution(bert):
    import transformers

    rows = [[101, *range(2000, 2010), 102], [101, *range(2000, 2005), 102]] * 1500
    transformers.set_seed(0)
    ours, theirs = (
        library.DataCollatorForPermutationLanguageModeling(bert, 0.3, 3)(rows)
        for library in (fc, transformers)
    )
    assert [(k, v.dtype, v.shape) for k, v in ours.items()] == [
        (k, v.dtype, v.shape) for k, v in theirs.items()
    ]
    assert ours["target_mapping"].equal(theirs["target_mapping"])
    assert ((ours["input_ids"] == 103) == (ours["labels"] != -100)).all()
    for first in (0, 1):
        means = [batch["perm_mask"][first::2].mean(0).numpy() for batch in (ours, theirs)]
        assert means[0] == pytest.approx(means[1], abs=0.07)
        assert ((means[0] == 0) == (means[1] == 0)).all()


def test_permutation_hides_targets_in_one_order_and_nothing_else(bert, framework):
    batch = fc.DataCollatorForPermutationLanguageModeling(bert, seed=0)(
        [range(2000, 2040)] * 8, framework
    )
    for hidden, labels in zip(
        np.asarray(batch["perm_mask"]), np.asarray(batch["labels"]), strict=True
    ):
        targets = labels != -100
        assert not hidden[:, ~targets].any()
        assert hidden[~targets][:, targets].all()
        assert sorted(hidden[targets].sum(1)) == list(range(1, targets.sum() + 1))


def test_permutation_refuses_an_odd_width(bert):
    with pytest.raises(ValueError, match=r"width is 3.*pad_to_multiple_of=2"):
        fc.DataCollatorForPermutationLanguageModeling(bert)([[5, 6, 7]], "np")


SENTINELS = list(range(32_099, 31_999, -1))


def rebuild(inputs, labels):
    spans = {}
    for index in labels:
        if index in SENTINELS:
            span = spans[index] = []
        else:
            span.append(index)
    assert (
        list(spans) == [index for index in inputs if index in SENTINELS] == SENTINELS[: len(spans)]
    )
    assert all(spans.values())
    return [token for index in inputs for token in spans.get(index, [index])]


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.integers(0, 150), st.booleans()), min_size=1, max_size=4),
    st.floats(0.01, 0.99),
    st.floats(1, 9),
    st.sampled_from(["left", "right"]),
)
def test_corrupted_input_and_labels_rebuild_the_row(shapes, density, mean, side):
    rows = [list(range(10, 10 + length)) + [1] * has_eos for length, has_eos in shapes]
    batch = fc.DataCollatorForSpanCorruption(shared("t5", side), density, mean, seed=0)(rows, "np")
    assert list(batch) == ["input_ids", "attention_mask", "labels"]
    for (length, has_eos), row, ids, mask, labels in zip(
        shapes, rows, *batch.values(), strict=True
    ):
        assert (ids[mask == 0] == 0).all()
        assert list(mask) == sorted(mask, reverse=side == "right")
        ids, labels = ids[mask == 1].tolist(), labels[: (labels != -100).sum()].tolist()
        if has_eos:
            assert ids[-1] == labels.pop() == 1
        assert rebuild(ids, labels) == row
        assert (ids == row) == (length < 2)


def test_spans_have_the_density_and_the_mean_length_asked_for(t5, framework):
    collator = fc.DataCollatorForSpanCorruption(t5, 0.25, 5, seed=0)
    labels = np.asarray(collator([[*range(10, 410), 1]] * 300, framework)["labels"])
    assert (labels >= 32_000).sum(1).tolist() == [20] * 300
    dropped = labels[(labels >= 10) & (labels < 410)]
    assert dropped.size == 300 * 100
    assert np.bincount(dropped // 10)[3:39] / 3000 == pytest.approx(0.25, abs=0.06)


@pytest.mark.parametrize("wanted", [3, 17, 128, 512])
@pytest.mark.parametrize("eos", [True, False])
def test_the_raw_length_gives_the_wanted_input_length(t5, wanted, eos):
    collator = fc.DataCollatorForSpanCorruption(t5, return_tensors="np")
    raw = collator.raw_length(wanted, eos=eos)
    widths = [collator([[9] * (n - eos) + [1] * eos])["input_ids"].shape[1] for n in (raw, raw + 1)]
    assert widths == [wanted, wanted + 1]


def test_rows_that_cannot_be_corrupted_faithfully_are_refused(t5, bert):
    collator = fc.DataCollatorForSpanCorruption(t5, return_tensors="np")
    with pytest.raises(ValueError, match=r"row 1.*need 150 sentinels, but the tokenizer has 100"):
        collator([[9], [9] * 3000])
    with pytest.raises(ValueError, match=r"row 0.*already holds the sentinel 32099"):
        collator([[9, 32_099, 9]])
    with pytest.raises(ValueError, match="no sentinels"):
        fc.DataCollatorForSpanCorruption(bert)


def test_sentinels_added_later_are_used():
    tokenizer = load("bert")
    tokenizer.add_tokens(["<extra_id_0>"], special_tokens=True)
    collator = fc.DataCollatorForSpanCorruption(tokenizer, 0.5, 1, return_tensors="np")
    tokenizer.add_tokens(["<extra_id_1>"], special_tokens=True)
    assert collator([[5, 6, 7, 8]])["labels"].tolist() == [[30_522, 6, 30_523, 8]]


def replies(tokenizer, text, *templates):
    return labelled(fc.DataCollatorForCompletionOnlyLM(*templates, tokenizer=tokenizer), text)


def labelled(collator, text):
    """The text of each run of labelled tokens."""
    tokenizer = collator.tokenizer
    row = tokenizer(text, add_special_tokens=False)
    batch = collator([row, tokenizer(text + " and longer")], "np")
    labels = batch["labels"][0]
    assert (labels == batch["input_ids"][0])[labels != -100].all()
    runs = np.split(labels, np.flatnonzero(np.diff(labels == -100)) + 1)
    return [tokenizer.decode(run).strip() for run in runs if run[0] != -100]


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["gpt2", "bert", "t5", "FacebookAI/xlm-roberta-base"])
def test_a_text_marker_is_found_however_it_was_tokenized(name):
    collator = fc.DataCollatorForCompletionOnlyLM([0], tokenizer=shared(name, "left"))
    for marker in ("### Answer:", "Réponse: ", "[/INST]"):
        collator.response_template = marker
        for before in ("", "why ", "why\n", "why?\n\n", "pourquoi é ", "为什么"):
            text = f"{before}{marker.strip()} yes indeed"
            assert labelled(collator, text) == ["yes indeed"], text


def test_a_marker_split_inside_a_character_is_found(gpt2):
    assert replies(gpt2, "问题：一 回答：yes", "回答：") == ["yes"]  # noqa: RUF001


@pytest.mark.parametrize("as_ids", [False, True])
def test_every_turn_of_a_real_chat_is_trained_with_its_eos(as_ids):
    tokenizer = shared("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert tokenizer.pad_token == tokenizer.eos_token == "<|im_end|>"
    turns = zip(["user", "assistant"] * 2, ["Hi", "Hello", "Bye?", "Bye"], strict=True)
    text = tokenizer.apply_chat_template(
        [{"role": r, "content": c} for r, c in turns], tokenize=False
    )
    templates = ["<|im_start|>assistant\n", "<|im_start|>user\n"]
    if as_ids:
        templates = [tokenizer.encode(template) for template in templates]
    assert replies(tokenizer, text, *templates) == ["Hello<|im_end|>", "Bye<|im_end|>"]
    assert replies(tokenizer, text, templates[0]) == ["Hello<|im_end|>", "Bye<|im_end|>"]


def test_a_row_with_no_marker_gets_no_loss_and_a_warning(gpt2, framework):
    collator = fc.DataCollatorForCompletionOnlyLM("A:", tokenizer=gpt2, ignore_index=-1)
    with pytest.warns(UserWarning, match="row 1 has no response_template 'A:'.*'no answer'"):
        batch = collator([gpt2("A: yes"), gpt2("no answer")], framework)
    assert values(batch)["labels"] == [[-1, -1, 3763], [-1, -1, -1]]


def test_replies_can_be_flattened(gpt2):
    collator = fc.DataCollatorForCompletionOnlyLM([7], tokenizer=gpt2, padding_free=True)
    batch = values(collator([[5, 7, 8], [7, 50_256]], "np"))
    assert batch["labels"] == [[-100, -100, 8, -100, 50_256]]
    assert (batch["position_ids"], batch["cu_seq_lens_q"]) == ([[0, 1, 2, 0, 1]], [0, 3, 5])


def test_a_marker_added_to_the_tokenizer_later_is_found():
    tokenizer = load("gpt2")
    collator = fc.DataCollatorForCompletionOnlyLM("<bot>", tokenizer=tokenizer)
    tokenizer.add_tokens(["<bot>"])
    assert collator([tokenizer("hi<bot> yes")], "np")["labels"].tolist() == [[-100, -100, 3763]]


@pytest.mark.parametrize("template", ["", [], [1.5], None])
def test_an_empty_or_unreadable_template_is_refused(gpt2, template):
    with pytest.raises(ValueError, match="response_template"):
        fc.DataCollatorForCompletionOnlyLM(template, tokenizer=gpt2)


def tiny(kind, tokenizer):
    import transformers as t

    size = {"vocab_size": len(tokenizer)}
    if kind == "bert":
        config = t.BertConfig(
            hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16, **size
        )
        return t.BertForMaskedLM(config)
    if kind == "xlnet":
        return t.XLNetLMHeadModel(
            t.XLNetConfig(d_model=16, n_layer=1, n_head=2, d_inner=16, **size)
        )
    if kind == "t5":
        return t.T5ForConditionalGeneration(
            t.T5Config(d_model=16, d_ff=16, num_layers=1, decoder_start_token_id=0, **size)
        )
    return t.GPT2LMHeadModel(t.GPT2Config(n_embd=16, n_layer=1, n_head=2, **size))


WHOLE = {"whole_word_mask": True, "mask_replace_prob": 1, "random_replace_prob": 0}


@needs_torch
@pytest.mark.filterwarnings("ignore:.*attention_mask")
@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("bert", lambda t: fc.DataCollatorForLanguageModeling(t, min_masked=1)),
        ("bert", lambda t: fc.DataCollatorForLanguageModeling(t, min_masked=1, **WHOLE)),
        ("bert", fc.DataCollatorForWholeWordMask),
        ("xlnet", lambda t: fc.DataCollatorForPermutationLanguageModeling(t, pad_to_multiple_of=2)),
        ("t5", fc.DataCollatorForSpanCorruption),
        ("gpt2", lambda t: fc.DataCollatorForCompletionOnlyLM("A:", tokenizer=t)),
    ],
)
def test_a_tiny_models_loss_is_finite_and_falls(kind, make):
    import torch
    import transformers

    transformers.set_seed(0)
    tokenizer = shared("bert" if kind == "xlnet" else kind)
    rows = [tokenizer(f"A: {text}", truncation=True, max_length=12) for text in sentences(6)]
    model, collator, losses = tiny(kind, tokenizer), make(tokenizer), []
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(16):
        loss = model(**collator(rows)).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert np.isfinite(losses).all()
    assert np.mean(losses[-3:]) < np.mean(losses[:3]) - 1


def test_flattened_replies_keep_the_boundaries_of_packs(gpt2):
    collator = fc.DataCollatorForCompletionOnlyLM([7], [5], tokenizer=gpt2, padding_free=True)
    rows = [
        {"input_ids": [7, 8, 5, 7, 9], "position_ids": [0, 1, 0, 1, 2]},
        {"input_ids": [7, 9], "position_ids": [0, 1]},
    ]
    assert collator(rows, "np")["cu_seq_lens_q"].tolist() == [0, 2, 5, 7]


def test_a_word_piece_marker_does_not_match_inside_a_word(bert):
    assert replies(bert, "Q: the data: one A: see the FAQ: two", "A:", "Q:") == [
        "see the faq : two"
    ]


def test_a_marker_of_unknown_characters_is_refused(t5):
    with pytest.raises(ValueError, match="becomes <unk>"):
        fc.DataCollatorForCompletionOnlyLM("回答", tokenizer=t5)


def test_padding_without_a_mask_is_no_target(t5):
    rows = [[7, 8, 9, 1, 0, 0]]
    assert fc.DataCollatorForSpanCorruption(t5)(rows, "np")["labels"].tolist() == [[32_099, 9, 1]]
    labels = fc.DataCollatorForCompletionOnlyLM([8], tokenizer=t5)(rows, "np")["labels"]
    assert labels.tolist() == [[-100, -100, 9, 1, -100, -100]]
