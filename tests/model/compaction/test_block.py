"""`with compacting(model):`."""

import threading

import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastcollate as fc
from compacting import counting
from families import PADDINGS, batch_of, build
from steps import assert_same, step

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def inputs(padding, width=40):
    return {k: v for k, v in batch_of("causal", padding, width).items() if k != "labels"}


def in_block(model, call):
    """The result of a second call, which has no check, and its report."""
    for _ in range(2):
        with fc.compacting(model) as report:
            result = call()
    return result, report


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(
    ("head", "family"), [("causal", "llama"), ("causal", "gpt2"), ("masked", "bert")]
)
def test_the_logits_are_there(head, family, padding, mode):
    model, batch = build(head, family).eval(), inputs(padding)
    with mode():
        found, report = in_block(model, lambda: model(**batch))
        expected = model(**batch)
    is_real = batch["attention_mask"].bool()
    assert found.logits.shape == expected.logits.shape
    torch.testing.assert_close(found.logits[is_real], expected.logits[is_real], **CLOSE)
    assert (report.positions, report.skipped > 0) == (160, (head, padding) != ("masked", "none"))


def test_at_padding_the_states_are_zeros_and_the_logits_those_of_zeros():
    model, batch = build("masked", "bert").eval(), inputs("right")
    found, _ = in_block(model, lambda: model(**batch, output_hidden_states=True))
    is_padding = batch["attention_mask"] == 0
    assert not any(states[is_padding].any() for states in found.hidden_states)
    expected = model.cls(torch.zeros(32)).expand(60, -1)
    torch.testing.assert_close(found.logits[is_padding], expected, **CLOSE)


@pytest.mark.parametrize(("kept", "expected"), [(0, 130), (35, 125), (5, 20)])
def test_without_a_mask_the_head_runs_once_for_each_unique_token(kept, expected):
    model, ids = build("causal", "llama"), inputs("none")["input_ids"]
    in_block(model, lambda: model(ids))
    with fc.compacting(model), counting() as counts:
        logits = model(ids, logits_to_keep=kept).logits
    assert (counts[0], counts[-1]) == (130, expected)
    torch.testing.assert_close(logits, model(ids, logits_to_keep=kept).logits, **CLOSE)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("padding", PADDINGS)
def test_the_backward_pass_may_follow_the_block(padding, reentrant):
    model, batch = build("causal", "llama"), batch_of("causal", padding, 40)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def loss(model, batch):
        output, report = in_block(model, lambda: model(**batch))
        assert (output.logits.shape, report.skipped > 0.15) == ((4, 40, 120), True)
        return output.loss

    assert_same(step(model, batch, loss), step(model, batch))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_round_the_whole_model_repeats_its_dropout(reentrant):
    model, batch = build("causal", "llama", attention_dropout=0.5), batch_of("causal", "right", 40)

    def loss(model, batch):
        start = torch.zeros((), requires_grad=True)
        return checkpoint(lambda zero: zero + model(**batch).loss, start, use_reentrant=reentrant)

    def in_a_block(model, batch):
        with fc.compacting(model):
            return loss(model, batch)

    expected = step(model, batch, loss)
    assert_same(step(model, batch, in_a_block), expected)
    with fc.compacting(model):
        assert_same(step(model, batch, loss), expected)


def test_a_gradient_at_padding_is_an_error_whose_advice_works():
    model, batch = build("causal", "llama").model, inputs("right")
    with fc.compacting(model):
        states = model(**batch).last_hidden_state
    with pytest.raises(RuntimeError, match="mask the padding in the loss"):
        states.sum().backward()

    def masked(model, batch):
        return (model(**batch).last_hidden_state[..., 0] * batch["attention_mask"]).sum()

    with fc.compacting(model):
        found = step(model, batch, masked)
    assert_same(found, step(model, batch, masked))


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(
    "family", ["llama", "mistral", "gpt2", "smollm3", "phi", "gemma4_text", "deepseek_v3"]
)
def test_the_cache_is_stocks(family, padding):
    model, batch = build("causal", family, use_cache=True).eval(), inputs(padding)
    (found, report), expected = in_block(model, lambda: model(**batch)), model(**batch)
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 2), value=1)
    ours, theirs = (
        model(torch.full((4, 2), 17), attention_mask=mask, cache=one.cache).logits
        for one in (found, expected)
    )
    torch.testing.assert_close(ours, theirs, **CLOSE)
    assert report.skipped > 0.15
    if family in ("llama", "mistral"):
        assert report.computed == batch["attention_mask"].sum() - 30


def test_a_model_that_is_split_keeps_its_cache_by_skipping_nothing():
    model, batch = build("causal", "bloom").eval(), inputs("right", 200)
    found, report = in_block(model, lambda: model(**batch))
    assert (found.cache.get_seq_length(), report.skipped) == (200, 0)
    assert "returns a cache" in report.reasons["split"]
    assert in_block(model, lambda: model(**batch, use_cache=False))[1].skipped > 0.2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "num_return_sequences": 2},
        {"num_beams": 2},
        {"use_cache": False},
        {"cache_implementation": "static"},
    ],
    ids=str,
)
@pytest.mark.parametrize("padding", ["left", "right"])
@pytest.mark.parametrize(
    ("head", "family"), [("causal", "llama"), ("causal", "gpt2"), ("seq2seq", "bart")]
)
def test_generate_gives_stocks_tokens(head, family, padding, options, caplog):
    model, batch = build(head, family).eval(), inputs(padding, 24)

    def generate():
        torch.manual_seed(0)
        return model.generate(**batch, max_new_tokens=5, min_new_tokens=5, **options)

    with fc.compacting(model):
        found = generate()
    assert torch.equal(found, generate())
    assert [record for record in caplog.records if record.name == "fastcollate"] == []


