"""Finds out by experiment whether a model keeps the documents of a packed batch apart."""
