"""One collator to a file. Each describes its batch, and the extension does the work."""
