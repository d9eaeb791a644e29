"""Packed batches in bfloat16, with the kernels that a GPU really uses."""

import importlib.util

import numpy as np
import pytest

import fastcollate as fc
from tiny import TOKENIZER

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

RNG = np.random.default_rng(0)
ROWS = [{"input_ids": RNG.integers(2, 1000, length)} for length in RNG.integers(4, 60, 12)]


def tiny(name, attention):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        name, vocab_size=1000, num_hidden_layers=2, pad_token_id=0, initializer_range=0.1, **sizes
    )
    torch.manual_seed(0)
    auto = getattr(transformers, f"AutoModelFor{'CausalLM' if name == 'llama' else 'MaskedLM'}")
    model = auto.from_config(config, attn_implementation=attention, dtype=torch.bfloat16)
    return model.cuda().eval()


@pytest.mark.parametrize("capacity", [None, 128])
@pytest.mark.parametrize("attention", ["eager", "sdpa", "flash_attention_2"])
@pytest.mark.parametrize("name", ["llama", "bert", "modernbert"])
def test_packed_documents_get_the_logits_that_they_get_padded(name, attention, capacity):
    if attention.startswith("flash"):
        if not importlib.util.find_spec("flash_attn"):
            pytest.skip("needs flash-attn")
        options = {"return_flash_attn_kwargs": True}
    else:
        kind = "causal" if name == "llama" else "bidirectional"
        options = {"block_mask": kind, "mask_dtype": torch.bfloat16}
    model, masks = tiny(name, attention), {"mlm": name != "llama", "seed": 0, "per_example": True}
    layout = fc.Packed(capacity=capacity, return_segment_ids=True, **options)
    collator = fc.DataCollatorForLanguageModeling(TOKENIZER, layout=layout, **masks)
    packed = collator(ROWS).to("cuda", non_blocking=True)
    padded = fc.DataCollatorForLanguageModeling(TOKENIZER, **masks)(ROWS).to("cuda")
    is_real = packed.pop("segment_ids") > 0
    with torch.no_grad():
        found = model(**packed).logits[is_real].float()
        expected = model(**padded).logits[padded.attention_mask > 0].float()
    assert (found - expected).norm() < 0.05 * expected.norm()


def test_a_float32_mask_is_found_before_it_reaches_the_kernel():
    model = tiny("llama", "sdpa")
    report = fc.check_packing(model, fc.DataCollatorWithFlattening(block_mask="causal"))
    assert "mask_dtype='bfloat16'" in str(report)
    advised = fc.DataCollatorWithFlattening(block_mask="causal", mask_dtype="bfloat16")
    assert fc.check_packing(model, advised)
