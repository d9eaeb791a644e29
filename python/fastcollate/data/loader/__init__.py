"""From a dataset to batches on a device: grouping, sharding and resuming.

    a map-style dataset   planner     → row_sampler    ┐
    a stream              stream_plan → stream_sampler ┴ delivery → device

`loader` chooses between the two. `sizes` measures the tokens that each row takes once collated, and
`budget_check` checks the finished batch. `position` tracks progress through an epoch, `saved_state`
stores it, and `old_plans` finishes epochs that were saved under an older way of planning.
"""
