"""Counts a batch's unique tokens by their definition, apart from the planner."""


def unique_tokens(batch, is_causal):
    """In a causal model, two tokens are one if their rows agree up to them."""
    masks = batch["attention_mask"].bool()
    if not is_causal:
        return int(masks.sum())
    tree = {}
    for ids, mask in zip(batch["input_ids"], masks, strict=True):
        node = -1
        for token in ids[mask].tolist():
            node = tree.setdefault((node, token), len(tree))
    return len(tree)
