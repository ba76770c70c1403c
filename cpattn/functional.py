"""`attention` and `latent_attention`, asking which backend would run them, and freeing what they keep."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from cpattn_kernels.dispatch import dispatcher
from cpattn_kernels.runtime import caches

from .distributed.group_spec import INPUT_ERRORS
from .distributed.sharding import Sharding, note_refusal
from .ops import operators
from .ops.call import Options
from .ops.execute import Results
from .ops.latent import as_inputs
from .ops.prepare import jagged_mask, place, prepare
from .ops.setup import setup_of
from .sequence import jagged
from .sequence.mask import Mask
from .utils import checks


def _unwrap(q: Tensor, k: Tensor, v: Tensor, has_dense_options: bool) -> tuple[list[Tensor], jagged.Sides]:
    if has_dense_options:
        raise ValueError("bias and visible need dense tensors; pass values() and a Mask with documents")
    return jagged.unwrap_all({"q": q, "k": k, "v": v}, ndim=4)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = None,
    sharding: Sharding | None = None,
    *,
    kv_sharding: Sharding | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    bias: Tensor | None = None,
    visible: Tensor | None = None,
    return_lse: bool = False,
    return_max_logit: bool = False,
    backend: str | None = None,
) -> Any:
    """Attention of this rank's queries over the keys of all ranks.

    A score is `scale * q.k`, then `softcap`, then ALiBi and `bias`. The tensors are fp64, fp32, bf16 or fp16. Under
    autocast they are cast as PyTorch's attention casts them. There is no second derivative.

    Args:
        q: `[batch, seq, heads, dim]` or `[tokens, heads, dim]`, with any strides. `seq` may be jagged; each
            row is then a document.
        k: Like `q`, with `kv_heads` heads. `kv_heads` divides `heads`.
        v: Like `k`. Its `dim` may differ.
        mask: In positions of the whole sequence. `None` shows every key.
        sharding: The split of the sequence. Without it the call is local and communicates nothing.
        kv_sharding: The split of the keys, for cross attention.
        scale: The factor on `q . k`; by default `dim ** -0.5`.
        dropout_p: The chance that a weight is dropped. Pass 0 in evaluation.
        seed: With the global batch, head, query and key index, it fixes the dropout pattern. By default
            it is drawn from the generator of the inputs' device.
        sinks: `[heads]`: a score that joins each denominator. Its gradient is this rank's share.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        alibi_slopes: `[heads]` or `[batch, heads]`, times a key's distance from the diagonal, is subtracted.
        bias: Added to the scores. It broadcasts to `[batch, heads, local queries, all keys in natural order]`.
        visible: Boolean, shaped like `bias`. False hides a pair, but unlike `mask` saves no work.
        return_lse: Also return the natural logarithm of the softmax's denominator,
            `[batch, heads, seq]` or `[heads, tokens]`. It is differentiable.
        return_max_logit: Also return each head's largest visible score over all ranks, `[heads]`, without the sink.
        backend: A name from `explain_backends`, to force that backend.

    Returns:
        `out`, in the form of `q`, or a tuple of it and the other results asked for, in the order above.
        A query that sees no key gives 0, and an `lse` of `-inf` or its sink.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If shapes, devices or the mask do not fit, the named backend cannot run, or the ranks disagree on
            the call. No tokens have been sent then, and the group stays usable.
        RuntimeError: If a rank died or never made the call.
    """
    sides = None
    try:
        if jagged.is_jagged(q) or jagged.is_jagged(k) or jagged.is_jagged(v):
            (q, k, v), sides = _unwrap(q, k, v, has_dense_options=bias is not None or visible is not None)
            mask = jagged_mask(mask, sides, sharding, kv_sharding)
        call = prepare(
            q,
            k,
            v,
            place(mask, sharding, kv_sharding),
            scale=scale,
            dropout_p=dropout_p,
            seed=seed,
            sinks=sinks,
            softcap=softcap,
            alibi_slopes=alibi_slopes,
            bias=bias,
            visible=visible,
            return_lse=return_lse,
            return_max_logit=return_max_logit,
            backend=backend,
        )
        results = operators.attend(call)
    except INPUT_ERRORS as error:
        note_refusal(sharding, error)
        raise
    return _returned(results, call.options, q.ndim == 3, sides)


def _returned(results: Results, options: Options, is_packed: bool, sides: jagged.Sides | None) -> Any:
    return_lse, return_max_logit = options.return_lse, options.return_max_logit
    out = results.out.squeeze(0) if is_packed else results.out
    if sides is not None:
        out = sides.queries.wrap(out)
    if not return_lse:
        return (out, results.max_logit) if return_max_logit else out
    lse = results.lse.squeeze(3).transpose(1, 2).contiguous()
    if is_packed:
        lse = lse.squeeze(0)
    if sides is not None:
        lse = sides.queries.wrap(lse, dim=1)
    return (out, lse, results.max_logit) if return_max_logit else (out, lse)


def latent_attention(
    q: Tensor,
    latent: Tensor,
    k_rope: Tensor | None,
    up_proj: Tensor,
    mask: Mask | None = None,
    sharding: Sharding | None = None,
    **options: Any,
) -> Any:
    """`attention` for keys and values that are made from a latent, as in DeepSeek's multi-head latent attention.

    The ranks send the latent, and expand a part of it at a time. Under `strategy="auto"` they send expanded keys
    where that is faster. Either way, backward keeps only the latent. Under FP8, keys are sent and kept.

    Args:
        q: `[batch, seq, heads, plain dim + rotary dim]` or `[tokens, heads, ...]`, with the rotary part last.
        latent: `[batch, seq, latent dim]` or `[tokens, latent dim]`.
        k_rope: Like `latent`, with the rotary dim: the end of every head's key. `None` if keys have no such part.
        up_proj: `[heads * (plain dim + value dim), latent dim]`: the weight of the `Linear` that makes each head's
            key and then its value. All ranks pass the same. Its gradient is this rank's share, as a `Linear`'s is.
        mask: As for `attention`.
        sharding: Likewise.
        **options: The keywords of `attention`.

    Returns:
        What `attention` returns.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If the shapes do not fit together, or as `attention` does.
    """
    try:
        checks.keywords("latent_attention", options, _OPTIONS)
        placement = place(mask, sharding, options.pop("kv_sharding", None))
        call = prepare(placement=placement, **as_inputs(q, latent, k_rope, up_proj), **options)
        results = operators.attend(call)
    except INPUT_ERRORS as error:
        note_refusal(sharding, error)
        raise
    return _returned(results, call.options, q.ndim == 3, None)


_OPTIONS = tuple(attention.__kwdefaults__ or ())


def explain_backends(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask | None = None, sharding: Sharding | None = None, **options: Any
) -> dict[str, str | None]:
    """Tell which backends can run a call of `attention`. It communicates nothing.

    Args:
        q: As for `attention`.
        k: Likewise.
        v: Likewise.
        mask: Likewise.
        sharding: Likewise.
        **options: The keywords of `attention`.

    Returns:
        For each backend, in order of preference, why it would be passed over, or `None` if it can run both
        passes. One that can run only the forward pass may still be chosen for that.

    Raises:
        ValueError: If `attention` would refuse the arguments.
    """
    options["seed"] = 0  # asking must not advance the generator
    kv_sharding = options.pop("kv_sharding", None)
    if any(map(jagged.is_jagged, (q, k, v))):
        has_dense_options = options.get("bias") is not None or options.get("visible") is not None
        (q, k, v), sides = _unwrap(q, k, v, has_dense_options)
        mask = jagged_mask(mask, sides, sharding, kv_sharding)
    call = prepare(q, k, v, place(mask, sharding, kv_sharding), **options)
    request = setup_of(call).request_for_both
    return {name: dispatcher.refusal(name, request) for name in dispatcher.order(request)}


def clear_caches() -> None:
    """Free the plans and device tables that cpattn keeps between calls. Later calls make them again.

    It communicates nothing. The tables of a captured CUDA graph are kept, and so is every `InferenceParams`.
    """
    caches.clear()
