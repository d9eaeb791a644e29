import io
import os
import subprocess
import sys

import numpy as np
import pytest
import transformers

import fastcollate as fc
from processes import Unwrapped
from reference import assert_same, sentences
from tiny import TOKENIZER

torch = pytest.importorskip("torch")
from torch.utils.data import DataLoader  # noqa: E402

from fastcollate.frameworks import torch_block  # noqa: E402


def rows(count, length=20):
    rng = np.random.default_rng(0)
    return [
        {
            "input_ids": rng.integers(2, 2**40 if n % 5 == 4 else 999, length + n % 7),
            "label": n / 2,
            "keep": n % 2 == 0,
            "text": str(n),
        }
        for n in range(count)
    ]


def saved_and_loaded(batch):
    file = io.BytesIO()
    torch.save(batch, file)
    file.seek(0)
    return torch.load(file)


def assert_independent(batch):
    """Editing one column changes no other, nor the gradient through it."""
    before = {name: batch[name].clone() for name in ("input_ids", "attention_mask")}
    weight = torch.ones(1, requires_grad=True)
    loss = (weight * batch["input_ids"]).sum()
    batch["labels"].fill_(3)
    loss.backward()
    assert all(batch[name].equal(column) for name, column in before.items())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize(
    ("method", "persistent", "pin"),
    [
        ("fork", False, False),
        ("fork", True, True),
        ("spawn", True, False),
        ("spawn", False, True),
        ("forkserver", True, True),
        ("forkserver", False, False),
    ],
)
def test_small_and_large_batches_leave_a_worker_unchanged(method, persistent, pin):
    collator = fc.DataCollatorWithPadding(TOKENIZER, pad_to_multiple_of=8)
    data = rows(8) + rows(4, length=400_000)
    options = {
        "multiprocessing_context": method,
        "persistent_workers": persistent,
        "pin_memory": pin,
    }
    loader = DataLoader(data, 4, collate_fn=Unwrapped(collator), num_workers=1, **options)
    for _ in range(1 + persistent):
        batches = list(loader)
        assert len(batches) == 3
        for start, batch in zip((0, 4, 8), batches, strict=True):
            expected = collator(data[start : start + 4])
            assert (type(batch), list(batch), batch.pop("text")) == (
                fc.Batch,
                list(expected),
                expected.pop("text"),
            )
            torch.testing.assert_close(batch, expected, rtol=0, atol=0)
            assert_same(saved_and_loaded(dict(batch)), expected)
            assert_independent(batch)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts file descriptors")
def test_small_batches_hold_no_file_descriptors():
    collator = fc.DataCollatorWithPadding(TOKENIZER)
    before = len(os.listdir("/proc/self/fd"))
    kept = list(DataLoader(rows(1500), collate_fn=lambda rows: collator(rows).data, num_workers=1))
    assert len(kept) == 1500
    assert len(os.listdir("/proc/self/fd")) < before + 20


def test_what_a_worker_does_to_a_batch_arrives():
    def collate(rows):
        batch = fc.DataCollatorWithPadding(TOKENIZER)(rows)
        batch["input_ids"][0, 0] = -5
        batch |= {
            "t": batch["input_ids"].T,
            "half": torch.ones(2).bfloat16(),
            "one": torch.tensor(1),
            "none": torch.ones(0, 2).long(),
            "array": np.arange(2),
        }
        batch.note = "kept"
        return batch

    (batch,) = DataLoader(rows(2), 2, collate_fn=collate, num_workers=1)
    assert_same(batch, collate(rows(2)))
    assert batch.note == "kept"


@pytest.mark.parametrize("multiple", [1, 8])
def test_columns_in_a_block_are_aligned_apart_and_can_be_saved(multiple):
    batch = fc.DataCollatorWithPadding(TOKENIZER, pad_to_multiple_of=multiple)(rows(3))
    batch = fc.Batch(
        {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]} | batch
    )
    tensors = torch_block.plain_tensors(batch)
    blocks = torch_block.pack(tensors, torch_block.shared)
    blocked = fc.Batch(tensors | torch_block.views(blocks))
    assert_same(blocked, tensors)
    assert [plan.dtype for _, plan in blocks] == [torch.int64, torch.bool, torch.float32]
    for memory, plan in blocks:
        end = 0
        for slot in plan.slots:
            start = blocked[slot.name].data_ptr() - memory.data_ptr()
            assert start % 64 == 0
            assert end <= start < end + 64
            end = start + blocked[slot.name].nbytes
        assert end <= memory.nbytes
    assert_same(saved_and_loaded(blocked), tensors)
    assert_same(saved_and_loaded(dict(blocked)), tensors)
    assert_independent(blocked)
    assert_independent(batch)


