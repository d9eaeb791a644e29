"""What the random objectives need besides their kernels: seeds, and facts about a vocabulary."""
