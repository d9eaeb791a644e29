"""`show` and `describe`, for looking at batches before training on them.

    show       sequences → spans (with decoding) → view
    describe   isolation → survey (with sequences) → costs → description → printing

`sequences` is the only module that knows a batch's columns.
"""
