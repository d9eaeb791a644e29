"""From a dataset to batches on a device: grouping, sharding and resuming.

    numbered rows   planner (grouping, sharding)  → row_sampler    ┐
    a stream        stream_plan → stream_sharding → stream_sampler ┴ delivery → device

`loader` chooses between the two. `sizes` says how much room the collator gives each row, and
`budget_check` checks the batch that it made. `position` keeps the place in an epoch, `saved_state`
stores it, and `old_plans` finishes epochs that were saved under an older way of planning.
"""
