"""From a dataset to batches: sources, token files, mixtures, packing, caching and the loader."""
