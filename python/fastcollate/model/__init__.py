"""Inspects torch models and runs them without side effects, for `check_packing` and `compact`."""
