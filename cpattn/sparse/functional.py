"""The public functions of sparse attention. Everything here can be traced by `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..distributed.group_spec import INPUT_ERRORS
from ..distributed.sharding import Sharding, note_refusal
from ..sequence.mask import Mask
from . import attend, loss, pool, prepare, select
from .operators import Where


def _run(
    operator: Callable[[Any, Where], Tensor],
    make_arguments: Callable[[], Any],
    mask: Mask | None,
    sharding: Sharding | None,
) -> Tensor:
    try:
        return operator(make_arguments(), prepare.where(mask, sharding))
    except INPUT_ERRORS as error:
        note_refusal(sharding, error)
        raise


def select_keys(
    q: Tensor,
    k: Tensor,
    weights: Tensor | None,
    budget: int,
    mask: Mask | None = None,
    sharding: Sharding | None = None,
    *,
    group: int = 1,
    pooled: bool = False,
    local: int = 0,
    unfinished: bool = False,
    choices: int = 1,
    relu: bool = True,
    backend: str | None = None,
) -> Tensor:
    """Each query's best keys among those that `mask` shows it. All ranks must call it.

    A key's score is `sum over heads of weights * relu(q . k)`. Of equal scores the earlier key wins, and NaN loses.

    Args:
        q: The indexer's queries, `[batch, seq, heads, dim]`.
        k: Its keys, `[batch, seq, dim]`. One serves all heads.
        weights: `[batch, seq, heads]`, with any scale folded in. `None` is 1.
        budget: How many keys, or groups, a query gets.
        mask: In positions of the whole sequence. `None` shows every key.
        sharding: The split of the sequence. Without it the call is local.
        group: Choose among groups of so many tokens, which count from a document's start and skip padding. A group
            has the score of its best visible token.
        pooled: `k` comes from `pool_keys`, and gives a group its score. Only finished groups are chosen.
            It needs a `group` of 2 or more.
        local: The query's own group and those before it, so many in all, are chosen first. They count in `budget`.
        unfinished: With `pooled`, add a last column with the query's own group, unless the query finishes it.
        choices: Cut the heads into so many parts that each choose for themselves, as for the key heads of GQA.
        relu: Whether scores have the `relu`.
        backend: `"triton"` or `"torch"`, to force that one.

    Returns:
        int32 `[batch, seq, budget]`, or `[batch, seq, choices, budget]` with several choices: ascending positions in
        the whole sequence, and then -1 if there are too few. A group is named by its first token.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If the arguments do not fit together, or the ranks disagree on the call.
    """
    given = select.Arguments(q, k, weights, budget, group, pooled, local, unfinished, choices, relu, backend)
    indices = _run(select.select, lambda: prepare.for_select(given), mask, sharding)
    return indices if choices > 1 else indices[:, :, 0]


def pool_keys(
    x: Tensor,
    group: int,
    mask: Mask | None = None,
    sharding: Sharding | None = None,
    *,
    gates: Tensor | None = None,
    bias: Tensor | None = None,
    overlap: bool = False,
) -> Tensor:
    """A weighted mean of each group of tokens. It is differentiable, and all ranks must call it.

    Groups count from a document's start, and skip padding. Each channel has its own weights: the softmax of
    `gates + bias` over the group. Without either, that is the plain mean.

    Args:
        x: `[batch, seq, ..., dim]`.
        group: The number of tokens in a group.
        mask: It tells the documents and the padding.
        sharding: The split of the sequence. It may cut groups.
        gates: Like `x`.
        bias: `[group, ..., dim]`, for each place in a group. Its gradient is this rank's share.
        overlap: A token's first `dim / 2` channels join the next group, and the others its own, as in DeepSeek V4.

    Returns:
        Like `x`, with `dim / 2` under `overlap`. A group's result lies at its last token, and all else is 0. So it is
        sharded as `x` is, and takes norms and RoPE as any key does. Unfinished groups have none.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If the arguments do not fit together, the mask is a tree, or the ranks disagree on the call.
    """
    return _run(pool.pool, lambda: prepare.for_pool(pool.Arguments(x, gates, bias, group, overlap)), mask, sharding)


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    indices: Tensor | None,
    mask: Mask | None = None,
    sharding: Sharding | None = None,
    *,
    v_dim: int | None = None,
    group: int = 1,
    pooled_k: Tensor | None = None,
    pooled_v: Tensor | None = None,
    window: Mask | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Attention of each query over the keys that it has chosen. All ranks must call it.

    The indices are a set. One that repeats counts once. One that is negative, past the sequence's end or hidden by
    `mask` counts for nothing.

    Args:
        q: `[batch, seq, heads, dim]`.
        k: `[batch, seq, kv_heads, dim]`. `kv_heads` divides `heads`.
        v: Like `k`, with any `dim`. With `None`, a value is the first `v_dim` numbers of its key, and is not sent.
        indices: int32 or int64 positions in the whole sequence: `[batch, seq, chosen]`, or
            `[batch, seq, kv_heads, chosen]`. With `pooled_k`, `None` chooses every group.
        mask: It bounds the choice. Only keys that it shows are sent.
        sharding: The split of the sequence. Without it the call is local.
        v_dim: Where `v` is `None`; by default `dim`.
        group: The position of any token stands for all visible tokens of its group. Groups are those of
            `select_keys`.
        pooled_k: Like `k`, from `pool_keys`. An index then stands for its group's pooled key, which is visible if the
            group's last token is. `k` and `v` serve only the window. It needs a `group` of 2 or more.
        pooled_v: Like `v`, and given where that is.
        window: Tokens that both it and `mask` show join the softmax, as with `Mask(window=(127, 0))`.
        scale: The factor on `q . k`; by default `dim ** -0.5`.
        sinks: `[heads]`: a score that joins each denominator. Its gradient is this rank's share.
        dropout_p: As for `attention`.
        seed: Likewise.
        backend: `"cudnn_sparse"`, `"triton"` or `"torch"`, to force that one.

    Returns:
        `[batch, seq, heads, v_dim]`. A query without keys gives 0.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If the arguments do not fit together, or the ranks disagree on the call.
    """
    tensors = q, k, v, pooled_k, pooled_v, sinks, indices
    given: Any = (*tensors, seed, window, v_dim, group, scale, dropout_p, backend)
    return _run(attend.attend, lambda: prepare.for_attend(attend.Arguments(*given), sharding), mask, sharding)


