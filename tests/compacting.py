"""Tiny jobs of every kind that `compact` covers, and what their tests run on each of two ranks."""

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset
from torch.overrides import TorchFunctionMode

import fastcollate as fc
from trainers import DESCENT, FIRST_WORD, VOCABULARY, become_rank, build, model, tokenizer, weights

STEPS = DESCENT | {"learning_rate": 0.1, "per_device_train_batch_size": 8}
STEPS |= {"per_device_eval_batch_size": 8}


def uneven(count=16, shared=0, longest=60, **columns):
    """Mostly short rows with a few long ones. Each further column is a function of the ids."""
    rng = np.random.default_rng(0)
    lengths = [longest - n % 5 if n % 4 == 0 else rng.integers(4, 14) for n in range(count)]
    prefix = list(range(FIRST_WORD, FIRST_WORD + shared))
    ids = [prefix + rng.integers(FIRST_WORD, VOCABULARY, length).tolist() for length in lengths]
    further = {name: [make(row) for row in ids] for name, make in columns.items()}
    return Dataset.from_dict({"input_ids": ids, **further})


def sharp(name, **changes):
    """Its weights are large enough for a wrong position or neighbour to show."""
    return model(name, **{"initializer_range": 0.2} | changes)


def padding():
    return fc.DataCollatorWithPadding(tokenizer())


def replies():
    return fc.DataCollatorForSeq2Seq(tokenizer())


def masking():
    return fc.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.3, seed=0)


def tagging():
    return fc.DataCollatorForTokenClassification(tokenizer())


CLASSES = {"labels": lambda ids: ids[-1] % 2}
CHAT = {"shared": 6, "labels": lambda ids: [-100] * 8 + ids[8:]}
TARGETS = {"labels": lambda ids: ids[: 2 + ids[0] % 9]}
BART = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
BART |= {"decoder_attention_heads": 2, "init_std": 0.2}
ENCODER, DECODER = ("split", "join"), ("split", "join", "prefix", "sparse")

# The model, its changes, the collator, the rows, and the ways that must work.
JOBS = {
    "classes": ("BertForSequenceClassification", {}, padding, CLASSES, ENCODER),
    "regression": (
        "RobertaForSequenceClassification",
        {"num_labels": 1},
        padding,
        {"labels": lambda ids: ids[0] / 50},
        ENCODER,
    ),
    "decoder's classes": (
        "LlamaForSequenceClassification",
        {},
        padding,
        CLASSES | {"shared": 6},
        DECODER[:3],
    ),
    "tags": (
        "BertForTokenClassification",
        {},
        tagging,
        {"labels": lambda ids: [token % 2 for token in ids]},
        ENCODER,
    ),
    "masked": ("BertForMaskedLM", {}, masking, {}, (*ENCODER, "sparse")),
    "chat": ("LlamaForCausalLM", {"use_cache": True}, replies, CHAT, DECODER),
    "GPT-2": ("GPT2LMHeadModel", {}, replies, CHAT, DECODER),
    "T5": (
        "T5ForConditionalGeneration",
        {"use_cache": True},
        replies,
        TARGETS,
        ("split", "sparse"),
    ),
    "BART": ("BartForConditionalGeneration", BART, replies, TARGETS, ("split", "sparse")),
}


def model_of(job):
    made = sharp(JOBS[job][0], **JOBS[job][1])
    for module in made.modules():
        if isinstance(getattr(module, "dropout", None), float):
            module.dropout = 0.0
    return made


def trainer_of(job, folder, data=None, **options):
    _, _, collator, columns, _ = JOBS[job]
    data = uneven(**columns) if data is None else data
    return build(folder, model_of(job), collator(), data, **STEPS | options)


def batch_of(job):
    return JOBS[job][2]()(uneven(8, **JOBS[job][3]).to_list())


class counting(TorchFunctionMode):
    """Gives a list that gets the positions of each call of a linear map. Fewer are less work.

    Hooks would not do, since `compact` leaves a model with hooks alone.
    """

    def __enter__(self):
        self.counts = []
        super().__enter__()
        return self.counts

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        if function in (torch.nn.functional.linear, torch.addmm):
            self.counts.append(args[function is torch.addmm].shape[:-1].numel())
        return function(*args, **kwargs or {})