@pytest.fixture
def pinnings(monkeypatch):
    """The path to a GPU, with shared memory for the pinned kind and the CPU for the device."""
    names = []

    def allocate(plan):
        names.extend(slot.name for slot in plan.slots)
        return torch_block.shared(plan)

    monkeypatch.setattr(torch_block, "_pinned", allocate)
    monkeypatch.setattr(torch_block, "_cuda", torch.device)
    monkeypatch.setattr(torch.Tensor, "is_pinned", torch.Tensor.is_shared)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.share_memory_)
    return names


@pytest.mark.parametrize(
    ("edit", "pinned_later"),
    [
        (lambda batch: batch["input_ids"].add_(1), []),
        (lambda batch: batch.update(extra=torch.ones(2), empty=torch.ones(0)), ["extra"]),
        (lambda batch: batch["input_ids"].t_(), []),
        (lambda batch: batch.update(labels=torch.arange(3)), ["labels"]),
        (lambda batch: batch.pop("labels"), []),
    ],
)
def test_edits_after_pinning_arrive_and_nothing_is_pinned_twice(pinnings, edit, pinned_later):
    collator = fc.DataCollatorWithPadding(TOKENIZER, pad_to_multiple_of=8)
    batch, expected = collator(rows(3)).pin_memory().pin_memory(), collator(rows(3))
    edit(batch)
    edit(expected)
    assert_same(batch.to("cpu", non_blocking=True), expected)
    assert pinnings == ["input_ids", "attention_mask", "keep", "labels", *pinned_later]
    assert_same(saved_and_loaded(dict(batch)), expected)


def test_tensors_that_were_pinned_one_by_one_are_not_copied_again(pinnings):
    batch = fc.Batch(ids=torch.arange(3).pin_memory(), labels=torch.arange(3))
    batch.to("cpu", non_blocking=True)
    assert pinnings == ["labels"]


def test_a_blocking_move_pins_nothing(pinnings):
    collator = fc.DataCollatorWithPadding(TOKENIZER)
    assert_same(collator(rows(3)).to("cpu"), collator(rows(3)))
    assert pinnings == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [
        "import torch, fastcollate",
        "import fastcollate, torch; torch.serialization.add_safe_globals([fastcollate.Batch])",
    ],
)
def test_a_fresh_process_loads_a_saved_batch(start, tmp_path):
    torch.save(fc.Batch(ids=torch.arange(2)), tmp_path / "batch.pt")
    code = f"{start}; print(torch.load('batch.pt', weights_only=True).ids.tolist())"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).strip() == b"[0, 1]"


def test_to_moves_in_place_and_leaves_strings():
    batch = fc.DataCollatorWithPadding(TOKENIZER)(rows(2))
    batch["nested"] = {"x": [torch.ones(1)]}
    assert batch.to("meta", non_blocking=True) is batch
    assert (batch["labels"].is_meta, batch["nested"]["x"][0].is_meta, batch["text"]) == (
        True,
        True,
        ["0", "1"],
    )


def test_to_takes_no_dtype():
    batch = fc.Batch(ids=torch.arange(2))
    with pytest.warns(UserWarning, match="takes a device"):
        assert batch.to(torch.float16).ids.dtype == torch.int64
    assert batch.to("meta").ids.is_meta


def test_a_batch_goes_into_torch_compile_and_tree_map():
    batch = fc.DataCollatorWithPadding(TOKENIZER)([[7, 8], [9]])
    step = torch.compile(
        lambda b: (b["input_ids"] * b.attention_mask).sum(), backend="aot_eager", fullgraph=True
    )
    assert step(batch) == 24
    unpacked = torch.compile(
        lambda b: (lambda input_ids, **_: input_ids.sum())(**b), backend="aot_eager", fullgraph=True
    )
    assert unpacked(batch) == 24
    assert torch.utils._pytree.tree_map(torch.neg, batch).input_ids.tolist() == [[-7, -8], [-9, 0]]


@pytest.mark.slow
def test_trainer_with_workers_ends_with_the_same_weights(bert, tmp_path):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_list(
        [{**bert(text), "label": n % 2, "text": text} for n, text in enumerate(sentences(24))]
    )

    def train(library, data):
        transformers.set_seed(0)
        config = transformers.BertConfig(
            hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
        )
        model = transformers.BertForSequenceClassification(config)
        start = model.classifier.weight.detach().clone()
        arguments = transformers.TrainingArguments(
            tmp_path,
            dataloader_num_workers=2,
            num_train_epochs=2,
            save_strategy="no",
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        collator = library.DataCollatorWithPadding(bert, pad_to_multiple_of=8)
        trainer = transformers.Trainer(model, arguments, collator, data)
        trainer.train()
        assert not model.classifier.weight.equal(start)
        assert trainer.predict(data).predictions.shape == (24, 2)
        return model.state_dict()

    expected = train(transformers, data)
    torch.testing.assert_close(train(fc, data), expected, rtol=0, atol=0)
    torch.testing.assert_close(train(fc, fc.zero_copy(data)), expected, rtol=0, atol=0)
