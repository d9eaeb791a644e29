"""What a torch model is and how to run it without effects, for `check_packing` and `compact`."""