def test_blocks_nest_and_an_exception_leaves_no_trace():
    model, batch = build("causal", "llama"), inputs("right")
    names, expected = [list(vars(part)) for part in model.modules()], model(**batch).logits

    def fail():
        with fc.compacting(model) as outer:
            with fc.compacting(model.model) as inner:
                model.model(**batch)
            model(**batch)
            assert (inner.computed, outer.computed) == (70, 70)
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert [list(vars(part)) for part in model.modules()] == names
    assert torch.equal(model(**batch).logits, expected)


def test_each_thread_has_its_own_block():
    model, batch, found = build("causal", "llama").eval(), inputs("right"), {}
    expected, both_inside = model(**batch).logits, threading.Barrier(3, timeout=60)

    def compacted(name):
        with fc.compacting(model) as report:
            both_inside.wait()
            for _ in range(5):
                model(**batch)
            both_inside.wait()
        found[name] = report.computed

    threads = [threading.Thread(target=compacted, args=[name]) for name in "ab"]
    for thread in threads:
        thread.start()
    both_inside.wait()
    are_stocks = [torch.equal(model(**batch).logits, expected) for _ in range(10)]
    both_inside.wait()
    for thread in threads:
        thread.join()
    assert (found, all(are_stocks)) == ({"a": 350, "b": 350}, True)
    assert not any("forward" in vars(part) for part in model.modules())


def test_an_adapter_and_a_pipelines_model():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(init_lora_weights=False)
    model, batch = peft.get_peft_model(build("causal", "llama"), config).eval(), inputs("none")
    found, report = in_block(model, lambda: model(**batch).logits)
    torch.testing.assert_close(found, model(**batch).logits, **CLOSE)
    assert report.computed == 130

    tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    classifier = build("classes", "bert", vocab_size=len(tokenizer))
    pipeline = transformers.pipeline("text-classification", classifier, tokenizer=tokenizer)
    texts = ["short", "a much longer text " * 8]
    found, report = in_block(pipeline.model, lambda: pipeline(texts, batch_size=2))
    assert (found, report.skipped > 0.4) == ([pytest.approx(one) for one in pipeline(texts)], True)
    with pytest.raises(ValueError, match=r"not a TextClassificationPipeline; pass its \.model"):
        fc.compacting(pipeline)


@pytest.mark.parametrize("masks", [True, False])
def test_a_wrapper_gets_the_padding_that_it_reads_without_any_gradient(masks):
    class Embedder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = build("masked", "bert").bert

        def forward(self, features):
            states = self.bert(**features).last_hidden_state
            features["mean"] = (
                states * (features["attention_mask"][..., None] if masks else 1)
            ).mean(1)
            return features

    model = Embedder().eval()
    with torch.no_grad():
        found, report = in_block(model, lambda: model(inputs("right"))["mean"])
        torch.testing.assert_close(found, model(inputs("right"))["mean"], **CLOSE)
    assert (report.skipped > 0.3, "head reads the outputs at padding" in str(report)) == (
        masks,
        not masks,
    )


def test_the_report_says_why_nothing_was_skipped():
    model = build("masked", "bert")
    with fc.compacting(model) as report:
        assert str(report) == "compact has seen no call of the model."
        model(**inputs("none"))
    assert str(report).endswith("Not split or join or prefix: the batch has too little waste.")
    with fc.compacting(torch.nn.Linear(1, 1)) as report:
        assert "holds no text model" in str(report)


def test_a_batch_without_labels_in_the_loop():
    model, batch = build("causal", "llama"), inputs("none")
    for part, _ in fc.compact(model, batch):
        torch.testing.assert_close(
            model(**part).logits, build("causal", "llama")(**batch).logits, **CLOSE
        )


@pytest.mark.slow
def test_lm_eval_gives_the_same_scores_for_less_work():
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = build("causal", "llama", vocab_size=len(tokenizer)).eval()
    harness = HFLM(model, tokenizer=tokenizer, batch_size=8)
    shots = "Question: what is one and one?\nAnswer: two\n\n" * 5
    pairs = [
        (f"{shots}Question: what is {n}?\nAnswer:", " it is" + " more" * k)
        for n in range(3)
        for k in range(4)
    ]
    requests = [Instance("loglikelihood", {}, pair, at) for at, pair in enumerate(pairs)]

    def scores():
        with FlopCounterMode(display=False) as counter:
            return [score for score, _ in harness.loglikelihood(requests, True)], counter

    (found, ours), _ = in_block(model, scores)
    expected, theirs = scores()
    assert found == pytest.approx(expected, abs=1e-3)
    assert ours.get_total_flops() < theirs.get_total_flops() / 3
