"""A strict CPU model of PyTorch's cuDNN attention operator, behind its real schema."""

import math
from unittest import mock

import torch

from cpattn_kernels.runtime import gpu

from .modelled_gpu import capability

CALLS = []  # (queries, keys, causal) of each forward call


def _scores(q, k, v, causal, scale):
    assert q.dtype in (torch.float16, torch.bfloat16) and q.dtype == k.dtype == v.dtype
    assert q.ndim == 4 and k.shape[:3] == v.shape[:3] and q.shape[3] == k.shape[3] and q.shape[1] % k.shape[1] == 0
    assert min(q.shape[2], k.shape[2]) > 1 and (not causal or q.shape[2] == k.shape[2])
    wide_heads = [(192, 128), (256, 256)] if capability() == gpu.HOPPER else [(192, 128)]
    assert max(q.shape[3], v.shape[3]) <= 128 or (q.shape[3], v.shape[3]) in wide_heads
    for x in (q, k, v):
        assert x.shape[3] % 8 == 0 and x.stride(3) == 1 and x.data_ptr() % 16 == 0
        assert all(stride % 8 == 0 for stride in x.stride()[:3])
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    hidden = torch.full((q.shape[2], k.shape[2]), causal).triu(1)
    return (q.float() @ k.mT * scale).masked_fill(hidden, -math.inf), k, v


def _empty_out(q, k, v):
    """With the strides that PyTorch's own meta kernel of this operator gives."""
    on_meta = (torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in (q, k, v))
    out = torch.ops.aten._scaled_dot_product_cudnn_attention.default(*on_meta, None, True)[0]
    return torch.empty_strided(out.shape, out.stride(), dtype=out.dtype)


def _forward(q, k, v, bias, with_lse, dropout=0.0, causal=False, debug=False, *, scale):
    assert bias is None and with_lse and not dropout and not debug
    CALLS.append((q.shape[2], k.shape[2], causal))
    scores, _, values = _scores(q, k, v, causal, scale)
    out = _empty_out(q, k, v).copy_(scores.softmax(3).to(q.dtype).float() @ values)
    nothing = [torch.empty((), dtype=torch.int64) for _ in range(5)]
    return out, scores.logsumexp(3, keepdim=True), *nothing[:2], q.shape[2], k.shape[2], *nothing[2:]


def _backward(dout, q, k, v, out, lse, seed, offset, bias, cu_q, cu_k, max_q, max_k, dropout, causal, *, scale):
    assert bias is cu_q is cu_k is None and (max_q, max_k) == (q.shape[2], k.shape[2]) and not dropout
    assert seed.dtype == offset.dtype == torch.int64 and not torch.are_deterministic_algorithms_enabled()
    assert lse.shape == (*q.shape[:3], 1) and lse.dtype == torch.float32 and lse.is_contiguous()
    assert lse.data_ptr() % 16 == 0
    for x in (out, dout):
        strides = zip(x.shape, x.stride(), _empty_out(q, k, v).stride(), strict=True)
        assert x.dtype == q.dtype and all(size == 1 or got == want for size, got, want in strides)
    scores, keys, values = _scores(q, k, v, causal, scale)
    weights, dout = (scores - lse).exp(), dout.float()
    dscores = weights * (dout @ values.mT - (dout * out).sum(3, keepdim=True)) * scale
    dk, dv = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (dscores.mT @ q.float(), weights.mT @ dout))
    return tuple(x.to(q.dtype) for x in (dscores @ keys, dk, dv))


def install(stack):
    library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
    library.impl("_scaled_dot_product_cudnn_attention", _forward, "CPU")
    library.impl("_scaled_dot_product_cudnn_attention_backward", _backward, "CPU")
    stack.enter_context(mock.patch("torch.backends.cudnn.is_available", lambda: True))
    stack.enter_context(mock.patch("torch.backends.cudnn.version", lambda: 91501))
