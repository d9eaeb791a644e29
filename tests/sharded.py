"""What the tests of `compact` under FSDP2 and DeepSpeed run on each of two ranks."""

import warnings

import torch
from accelerate.state import AcceleratorState, DistributedType

import fastcollate as fc
from compacting import CHAT, CLASSES, STEPS, counting, padding, replies, sharp, uneven
from trainers import become_rank, build

_LLAMA = "LlamaForCausalLM", {"num_hidden_layers": 2}, replies, CHAT
# The model, its changes, the collator and the rows.
RUNS = {
    "causal": _LLAMA,
    "checkpointing": _LLAMA,
    "FSDP's checkpointing": _LLAMA,
    "bidirectional": ("LlamaForCausalLM", {"is_causal": False}, replies, CHAT),
    "one rank has no waste": ("BertForSequenceClassification", {}, padding, CLASSES),
    "no interface": (
        "DebertaV2ForSequenceClassification",
        {"pooler_hidden_size": 16},
        padding,
        CLASSES,
    ),
}


def _rows(run):
    rows = uneven(48, **RUNS[run][3]).to_list()
    if run == "one rank has no waste":
        for number in range(48):
            rows[number] |= {"input_ids": [7 + number] * 9} if number // 8 % 2 else {}
    return rows


def _whole(weight):
    if hasattr(weight, "ds_id"):
        import deepspeed

        with deepspeed.zero.GatheredParameters([weight]):
            return weight.detach().clone()
    return getattr(weight, "full_tensor", weight.detach)().detach()


def _allow_fsdp_on_a_cpu():
    """accelerate chooses FSDP only for accelerators, but its code and torch's run with gloo."""
    initialize = AcceleratorState.__init__

    def with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        initialize(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = with_fsdp


def runs_of_a_rank(folder, sharding, rank):
    """For each run, without and with `compact`: the weights, the evaluation's loss and the work."""
    become_rank(rank)
    warnings.filterwarnings("error", ".*returned a view tensor")
    if sharding.get("fsdp"):
        _allow_fsdp_on_a_cpu()
    results = {}
    for run, (name, changes, collator, _) in RUNS.items():
        for compact in (False, True):
            options = (
                STEPS | sharding | {"ddp_backend": "gloo", "train_sampling_strategy": "sequential"}
            )
            options |= {"gradient_checkpointing": run == "checkpointing"}
            if run == "FSDP's checkpointing" and "fsdp" in sharding:
                options["fsdp_config"] = sharding["fsdp_config"] | {
                    "activation_checkpointing": True
                }
            model = sharp(name, **changes)
            # accelerate would shard BERT's embeddings twice.
            model._no_split_modules = [
                x for x in model._no_split_modules or ["DebertaV2Layer"] if "Layer" in x
            ]
            trainer = build(folder, model, collator(), _rows(run), **options)
            fc.attach(trainer, compact=compact).train()
            assert trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
            weights = torch.cat([_whole(one).flatten() for one in trainer.model.parameters()])
            trainer.evaluate()
            with counting() as work:
                loss = trainer.evaluate()["eval_loss"]
            results.setdefault(run, []).append((weights.numpy(), loss, sum(work)))
    return results