def indexer_loss(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor | None,
    q: Tensor,
    k: Tensor,
    indices: Tensor | None = None,
    mask: Mask | None = None,
    sharding: Sharding | None = None,
    *,
    scale: float | None = None,
    group: int = 1,
    pooled: bool = False,
    k_pooled: bool = False,
    choices: int = 1,
    relu: bool = True,
    backend: str | None = None,
) -> Tensor:
    """The KL divergence from attention's weights to the softmax of the indexer's scores. All ranks must call it.

    The weights are summed over the heads and normalised. Only `index_q`, `index_k` and `weights` get a gradient.

    Args:
        index_q: The `q` of `select_keys`.
        index_k: Its `k`.
        weights: Its `weights`.
        q: The `q` of attention.
        k: Its `k`.
        indices: Both distributions are over these keys. `None` means all that `mask` shows, for warming up.
        mask: In positions of the whole sequence.
        sharding: The split of the sequence. Without it the call is local.
        scale: That of attention.
        group: As in `select_keys`. Without `pooled`, the distributions are over the tokens of the chosen groups.
        pooled: `index_k` is pooled. The distributions are over finished groups, each with the weight of its tokens.
        k_pooled: With `pooled`: `k` is pooled too, as in DeepSeek V4.
        choices: As in `select_keys`: 1, or the number of key heads. The loss is the mean over them.
        relu: As in `select_keys`.
        backend: `"triton"` or `"torch"`, to force that one.

    Returns:
        `[batch, seq]` in fp32, or fp64: the loss of each of this rank's queries. It is 0 for one without keys.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If the arguments do not fit together, or the ranks disagree on the call.
    """
    given: Any = (index_q, index_k, weights, q, k, indices, scale, group, pooled, k_pooled, choices, relu, backend)
    return _run(loss.loss, lambda: prepare.for_loss(loss.Arguments(*given)), mask, sharding)
