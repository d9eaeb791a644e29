"""Collects garbage less often, which takes a third off the import of torch and transformers."""

import gc

gc.set_threshold(20_000)
