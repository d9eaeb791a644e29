"""Trains a tiny BERT in Trainer on a budget of tokens, and resumes the run from a checkpoint.

Needs torch, transformers, accelerate and datasets. Downloads a tokenizer.
"""

import tempfile
from pydoc_data.topics import topics

import torch
import transformers
from datasets import Dataset

from fastcollate import attach

tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
lines = [line for line in topics["types"].splitlines() if len(line.split()) > 3][:120]
rows = Dataset.from_dict(tokenizer(lines, return_special_tokens_mask=True))
data = rows.train_test_split(20, seed=0)


def build(folder):
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=1, **sizes))
    arguments = transformers.TrainingArguments(
        folder, learning_rate=0.03, save_steps=5, use_cpu=True, report_to=[], disable_tqdm=True
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    trainer = transformers.Trainer(model, arguments, collator, data["train"], data["test"])
    trainer.remove_callback(transformers.PrinterCallback)
    return attach(trainer, max_tokens=256)


with tempfile.TemporaryDirectory() as folder:
    trainer = build(folder)
    shapes = [tuple(batch["input_ids"].shape) for batch in trainer.get_train_dataloader()]
    print("An epoch's batches:", *shapes)

    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    print(f"On the same masks, the loss went from {before:.1f} to {after:.1f}.")

    resumed = build(folder)
    resumed.train(f"{folder}/checkpoint-10")
    is_same = all(map(torch.equal, trainer.model.parameters(), resumed.model.parameters()))
    print(f"Resumed at step 10, the run ends with {'the same' if is_same else 'other'} weights.")
