"""What the layers are given, alone and together with the features of models and of training."""

import copy
import itertools

import numpy as np
import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.flop_counter import FlopCounterMode

import fastcollate as fc
import vision
from compacting import CHAT, STEPS, counting, replies, uneven
from families import PADDINGS, batch_of, build
from fastcollate.model.compaction.unique_tokens import UniqueTokens
from flash import use_flash
from steps import assert_same, difference, forced_step, share_of_work, step, step_in_loop
from trainers import build as build_trainer
from trainers import model as tiny_model


def tokens_in_layers(model, batch):
    """Of a step after the first. The first linear map is in the first layer."""
    for _ in range(2):
        for part, _ in fc.compact(model, batch):
            with counting() as counts:
                model(**part)
    return counts[0]


def batch_from(*rows):
    """A dot is padding."""
    ids = torch.tensor(
        [[1 if letter == "." else ord(letter) - 80 for letter in row] for row in rows]
    )
    is_labelled = (ids != 1) & (ids.roll(1, 1) != 1)
    labels = ids.masked_fill(~is_labelled, -100)
    return {"input_ids": ids, "attention_mask": (ids != 1).long(), "labels": labels}


@pytest.mark.parametrize(
    ("family", "rows", "unique"),
    [
        ("llama", ["abcd", "abef", "abcg", "abe."], 7),
        ("llama", ["abcd", "abcd", "abcd"], 4),
        ("llama", ["abcd", "....", "ef.."], 6),
        ("llama", ["abcde", "..abf", ".abcg"], 7),
        ("gpt2", ["abcde", "..abf", "..abg"], 9),
        ("ministral3", ["abcde", "..abf", "..abg"], 9),
        ("hunyuan_v1_dense", ["abcde", "..abf", "..abg"], 9),
        ("llama", ["ab.cd", "abcd.", "ab.ce"], 7),
        ("bert", ["abcd", "abc."], 7),
    ],
)
def test_the_layers_get_each_unique_token_once(family, rows, unique):
    model, batch = build("masked" if family == "bert" else "causal", family), batch_from(*rows)
    share_of_work(model, batch)
    assert tokens_in_layers(model, batch) == unique


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["mistral", "gemma3_text", "gpt2", "modernbert"])
def test_seeded_batches_of_any_shape_and_padding(family, attention):
    head = "masked" if family == "modernbert" else "causal"
    model, generator = build(head, family), torch.Generator().manual_seed(0)
    model.set_attn_implementation(attention)
    for rows, width in itertools.product((1, 2, 4, 9), (2, 4, 16, 32)):
        ids = torch.randint(10, 12, (rows, width), generator=generator)
        ends = torch.randint(0, width + 1, (2, rows, 1), generator=generator)
        mask = (torch.arange(width) >= ends.amin(0) // 2) & (torch.arange(width) <= ends.amax(0))
        mask &= torch.rand(rows, width, generator=generator) > 0.1 * (width > 16)
        labels = ids.masked_fill(~mask | (torch.rand(rows, width, generator=generator) < 0.3), -100)
        labels[0, 1] = 10
        batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
        assert_same(forced_step(model, batch)[0], step(model, batch))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.float32])
def test_a_mask_of_any_dtype_or_layout(dtype):
    model, batch = build("causal", "llama"), batch_of("causal", "left", 40)
    expected = share_of_work(model, batch)
    batch["attention_mask"] = batch["attention_mask"].to(dtype).T.contiguous().T
    assert share_of_work(model, batch) == expected < 0.6


def test_a_callers_own_4d_mask_gets_the_plain_batch():
    model, batch = build("causal", "llama"), batch_of("causal", "right", 40)
    batch["attention_mask"] = batch["attention_mask"].bool()[:, None, None].expand(-1, 1, 40, -1)
    share_of_work(model, batch)
    assert tokens_in_layers(model, batch) == 160


def test_a_callers_embeddings_are_never_shared():
    model, batch = build("causal", "llama"), batch_of("causal", "right", 40)
    embeds = model.get_input_embeddings()(batch.pop("input_ids")).detach()
    model.embeds = torch.nn.Parameter(embeds)
    share_of_work(
        model, batch, lambda model, batch: model(inputs_embeds=model.embeds, **batch).loss
    )
    found = tokens_in_layers(model, batch | {"inputs_embeds": embeds})
    assert found == batch["attention_mask"].sum()


