"""The variable-length kernels' indices and arguments, held to plain torch, and their proof."""

import inspect
import logging

import pytest
import torch
from transformers import masking_utils

import fastcollate as fc
import flash
from families import PADDINGS, batch_of, build
from fastcollate.model.compaction import kernel_check, kernels
from fastcollate.model.compaction.mask_rules import rule_of
from steps import assert_same, difference, forced_step, step


@pytest.fixture
def use_varlen(monkeypatch):
    """Lets a CPU take a GPU's path with the given kernel. Gives the arguments of its real calls."""

    def use(kernel=flash.varlen_attn):
        calls = []

        def recording(*args, **kwargs):
            calls.append((args, kwargs))
            return kernel(*args, **kwargs)

        recording.__signature__ = inspect.signature(kernel)
        monkeypatch.setattr(kernel_check, "_results", {})
        monkeypatch.setattr(kernels, "has_varlen", lambda _: True)
        monkeypatch.setattr(kernels, "varlen_function", lambda: recording)
        return calls

    return use


def in_float16(model, batch):
    with torch.autocast("cpu", torch.float16):
        return model(**batch).loss * 64


def calls_in_a_step(model, batch, calls):
    """Asserts that the step is right, as far as float16 shows."""
    expected = step(model, batch, in_float16)
    forced_step(model, batch, in_float16)
    calls.clear()
    assert_same(forced_step(model, batch, in_float16)[0], expected, 0.01)
    return calls


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text", "gpt2", "modernbert"])
def test_one_call_for_each_layer_gives_stocks_gradient(family, padding, use_varlen):
    head = "tags" if family == "modernbert" else "causal"
    model = build(head, family, **{"num_key_value_heads": 1} if family == "llama" else {})
    calls = calls_in_a_step(model, batch_of(head, padding, 40), use_varlen())
    # A window counts columns, which holes put apart. An encoder's first column may be padding.
    is_plain = padding in ("right", "none") or (head == "causal" and padding != "holes")
    if family in ("llama", "gpt2") or (is_plain and (head, padding) != ("tags", "none")):
        assert len(calls) == 4
    else:
        assert len(calls) < 4


def test_the_arguments_of_a_known_batch(use_varlen):
    ids = torch.tensor([[*range(10, 24)], [*range(10, 15), 30, 31, *[1] * 7], [40, 41, *[1] * 12]])
    batch = {"input_ids": ids, "attention_mask": ids != 1, "labels": ids.where(ids != 1, -100)}
    model = build("causal", "mistral", num_key_value_heads=1)
    (query, key, _, *offsets), options = calls_in_a_step(model, batch, use_varlen())[0]
    assert (query.shape, key.shape) == ((18, 2, 16), (23, 1, 16))
    assert [one.tolist() for one in offsets[:2]] == [[0, 14, 16, 18], [0, 14, 21, 23]]
    assert offsets[2:] == [14, 14]
    assert options == {"scale": 0.25, "window_size": (11, 0), "enable_gqa": True}


def test_torchs_own_kernel_takes_those_arguments():
    signature = inspect.signature(kernels.varlen_function())
    signature.bind(*range(7), scale=0.25, window_size=(11, 0), enable_gqa=True)


def test_an_older_kernel_gets_its_keys_repeated(use_varlen):
    def older(q, k, v, cu_q, cu_k, max_q, max_k, *, scale, window_size):
        return flash.varlen_attn(
            q, k, v, cu_q, cu_k, max_q, max_k, scale=scale, window_size=window_size
        )

    model = build("causal", "llama", num_key_value_heads=1)
    assert len(calls_in_a_step(model, batch_of("causal", "right", 40), use_varlen(older))) == 4


def aligned_at_the_top_left(q, k, v, cu_q, cu_k, max_q, max_k, **options):
    starts, lengths = cu_k[:-1].tolist(), cu_q.diff().tolist()
    first = torch.cat([torch.arange(a, a + n) for a, n in zip(starts, lengths, strict=True)])
    return flash.varlen_attn(q, k[first], v[first], cu_q, cu_q, max_q, max_q, **options)


