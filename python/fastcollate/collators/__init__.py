"""The public collators, one to a file. Each is a preset of `fastcollate.collators.shared`."""