def trained(trainer):
    """The weights at the end, the logs, and the work of the last step."""

    class Restart(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            counts.clear()

    trainer.add_callback(Restart())
    with counting() as counts:
        trainer.train()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    return weights(trainer), logs, sum(counts)


def assert_same_run(found, expected, less_work=True, tolerance=2e-5):
    assert found[0] == pytest.approx(expected[0], abs=tolerance)
    assert len(found[1]) == len(expected[1]) > 0
    for ours, theirs in zip(found[1], expected[1], strict=True):
        assert ours == pytest.approx(theirs, rel=50 * tolerance, abs=2e-4)
    assert np.sign(expected[2] - found[2]) == less_work, (found[2], expected[2])


def both(make, compact):
    return trained(fc.attach(make(), compact=compact)), trained(fc.attach(make()))


def gradient_of(network):
    found = [part.grad.flatten() for part in network.parameters() if part.grad is not None]
    network.zero_grad()
    return torch.cat(found).numpy()


def runs_of_a_rank(folder, rank):
    become_rank(rank)
    options = {"ddp_backend": "gloo", "ddp_find_unused_parameters": False}
    reentrant = {"gradient_checkpointing_kwargs": {"use_reentrant": True}}
    runs = {job: (job, True, {}) for job in ("masked", "chat")}
    runs |= {job + ", split": (job, "split", {}) for job in JOBS}
    runs["accumulated"] = "chat", "prefix", {"gradient_accumulation_steps": 2}
    runs["reentrant"] = "masked", "join", {"gradient_checkpointing": True, **reentrant}
    runs["reentrant, split"] = "masked", "split", {"gradient_checkpointing": True, **reentrant}
    results = {}
    for name, (job, method, more) in runs.items():
        data = uneven(32 * more.get("gradient_accumulation_steps", 1), **JOBS[job][3])
        results[name] = [
            trained(fc.attach(trainer_of(job, folder, data, **options | more), compact=compact))
            for compact in (False, method)
        ]
    trainer = trainer_of("classes", folder, **options)
    plain = trainer.predict(uneven(21, **CLASSES)).predictions
    compacted = fc.attach(trainer, compact="split").predict(uneven(21, **CLASSES)).predictions
    return results, (plain, compacted), _loop_of_a_rank(rank), _sharded_loop_of_a_rank(rank)


def long_batch(lengths):
    rng = np.random.default_rng(len(lengths))
    rows = [{"input_ids": rng.integers(FIRST_WORD, VOCABULARY, n).tolist()} for n in lengths]
    return masking()(rows)


# So uneven that splitting pays even for a tiny model.
RAGGED = [500, 490, *[20] * 30]


def _loop_of_a_rank(rank):
    """Only one rank has padding. The count of parts and of reductions, and both gradients."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    def reduce(state, bucket):
        reductions.append(bucket.index())
        return allreduce_hook(state, bucket)

    network, reductions = torch.nn.parallel.DistributedDataParallel(model_of("masked")), []
    network.register_comm_hook(None, reduce)
    batch = long_batch(RAGGED if rank else [20] * 4)
    if rank == 0:  # Ranks may have different columns.
        for _ in fc.compact(network, batch | {"token_type_ids": batch["input_ids"] * 0}):
            pass
    network(**batch).loss.backward()
    plain, parts = gradient_of(network), 0
    reductions.clear()
    for part, weight in fc.compact(network, batch):
        (network(**part).loss * weight).backward()
        parts += 1
    return parts, len(reductions), plain, gradient_of(network)


def _sharded_loop_of_a_rank(rank):
    """The work with and without `compact`, and both gradients."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def gradient():
        found = [part.grad.full_tensor().flatten() for part in network.parameters()]
        network.zero_grad()
        return torch.cat(found).numpy()

    network, mesh = model_of("masked"), init_device_mesh("cpu", (2,))
    layer = network.bert.encoder.layer[0]
    for module in (layer, network):
        fully_shard(module, mesh=mesh)
    batch = long_batch(RAGGED if rank else [20] * 4)
    with counting() as plain_work:
        network(**batch).loss.backward()
    plain = gradient()
    for _ in range(2):  # The first includes the check.
        network.zero_grad()
        for part, weight in fc.compact(network, batch):
            with counting() as work:
                (network(**part).loss * weight).backward()
    return sum(plain_work), sum(work), plain, gradient()
