"""What the collators share: options, tokenizer traits, groups of columns, and seeds."""
