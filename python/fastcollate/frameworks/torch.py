"""torch's view of an array. Each column has its own storage, and so its own version counter."""

import torch

wrap = torch.from_numpy