def with_a_wrong_backward(q, k, *args, **options):
    return flash.varlen_attn(q, k.detach() + 0 * k, *args, **options)


def without_windows(*args, scale, window_size):
    return flash.varlen_attn(*args, scale=scale, window_size=(-1, 0))


def refusing(*args, **options):
    raise RuntimeError("FlashAttention only supports Ampere GPUs or newer")


@pytest.mark.parametrize(
    "kernel", [aligned_at_the_top_left, with_a_wrong_backward, without_windows, refusing]
)
def test_a_kernel_that_fails_its_proof_is_not_used(kernel, use_varlen, caplog):
    model, batch = build("causal", "mistral"), batch_of("causal", "right", 40)
    with caplog.at_level(logging.INFO, "fastcollate"):
        assert calls_in_a_step(model, batch, use_varlen(kernel)) == []
    assert "does not use its varlen attention" in caplog.text


def test_the_proof_may_run_inside_a_checkpoint_or_in_inference_mode(use_varlen):
    model, batch = build("causal", "llama"), batch_of("causal", "right", 40)
    calls = use_varlen()
    with torch.inference_mode(), torch.autocast("cpu", torch.float16):
        for part, _ in fc.compact(model, batch):
            model(**part)
    assert len(calls) == 1 + 4
    model.gradient_checkpointing_enable({"use_reentrant": False})
    expected, calls = step(model, batch, in_float16), use_varlen()
    assert difference(forced_step(model, batch, in_float16)[0], expected) < 0.01
    assert len(calls) == 1 + 2 * 4


@pytest.mark.parametrize("change", [{"attention_dropout": 0.1}, {}], ids=["dropout", "float32"])
def test_what_the_kernel_lacks_takes_the_grouped_path(change, use_varlen):
    calls, model = use_varlen(), build("causal", "llama", **change)
    with torch.autocast("cpu", torch.float16, enabled=bool(change)):
        _, report = forced_step(model, batch_of("causal", "right", 40))
    assert (calls, report.computed < report.positions) == ([], True)


def test_flash_attention_gets_shared_keys_in_one_call(monkeypatch):
    calls, attend_apart = [], flash.attend_apart

    def recording(q, k, v, cu_seqlens_q, cu_seqlens_k, **options):
        calls.append((len(q), len(k)))
        return attend_apart(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)

    recording.__signature__ = inspect.signature(attend_apart)
    monkeypatch.setattr(flash, "attend_apart", recording)
    monkeypatch.setattr(flash.dispatch, "_loaded_implementation", None)
    model, batch = (
        flash.use_flash(build("causal", "mistral"), monkeypatch),
        batch_of("causal", "left", 40),
    )
    assert_same(forced_step(model, batch)[0], step(model, batch))
    calls.clear()
    forced_step(model, batch)
    assert calls == [(100 - 3 * 10, 100)] * 4


@pytest.mark.parametrize("size", [1, 2, 5, 11, 12, 13, 40])
@pytest.mark.parametrize("maker", ["causal", "bidirectional", "chunked"])
def test_a_rule_says_what_its_mask_function_does(maker, size):
    function = {
        "causal": masking_utils.sliding_window_causal_mask_function,
        "bidirectional": masking_utils.sliding_window_bidirectional_mask_function,
        "chunked": lambda size: masking_utils.chunked_causal_mask_function(
            size, torch.zeros(1).long()
        ),
    }[maker](size)
    columns, rule = torch.arange(12), rule_of(function, 12)
    assert (rule is None) == (maker == "chunked" and size < 12)
    if rule is not None:
        ahead = columns - columns[:, None]
        left, right = (12 if side is None else side for side in rule[:2])
        expected = function(torch.tensor(0), 0, columns[:, None], columns)
        assert torch.equal((ahead >= -left) & (ahead <= right), expected.expand(12, 12))


def test_a_mask_function_that_we_do_not_know_has_no_rule():
    causal = masking_utils.causal_mask_function
    assert rule_of(masking_utils.and_masks(causal, lambda *_: True), 12) is None
    assert rule_of(masking_utils.or_masks(causal, causal), 12) is None
