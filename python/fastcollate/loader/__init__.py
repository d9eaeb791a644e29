"""From a dataset to batches on a device: grouping, sharding and resuming."""
