"""Fast, checked collators that turn tokenized rows into training batches."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from fastcollate import arrow, former_names, pickling, trl
from fastcollate._native import __version__ as __version__
from fastcollate.arrow import zero_copy
from fastcollate.base.errors import BatchWarning, RowError
from fastcollate.base.protocols import DataCollator
from fastcollate.collators.completion_only import DataCollatorForCompletionOnlyLM
from fastcollate.collators.default import (
    DefaultDataCollator,
    default_data_collator,
    numpy_default_data_collator,
    torch_default_data_collator,
)
from fastcollate.collators.flattening import DataCollatorWithFlattening
from fastcollate.collators.infilling import DataCollatorForFillInTheMiddle
from fastcollate.collators.language_modeling import DataCollatorForLanguageModeling
from fastcollate.collators.multiple_choice import DataCollatorForMultipleChoice
from fastcollate.collators.pad_functions import pad, pad_batch
from fastcollate.collators.padding import DataCollatorWithPadding
from fastcollate.collators.permutation import DataCollatorForPermutationLanguageModeling
from fastcollate.collators.seq2seq import DataCollatorForSeq2Seq
from fastcollate.collators.shared.collator import DataCollatorMixin
from fastcollate.collators.shared.packed import Packed
from fastcollate.collators.spans import DataCollatorForSpanCorruption
from fastcollate.collators.speech import DataCollatorForSpeech
from fastcollate.collators.token_classification import DataCollatorForTokenClassification
from fastcollate.collators.vision import DataCollatorForVisionLanguage
from fastcollate.collators.whole_words import DataCollatorForWholeWordMask
from fastcollate.data.caching.cache import cached
from fastcollate.data.caching.fingerprints import fingerprint
from fastcollate.data.gathering import gather
from fastcollate.data.loader.loader import Loader
from fastcollate.data.mixture import mix
from fastcollate.data.packing import PackingPlan, pack_dataset, plan_packing
from fastcollate.data.token_files.token_rows import TokenRows
from fastcollate.frameworks.batch import Batch
from fastcollate.inspection.describe import describe
from fastcollate.inspection.show import show
from fastcollate.model.compaction import compact, compacting
from fastcollate.model.leaks.check import PackingReport, check_packing
from fastcollate.trainer import attach, profile

__all__ = [
    "Batch",
    "BatchWarning",
    "DataCollator",
    "DataCollatorForCompletionOnlyLM",
    "DataCollatorForFillInTheMiddle",
    "DataCollatorForLanguageModeling",
    "DataCollatorForMultipleChoice",
    "DataCollatorForPermutationLanguageModeling",
    "DataCollatorForSeq2Seq",
    "DataCollatorForSpanCorruption",
    "DataCollatorForSpeech",
    "DataCollatorForTokenClassification",
    "DataCollatorForVisionLanguage",
    "DataCollatorForWholeWordMask",
    "DataCollatorMixin",
    "DataCollatorWithFlattening",
    "DataCollatorWithPadding",
    "DefaultDataCollator",
    "Loader",
    "Packed",
    "PackingPlan",
    "PackingReport",
    "RowError",
    "TokenRows",
    "attach",
    "cached",
    "check_packing",
    "compact",
    "compacting",
    "default_data_collator",
    "describe",
    "fingerprint",
    "gather",
    "mix",
    "numpy_default_data_collator",
    "pack_dataset",
    "pad",
    "pad_batch",
    "plan_packing",
    "profile",
    "show",
    "torch_default_data_collator",
    "trl",
    "zero_copy",
]

pickling.publish("fastcollate.arrow", arrow.__all__)
pickling.publish(__name__, __all__)
former_names.register()
if not _TYPE_CHECKING:  # A type checker would take any misspelt name for one of these.
    __getattr__ = pickling.find_returned_class
