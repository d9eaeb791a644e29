"""Seeds give the same masks again, and different ones wherever masks should differ."""

import json
import multiprocessing
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import heap

import numpy as np
import pytest

import fastcollate as fc
from fastcollate.collators.shared.draws import global_draw
from reference import needs_torch, values
from tiny import TOKENIZER

ROW = list(range(100, 300))


def masker(**options):
    return fc.DataCollatorForLanguageModeling(TOKENIZER, **{"return_tensors": "np", **options})


def mask(collator, rows=(ROW,)):
    return collator(rows)["labels"].tobytes()


def test_without_a_seed_masks_follow_set_seed(framework):
    import transformers

    def two(seed):
        transformers.set_seed(seed)
        collator = masker(return_tensors=framework)
        return [values(collator([ROW])) for _ in range(2)]

    assert two(1) == two(1) != two(2)
    assert two(1)[0] != two(1)[1]


def test_a_seed_gives_one_stream_in_every_framework(framework):
    assert values(masker(seed=0)([ROW], framework)) == values(masker(seed=0)([ROW]))
    assert mask(masker(seed=0)) != mask(masker(seed=1))


def test_known_masks_never_change(bert, t5):
    def targets(collator, row=range(2000, 2040)):
        return (np.flatnonzero(collator([row], "np")["labels"] != -100)).tolist()

    assert targets(masker(seed=0)) == [10, 16, 17, 37]
    assert targets(masker(seed=0, per_example=True)) == [0, 13, 16, 30]
    assert targets(fc.DataCollatorForWholeWordMask(bert, seed=0)) == [6, 7, 21, 31, 32, 33]
    assert targets(fc.DataCollatorForPermutationLanguageModeling(bert, seed=0)) == [
        4,
        8,
        9,
        10,
        11,
        12,
    ]
    spans = fc.DataCollatorForSpanCorruption(t5, seed=0)([range(10, 50)], "np")
    assert spans["labels"].tolist() == [[32099, 17, 18, 19, 20, 32098, 48, 49]]
    replaced = masker(seed=0, mlm_probability=1, mask_replace_prob=0.4, random_replace_prob=0.4)
    assert replaced([ROW[:8]])["input_ids"].tolist() == [[100, 375, 404, 246, 1, 567, 106, 549]]


def test_an_epochs_masks_depend_on_its_number_alone():
    busy, fresh = masker(seed=0), masker(seed=0)
    first = mask(busy)
    busy.set_epoch(3)
    fresh.set_epoch(3)
    assert mask(busy) == mask(fresh) != first


def test_per_example_masks_ignore_the_batch_and_the_padding(left_bert, t5):
    row, other = list(range(2000, 2100)), list(range(3000, 3150))
    padded = {"input_ids": np.array([*row, 0, 0], np.int32), "attention_mask": [1] * 100 + [0, 0]}
    for collator in (
        fc.DataCollatorForLanguageModeling(left_bert, seed=0, per_example=True),
        fc.DataCollatorForPermutationLanguageModeling(left_bert, seed=0, per_example=True),
        fc.DataCollatorForSpanCorruption(t5, seed=0, per_example=True),
    ):

        def last(rows, collator=collator):
            labels = collator(rows, "np")["labels"][-1]
            return labels[labels != -100].tolist()

        alone = last([row])
        assert alone == last([other, row]) == last([padded])
        collator.set_epoch(1)
        assert last([row]) != alone
    with pytest.raises(ValueError, match="needs a seed"):
        mask(masker(per_example=True))


def test_state_resumes_in_the_middle_of_an_epoch():
    collator, resumed = masker(seed=5), masker(seed=5)
    collator.set_epoch(2)
    mask(collator)
    resumed.load_state_dict(json.loads(json.dumps(collator.state_dict())))
    resumed.set_epoch(2)
    assert mask(resumed) == mask(collator)


def test_a_state_of_version_1_stays_readable():
    collator, resumed = masker(seed=5), masker(seed=5)
    collator.set_epoch(2)
    mask(collator)
    resumed.load_state_dict({"version": 1, "seed": 5, "epoch": 2, "streams": [[0, 0, 1]]})
    assert mask(resumed) == mask(collator)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 6}, "seed=6"),
        ({"version": 2}, "version 2"),
        ({"epoch": -1}, "damaged"),
        ({"streams": [[9999, 0, 0]]}, "damaged"),
        ({"streams": None}, "damaged"),
    ],
)
def test_a_foreign_state_is_refused_and_changes_nothing(change, message):
    collator = masker(seed=5)
    with pytest.raises(ValueError, match=message):
        collator.load_state_dict(collator.state_dict() | {"epoch": 9} | change)
    assert mask(collator) == mask(masker(seed=5))


def test_a_failed_call_does_not_move_the_stream(t5):
    collator, fresh = (
        fc.DataCollatorForSpanCorruption(t5, seed=0, return_tensors="np") for _ in range(2)
    )
    for bad in ([["x"]], [[9] * 3000]):
        with pytest.raises(ValueError, match="row 0"):
            collator(bad)
    assert mask(collator) == mask(fresh)


def test_a_pickle_is_a_snapshot():
    collator = masker(seed=0)
    mask(collator)
    copy = pickle.loads(pickle.dumps(collator))
    assert [mask(copy), mask(copy)] == [mask(collator), mask(collator)]


def test_ranks_get_different_masks(monkeypatch):
    first = mask(masker(seed=0))
    monkeypatch.setenv("RANK", "1")
    assert mask(masker(seed=0)) != first


