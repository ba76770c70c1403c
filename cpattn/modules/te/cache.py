"""Where the new tokens of a `DotProductAttention` call with `inference_params` lie."""

from __future__ import annotations

import numpy as np

from cpattn_kernels.indexing.ranges import Ints, offsets

from ...cache.arriving import Arriving, TokenRows
from ...cache.pages import Step
from ...distributed.sharding import repeated, state_of
from ...sequence.jagged import Ragged
from ...sequence.mask import Mask
from ...utils import host_copies
from . import masks
from .batch import MaskArgs, Split, repeats

_TO_BOTTOM_RIGHT = {"causal": "causal_bottom_right", "padding_causal": "padding_causal_bottom_right"}


def edges(args: MaskArgs) -> Mask:
    """New tokens follow the cached ones, so every diagonal ends at the bottom right."""
    if args.bottom_right is False:
        raise ValueError("with inference_params the diagonal ends at the last key; unset bottom_right_diagonal")
    return masks.edges(_TO_BOTTOM_RIGHT.get(args.kind, args.kind), args.window, bottom_right=True)


def _unsplit(split: Split) -> Split:
    return Split(group_spec=None, ranks=1, local_len=split.local_len, given=None)


def resolved(split: Split) -> Split:
    """With the ranks of the caller's sharding, if there is one. A lone rank needs no group."""
    if split.given is not None:
        held = len(split.given.positions)
        if held != split.local_len:
            raise ValueError(f"the input has {split.local_len} tokens, but sharding gives this rank {held}")
        split = split._replace(group_spec=state_of(split.given).group_spec, ranks=split.given.layout.ranks)
    return split if split.ranks > 1 else _unsplit(split)


def _check_lengths(name: str, lengths: Ints, *accepted: Ints) -> None:
    """Batch rows past the step's sequences must be empty."""
    trimmed = np.trim_zeros(lengths, "b")
    if not any(np.array_equal(trimmed, np.trim_zeros(each, "b")) for each in accepted):
        announced = accepted[0][:8].tolist()
        raise ValueError(f"{name} has lengths {lengths[:8].tolist()}, but pre_step announced {announced}")


def _without_redundant_offsets(args: MaskArgs) -> MaskArgs:
    if args.cu_seqlens_q_padded is not None and repeats(args.cu_seqlens_q_padded, args.cu_seqlens_q):
        args = args._replace(cu_seqlens_q_padded=None)
    if args.cu_seqlens_kv_padded is not None and repeats(args.cu_seqlens_kv_padded, args.cu_seqlens_kv):
        args = args._replace(cu_seqlens_kv_padded=None)
    return args


def _check_against_step(step: Step, args: MaskArgs) -> None:
    if args.kind == "arbitrary" or ("padding" in args.kind and args.attention_mask is not None):
        raise ValueError(
            "with inference_params, pre_step tells the padding, which is on the right; drop attention_mask"
        )
    if args.cu_seqlens_q is not None:
        _check_lengths("cu_seqlens_q", np.diff(host_copies.read_to_check(args.cu_seqlens_q)), step.new)
    if args.cu_seqlens_kv is not None:
        _check_lengths("cu_seqlens_kv", np.diff(host_copies.read_to_check(args.cu_seqlens_kv)), step.new, step.lengths)
    padded, kv_padded = args.cu_seqlens_q_padded, args.cu_seqlens_kv_padded
    if padded is kv_padded:
        return
    if padded is None or not repeats(padded, kv_padded):
        raise ValueError("with inference_params, cu_seqlens_kv_padded must equal cu_seqlens_q_padded")


def _as_seen(split: Split, needed: int, includes_padding: bool) -> Split:
    """`split`, or no split where every rank has all `needed` tokens."""
    if split.seq_len < needed:
        raise ValueError(f"pre_step announced new tokens up to {needed}, but the input has only {split.seq_len}")
    if split.given is not None or split.local_len < needed:
        return split
    if split.ranks > 1 and 0 < needed < split.local_len and not includes_padding:
        raise ValueError(
            f"each rank has {split.local_len} rows for {needed} new tokens, which may be all of them or a padded "
            "share. Trim the padding if every rank has all of them, or else pass sharding=."
        )
    return _unsplit(split)


def _is_one_row_per_token(step: Step, form: str, split: Split, batch: int) -> bool:
    """Whether every rank has each sequence's one new token, in a row that `TokenRows` describes."""
    if not step.is_decoding or split.given is not None:
        return False
    if form != "thd":
        return split.local_len == 1 and batch >= len(step.sequences)
    return split.local_len == step.new_tokens or (split.ranks == 1 and split.local_len > step.new_tokens)


def _one_per_sequence(starts: Ints, end: int, step: Step) -> Ints:
    """The input may have more sequences than the step, or fewer, where the last ones are empty."""
    count = len(step.sequences)
    return np.append(starts, np.full(count, end))[:count]


def _packed(step: Step, args: MaskArgs, split: Split) -> Arriving:
    cu_seqlens = offsets(step.new) if args.cu_seqlens_q is None else args.cu_seqlens_q
    slots = masks.packed("cu_seqlens_q", cu_seqlens, args.cu_seqlens_q_padded, split.seq_len).slots
    end = int(slots[-1])
    split = _as_seen(split, end, includes_padding=args.cu_seqlens_q_padded is not None)
    return Arriving(_one_per_sequence(slots, end, step), split.sharding(slots))


def _padded(step: Step, args: MaskArgs, split: Split, batch: int) -> Arriving:
    count = len(step.sequences)
    if batch < count or args.cu_seqlens_q_padded is not None:
        raise ValueError(f"{args.form} needs a row for each of the {count} sequences, and no cu_seqlens_q_padded")
    split = _as_seen(split, int(step.new.max(initial=0)), includes_padding=False)
    starts = np.arange(count) * split.seq_len
    sharding = split.sharding()
    if sharding is None:
        return Arriving(starts, None)
    return Arriving(starts, step.derive((sharding, batch), lambda: repeated(sharding, batch)))


def arriving(step: Step, args: MaskArgs, split: Split, batch: int, ragged: Ragged | None) -> Arriving | TokenRows:
    """`ragged` is the whole batch, if that is jagged."""
    if args.form != "thd":
        args = _without_redundant_offsets(args)
    _check_against_step(step, args)
    if ragged is not None:
        _check_lengths("query_layer", ragged.sizes, step.new)
        return Arriving(_one_per_sequence(ragged.spans[:, 0], ragged.tokens, step), split.given)
    if args.cu_seqlens_q_padded is None and _is_one_row_per_token(step, args.form, split, batch):
        return TokenRows(is_packed=args.form == "thd")
    return _packed(step, args, split) if args.form == "thd" else _padded(step, args, split, batch)
