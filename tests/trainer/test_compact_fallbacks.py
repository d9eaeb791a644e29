"""Models and losses that some ways would change. They get a way that is exact, or none."""

import copy
import logging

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
    both,
    masking,
    model_of,
    padding,
    replies,
    sharp,
    trained,
    trainer_of,
    uneven,
)
from trainers import IS_5, build, tokenizer


@pytest.fixture
def refused(tmp_path, caplog):
    """Trains with one way, which must be left out. Gives the line that was logged."""

    def run(make_model, collator, data, method, **options):
        caplog.clear()
        with caplog.at_level(logging.INFO, "fastcollate"):
            found = both(
                lambda: build(tmp_path, make_model(), collator, data, **STEPS | options), method
            )
        assert_same_run(*found, less_work=False)
        (record,) = [record for record in caplog.records if record.name == "fastcollate"]
        return record.message

    return run


class InBatchNegatives(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        def embed(ids, mask):
            states = model(ids, mask).last_hidden_state * mask[..., None]
            return functional.normalize(states.sum(1), dim=1)

        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        self.calls = getattr(self, "calls", 0) + 1
        self.log({"calls": self.calls})
        scores = 5 * embed(ids, mask) @ embed(ids[:, :3], mask[:, :3]).T
        return functional.cross_entropy(scores, torch.arange(len(ids)))


@pytest.mark.parametrize("method", ["split", "join"])
def test_in_batch_negatives_still_see_the_whole_batch(method, tmp_path):
    def make():
        return build(
            tmp_path, sharp("BertModel"), padding(), uneven(), kind=InBatchNegatives, **STEPS
        )

    trainer = fc.attach(make(), compact=method)
    assert_same_run(trained(trainer), trained(make()))
    assert [entry["calls"] for entry in trainer.state.log_history if "calls" in entry] == [1, 2]


class NormalizedTokens(torch.nn.BatchNorm1d):
    def forward(self, states):
        return super().forward(states.transpose(1, 2)).transpose(1, 2)


class CenteredTokens(torch.nn.Module):
    def forward(self, states):
        return states - states.mean((0, 1)) * self.training


def test_batch_norm_in_the_head_is_exact_and_keeps_its_statistics(tmp_path):
    def make():
        trainer = trainer_of("classes", tmp_path)
        trainer.model.dropout = torch.nn.BatchNorm1d(16)
        return trainer

    ours, theirs = fc.attach(make(), compact="split"), fc.attach(make())
    assert_same_run(trained(ours), trained(theirs))
    torch.testing.assert_close(ours.model.dropout.state_dict(), theirs.model.dropout.state_dict())


@pytest.mark.parametrize("method", ["split", "join"])
@pytest.mark.parametrize(
    ("norm", "why"),
    [(lambda: NormalizedTokens(16), "batch norm in"), (CenteredTokens, "output differs from")],
)
def test_a_stack_that_couples_rows_gets_the_plain_batch(norm, why, method, refused):
    def make():
        made = model_of("classes")
        made.bert.embeddings.LayerNorm = norm()
        return made

    assert why in refused(make, padding(), uneven(**CLASSES), method)


@pytest.mark.parametrize("method", ["split", "join", "prefix", "sparse"])
def test_a_routers_auxiliary_loss_is_exact(method, tmp_path):
    def make():
        options = {"num_key_value_heads": 2, "num_local_experts": 4, "router_aux_loss_coef": 1.0}
        made = sharp("MixtralForCausalLM", **options, output_router_logits=True)
        return build(tmp_path, made, replies(), uneven(**CHAT), **STEPS)

    assert_same_run(*both(make, method))


def windowed():
    return sharp("MistralForCausalLM", num_key_value_heads=2, sliding_window=30)


def hybrid():
    if not hasattr(transformers, "Lfm2ForCausalLM"):
        pytest.skip("this transformers has no LFM2")
    layers = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
    return sharp("Lfm2ForCausalLM", num_key_value_heads=2, block_multiple_of=8, **layers)


@pytest.mark.parametrize("method", ["split", "join", "prefix"])
@pytest.mark.parametrize("make", [windowed, hybrid])
def test_windows_and_hybrid_models_train_alike(make, method, tmp_path):
    assert_same_run(
        *both(lambda: build(tmp_path, make(), replies(), uneven(**CHAT), **STEPS), method)
    )


def later(first, then, **columns):
    """A stream whose first batch has shorter rows."""
    rows = (
        uneven(8, longest=first, **columns).to_list() + uneven(8, longest=then, **columns).to_list()
    )
    return uneven().from_list(rows).to_iterable_dataset()


def dynamic_rope():
    rope = {"rope_type": "dynamic", "factor": 4.0}
    return sharp("LlamaForCausalLM", max_position_embeddings=32, rope_scaling=rope)


@pytest.mark.parametrize("method", ["split", "join", "prefix"])
@pytest.mark.parametrize(
    ("make", "collator", "columns"),
    [
        (windowed, replies, CHAT),
        (lambda: sharp("ModernBertForMaskedLM"), masking, {}),
        (dynamic_rope, replies, CHAT),
    ],
)
def test_a_later_batch_may_pass_the_window_or_the_rope(make, collator, columns, method, tmp_path):
    data = later(9, 90, **columns)
    runs = both(lambda: build(tmp_path, make(), collator(), data, **STEPS, max_steps=2), method)
    is_whole = make is dynamic_rope and (method == "split" or not IS_5)
    assert_same_run(*runs, less_work=not is_whole)


def test_answers_whose_softmax_includes_padding_get_the_plain_batch(refused):
    data = uneven(start_positions=lambda _: 1, end_positions=lambda _: 2)
    line = refused(lambda: sharp("BertForQuestionAnswering"), padding(), data, "split")
    assert "softmax over all positions" in line


def test_a_first_token_that_is_predicted_from_padding_gets_the_plain_batch(refused):
    left = copy.deepcopy(tokenizer())
    left.padding_side = "left"
    collator = fc.DataCollatorForLanguageModeling(left, mlm=False)
    assert "Not split" in refused(lambda: model_of("chat"), collator, uneven(), "split")


def test_labels_on_padding_are_still_learned(tmp_path):
    def collate(rows):
        batch = padding()(rows)
        # The first of each row's padding has a label.
        is_labelled = batch["attention_mask"].roll(1, 1).bool()
        return {**batch, "labels": batch["input_ids"].masked_fill(~is_labelled, -100)}

    def make():
        return build(tmp_path, model_of("masked"), collate, uneven(), **STEPS)

    assert_same_run(trained(fc.attach(make(), compact="split")), trained(make()))


@pytest.mark.parametrize("method", ["join", "prefix", "sparse"])
def test_neftune_keeps_its_noise(method, tmp_path):
    runs = both(lambda: trainer_of("chat", tmp_path, neftune_noise_alpha=5.0), method)
    assert_same_run(*runs, less_work=IS_5 or method == "sparse")


class ReadsLogits(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs)
        return output.loss + 0.1 * output.logits[inputs["attention_mask"].bool()].square().mean()


def test_a_loss_that_reads_the_logits_gets_them(refused, tmp_path):
    line = refused(lambda: model_of("chat"), replies(), uneven(**CHAT), "sparse", kind=ReadsLogits)
    assert "the loss reads the logits" in line
    assert_same_run(*both(lambda: trainer_of("chat", tmp_path, kind=ReadsLogits), "prefix"))


class ReadsPaddingLater(transformers.Trainer):
    is_masked = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        states = model(**inputs).last_hidden_state[..., 0]
        if self.is_masked or self.state.global_step == 0:
            states = states * inputs["attention_mask"]
        return states.mean()


def test_a_loss_that_reads_padding_after_the_check_raises_before_the_step(tmp_path):
    def make(is_masked):
        trainer = build(
            tmp_path, sharp("BertModel"), padding(), uneven(), kind=ReadsPaddingLater, **STEPS
        )
        trainer.is_masked = is_masked
        return trainer

    trainer = fc.attach(make(False), compact="split")
    with pytest.raises(
        RuntimeError, match="mask the padding in the loss, or train without compact"
    ):
        trainer.train()
    assert trainer.state.global_step == 1
    assert fc.attach(make(False)).train().global_step == 2
    assert_same_run(*both(lambda: make(True), "split"))


class Bag(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = torch.nn.EmbeddingBag(100, 2)

    def forward(self, input_ids, attention_mask, labels):
        return {"loss": functional.cross_entropy(self.words(input_ids), labels)}


def test_a_model_that_is_not_of_transformers_trains_as_it_did(refused, caplog):
    assert "holds no text model" in refused(Bag, padding(), uneven(**CLASSES), True)
    assert caplog.records[-1].levelno == logging.WARNING
