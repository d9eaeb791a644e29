"""Tokenizing once: a tokenizer's fingerprint, and features stored under it."""
