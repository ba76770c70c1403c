"""Splitting a batch in Megatron's token order."""

from __future__ import annotations

from typing import Any

from megatron.core import parallel_state
from torch import Tensor

from ...distributed import comm
from ...distributed.context import ContextParallel
from ...distributed.sharding import state_of
from ...modules.te import masks
from ...sequence.mask import Mask
from ...utils import checks

_WHOLE = ("cu_seqlens", "cu_seqlens_padded", "max_seqlen", "local_cp_size")  # keys of a batch that are not split


def group_of_batch(packed_seq_params: Any, default: Any) -> Any:
    """A packed batch may bring its own group, or stay on one rank."""
    group, size = (getattr(packed_seq_params, name, None) for name in ("cp_group", "local_cp_size"))
    if size not in (None, 1 if group is None else group.size()):
        raise ValueError(f"packed_seq_params.local_cp_size={size} needs a cp_group of that many ranks")
    return default if group is None and size is None else group


def shard_batch(
    batch: dict[str, Any], cp_group: Any = None, packed_seq_params: Any = None, *, layout: str = "zigzag"
) -> dict[str, Any]:
    """This rank's part of a batch, in Megatron's token order. All ranks of the group must call it.

    It sends only the check that they have the same batch.

    Args:
        batch: Tensors of `[batch, seq, ...]`, such as `tokens`, `labels`, `loss_mask` and `position_ids`, with
            the labels already shifted. An `attention_mask` is split by its query rows.
        cp_group: By default Megatron's, or the one that `packed_seq_params` brings.
        packed_seq_params: For a packed batch, which is split per padded document. Pass it to the model unchanged.
        layout: `"zigzag"`, or `"contiguous"` for a `HybridModel` with that `linear_cp_layout`.

    Returns:
        A dict with the same keys, and tensors of `[batch, local tokens, ...]`.

    Raises:
        ValueError: If a length does not divide as Megatron needs, or the ranks' batches differ.
    """
    checks.one_of("layout", layout, ("zigzag", "contiguous"))
    group = group_of_batch(packed_seq_params, cp_group or parallel_state.get_context_parallel_group(False))
    split = {name: x for name, x in batch.items() if isinstance(x, Tensor) and name not in _WHOLE}
    if packed_seq_params is None and batch.get("cu_seqlens") is not None:
        raise ValueError("the batch has cu_seqlens, so it is split per document; pass packed_seq_params too")
    if group is None or group.size() == 1:
        return dict(batch)
    lengths = {x.shape[1] if x.ndim > 1 else None for name, x in split.items() if name != "attention_mask"}
    length = lengths.pop() if len(lengths) == 1 else None
    if length is None:
        shapes = {name: tuple(x.shape) for name, x in split.items()}
        raise ValueError(f"batch must hold tensors of [batch, seq, ...] with one seq, got {shapes}")
    mask, slots = None, []
    if packed_seq_params is not None:
        offsets = packed_seq_params.cu_seqlens_q, packed_seq_params.cu_seqlens_q_padded
        slots = masks.packed("cu_seqlens_q", *offsets, length).slots.tolist()
        mask = Mask(cu_seqlens=slots)
    # Attention would take any length, but Megatron's RoPE finds each token's position from equal chunks.
    ends, multiple = ([*slots, length], 2 * group.size()) if layout == "zigzag" else ([length], group.size())
    uneven = [end for end in ends if end % multiple]
    if uneven:
        raise ValueError(f"pad each sequence to a multiple of {multiple} tokens; one ends at {uneven[0]}")
    sharding = ContextParallel(group).sharding(length, layout=layout, mask=mask)
    if "attention_mask" in split and split["attention_mask"].shape[-2] == 1:
        del split["attention_mask"]  # a padding mask over the keys stays whole
    parts = {name: sharding.shard(x, -2 if name == "attention_mask" else 1) for name, x in split.items()}
    # Attention never sees this sharding, so it cannot compare the batches as it does elsewhere.
    with state_of(sharding).group_spec.calling(
        comm.device_of(group), "shard_batch", fields=dict, checksums=[state_of(sharding).checksum]
    ):
        return batch | parts
