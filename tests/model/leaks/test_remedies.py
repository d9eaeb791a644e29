"""The advice of `check_packing` under each kind of attention. Each test follows it."""

import copy
import random
import re

import numpy as np
import pytest
import transformers

import fastcollate
from fastcollate import DataCollatorWithFlattening as Flattening
from fastcollate import Packed, check_packing

torch = pytest.importorskip("torch")
from flash import use_flash  # noqa: E402
from trainers import build, masking, model, needs_5, rows, tokenizer  # noqa: E402


def followed(model, collator, **options):
    """The collator that the advice describes. It passes, where the given one fails."""
    report = check_packing(model, collator, **options)
    assert not report
    names = {"fastcollate": fastcollate, "tokenizer": tokenizer(), "model": model}
    for advice in report.advice:
        if found := re.search(r"give the collator layout=(.*)\.$", advice):
            collator = copy.copy(collator)
            collator.layout = eval(found[1], names)
        elif found := re.search(r"(DataCollator\w+\(.*\))\.$", advice):
            collator = eval(f"fastcollate.{found[1]}", names)
        else:
            exec(re.match(r"Set (.*?):", advice)[1], names)
    assert check_packing(model, collator, **options)
    return collator


@needs_5
@pytest.mark.parametrize(
    ("name", "collator"),
    [("LlamaForCausalLM", masking(mlm=False)), ("ModernBertForMaskedLM", masking())],
)
def test_flash_attention_is_given_offsets_and_never_a_block_mask(name, collator, monkeypatch):
    flash = use_flash(model(name), monkeypatch)
    collator.layout = Packed(capacity=12)
    assert followed(flash, collator).layout == Packed(capacity=12, return_flash_attn_kwargs=True)
    collator.layout = Packed(block_mask="causal")
    with pytest.raises(ValueError, match="leave block_mask out, and pass return_flash_attn_kwargs"):
        check_packing(flash, collator)


@needs_5
def test_a_model_that_leaks_whatever_the_offsets_is_not_tried_with_a_mask(monkeypatch):
    flash = use_flash(model("LlamaForCausalLM"), monkeypatch)
    flash.model.embed_tokens.register_forward_hook(lambda _, __, states: states.cumsum(1))
    assert "Pad this model's rows" in str(check_packing(flash, Flattening()))


class Hybrid(torch.nn.Module):
    """Adds each token to the next, as a convolution does, unless `seq_idx` parts them."""

    def __init__(self):
        super().__init__()
        self.llama = model("LlamaForCausalLM")

    def forward(self, input_ids, seq_idx=None, **kwargs):
        states = self.llama.model.embed_tokens(input_ids)
        seq_idx = torch.zeros_like(input_ids) if seq_idx is None else seq_idx
        states[:, 1:] += states[:, :-1] * (seq_idx[:, 1:] == seq_idx[:, :-1])[..., None]
        return self.llama(inputs_embeds=states, **kwargs)


def test_a_hybrid_model_is_given_seq_idx():
    assert followed(Hybrid(), Flattening(capacity=16)) == Flattening(
        capacity=16, return_seq_idx=True
    )


@pytest.mark.parametrize("capacity", [None, 24])
def test_made_up_documents_go_past_a_window_that_a_block_mask_hides(capacity):
    mistral = model("MistralForCausalLM", num_key_value_heads=2, sliding_window=16)
    report = check_packing(mistral, Flattening(block_mask="causal", capacity=capacity))
    assert [advice[:29] for advice in report.advice] == ["Leave this attention_mask out"]
    assert check_packing(mistral, Flattening(capacity=capacity))
    assert check_packing(mistral, Flattening(block_mask="causal", capacity=16))


def test_a_trainer_is_checked_on_its_longest_row(tmp_path):
    data = [{"input_ids": list(range(5, 5 + length))} for length in [6] * 9 + [40]]
    trainer = build(tmp_path, "LlamaForCausalLM", Flattening(block_mask="causal"), data)
    trainer.model = model("MistralForCausalLM", num_key_value_heads=2, sliding_window=8)
    assert "attention_mask out" in str(check_packing(trainer))


