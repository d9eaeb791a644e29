"""Later batches, heads and losses that a method could get wrong without any error."""

import copy
import io
import threading

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

import fastcollate as fc
from compacting import (
    CHAT,
    CLASSES,
    STEPS,
    assert_same_run,
    counting,
    padding,
    replies,
    sharp,
    trained,
    uneven,
)
from families import PAD, batch_of, build
from steps import assert_same, forced_step, share_of_work, step, step_in_loop
from trainers import build as build_trainer

pytestmark = pytest.mark.filterwarnings("ignore:.gradient_checkpointing:FutureWarning")
RIGHT_THEN_OTHERS = ("right", "left", "both", "holes", "right")


def assert_exact_in_turn(model, head, **options):
    """Gives the share of the work that the last batch, which is padded on the right, took."""
    return [
        share_of_work(model, batch_of(head, side, 120), **options) for side in RIGHT_THEN_OTHERS
    ][-1]


@pytest.mark.parametrize("family", ["bart", "opt", "gpt2", "bloom", "xglm"])
def test_absolute_positions_survive_left_padding_after_right(family):
    assert assert_exact_in_turn(build("causal", family), "causal") < 0.8


@pytest.mark.parametrize("head", ["causal", "classes"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("tuning", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_virtual_tokens(tuning, family, head):
    peft = pytest.importorskip("peft")
    task = {"causal": "CAUSAL_LM", "classes": "SEQ_CLS"}[head]
    config = getattr(peft, tuning)(task_type=task, num_virtual_tokens=3)
    share = assert_exact_in_turn(peft.get_peft_model(build(head, family), config), head)
    assert (share < 0.8) == (tuning == "PromptTuningConfig")


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert", "deberta-v2"])
def test_a_pooler_reads_the_first_column_even_if_it_is_padding(family, attention, is_frozen):
    model = build("classes", family)
    if family != "deberta-v2":
        model.set_attn_implementation(attention)
    model.base_model.requires_grad_(not is_frozen)
    assert assert_exact_in_turn(model, "classes") < 0.8


@pytest.mark.parametrize("pad", [PAD, 5])
def test_a_decoders_classifier_finds_its_token_by_id(pad):
    assert assert_exact_in_turn(build("classes", "llama", pad_token_id=pad), "classes") < 0.8


def as_rows(batch):
    return [dict(zip(batch, cells, strict=True)) for cells in zip(*batch.values(), strict=True)]


def predictions(model, batches, folder, compact, **options):
    """Each batch is given as it is padded. Also gives the work of a second pass."""
    rows = [row for batch in batches for row in as_rows(batch)]
    options |= {"per_device_eval_batch_size": 4, "label_names": list(batches[0])[2:] or None}
    trainer = build_trainer(folder, model, fc.default_data_collator, rows, **options)
    fc.attach(trainer, compact=compact).predict(rows)
    with counting() as work:
        return trainer.predict(rows), sum(work)


@pytest.mark.parametrize("method", [True, "split", "join"])
def test_a_classifier_predicts_alike_after_left_padding(method, tmp_path):
    model, batches = (
        build("classes", "bert"),
        [batch_of("classes", x, 40) for x in RIGHT_THEN_OTHERS],
    )
    (ours, less), (theirs, more) = (
        predictions(model, batches, tmp_path, x) for x in (method, False)
    )
    assert ours.predictions == pytest.approx(theirs.predictions, abs=1e-5)
    assert less < more


class OwnAnswers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.scores = build("masked", "bert").bert, torch.nn.Linear(32, 2)

    def forward(self, input_ids, attention_mask, start_positions=None, end_positions=None):
        scores = self.scores(self.encoder(input_ids, attention_mask).last_hidden_state)
        if start_positions is None:
            return {"scores": scores}
        return {"loss": functional.cross_entropy(scores[..., 0], start_positions), "scores": scores}


@pytest.mark.parametrize("precision", [{}, {"bf16": True}], ids=str)
@pytest.mark.parametrize("has_answers", [False, True])
@pytest.mark.parametrize(
    "make", [lambda: sharp("BertForQuestionAnswering", vocab_size=120), OwnAnswers]
)
def test_extractive_answers_keep_their_scores_at_padding(make, has_answers, precision, tmp_path):
    batch = batch_of("classes", "right", 40)
    answers = batch.pop("labels") + 1
    batch |= {"start_positions": answers, "end_positions": answers} if has_answers else {}
    model = make()
    ours, theirs = (
        predictions(copy.deepcopy(model), [batch], tmp_path, x, **precision)[0]
        for x in (True, False)
    )
    np.testing.assert_array_equal(ours.predictions, theirs.predictions)
    assert ours.metrics.get("test_loss") == theirs.metrics.get("test_loss")


@pytest.mark.parametrize("head", ["classes", "tags"])
def test_a_class_weighted_loss_in_the_users_loop(head):
    def weighted(model, batch):
        logits, weights = model(**batch).logits.flatten(0, -2), torch.tensor([1.0, 9.0])
        return functional.cross_entropy(logits, batch["labels"].flatten(), weights)

    assert assert_exact_in_turn(build(head, "bert"), head, loss=weighted) < 0.8


@pytest.mark.parametrize("family", ["nllb-moe", "switch_transformers"])
def test_experts_with_a_capacity_get_the_plain_batch(family):
    model = build("seq2seq", family, expert_capacity=24, encoder_sparse_step=1)
    for width in (14, 80):
        batch = batch_of("seq2seq", "right", width)
        assert_same(step_in_loop(model, batch), step(model, batch))


class Pooling(torch.nn.Module):
    """A user's model, whose head `compact` can't know."""

    def __init__(self, pool, family="bert"):
        super().__init__()
        self.encoder, self.pool = build("tags", family).base_model, pool
        self.classifier = torch.nn.Linear(32, 2)

    def forward(self, input_ids, attention_mask, labels):
        states = self.encoder(input_ids, attention_mask).last_hidden_state
        logits = self.classifier(self.pool(states, attention_mask))
        loss = functional.cross_entropy(logits, labels)
        return transformers.modeling_outputs.SequenceClassifierOutput(loss=loss, logits=logits)


def masked_mean(states, mask):
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


# The pooling, and whether it skips the padding on the right.
POOLS = {
    "masked mean": (masked_mean, True),
    "mean": (lambda states, _: states.mean(1), False),
    "first": (lambda states, _: states[:, 0], True),
    "last": (lambda states, _: states[:, -1], False),
}


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("family", ["bert", "llama"])
@pytest.mark.parametrize("pool", POOLS)
def test_a_users_head_gets_the_padding_that_it_reads(pool, family, is_frozen):
    model = Pooling(POOLS[pool][0], family)
    model.encoder.requires_grad_(not is_frozen)
    share_of_work(model, batch_of("classes", "left", 40))
    assert (assert_exact_in_turn(model, "classes") < 0.8) == POOLS[pool][1]


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("pool", POOLS)
def test_a_users_head_trains_and_predicts_alike(pool, is_frozen, tmp_path):
    sides = ("left", "left", "right", "right", "right")
    rows = [row for side in sides for row in as_rows(batch_of("classes", side, 40))]

    def run(compact):
        model = Pooling(POOLS[pool][0], "llama")
        model.encoder.requires_grad_(not is_frozen)
        options = STEPS | {
            "per_device_train_batch_size": 4,
            "train_sampling_strategy": "sequential",
        }
        trainer = build_trainer(tmp_path, model, fc.default_data_collator, rows, **options)
        return trained(fc.attach(trainer, compact=compact)), trainer.predict(rows).predictions

    (ours, our_logits), (theirs, logits) = run(True), run(False)
    assert_same_run(ours, theirs, less_work=POOLS[pool][1])
    assert our_logits == pytest.approx(logits, abs=1e-4)


class WarmsUpAnInnerLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        seen, module = [], model.get_submodule(self.hooked)
        with module.register_forward_hook(lambda _module, _args, output: seen.append(output)):
            loss = model(**inputs).loss
        return loss + self.state.global_step * seen[0].square().mean()


@pytest.mark.parametrize("method", [True, "split", "sparse"])
@pytest.mark.parametrize(
    "hooked", ["bert.encoder.layer.0", "bert.encoder.layer.0.intermediate", "cls.predictions"]
)
def test_a_loss_that_hooks_a_module_and_starts_with_no_weight(hooked, method, tmp_path):
    def make():
        model, collator = sharp("BertForMaskedLM"), fc.DataCollatorForSeq2Seq(padding().tokenizer)
        rows = uneven(32, labels=lambda ids: [-100] * 3 + ids[3:])
        trainer = build_trainer(tmp_path, model, collator, rows, kind=WarmsUpAnInnerLoss, **STEPS)
        trainer.hooked = hooked
        return trainer

    ours = trained(fc.attach(make(), compact=method))
    assert_same_run(ours, trained(make()), less_work=False)


def test_a_patched_forward_counts_as_a_hook():
    model, shapes = build("masked", "bert"), []
    part = model.bert.encoder.layer[1].intermediate
    forward = part.forward
    part.forward = lambda states: shapes.append(states.shape[:2]) or forward(states)
    share_of_work(model, batch_of("masked", "right", 40))
    assert set(shapes) == {(4, 40)}


def test_a_loss_that_a_layer_stores_is_that_of_the_padded_batch():
    class Storing(torch.nn.Module):
        def forward(self, states):
            self.penalty = states.square().mean()
            return states

    model = build("masked", "bert")
    storing = model.bert.encoder.layer[0].output.dropout = Storing()
    batch = batch_of("masked", "right", 40)
    share_of_work(model, batch, lambda model, batch: model(**batch).loss + storing.penalty)


def test_big_bird_keeps_its_sparse_attention():
    model = build("masked", "big_bird", block_size=4, num_random_blocks=1)
    batch, before = batch_of("masked", "right", 64), list(model.modules())
    assert_same(step_in_loop(model, batch), step(model, batch))
    assert model.bert.attention_type == "block_sparse"
    assert list(model.modules()) == before


def test_the_check_leaves_a_dynamic_rope_as_it_was():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = build("causal", "llama", max_position_embeddings=16, rope_parameters=rope)
    twin = copy.deepcopy(model)
    for one in (model, twin):  # The frequencies stay those of the widest batch.
        step(one, batch_of("causal", "right", 80))
    batch = batch_of("causal", "left", 40)
    assert_same(step_in_loop(model, batch), step(twin, batch))


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_made_inside_the_loop_is_a_stock_model(duplicate):
    model, batch = build("causal", "llama"), batch_of("causal", "right", 40)
    expected, names = model(**batch).logits, [list(vars(part)) for part in model.modules()]
    for part, _ in fc.compact(model, batch):
        model(**part)
        twin = duplicate(model)
        assert torch.equal(twin(**part).logits, expected)
    for one in (model, twin):
        assert [list(vars(part)) for part in one.modules()] == names
        assert torch.equal(one(**batch).logits, expected)


def test_another_thread_gets_the_stock_model():
    model, batch, found = build("causal", "llama"), batch_of("causal", "right", 40), []
    expected = model(**batch).logits

    class Interrupting(torch.nn.Module):
        def forward(self, states):
            if states.shape[0] == 1 and torch.is_grad_enabled():
                thread = threading.Thread(target=lambda: found.append(model(**batch).logits))
                thread.start()
                thread.join()
            return states

    mlp = model.model.layers[1].mlp
    mlp.act_fn = torch.nn.Sequential(mlp.act_fn, Interrupting())
    assert share_of_work(model, batch) < 0.8
    assert [torch.equal(one, expected) for one in found] == [True, True]


@pytest.mark.parametrize("family", ["bart", "llama", "gpt2"])
def test_sparse_finds_out_whether_the_loss_shifts_its_labels_in_any_precision(family):
    """Small weights give all tokens about the same loss, so no comparison could tell."""
    model = build("causal", family, initializer_range=0.02, init_std=0.02).bfloat16()
    batch = batch_of("causal", "right", 40)
    assert share_of_work(model, batch, tolerance=0.02) < 0.8
    for part, _ in fc.compact(model, batch):
        assert model(**part).logits is None


@pytest.mark.parametrize("how", ["config", "argument"])
def test_a_decoder_that_sees_later_tokens_shares_none(how):
    model = build("causal", "llama", **{"is_causal": False} if how == "config" else {})
    batch = batch_of("causal", "right", 40)
    shared = share_of_work(build("causal", "llama"), batch)
    if how == "argument":
        assert share_of_work(model, batch) == shared
        batch["is_causal"] = False
    assert shared < share_of_work(model, batch) < 0.8


def test_a_small_leak_between_tokens_is_found_in_bfloat16():
    class Leaking(torch.nn.Module):
        def forward(self, states):
            return states + 1e-4 * states.roll(1, 1)

    model, batch = build("causal", "llama").bfloat16(), batch_of("causal", "holes", 40)
    mlp = model.model.layers[1].mlp
    mlp.act_fn = torch.nn.Sequential(mlp.act_fn, Leaking())
    _, report = forced_step(model, batch)
    assert report.used.keys().isdisjoint(["join", "prefix"])
    assert report.reasons["join"] == "the model's layers mix tokens outside of attention"


def test_llama_4_is_left_alone_where_its_layers_would_count_positions():
    model = build("causal", "llama4_text", floor_scale=64, attention_chunk_size=128)
    assert model.config.no_rope_layers.count(0)
    short, long = (share_of_work(model, batch_of("causal", "right", n)) for n in (20, 60))
    assert short < 0.8 < long


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_the_first_step_under_autocast_has_all_its_gradients(is_wrapped):
    def with_autocast(run):
        with torch.autocast("cpu", torch.float16):
            return run(model, batch)

    model = Pooling(masked_mean) if is_wrapped else build("causal", "llama")
    batch = batch_of("classes" if is_wrapped else "causal", "right", 40)
    assert_same(with_autocast(step_in_loop), with_autocast(step), 0.01)


def test_a_frozen_backbones_states_may_be_changed_in_place(tmp_path):
    class Maximum(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            states = model.bert(inputs["input_ids"], inputs["attention_mask"]).last_hidden_state
            states[inputs["attention_mask"] == 0] = -1e9
            return model.classifier(states.amax(1)).square().mean()

    def make():
        model = sharp("BertForSequenceClassification")
        model.bert.requires_grad_(False)
        return build_trainer(tmp_path, model, padding(), uneven(32), kind=Maximum, **STEPS)

    assert_same_run(trained(fc.attach(make(), compact=True)), trained(make()))


def test_a_head_that_reads_detached_padding_trains_alike(tmp_path):
    def pool(states, mask):
        return masked_mean(states, mask) + states.detach().mean(1)

    def make():
        return build_trainer(tmp_path, Pooling(pool), padding(), uneven(32, **CLASSES), **STEPS)

    assert_same_run(trained(fc.attach(make(), compact=True)), trained(make()), less_work=False)


def test_a_head_with_several_poolings_and_a_metric():
    class Counting(Pooling):
        def forward(self, input_ids, attention_mask, labels, pool):
            self.pool = POOLS[pool][0]
            self.seen.append(pool)
            self.rows += len(labels)
            return super().forward(input_ids, attention_mask, labels)

    model, batch = Counting(None), batch_of("classes", "right", 40)
    model.seen, model.rows = [], torch.zeros(())
    shares = [share_of_work(model, batch | {"pool": pool}) for pool in ("first", "mean")]
    assert shares[0] < 0.8 < shares[1]
    assert (model.seen, model.rows) == (["first"] * 3 + ["mean"] * 3, 24)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_wrapper_that_goes_on_from_the_default_cache(family):
    class TwoStages(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lm, self.options = build("causal", family, use_cache=True), {}

        def forward(self, input_ids, attention_mask):
            cache = self.lm(input_ids, attention_mask=attention_mask, **self.options).cache
            mask = functional.pad(attention_mask, (0, 2), value=1)
            return self.lm(
                input_ids[:, :2], attention_mask=mask, cache=cache, labels=input_ids[:, :2]
            )

    model, batch = TwoStages(), batch_of("causal", "right", 200)
    del batch["labels"]
    assert (share_of_work(model, batch) < 0.8) == (family == "llama")


def test_a_loss_that_needs_the_cache_of_a_split_batch_is_told_to_ask_for_it(tmp_path):
    class GoesOn(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            output = model(**inputs, **self.options)
            if self.state.global_step == 0:
                return output.loss
            ids, mask = (
                inputs["input_ids"],
                functional.pad(inputs["attention_mask"], (0, 2), value=1),
            )
            return model(
                ids[:, :2], attention_mask=mask, cache=output.cache, labels=ids[:, :2]
            ).loss

    def make(**options):
        rows, collator = uneven(**CHAT), replies()
        arguments = STEPS | {"use_cache": True}
        trainer = build_trainer(
            tmp_path, build("causal", "bloom"), collator, rows, kind=GoesOn, **arguments
        )
        trainer.options = options
        return trainer

    with pytest.raises(RuntimeError, match="pass use_cache=True in the call"):
        fc.attach(make(), compact="split").train()
    ours = trained(fc.attach(make(use_cache=True), compact="split"))
    assert_same_run(ours, trained(make()), less_work=False)
