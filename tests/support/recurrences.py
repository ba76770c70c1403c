"""The three recurrent layers token by token, with each document on its own, and a strict CPU model of fla."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

import cpattn
from cpattn_kernels.scans import choice


def convolution(x, weight, bias=None, activation=None):
    rows = []
    for t in range(len(x)):
        total = sum(weight[:, -1 - back] * x[t - back] for back in range(min(t + 1, weight.shape[1])))
        rows.append(total if bias is None else total + bias)
    return torch.nn.functional.silu(torch.stack(rows)) if activation else torch.stack(rows)


def linear_attention(q, k, v, g, beta, state=None):
    """Without `beta`, Mamba-2's. It returns the last state too."""
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    state = v.new_zeros(v.shape[1], k.shape[2], v.shape[2]) if state is None else state
    rows = []
    for t in range(len(v)):
        state = state * g[t].exp().view(len(state), -1, 1)
        value = v[t] if beta is None else beta[t, :, None] * (v[t] - torch.einsum("hk,hkv->hv", k[t], state))
        state = state + k[t, :, :, None] * value[:, None]
        rows.append(torch.einsum("hk,hkv->hv", q[t], state))
    return torch.stack(rows), state


def delta_rule(q, k, v, g, beta, scale=None, normalize_qk=False):
    if normalize_qk:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    return linear_attention(q * (scale or q.shape[2] ** -0.5), k, v, g, beta)[0]


def mamba2(x, dt, A, B, C, D=None):
    out = linear_attention(C, B, x * dt[..., None], dt * A, None)[0]
    return out if D is None else out + D[:, None] * x


def by_document(loop, rows, per_token, **others):
    """`rows` has the `(start, stop)` of each batch row's documents."""
    out = torch.zeros_like(per_token.get("v", per_token.get("x")))
    for row, documents in enumerate(rows):
        for start, stop in documents:
            if start < stop:
                out[row, start:stop] = loop(**{name: x[row, start:stop] for name, x in per_token.items()}, **others)
    return out


def by_path(loop, paths, per_token, **others):
    """Each path lists its tokens, from the root of a tree."""
    out = torch.zeros_like(per_token.get("v", per_token.get("x")))
    for row in range(len(out)):
        for path in filter(None, paths):
            out[row, path] = loop(**{name: x[row, path] for name, x in per_token.items()}, **others)
    return out


@contextmanager
def fla_model(error=0.0):
    """With the keywords, shapes and dtypes of flash-linear-attention 0.6. It yields the list of its calls."""
    calls = []

    def kernel(name):
        def run(*, q, k, v, g, beta=None, scale, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu):
            calls.append(name)
            assert len(q) == 1 and q.dtype == k.dtype == v.dtype != torch.float32 and g.dtype == torch.float32
            assert (beta is None) == (name == "simple_gla") and (g.ndim == 4) == (name == "kda")
            assert name == "gated_delta_rule" or q.shape[2] == v.shape[2]
            assert all(x.is_contiguous() for x in (q, k, v, g)) and cu_seqlens.dtype == torch.int64
            bounds = cu_seqlens_cpu.tolist()
            assert bounds[-1] == q.shape[1] and min(cu_seqlens.diff()) > 0
            if initial_state is not None:
                assert initial_state.dtype == torch.float32 and len(initial_state) == len(bounds) - 1
            results = []
            for piece in range(len(bounds) - 1):
                own = (x if x is None else x[0, bounds[piece] : bounds[piece + 1]].float() for x in (q, k, v, g, beta))
                results.append(linear_attention(*own, None if initial_state is None else initial_state[piece]))
            outs, ends = zip(*results, strict=True)
            return (torch.cat(outs)[None] * (scale + error)).to(v.dtype), torch.stack(
                ends
            ) if output_final_state else None

        return SimpleNamespace(**{f"chunk_{name}": run})

    modules = {f"fla.ops.{name}": kernel(name) for name in ("simple_gla", "kda", "gated_delta_rule")}
    choice._failed_check.cache_clear()
    sys.modules.update(modules)
    try:
        with mock.patch.object(choice, "_absence", lambda device_type: None):
            yield calls
    finally:
        for name in modules:
            del sys.modules[name]


KINDS = ("convolution", "delta", "kimi", "mamba2")


def problem(kind, rng, batch, length, dim=None):
    """The function, its loop, and its arguments: those with a row per token, the weights, and the rest."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))

    def drawn(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    groups, key_dim, value_dim = rng.randint(1, 2), dim or rng.randint(1, 5), dim or rng.randint(1, 5)
    heads, steepness = groups * rng.randint(1, 3), rng.choice([0.01, 0.3, 30])
    q, k, v = (drawn(batch, length, *axes) for axes in [(groups, key_dim)] * 2 + [(heads, value_dim)])
    if kind == "convolution":
        weights = {"weight": drawn(3, rng.randint(1, 6))} | rng.choice([{}, {"bias": drawn(3)}])
        options = {"activation": rng.choice([None, "silu"])}
        return cpattn.causal_conv1d, convolution, {"x": drawn(batch, length, 3)}, weights, options
    if kind == "mamba2":
        weights = {"A": -steepness * drawn(heads).abs()} | rng.choice([{}, {"D": drawn(heads)}])
        per_token = {"x": v, "dt": drawn(batch, length, heads).abs(), "B": k, "C": q}
        return cpattn.mamba2_scan, mamba2, per_token, weights, {}
    g = -steepness * drawn(batch, length, heads, *[key_dim] * (kind == "kimi")).abs()
    options = {"normalize_qk": rng.random() < 0.5, "scale": rng.choice([None, 0.7])}
    k = k if options["normalize_qk"] else torch.nn.functional.normalize(k, dim=3)
    per_token = {"q": q, "k": k, "v": v, "g": g, "beta": drawn(batch, length, heads).sigmoid()}
    return cpattn.gated_delta_rule, delta_rule, per_token, {}, options
