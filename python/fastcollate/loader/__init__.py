"""From a dataset to batches on a device: grouping, sharding and resuming.

    numbered rows   planner (mixture → grouping → sharding) → sampler        ┐
    a stream        windows → stream_sharding               → stream_sampler ┴ delivery → device

`loader` chooses between the two. `widths` says how much room the collator gives each row, and
`bounds` checks what it made. `position` keeps the place in an epoch, and `state` stores it.
"""
