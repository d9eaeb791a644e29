"""Token files and mixtures in a trainer."""

import numpy as np
import pytest

from fastcollate import (
    DataCollatorForLanguageModeling,
    Packed,
    TokenRows,
    attach,
    check_packing,
    mix,
)
from trainers import (
    broken_and_unbroken,
    build,
    losses,
    masking,
    resumable,
    resumes_exactly,
    row_numbers,
    rows,
    tokenizer,
    watch,
)

EOS = 1
DOCUMENTS = [{"input_ids": [*row["input_ids"], EOS]} for row in rows()]
VALUES = np.concatenate([row["input_ids"] for row in DOCUMENTS]).astype(np.uint16)


def causal(**options):
    return DataCollatorForLanguageModeling(tokenizer(), mlm=False, **options)


@pytest.mark.parametrize("options", [None, {}, {"max_tokens": 40}, {"pack": 40}, {"compact": True}])
def test_a_token_file_trains_as_a_list_of_its_documents_does(options, tmp_path):
    def run(data):
        trainer = build(tmp_path, "LlamaForCausalLM", causal(), data)
        return losses(trainer if options is None else attach(trainer, **options))

    assert run(TokenRows.split(VALUES, EOS)) == pytest.approx(run(DOCUMENTS), abs=1e-5)


@pytest.mark.parametrize("attached", [False, True])
def test_a_trainer_keeps_the_documents_of_a_window_apart(attached, tmp_path):
    data = TokenRows.windows(VALUES, 32, eos_id=EOS)
    trainer = build(tmp_path, "LlamaForCausalLM", causal(layout=Packed(capacity=32)), data)
    batches = watch(attach(trainer) if attached else trainer)
    trainer.train()
    for batch in batches:
        assert (batch["position_ids"][:, 1:] == 0).equal(batch["input_ids"][:, :-1] == EOS)
    assert sum(len(batch["input_ids"]) for batch in batches) == len(data)


def mixture(**options):
    data = rows(60)
    return mix([data.select(range(6)), list(data)[6:]], [1, 3], **options)


@pytest.mark.slow
@resumes_exactly
@pytest.mark.parametrize("run", ["max_tokens", "pack"])
def test_a_mixture_goes_on_with_other_rows_in_each_epoch_and_resumes_exactly(run, tmp_path):
    batches, unbroken, resumed = broken_and_unbroken(
        tmp_path, run, mixture(), lambda steps: range(2, steps, 4), num_train_epochs=3
    )
    assert sorted(row_numbers(batches)) == sorted([*range(6)] * 3 + [*range(6, 60)])
    assert all(np.array_equal(ended, unbroken) for ended in resumed)


def test_a_mixture_needs_a_budget(tmp_path):
    trainer = build(tmp_path, "BertForMaskedLM", masking(), mixture(by="tokens"))
    with pytest.raises(TypeError, match=r"attach\(trainer, max_tokens=...\)"):
        trainer.train()
    trainer.args.max_steps = 30
    assert attach(trainer, max_tokens=40).train().global_step == 30


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after"), [pytest.param(1, 4, marks=resumes_exactly), (4, 1), (3, 2)]
)
def test_a_run_resumes_with_another_accumulation(before, after, tmp_path):
    first, batches = resumable(tmp_path, "dataset", gradient_accumulation_steps=before)
    first.train()
    second, rest = resumable(tmp_path / "second", "dataset", gradient_accumulation_steps=after)
    second.train(f"{tmp_path}/checkpoint-3")
    assert row_numbers(batches[: 3 * before] + rest) == row_numbers(batches)
    assert second.state.global_step == second.state.max_steps


@pytest.mark.filterwarnings("ignore:without flash attention")
def test_a_mixture_of_windows_and_tokenizer_rows_is_packed_and_checked(tmp_path):
    parts = [
        TokenRows.windows(VALUES, 16, eos_id=EOS),
        rows(20, attention_mask=lambda ids: [1] * len(ids)),
    ]
    trainer = attach(build(tmp_path, "LlamaForCausalLM", causal(), mix(parts, [1, 1])), pack=48)
    assert check_packing(trainer)
    assert len(losses(trainer)) == len(trainer.get_train_dataloader())
