"""The check that comes before a method's first use is small, and has no effects."""

import random

import numpy as np
import pytest
import torch
import transformers

import fastcollate as fc
from compacting import CHAT, STEPS, assert_same_run, model_of, replies, trained, uneven
from families import batch_of, build
from steps import forced_step, step, step_in_loop
from trainers import build as build_trainer


@pytest.mark.parametrize(("head", "family"), [("causal", "llama"), ("masked", "deberta-v2")])
def test_it_computes_fewer_tokens_than_a_small_batch(head, family):
    model, batch = build(head, family), batch_of(head, "right", 100)
    first, second = (step_in_loop(model, batch).work for _ in range(2))
    assert 0 < first - second < step(model, batch).work


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_it_leaves_the_model_and_the_generators_as_they_were(family):
    def states():
        modules = [(dict(vars(part)), dict(part._forward_hooks)) for part in model.modules()]
        generators = (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )
        return modules, dict(vars(model.config)), generators

    model, calls = build("causal", family, attention_dropout=0.5).eval(), []
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: calls.append("embedding"))
    model.register_forward_pre_hook(lambda *_: calls.append("model"))
    before = states()
    for part, _ in fc.compact(model, batch_of("causal", "right", 100)):
        assert model(**part).logits is None
    assert states() == before
    assert calls == ["model", "embedding"]


@pytest.mark.parametrize("method", [True, "split", "sparse"])
def test_it_calls_nothing_of_the_trainer(method, tmp_path):
    calls = []

    class Counting(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            calls.append("loss")
            return super().compute_loss(*args, **kwargs)

        def _prepare_inputs(self, inputs):
            calls.append("inputs")
            return super()._prepare_inputs(inputs)

    def run(compact):
        calls.clear()
        rows = uneven(32, **CHAT)
        trainer = build_trainer(tmp_path, model_of("chat"), replies(), rows, kind=Counting, **STEPS)
        found = trained(fc.attach(trainer, compact=compact))
        trainer.evaluate()
        return found, list(calls)

    (ours, our_calls), (theirs, their_calls) = run(method), run(False)
    assert_same_run(ours, theirs)
    assert our_calls == their_calls


def test_it_saves_no_activation_past_an_offloader():
    def saved_in_a_step():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved.append(x.shape) or x, lambda x: x
        ):
            step_in_loop(model, batch)
        return saved

    model, batch = build("causal", "llama"), batch_of("causal", "right", 40)
    assert saved_in_a_step() == saved_in_a_step() != []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_its_limit_follows_the_precision(dtype):
    class CountsPositions(torch.nn.Module):
        def forward(self, states):
            return states * (1 + size * torch.arange(states.shape[1])[:, None]).to(states.dtype)

    size = {torch.float32: 1e-4, torch.bfloat16: 0.05}[dtype]
    model, batch = build("causal", "llama").to(dtype), batch_of("causal", "right", 40)
    assert "prefix" in forced_step(model, batch)[1].used
    mlp = model.model.layers[1].mlp
    mlp.act_fn = torch.nn.Sequential(mlp.act_fn, CountsPositions())
    report = forced_step(model, batch)[1]
    assert "output differs from the plain batch's" in report.reasons["join"]
    assert "split" in report.used
