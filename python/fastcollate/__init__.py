"""Fast, checked collators that turn tokenized rows into training batches."""

__all__: list[str] = []