@pytest.mark.parametrize("column", ["token_type_ids", "position_ids"])
def test_equal_ids_with_other_types_or_positions_are_not_shared(column):
    model, batch = build("causal", "gpt2"), batch_from("abcd", "abcd", "abcd")
    batch[column] = torch.tensor([[0, 1, 2, 3], [0, 1, 2, 3], [4, 5, 6, 7]])
    share_of_work(model, batch)
    assert tokens_in_layers(model, batch) == 8


def test_an_adapter_for_each_row_gets_the_plain_batch():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(build("causal", "llama"), config)
    model.add_adapter("other", config)
    batch = batch_of("causal", "right", 40) | {"adapter_names": ["default", "other"] * 2}
    share_of_work(model.eval(), batch)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
def test_packs_keep_their_documents_apart_where_stock_does(family, use_cache):
    model = build("causal", family, use_cache=use_cache)
    rows = [{"input_ids": [*range(10, 20), *range(20 + n, 24 + 6 * n)]} for n in range(4)]
    batch = dict(fc.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows))
    share_of_work(model, batch)
    is_shared = family != "gpt2" and not use_cache
    assert tokens_in_layers(model, batch) == 86 - 30 * is_shared


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("family", ["llama", "mistral", "modernbert"])
def test_flash_attention_gets_one_call_with_offsets(family, padding, monkeypatch):
    head = "tags" if family == "modernbert" else "causal"
    model, batch = use_flash(build(head, family), monkeypatch), batch_of(head, padding, 40)
    share = share_of_work(model, batch)
    # An encoder's first column is computed, but flash attention leaves padding out.
    assert (share < 0.9) == (head == "causal" or padding in ("right", "holes"))


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_softcaps_and_sinks_are_the_models_own(family):
    model = build("causal", family, **{"attn_logit_softcapping": 0.5} if family == "gemma2" else {})
    assert share_of_work(model, batch_of("causal", "left", 40)) < 0.6


def checkpointed(model, kind):
    model.config.use_cache = False
    if kind == "wrapped":
        for number, layer in enumerate(model.model.layers):
            model.model.layers[number] = checkpoint_wrapper(layer)
    else:
        model.gradient_checkpointing_enable({"use_reentrant": kind == "reentrant"})
    return model


@pytest.mark.parametrize("kind", ["reentrant", "not reentrant", "wrapped"])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_checkpoint_is_replayed_after_the_loop_has_ended(family, kind):
    model = checkpointed(build("causal", family), kind)
    assert share_of_work(model, batch_of("causal", "left", 40)) < 0.6


@pytest.mark.parametrize("kind", [None, "wrapped"])
@pytest.mark.parametrize("family", ["mixtral", "gemma3n_text"])
def test_hidden_states_and_router_logits_keep_their_shapes(family, kind):
    model, batch = build("causal", family), batch_of("causal", "both", 40)
    model = checkpointed(model, kind) if kind else model
    batch |= {"output_hidden_states": True, "output_router_logits": family == "mixtral"}
    expected, is_real = model(**batch), batch["attention_mask"].bool()
    assert share_of_work(model, batch) < 0.7
    for part, _ in fc.compact(model, batch):
        found = model(**part)
    for ours, theirs in zip(found.hidden_states, expected.hidden_states, strict=True):
        torch.testing.assert_close(ours, theirs * is_real[..., None], atol=1e-4, rtol=1e-4)
    for ours, theirs in zip(*(x.get("router_logits", ()) for x in (found, expected)), strict=True):
        torch.testing.assert_close(ours, theirs * is_real.view(-1, 1), atol=1e-4, rtol=1e-4)


