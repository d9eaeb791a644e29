"""Implements `profile`, which times a trainer's step with each method of `compact`."""
