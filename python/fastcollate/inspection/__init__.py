"""`show` and `describe`, for looking at batches before training on them.

    show       sequences → marked_line (with detokenizer) → view (with markup)
    describe   isolation → survey (with sequences) → costs → description → description_text

`sequences` is the only module that knows a batch's columns.
"""
