"""What objectives need besides their kernels: random numbers, and facts about a vocabulary."""