@pytest.mark.slow
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_plain_processes_get_their_own_reproducible_masks(method):
    from processes import send_mask

    def run():
        context, collator, masks = multiprocessing.get_context(method), masker(seed=0), []
        for _ in range(2):
            ours, theirs = context.Pipe()
            process = context.Process(target=send_mask, args=(collator, ROW, theirs))
            process.start()
            theirs.close()
            masks.append(ours.recv())
            process.join()
        return [*masks, mask(collator)]

    masks = run()
    assert masks == run()
    assert len(set(masks)) == 3


def loader(collator, method="fork", persistent=False):
    from torch.utils.data import DataLoader

    options = {"multiprocessing_context": method, "persistent_workers": persistent}
    return DataLoader([ROW] * 4, collate_fn=collator, num_workers=2, **options)


def epoch(batches):
    return [batch["labels"].tobytes() for batch in batches]


@pytest.mark.slow
@needs_torch
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_and_epochs_differ_and_repeat_whatever_else_runs(persistent):
    import torch

    def run(method, torch_seed, between):
        torch.manual_seed(torch_seed)
        batches = loader(masker(seed=0), method, persistent)
        first = epoch(batches)
        between()
        return first + epoch(batches)

    masks = run("fork", 1, lambda: None)
    assert len(set(masks)) == 8
    assert masks == run("spawn", 2, lambda: epoch(loader(masker(seed=0))))


@pytest.mark.slow
@needs_torch
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("per_example", [False, True])
def test_set_epoch_reaches_persistent_workers(method, per_example):
    collator, fresh = (masker(seed=0, per_example=per_example) for _ in range(2))
    batches = loader(collator, method, persistent=True)
    first = epoch(batches)
    collator.set_epoch(7)
    fresh.set_epoch(7)
    assert epoch(batches) == epoch(loader(fresh)) != first


@needs_torch
@pytest.mark.parametrize("persistent", [False, True])
def test_state_resumes_workers_at_the_end_of_an_epoch(persistent):
    collator, resumed = masker(seed=0), masker(seed=0)
    batches = loader(collator, persistent=persistent)
    epoch(batches)
    resumed.load_state_dict(collator.state_dict())
    assert epoch(loader(resumed, persistent=persistent)) == epoch(batches)


@pytest.mark.slow
@needs_torch
def test_the_workers_of_two_real_ranks_share_no_mask(tmp_path):
    from processes import masks_of_workers, on_two_ranks

    masks = [mask for rank in on_two_ranks(masks_of_workers, tmp_path) for mask in rank]
    assert len(set(masks)) == len(masks) == 2 * 3 * 2


def test_the_copies_that_a_pool_unpickles_do_not_repeat_each_other():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        batches = pool.map(masker(seed=0), [[ROW]] * 6, chunksize=1)
    assert len({batch["labels"].tobytes() for batch in batches}) == 6


def test_ranks_forked_from_one_collator_leave_each_other_alone(monkeypatch):
    def rank(number, epoch, pipe):
        monkeypatch.setenv("RANK", str(number))
        collator.set_epoch(epoch)
        while pipe.recv():
            pipe.send(mask(collator))

    def start(number, epoch):
        ours, theirs = context.Pipe()
        context.Process(target=rank, args=(number, epoch, theirs)).start()
        return ours

    def ask(pipe):
        pipe.send(True)
        return pipe.recv()

    context, runs = multiprocessing.get_context("fork"), []
    for others_epoch in (0, 5):
        collator = masker(seed=0)
        zero = start(0, 0)
        first, one = ask(zero), start(1, others_epoch)
        other, second = ask(one), ask(zero)
        assert len({first, other, second}) == 3
        runs.append((first, second))
        zero.send(False)
        one.send(False)
    assert runs[0] == runs[1]


@pytest.mark.slow
@needs_torch
def test_an_evaluation_loader_on_the_same_collator_changes_no_mask():
    from torch.utils.data import DataLoader

    def second_epoch(evaluations):
        collator = masker(seed=0)
        epoch(loader(collator))
        for _ in range(evaluations):
            epoch(DataLoader([ROW] * 3, collate_fn=collator, num_workers=2))
        return epoch(loader(collator))

    assert second_epoch(0) == second_epoch(1)


@needs_torch
def test_a_thread_draws_from_torch_in_and_after_inference_mode():
    import torch

    def two_draws():
        with torch.inference_mode():
            first = global_draw("pt")
        return [first, global_draw("pt")]

    torch.manual_seed(3)
    expected = [int(torch.empty((), dtype=torch.int64).random_()) for _ in range(2)]
    torch.manual_seed(3)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(two_draws).result() == expected


def send_mask(collator, connection):
    connection.send(mask(collator))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps shared memory in /dev/shm")
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_without_dev_shm_processes_still_share_the_count_of_starts(method, monkeypatch, tmp_path):
    def masks(collator):
        context, found = multiprocessing.get_context(method), []
        for _ in range(2):
            ours, theirs = context.Pipe()
            process = context.Process(target=send_mask, args=(collator, theirs))
            process.start()
            theirs.close()
            found.append(ours.recv())
            process.join()
        return found

    expected = mask(masker(seed=0))
    monkeypatch.setattr(heap.Arena, "_dir_candidates", [str(tmp_path / "missing")])
    monkeypatch.setattr(heap.BufferWrapper, "_heap", heap.Heap())
    collator = masker(seed=0)
    assert mask(collator) == expected
    first, second = masks(collator)
    assert first != second
