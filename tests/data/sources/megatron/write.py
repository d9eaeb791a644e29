"""Writes the files beside this one with megatron-core's and datatrove's own writers.

Run it in an environment that has both. The files here are from megatron-core 0.16.1 and
datatrove 0.10.1.
"""

from pathlib import Path

import numpy as np
import torch
from datatrove.pipeline.tokens.megatron_tokenizer import MegatronTokenizedFile
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

HERE = Path(__file__).parent
DOCUMENTS = [[[11, 12, 13], [14]], [[21, 22]], [[31], [32, 33, 34, 35], [127]]]

for dtype in ("uint8", "int8", "int16", "uint16", "int32", "int64", "float32"):
    # One of them has the further byte for each sequence that a multimodal dataset has.
    builder = IndexedDatasetBuilder(f"{HERE}/{dtype}.bin", getattr(np, dtype), dtype == "int32")
    for document in DOCUMENTS:
        for sequence in document:
            builder.add_item(torch.tensor(sequence))
        builder.end_document()
    builder.finalize(f"{HERE}/{dtype}.idx")

for size in (2, 4):
    file = MegatronTokenizedFile(str(HERE), f"datatrove-{size}", token_size=size)
    for document in DOCUMENTS:
        for sequence in document:
            file.write(sequence)
    file.close()