def test_a_trainer_is_checked_under_its_autocast(tmp_path):
    trainer = build(tmp_path, "LlamaForCausalLM", Flattening(), rows(), bf16=True)
    dtypes = set()
    layer = trainer.model.model.layers[0].mlp
    layer.register_forward_hook(lambda _, __, states: dtypes.add(states.dtype))
    assert check_packing(trainer)
    assert dtypes == {torch.bfloat16}


def test_the_cache_of_a_multimodal_model_is_a_setting_of_its_text_config():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=32, **sizes),
        text_config=transformers.LlamaConfig(vocab_size=100, **sizes),
    )
    llava = transformers.LlavaForConditionalGeneration(config)
    assert followed(llava, Flattening()) == Flattening()
    assert llava.config.text_config.use_cache is False


@needs_5
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("given", [None, "bidirectional"])
def test_a_block_mask_is_advised_in_the_dtype_of_the_model(dtype, given):
    albert = model("AlbertForMaskedLM", initializer_range=0.2).to(getattr(torch, dtype))
    layout = followed(albert, masking(layout=Packed(block_mask=given))).layout
    assert layout == Packed(block_mask="bidirectional", mask_dtype=dtype)


def test_an_option_that_is_wrong_is_advised_back_to_its_default():
    llama = model("GPT2LMHeadModel")
    assert followed(llama, Flattening(position_ids_start=2)) == Flattening()


@needs_5
@pytest.mark.parametrize("name", ["RobertaForMaskedLM", "AlbertForMaskedLM"])
def test_a_masking_collator_of_anothers_is_not_replaced_by_flattening(name):
    stock = transformers.DataCollatorForLanguageModeling(tokenizer())

    def collate(packs):
        return stock([{"input_ids": pack["input_ids"]} for pack in packs])

    report = check_packing(model(name), collate)
    assert "Flattening" not in str(report)
    (call,) = re.findall(r"DataCollator.*\)", str(report))
    ours = eval(f"fastcollate.{call}", {"fastcollate": fastcollate, "tokenizer": tokenizer()})
    assert ours.mlm
    assert check_packing(model(name), ours)


@needs_5
@pytest.mark.parametrize("share", [0.15, 1.0])
def test_masked_documents_with_token_types_are_found_in_the_batch(share):
    data = list(rows(6, token_type_ids=lambda ids: [0, 0] + [1] * (len(ids) - 2)))
    data += [{name: cell[:3] for name, cell in data[0].items()}, data[0]]
    collator = masking(mlm_probability=share, layout=Packed(capacity=32))
    followed(model("RobertaForMaskedLM"), collator, rows=data)


def test_a_padding_objective_is_told_how_to_pack():
    with pytest.raises(ValueError, match=r"give the collator layout=fastcollate\.Packed\(\)"):
        check_packing(model("LlamaForCausalLM"), masking(mlm=False))
    assert check_packing(model("LlamaForCausalLM"), masking(mlm=False, layout=Packed()))


def test_a_model_that_cannot_take_the_batch_says_what_to_leave_out():
    class Strict(Hybrid):
        def forward(self, input_ids, position_ids=None):
            return self.llama(input_ids, position_ids=position_ids)

    with pytest.raises(ValueError, match=r"seq_idx.*Leave out any column that it does not take"):
        check_packing(Strict(), Flattening(return_seq_idx=True))
    assert check_packing(Strict(), Flattening())


def test_a_check_changes_no_later_mask_and_no_generator():
    llama, data = model("LlamaForCausalLM"), list(rows(3))
    checked, fresh = (masking(seed=1, layout=Packed()) for _ in range(2))

    def drawing(rows):
        random.random(), np.random.random()
        return checked(rows)

    before = random.getstate(), np.random.get_state()[1:3]
    check_packing(llama, drawing)
    np.testing.assert_equal((random.getstate(), np.random.get_state()[1:3]), before)
    assert checked(data).labels.equal(fresh(data).labels)
