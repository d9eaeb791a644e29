"""`check_packing`, and through it the masks and positions that keep documents apart."""

from functools import partial

import numpy as np
import pytest
import transformers
from datasets import Dataset

import fastcollate
from fastcollate import DataCollatorWithFlattening as Flattening
from fastcollate import check_packing, pack_dataset

torch = pytest.importorskip("torch")

KINDS = {"llama": "causal", "gpt2": "causal", "bert": "bidirectional", "roberta": "bidirectional"}


def tiny(name, attention="sdpa", **options):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        name, vocab_size=200, intermediate_size=32, **sizes, **options
    )
    torch.manual_seed(0)
    head = "MaskedLM" if "bert" in name else "CausalLM"
    auto = getattr(transformers, f"AutoModelFor{head}")
    return auto.from_config(config, attn_implementation=attention)


def sound(name, **options):
    start = 2 if name == "roberta" else 0
    return Flattening(block_mask=KINDS[name], position_ids_start=start, **options)


def changed(collator, change):
    def collate(rows):
        batch = collator(rows)
        return {**batch, **change(batch)}

    return collate


def documents():
    rng = np.random.default_rng(0)
    return [rng.integers(3, 200, length).tolist() for length in rng.integers(2, 8, 12)]


def assert_advice(report, leaks, *phrases):
    assert (bool(report), report.leaks, len(report.advice)) == (False, leaks, len(phrases)), report
    for advice, phrase in zip(report.advice, phrases, strict=True):
        assert phrase in advice
        assert advice in str(report)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("capacity", [None, 20])
def test_a_block_mask_gives_each_document_the_logits_it_has_alone(
    name, attention, use_cache, capacity
):
    model = tiny(name, attention, use_cache=use_cache).eval()
    collator = sound(name, capacity=capacity, return_segment_ids=True)
    batch = collator(documents())
    is_real = batch.pop("segment_ids") > 0
    with torch.no_grad():
        output = model(**batch)
        alone = torch.cat([model(torch.tensor([ids])).logits[0] for ids in documents()])
    torch.testing.assert_close(output.logits[is_real], alone)
    assert output.loss.isfinite()
    report = check_packing(model, collator)
    assert (bool(report), report.leaks, report.difference < 1e-5) == (True, False, True)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", [Flattening, transformers.DataCollatorWithFlattening])
def test_positions_alone_leak_while_the_cache_is_on(name, attention, kind):
    model = tiny(name, attention, use_cache=True)
    assert_advice(check_packing(model, kind()), True, "use_cache = False")
    model.config.use_cache = False
    assert check_packing(model, kind())


@pytest.mark.parametrize(
    ("name", "more"),
    [("llama", ["use_cache"]), ("gpt2", ["use_cache"]), ("bert", []), ("roberta", [])],
)
def test_a_mask_of_ones_leaks(name, more):
    ones = changed(sound(name), lambda batch: {"attention_mask": torch.ones_like(batch.labels)})
    assert_advice(check_packing(tiny(name), ones), True, "attention_mask out", *more)


def test_a_boolean_mask_leaks_under_eager_attention_only():
    boolean = changed(sound("llama"), lambda batch: {"attention_mask": batch.attention_mask == 0})
    assert check_packing(tiny("llama", "sdpa"), boolean)
    assert check_packing(tiny("llama", "eager"), boolean).leaks


def test_the_rounding_of_autocast_is_no_finding():
    with torch.autocast("cpu", torch.bfloat16):
        assert check_packing(tiny("llama"), sound("llama"))
        assert check_packing(tiny("llama"), Flattening()).leaks


def test_a_mixture_of_experts_is_judged_rightly():
    model = tiny("mixtral", num_key_value_heads=2, num_local_experts=4)
    assert check_packing(model, sound("llama"))
    assert_advice(check_packing(model, Flattening()), True, "use_cache")


def test_roberta_needs_its_positions_to_start_at_two():
    model, start = tiny("roberta"), "position_ids_start=2"
    assert_advice(check_packing(model, Flattening(block_mask="bidirectional")), False, start)
    assert_advice(check_packing(model, Flattening()), False, start)
    assert check_packing(model, Flattening(position_ids_start=2))


def test_wrong_positions_are_found_even_if_they_are_as_small_as_rounding():
    model = tiny("roberta").bfloat16()
    model.roberta.embeddings.position_embeddings.weight.data /= 50
    report = check_packing(model, Flattening())
    assert report.difference < 0.125
    assert_advice(report, False, "position_ids_start=2")
    assert check_packing(model, Flattening(position_ids_start=2))


def test_a_mask_of_the_wrong_kind_does_not_leak_but_is_found():
    report = check_packing(tiny("llama"), sound("bert"))
    assert_advice(report, False, "attention_mask out", "use_cache")
    report = check_packing(tiny("albert"), sound("llama"))
    assert_advice(report, False, "block_mask='bidirectional'")


def test_a_block_mask_that_overrides_a_sliding_window_is_found_on_long_rows():
    model = tiny("mistral", num_key_value_heads=2, sliding_window=8, use_cache=False)
    report = check_packing(model, sound("llama"), rows=[range(5, 35), range(40, 60)])
    assert_advice(report, False, "attention_mask out")


