"""How far two results differ, and how much of that rounding can explain."""

from __future__ import annotations

import torch
from torch import Tensor


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product of this tensor is computed."""
    kind = tensor.device.type
    is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else tensor.dtype


def rounding_error(tensor: Tensor) -> float:
    """The relative error of one rounding in a matrix product of this tensor."""
    dtype = compute_dtype(tensor)
    if dtype.itemsize < 4:
        return float(torch.finfo(dtype).eps / 2)
    # A GPU may multiply float32 as TF32. Otherwise the error is that of long sums in float32.
    return 2**-18 if tensor.is_cpu else 2**-11


def relative_difference(found: Tensor, expected: Tensor) -> float:
    """The largest relative error of any vector along the last axis, such as one token's output.

    It is infinite if the shapes differ, or if there is a NaN.
    """
    if found.shape != expected.shape:
        return float("inf")
    if not found.numel():
        return 0.0
    found, expected = torch.atleast_1d(found.detach().float(), expected.detach().float())
    errors = torch.where(found == expected, 0.0, found - expected).norm(dim=-1)
    norms = expected.nan_to_num(posinf=0.0, neginf=0.0).norm(dim=-1)
    # A vector that is much shorter than the others is mostly their rounding noise.
    ratios = errors / norms.clamp(min=float(norms.mean()) / 4 + 1e-30)
    return float(ratios.nan_to_num(nan=float("inf"), posinf=float("inf")).max())


def overall_difference(found: Tensor, expected: Tensor) -> float:
    """The relative error of the whole tensor, taken as one vector."""
    return relative_difference(found.flatten(), expected.flatten())
