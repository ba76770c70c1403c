"""A strict CPU model of `cudnn.deepseek_sparse_attention`. The facts come from nvidia-cudnn-frontend 1.35.1's source.

It promises little for a query without keys, so here that gives NaN, and an `lse` of `+inf`.
"""

import math
import types

import torch


def _scores(q, kv, indices, scale):
    assert q.dtype == kv.dtype and q.dtype in (torch.bfloat16, torch.float16) and indices.dtype == torch.int32
    assert q.shape[1] in (16, 32, 64, 96, 128) and q.shape[2] in (512, 576) and kv.shape[1:] == q.shape[2:]
    assert indices.ndim == 2 and len(indices) == len(q) > 0 and indices.shape[1] % 128 == 0 and scale > 0
    assert indices.max() < len(kv), "its backward guards only against negative indices"
    keys = kv.float()[indices.clamp_min(0)]
    return (q.float() @ keys.mT * scale).masked_fill(indices[:, None] < 0, -math.inf), keys


def forward(q, kv, topk_idxs, *, softmax_scale):
    scores, keys = _scores(q, kv, topk_idxs, softmax_scale)
    lse = scores.logsumexp(2)
    return {"out": (scores.softmax(2) @ keys[..., :512]).to(q.dtype), "lse": lse.where(lse > -math.inf, math.inf)}


def backward(q, kv, out, dout, lse, attn_sink, topk_idxs, softmax_scale):
    assert lse.dtype == attn_sink.dtype == torch.float32 and out.dtype == dout.dtype == q.dtype
    scores, keys = _scores(q, kv, topk_idxs, softmax_scale)
    weights = (scores - lse.logaddexp(attn_sink)[..., None]).exp()
    dscores = weights * (dout.float() @ keys[..., :512].mT - (dout.float() * out).sum(2, keepdim=True)) * softmax_scale
    dkeys = dscores.mT @ q.float()
    dkeys[..., :512] += weights.mT @ dout.float()
    is_key = topk_idxs >= 0
    dkv = torch.zeros_like(kv, dtype=torch.float32).index_add_(0, topk_idxs[is_key], dkeys[is_key])
    return {"dq": (dscores @ keys).to(q.dtype), "dkv": dkv.to(kv.dtype)}


def install(stack):
    return types.SimpleNamespace(sparse_attention_forward_wrapper=forward, sparse_attention_backward_wrapper=backward)
