"""Fits a Keras model through `to_tf_dataset`."""

import keras
from datasets import Dataset
from transformers import AutoTokenizer

from fastcollate import DataCollatorWithPadding

tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
reviews = {"a fine film": 1, "dull": 0, "funny and very moving": 1, "far too long": 0}
data = Dataset.from_dict({**tokenizer(list(reviews)), "label": list(reviews.values())})

# `to_tf_dataset` takes NumPy batches, and makes the tensors itself.
collator = DataCollatorWithPadding(tokenizer, return_tensors="np", pad_to_multiple_of=8)
batches = data.to_tf_dataset(2, columns="input_ids", label_cols="labels", collate_fn=collator)

embedding = keras.layers.Embedding(len(tokenizer), 2, mask_zero=True)
model = keras.Sequential([embedding, keras.layers.GlobalAveragePooling1D()])
model.compile(keras.optimizers.SGD(1.0), keras.losses.SparseCategoricalCrossentropy(True))
history = model.fit(batches, epochs=10, verbose=0).history
print(f"loss {history['loss'][-1]:.3f}")
