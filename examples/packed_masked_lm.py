"""Packs real text, and trains a tiny RoBERTa on it as a masked LM, with Trainer's own collator.

Needs torch, transformers, accelerate and datasets. Downloads a tokenizer.
"""

import tempfile
from pydoc_data.topics import topics

import transformers
from datasets import Dataset

from fastcollate import attach, check_packing

tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
paragraphs = [text for text in topics["types"].split("\n\n") if len(text.split()) > 3][:120]
rows = Dataset.from_dict(tokenizer(paragraphs, truncation=True, max_length=128))
data = rows.train_test_split(8, seed=0)

transformers.set_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
config = transformers.RobertaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
collator = transformers.DataCollatorForLanguageModeling(tokenizer)

with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=1,
        learning_rate=0.05,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    model = transformers.RobertaForMaskedLM(config)
    trainer = transformers.Trainer(model, arguments, collator, data["train"], data["test"])
    trainer.remove_callback(transformers.PrinterCallback)

    padded = sum(batch["input_ids"].numel() for batch in trainer.get_train_dataloader())
    attach(trainer, pack=256)
    packs = list(trainer.get_train_dataloader())
    packed = sum(batch["input_ids"].numel() for batch in packs)
    print(f"An epoch has {padded} tokens padded, and {packed} in {len(packs)} packs.")
    print(f"attach found that positions start at {packs[0]['position_ids'][0, 0]}.")

    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    print(f"On the same masks, the loss went from {before:.1f} to {after:.1f}.")
    print(check_packing(trainer))
