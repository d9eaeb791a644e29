"""`TokenRows`, and the formats of the files that it maps."""
