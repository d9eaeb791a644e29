"""From a dataset to batches on a device: grouping, sharding and resuming.

    numbered rows   sources → grouping → sharding → sampler        ┐
    a stream        windows → grouping → dealing  → stream_sampler ┴ delivery → device

`loader` chooses between the two. `widths` tells `grouping` how the collator pads, and `progress`,
`state` and `identity` keep, store and check the position.
"""
