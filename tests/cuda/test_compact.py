"""`compact` with the kernels that a GPU really uses."""

import importlib.util

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("accelerate")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICE = "cuda"
ATTENTIONS = ["eager", "sdpa", "flash_attention_2"]


def with_attention(model, attention):
    if attention.startswith("flash") and not importlib.util.find_spec("flash_attn"):
        pytest.skip("needs flash-attn")
    model.set_attn_implementation(attention)
    return model


@pytest.mark.parametrize("method", ["split", "join", "prefix", "sparse"])
@pytest.mark.parametrize("attention", ATTENTIONS)
def test_each_method_trains_alike(method, attention, tmp_path):
    from compacting import assert_same_run, both, trainer_of

    def make():
        trainer = trainer_of("chat", tmp_path, use_cpu=False, bf16=True)
        with_attention(trainer.model, attention)
        return trainer

    assert_same_run(*both(make, method), tolerance=5e-3)


@pytest.mark.parametrize("padding", ["right", "left", "holes", "none"])
@pytest.mark.parametrize("attention", ATTENTIONS)
@pytest.mark.parametrize(
    ("head", "family"), [("causal", "llama"), ("causal", "mistral"), ("tags", "bert")]
)
def test_in_bfloat16_the_error_is_that_of_stock(head, family, attention, padding):
    from families import batch_of, build
    from steps import difference, forced_step, step

    model = build(head, family).to(DEVICE)
    batch = {name: one.to(DEVICE) for name, one in batch_of(head, padding, 200).items()}
    exact = step(model, batch)
    model = with_attention(model.bfloat16(), attention)
    found, report = forced_step(model, batch)
    assert difference(found, exact) < 1.5 * difference(step(model, batch), exact) + 1e-3
    assert report.computed < report.positions or (head == "tags" and padding != "right")


def test_torchs_variable_length_kernel_passes_its_proof(monkeypatch):
    from families import batch_of, build
    from fastcollate.model.compaction import kernel_check, kernels
    from steps import forced_step

    if kernels.varlen_function() is None or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a newer torch, and an A100 or later")
    monkeypatch.setattr(kernel_check, "_results", {})
    model = build("causal", "gemma3_text", num_key_value_heads=1).to(DEVICE, torch.bfloat16)
    forced_step(
        model, {name: one.to(DEVICE) for name, one in batch_of("causal", "right", 200).items()}
    )
    assert {(key[0], passed) for key, passed in kernel_check._results.items()} == {
        (kernels.varlen, True)
    }


def test_the_check_leaves_the_gpus_generator_alone(tmp_path):
    import fastcollate
    from compacting import trainer_of

    trainer = trainer_of("chat", tmp_path, use_cpu=False, bf16=True)
    for layer in trainer.model.model.layers:
        layer.self_attn.attention_dropout = 0.5
    before = torch.cuda.get_rng_state()
    assert fastcollate.profile(trainer).ways["prefix"].gradient_difference < 0.1
    assert torch.equal(before, torch.cuda.get_rng_state())
