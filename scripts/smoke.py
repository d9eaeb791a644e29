"""Shows that an installed fastcollate pads, masks and packs. It needs only NumPy."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import fastcollate as fc

package = Path(fc.__file__).resolve().parent
assert package.is_relative_to(Path(sys.prefix).resolve()), f"{package} is not an installed copy"
assert (package / "py.typed").exists()
assert (package / "_native.pyi").exists()

tokenizer = SimpleNamespace(
    pad_token_id=0, mask_token_id=1, vocab_size=1000, all_special_ids=[0, 1]
)
rows = [{"input_ids": [7, 2**40, -3]}, {"input_ids": np.array([9], np.int32)}]
batch = fc.DataCollatorWithPadding(tokenizer, return_tensors="np")(rows)
assert batch["input_ids"].dtype == np.int64
assert batch["input_ids"].tolist() == [[7, 2**40, -3], [9, 0, 0]]
assert batch["attention_mask"].tolist() == [[1, 1, 1], [1, 0, 0]]

# A seed gives the same masks on every platform.
masker = fc.DataCollatorForLanguageModeling(tokenizer, seed=0, return_tensors="np")
labels = masker([list(range(2000, 2040))])["labels"]
assert labels[labels != -100].tolist() == [2010, 2016, 2017, 2037]

lengths = [5, 4, 3, 4]
packs = [sorted(lengths[row] for row in pack) for pack in fc.plan_packing(lengths, 8)]
assert sorted(packs) == [[3, 5], [4, 4]]
batch = fc.DataCollatorWithFlattening("np")([{"input_ids": [7, 8]}, {"input_ids": [9]}])
assert batch["input_ids"].tolist() == [[7, 8, 9]]
assert batch["position_ids"].tolist() == [[0, 1, 0]]

print(f"fastcollate {fc.__version__} pads, masks and packs with NumPy {np.__version__}")
