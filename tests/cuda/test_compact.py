"""`compact` in bfloat16, with the kernels that a GPU really uses."""

import importlib.util

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("accelerate")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("way", ["split", "join", "prefix", "sparse"])
@pytest.mark.parametrize("attention", ["eager", "sdpa", "flash_attention_2"])
def test_each_way_trains_alike(way, attention, tmp_path):
    from compacting import assert_same_run, both, trainer_of

    if attention.startswith("flash") and (
        way == "prefix" or not importlib.util.find_spec("flash_attn")
    ):
        pytest.skip("needs flash-attn, which takes no block mask")

    def make():
        trainer = trainer_of("chat", tmp_path, use_cpu=False, bf16=True)
        trainer.model.set_attn_implementation(attention)
        return trainer

    assert_same_run(*both(make, way), tolerance=5e-3)


def test_the_check_leaves_the_gpus_generator_alone(tmp_path):
    import fastcollate
    from compacting import trainer_of

    trainer = trainer_of("chat", tmp_path, use_cpu=False, bf16=True)
    for layer in trainer.model.model.layers:
        layer.self_attn.attention_dropout = 0.5
    before = torch.cuda.get_rng_state()
    assert fastcollate.profile(trainer).ways["split"].gradient_difference < 0.1
    assert torch.equal(before, torch.cuda.get_rng_state())
