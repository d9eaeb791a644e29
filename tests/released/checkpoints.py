"""Attached trainers that run for two epochs, and save in the middle of the first."""

import gc
import json

import transformers
from datasets import Dataset

import fastcollate as fc
import trainers
from released.stored import digest

STEP = 2


class Counting(fc.DataCollatorWithPadding):
    """A user's subclass with a state of its own, which shows in its labels."""

    count = 0

    def torch_call(self, features):
        batch = super().torch_call(features)
        self.count += 1
        batch["labels"] = batch["input_ids"] * 0 + self.count
        return batch

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def _masking():
    options = {"mlm_probability": 0.5, "mask_replace_prob": 1, "random_replace_prob": 0}
    return fc.DataCollatorForLanguageModeling(trainers.tokenizer(), **options)


# The model, what makes the collator, and the arguments of `attach`.
RUNS = {
    "no_budget": ("BertForMaskedLM", _masking, {}),
    "max_tokens": ("BertForMaskedLM", _masking, {"max_tokens": 40}),
    "pack": ("LlamaForCausalLM", fc.DataCollatorWithFlattening, {"pack": 32}),
    "subclass": ("BertForMaskedLM", lambda: Counting(trainers.tokenizer()), {"max_tokens": 40}),
}


class _SaveOnce(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_save = state.global_step == STEP


def train(run, folder, checkpoint=None, **options):
    """The rows' numbers and a digest, for each batch that reached the model."""
    ids = [
        [3 + n, *(3 + (n * 31 + at * 17) % 97 for at in range(2 + n * 5 % 13))] for n in range(17)
    ]
    model, collator, budget = RUNS[run]
    data = Dataset.from_dict({"input_ids": ids})
    trainer = trainers.build(folder, model, collator(), data, num_train_epochs=2, **options)
    trainer.add_callback(_SaveOnce())
    batches = trainers.watch(fc.attach(trainer, **budget))
    gc.freeze()  # Each `train` collects garbage, which would walk all that was imported.
    try:
        trainer.train(checkpoint and str(checkpoint))
    finally:
        gc.unfreeze()
    return [
        [
            trainers.row_numbers([batch]),
            digest({name: batch[name] for name in ("input_ids", "labels")}),
        ]
        for batch in batches
    ]


def state_file(folder):
    return folder / f"checkpoint-{STEP}" / "trainer_state.json"


def read_state(folder):
    return json.loads(state_file(folder).read_text(encoding="utf-8"))
