"""Profiles a trainer, then trains a classifier with and without `compact`, and compares."""

import tempfile
import time
from pydoc_data.topics import topics

import transformers

import fastcollate

NAME = "sentence-transformers/all-MiniLM-L6-v2"
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)

# Paragraphs of the Python manual, labelled by whether they end a sentence.
paragraphs = [part for text in topics.values() for part in text.split("\n\n") if len(part) > 40]
rows = [
    {**tokenizer(text, truncation=True, max_length=160), "labels": int(text.endswith("."))}
    for text in paragraphs[::20][:64]
]


def new_trainer(folder: str) -> transformers.Trainer:
    transformers.set_seed(0)
    # Without dropout, both runs have the same losses. With it they differ as two seeds do.
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        NAME, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=16,
        num_train_epochs=1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def train(name: str, trainer: transformers.Trainer) -> None:
    start = time.perf_counter()
    loss = trainer.train().training_loss
    print(f"{name:8} {time.perf_counter() - start:5.1f} s, loss {loss:.5f}")


with tempfile.TemporaryDirectory() as folder:
    print(fastcollate.profile(new_trainer(folder)), end="\n\n")
    train("stock", new_trainer(folder))
    train("compact", fastcollate.attach(new_trainer(folder), compact=True))
