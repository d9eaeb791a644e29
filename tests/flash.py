"""Variable-length attention in plain torch, so that a GPU's code path runs on a CPU."""

from itertools import pairwise, starmap

import pytest
import torch
from transformers import modeling_flash_attention_utils as dispatch


def attend(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    """Takes and gives (lines, width, heads, features). The queries are the last of the keys."""
    columns = torch.arange(k.shape[1])
    ahead = columns - columns[-q.shape[1] :, None]
    left, right = (size if size >= 0 else len(columns) for size in window_size)
    sees = (ahead >= -left) & (ahead <= (0 if causal else right))
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(q, k, v, sees, scale=softmax_scale, enable_gqa=True).transpose(1, 2)


def attend_apart(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
):
    for offsets, most, tensor in ((cu_seqlens_q, max_seqlen_q, q), (cu_seqlens_k, max_seqlen_k, k)):
        assert (offsets.dtype, offsets[0], offsets[-1]) == (torch.int32, 0, len(tensor))
        assert offsets.diff().max() <= most
    queries, keys = (starmap(slice, pairwise(one.tolist())) for one in (cu_seqlens_q, cu_seqlens_k))
    parts = ((q[None, a], k[None, b], v[None, b]) for a, b in zip(queries, keys, strict=True))
    return torch.cat([attend(*part, 0.0, softmax_scale, causal, window_size)[0] for part in parts])


def varlen_attn(q, k, v, cu_q, cu_k, max_q, max_k, *, scale, window_size, enable_gqa=False):
    """What torch documents for its own kernel."""
    assert {q.dtype, k.dtype, v.dtype} in ({torch.bfloat16}, {torch.float16})
    assert enable_gqa or q.shape[1] == k.shape[1]
    assert type(max_q) is type(max_k) is int
    return attend_apart(q, k, v, cu_q, cu_k, max_q, max_k, 0.0, scale, False, window_size)


def use_flash(model, monkeypatch):
    """Fails the test if a mask reaches the kernel's caller that it would index out of bounds."""
    if not hasattr(dispatch, "_lazy_imports"):
        pytest.skip("this transformers binds its flash attention kernels at import")
    unpad = dispatch._upad_input

    def checked(q, k, v, mask, *args, **kwargs):
        assert mask.ndim == 2
        return unpad(q, k, v, mask, *args, **kwargs)

    # transformers 5 also loads a kernel for a paged cache.
    paged = [None] * hasattr(dispatch, "_flash_with_kvcache_fn")
    kernels = (attend, attend_apart, *paged, dispatch._pad_input, dispatch._unpad_input)
    monkeypatch.setattr(dispatch, "_lazy_imports", lambda *_, **__: kernels)
    monkeypatch.setattr(dispatch, "_upad_input", checked)
    model.config._attn_implementation = "flash_attention_2"
    return model