def test_a_label_across_a_boundary_is_found():
    collator = changed(sound("llama"), lambda batch: {"labels": batch.input_ids})
    assert_advice(check_packing(tiny("llama"), collator), False, "the label -100")
    hidden = changed(
        collator, lambda batch: {"labels": batch["labels"].where(batch["position_ids"] > 0, -100)}
    )
    assert check_packing(tiny("llama"), hidden)


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layer = torch.nn.Embedding(50, 8), torch.nn.GRU(8, 8, batch_first=True)

    def forward(self, input_ids, **ignored):
        return self.layer(self.embedding(input_ids))[0]


def test_a_model_that_nothing_helps_is_told_to_pad():
    assert_advice(check_packing(Recurrent(), sound("llama")), True, "Pad this model's rows")


def test_a_collator_that_joins_nothing_is_given_packs():
    model = tiny("llama", use_cache=False)
    assert check_packing(model, fastcollate.trl.DataCollatorForLanguageModeling(0))
    report = check_packing(model, fastcollate.default_data_collator)
    assert_advice(report, True, "collate with fastcollate.DataCollatorWithFlattening()")
    assert check_packing(model, Flattening())


def test_given_rows_may_repeat_and_be_masked_by_the_collator():
    def hide_some(batch):
        return {"input_ids": batch.input_ids.where(batch.position_ids != 1, 2)}

    rows = [[5, 6, 7, 8], [], [5, 6, 7, 8], [5, 6, 7]]
    check = partial(check_packing, tiny("albert"), rows=rows)
    assert check(changed(sound("bert"), hide_some))
    assert check(changed(Flattening(), hide_some)).leaks


def test_the_model_and_the_generator_are_left_as_they_were():
    model = tiny("gpt2").train()
    model.transformer.drop.eval()
    before = [module.training for module in model.modules()], torch.get_rng_state().tolist()
    assert check_packing(model, Flattening()).leaks
    assert ([m.training for m in model.modules()], torch.get_rng_state().tolist()) == before
    assert not any(module._forward_hooks for module in model.modules())
    assert model.config.use_cache


def trainer_on(dataset, directory):
    arguments = transformers.TrainingArguments(directory, use_cpu=True, max_steps=1, report_to=[])
    return transformers.Trainer(tiny("llama"), arguments, Flattening(), dataset)


@pytest.mark.parametrize("source", [lambda rows: rows, list, Dataset.to_iterable_dataset])
def test_a_trainer_leaks_unless_the_packs_have_position_ids(source, tmp_path):
    rows = Dataset.from_dict({"input_ids": documents()})
    report = check_packing(trainer_on(source(pack_dataset(rows, 16)), tmp_path))
    assert_advice(report, True, "The trainer drops 'seq_lengths'")
    assert check_packing(trainer_on(source(pack_dataset(rows, 16, position_ids=True)), tmp_path))


def test_what_cannot_be_checked_is_an_error_and_not_a_pass(tmp_path):
    model = tiny("llama")
    with pytest.raises(ValueError, match="no two documents share a line"):
        check_packing(model, Flattening(), rows=[[5, 6]])
    with pytest.raises(fastcollate.RowError, match="row 1, column 'input_ids': its 3 tokens"):
        check_packing(model, lambda rows: Flattening()(rows[:1]), rows=[[5, 6], [7, 8, 9]])
    with pytest.raises(ValueError, match="a torch model and a collator, or a trainer"):
        check_packing(model)
    with pytest.raises(ValueError, match="a trainer has its own collator"):
        check_packing(trainer_on([{"input_ids": [5]}], tmp_path), Flattening())


def test_a_model_that_pools_is_checked_by_the_part_before_that():
    class Pooling(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = Recurrent()

        def forward(self, input_ids, **ignored):
            return self.body(input_ids).mean(1)

    with pytest.raises(ValueError, match="pass the part of the model that comes before pooling"):
        check_packing(Pooling(), Flattening())
    assert check_packing(Pooling().body, Flattening()).leaks


def test_a_model_with_no_embedding_is_checked_on_given_rows():
    class Scaling(torch.nn.Linear):
        def forward(self, input_ids, **ignored):
            return super().forward(input_ids[..., None].float())

    with pytest.raises(ValueError, match="pass rows="):
        check_packing(Scaling(1, 4), Flattening())
    assert check_packing(Scaling(1, 4), Flattening(), rows=documents())


def test_rows_that_a_collator_truncates_are_checked_once_they_are_short():
    def collate(rows):
        return sound("llama")([row[:3] for row in rows])

    rows = [list(range(10, 19)), list(range(20, 29))]
    with pytest.raises(fastcollate.RowError, match="truncate the rows beforehand"):
        check_packing(tiny("llama"), collate, rows=rows)
    assert check_packing(tiny("llama"), collate, rows=[row[:3] for row in rows])


def test_boundaries_that_a_collator_pops_and_ignores_are_still_checked():
    def collate(rows):
        for row in rows:
            del row["seq_lengths"]
        return sound("llama")(rows)

    packs = ({"input_ids": list(range(n, n + 6)), "seq_lengths": [3, 3]} for n in (10, 20))
    assert check_packing(tiny("llama"), collate, rows=packs).leaks
