"""Under `torch.compile` the layers are compiled, and the number of graphs stops growing."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import fastcollate as fc
from compacting import CHAT, STEPS, model_of, replies, uneven
from families import batch_of, build
from steps import Step, assert_same, step
from trainers import build as build_trainer

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield


def compiled_step(compiled, batch, **options):
    """It counts nothing, since the compiler would trace the counter."""
    compiled.zero_grad()
    for part, _ in fc.compact(compiled, batch):
        output = compiled(**part, **options)
    output.loss.backward()
    gradient = torch.cat([weight.grad.flatten() for weight in compiled.parameters()])
    return Step(output.loss.item(), gradient, 0), output


@pytest.mark.parametrize("how", ["whole", "whole, after a plain call", "each layer"])
def test_the_graphs_stop_growing(how):
    model, stock = (build("causal", "llama", num_hidden_layers=2) for _ in range(2))
    backend, graphs = CompileCounterWithBackend("aot_eager"), []
    for layer in model.model.layers if how == "each layer" else ():
        layer.compile(backend=backend)
    compiled = model if how == "each layer" else torch.compile(model, backend=backend)
    if how.endswith("plain call"):
        compiled(**batch_of("causal", "right", 20), output_hidden_states=True)
    for width, padding in zip(
        range(20, 60, 4), ["right", "left", "holes", "both", "right"] * 2, strict=True
    ):
        batch = batch_of("causal", padding, width)
        found, output = compiled_step(compiled, batch, output_hidden_states=True)
        assert_same(found, step(stock, batch))
        assert not output.hidden_states[-1][batch["attention_mask"] == 0].any()
        graphs.append(backend.frame_count)
    # By then each kind of padding has come, and shifted positions at two widths.
    assert graphs[3] == graphs[-1]
    # The feed-forward part is compiled for the first batch, and then for any number of tokens.
    assert sum("silu" in graph.code for graph in backend.graphs) >= 2


@pytest.mark.parametrize("is_in_place", [False, True])
def test_one_whole_graph_gets_the_plain_batch_and_is_not_broken_by_earlier_use(is_in_place, caplog):
    stock, batch = build("causal", "llama", num_hidden_layers=1), batch_of("causal", "right", 20)
    compiled_step(stock, batch)
    model, options = (
        build("causal", "llama", num_hidden_layers=1),
        {"backend": "eager", "fullgraph": True},
    )
    compiled = (
        (model.compile(**options) or model) if is_in_place else torch.compile(model, **options)
    )
    assert_same(compiled_step(compiled, batch)[0], step(stock, batch))
    assert "compile it without" in caplog.text


def test_a_trainer_that_compiles(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "no")

    def run(compact, **options):
        trainer = build_trainer(
            tmp_path, model_of("chat"), replies(), uneven(32, **CHAT), **STEPS | options
        )
        fc.attach(trainer, compact=compact).train()
        return torch.cat([weight.flatten() for weight in trainer.model.parameters()])

    expected = run(False)
    with caplog.at_level("INFO", "fastcollate"):
        torch.testing.assert_close(run(True, torch_compile_backend="aot_eager"), expected)
    assert "computes shared prefixes once" in caplog.text