def test_gemma_4_may_drop_positions_between_its_layers():
    model, batch = build("causal", "gemma4_text").eval(), batch_of("causal", "left", 40)
    del batch["labels"]
    expected = model(**batch, logits_to_keep=3).logits
    for part, _ in fc.compact(model, batch):
        torch.testing.assert_close(
            model(**part, logits_to_keep=3).logits, expected, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("has_images", [True, False])
@pytest.mark.parametrize("family", vision.FAMILIES)
def test_a_vision_language_models_text_layers(family, has_images):
    rows = vision.rows_of(family)
    rows = rows if has_images else [rows[0], rows[0], {k: v[:, :2] for k, v in rows[0].items()}]
    collator = fc.DataCollatorForVisionLanguage(vision.TOKENIZER, config=vision.config_of(family))
    model, batch = vision.model_of(family), dict(collator(rows))
    found, report = forced_step(model, batch)
    assert_same(found, step(model, batch))
    assert report.computed <= batch["attention_mask"].sum()
    # Equal ids may stand for different images.
    assert not (has_images and "prefix" in report.used)


@pytest.mark.parametrize("precision", ["autocast", "weights"])
def test_in_bfloat16_the_error_is_that_of_stock(precision):
    model, batch = build("causal", "llama"), batch_of("causal", "left", 40)
    exact = step(model, batch)

    def loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
            return model(**batch).loss

    model = model.bfloat16() if precision == "weights" else model
    step_in_loop(model, batch, loss)
    found, stock = step_in_loop(model, batch, loss), step(model, batch, loss)
    assert found.work < 0.6 * stock.work
    assert difference(found, exact) < 1.3 * difference(stock, exact)


def test_a_shared_tokens_gradient_is_added_up_in_float32():
    """In bfloat16, a sum of ones stops at 256."""
    tokens = UniqueTokens(np.ones((1024, 2), bool), features=np.zeros((1024, 2, 1), np.int64))
    unique = torch.zeros(1, 2, 3, dtype=torch.bfloat16, requires_grad=True)
    tokens.scatter(unique).sum().backward()
    assert unique.grad.unique().tolist() == [1024]


class TwoViews(transformers.Trainer):
    """As in SimCSE and R-Drop, each row comes twice, and only dropout tells the two apart."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        mask = inputs["attention_mask"]
        logits = model(inputs["input_ids"].repeat(2, 1), attention_mask=mask.repeat(2, 1)).logits
        first, second = (half[mask.bool()] for half in logits.chunk(2))
        self.distances.append((first - second).square().mean(1).min().item())
        return (first - second).square().mean()


def test_rows_share_dropout_only_under_a_loss_that_sums_over_them(tmp_path):
    def first_counts(kind):
        model = tiny_model("GPT2LMHeadModel", 0.3)
        trainer = build_trainer(tmp_path, model, replies(), uneven(8, **CHAT), kind=kind, **STEPS)
        trainer.distances, trainer.args.num_train_epochs = [], 3
        with counting() as counts:
            fc.attach(trainer, compact="prefix").train()
        return trainer, counts[-2]

    tokens = sum(map(len, uneven(8, **CHAT)["input_ids"]))
    assert first_counts(transformers.Trainer)[1] <= tokens - 7 * 6
    trainer, count = first_counts(TwoViews)
    assert (count, min(trainer.distances) > 0) == (2 * tokens, True)


def test_the_linear_maps_do_the_unique_tokens_work():
    def multiply_adds(run):
        with FlopCounterMode(display=False) as counter:
            run(model, batch, loss)
        return counter.get_flop_counts()["Global"][torch.ops.aten.mm]

    def loss(model, batch):
        return (model(**batch).last_hidden_state.sum(2) * batch["attention_mask"]).sum()

    model = build("causal", "llama").model
    batch = batch_from("abcdefgh", "abcdij..", "abk.....", "l.......")
    del batch["labels"]
    step_in_loop(model, batch, loss)
    assert multiply_adds(step_in_loop) / multiply_adds(step) == 12 / 32


def test_an_error_in_the_model_leaves_it_as_it_was():
    model, batch = build("causal", "llama"), batch_of("causal", "right", 40)
    share_of_work(model, batch)
    names = [list(vars(part)) for part in model.modules()]
    broken = copy.deepcopy(batch)
    broken["input_ids"][0, 0] = 1000
    with pytest.raises(IndexError):
        step_in_loop(model, broken)
    assert [list(vars(part)) for part in model.modules()] == names
    assert share_of_work(model, batch) < 0.6
