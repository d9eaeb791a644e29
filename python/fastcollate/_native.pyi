"""Types of the Rust extension. Private: the public API is `fastcollate.__all__`."""
