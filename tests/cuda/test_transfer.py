"""Runs from an installed wheel, with torch and pytest and no download."""

import io

import numpy as np
import pytest

import fastcollate as fc
from reference import values
from tiny import TOKENIZER

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def rows(number=0):
    return [
        {
            "input_ids": [number + 2] * (n + 1),
            "token_type_ids": [1] * (n + 1),
            "label": n / 2,
            "keep": n > 1,
            "text": str(n),
        }
        for n in range(4)
    ]


def collate(number=0, multiple=8):
    return fc.DataCollatorWithPadding(TOKENIZER, pad_to_multiple_of=multiple)(rows(number))


def tensors(batch):
    return [column for column in batch.values() if isinstance(column, torch.Tensor)]


def test_pinning_puts_every_tensor_in_the_pinned_block_of_its_dtype():
    pinned = collate().pin_memory()
    assert values(pinned) == values(collate())
    assert all(column.is_pinned() for column in tensors(pinned))
    assert len({column.untyped_storage().data_ptr() for column in tensors(pinned)}) == 3


@pytest.mark.parametrize("pin", [False, True])
@pytest.mark.parametrize("multiple", [1, 8, 5])
@pytest.mark.parametrize("device", ["cuda", 0, torch.device("cuda:0")])
def test_a_batch_arrives_whole_and_its_strings_stay(pin, multiple, device):
    expected, batch = collate(0, multiple), collate(0, multiple)
    batch = (batch.pin_memory() if pin else batch).to(device, non_blocking=True)
    assert (list(batch), values(batch)) == (list(expected), values(expected))
    for column, original in zip(tensors(batch), tensors(expected), strict=True):
        assert (column.is_cuda, column.dtype, column.data_ptr() % 64) == (True, original.dtype, 0)


@pytest.mark.parametrize("pin", [False, True])
def test_there_is_one_copy_for_each_dtype_and_it_is_from_pinned_memory(pin):
    batch = collate().pin_memory() if pin else collate()
    collate().to("cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        batch.to("cuda", non_blocking=True)
        torch.cuda.synchronize()
    copies = [event.name for event in profile.events() if event.name.startswith("Memcpy")]
    assert copies == ["Memcpy HtoD (Pinned -> Device)"] * 3


def test_a_blocking_move_pins_nothing():
    batch = collate()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        batch.to("cuda")
    copies = {event.name for event in profile.events() if event.name.startswith("Memcpy")}
    assert copies == {"Memcpy HtoD (Pageable -> Device)"}


@pytest.mark.parametrize("is_side_stream", [False, True])
def test_copies_queued_behind_a_busy_stream_keep_their_values(is_side_stream):
    stream = torch.cuda.Stream() if is_side_stream else torch.cuda.current_stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**9)
        batches = [collate(number).to("cuda", non_blocking=True) for number in range(200)]
        assert [int(batch["input_ids"][0, 0]) for batch in batches] == list(range(2, 202))


@pytest.mark.parametrize(
    "edit",
    [
        lambda batch: batch["input_ids"].add_(1),
        lambda batch: batch["input_ids"].t_(),
        lambda batch: batch["input_ids"].unsqueeze_(0),
        lambda batch: batch.update(labels=torch.arange(4)),
        lambda batch: batch.update(extra=torch.ones(2).bfloat16(), empty=torch.ones(0)),
        lambda batch: batch.pop("labels"),
    ],
)
def test_edits_made_after_pinning_arrive(edit):
    pinned, expected = collate().pin_memory(), collate()
    edit(pinned)
    edit(expected)
    assert values(pinned.to("cuda")) == values(expected)
    assert all(column.is_cuda for column in tensors(pinned))


def test_editing_one_column_on_the_device_leaves_the_others_and_their_gradients():
    batch = collate().to("cuda", non_blocking=True)
    weight = torch.ones(1, device="cuda", requires_grad=True)
    loss = (weight * batch["input_ids"]).sum()
    for name in ("token_type_ids", "attention_mask", "labels"):
        batch[name].fill_(3)
    loss.backward()
    assert weight.grad.item() == 20


def test_a_batch_on_the_device_can_be_saved_compiled_and_moved_back():
    batch = collate().to("cuda", non_blocking=True)
    for saved in (batch, dict(batch)):
        file = io.BytesIO()
        torch.save(saved, file)
        file.seek(0)
        assert values(torch.load(file)) == values(collate())
    assert (
        torch.compile(lambda b: (b["input_ids"] * b["attention_mask"]).sum(), fullgraph=True)(batch)
        == 20
    )
    assert values(batch.to("cpu")) == values(collate())
    with torch.inference_mode():
        assert values(collate().pin_memory().to("cuda")) == values(collate())


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_pins_the_batch_that_a_lambda_unwraps(workers):
    collator = fc.DataCollatorWithPadding(TOKENIZER, pad_to_multiple_of=8)
    options = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    loader = torch.utils.data.DataLoader(
        rows() * 5, 4, collate_fn=lambda rows: collator(rows).data, pin_memory=True, **options
    )
    batches = list(loader)
    assert len(batches) == 5
    for batch in batches:
        assert batch["labels"].is_pinned()
        assert values(batch.to("cuda", non_blocking=True)) == values(collate())


def test_rows_on_the_device_give_what_transformers_gives():
    ids = [torch.tensor(row, device="cuda") for row in ([5, 6], [7])]
    padded = fc.DataCollatorWithPadding(TOKENIZER)([{"input_ids": row} for row in ids])["input_ids"]
    assert (padded.is_cpu, padded.tolist()) == (True, [[5, 6], [7, 0]])
    labels = fc.DataCollatorForLanguageModeling(TOKENIZER, mlm=False)(ids)["labels"]
    assert (labels.is_cuda, labels.tolist()) == (True, [[5, 6], [7, -100]])
    stacked = fc.default_data_collator([{"x": ids[0], "label": ids[1][0]}])
    assert (stacked["x"].is_cuda, stacked["labels"].is_cpu) == (True, True)


def test_jax_batches_land_on_the_gpu_and_outlive_their_buffers(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX with CUDA")
    collator = fc.DataCollatorWithPadding(TOKENIZER, return_tensors="jax")
    batches = [collator([np.full(50_000, number)]) for number in range(100)]
    assert batches[0]["input_ids"].device.platform == "gpu"
    ends = jax.jit(lambda batch: batch["input_ids"].min() + batch["input_ids"].max())
    assert [int(ends(batch)) for batch in batches] == list(range(0, 200, 2))
