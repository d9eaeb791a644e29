"""A flash attention kernel in plain torch, so that transformers' own dispatch runs on a CPU."""

from itertools import pairwise

import pytest
import torch
from transformers import modeling_flash_attention_utils as dispatch


def attend(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    """Takes and gives (lines, width, heads, features)."""
    ahead = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None]
    left, right = (size if size >= 0 else len(ahead) for size in window_size)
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
    assert (cu_seqlens_q.dtype, cu_seqlens_q[-1]) == (torch.int32, len(q))
    assert cu_seqlens_q.diff().max() <= max_seqlen_q
    parts = ([part[None, a:b] for part in (q, k, v)] for a, b in pairwise(cu_seqlens_q.tolist()))
    return torch.cat([attend(*part, 0.0, softmax_scale, causal, window_size)[0] for part in parts])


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
