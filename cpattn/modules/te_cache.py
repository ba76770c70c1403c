"""Where the new tokens of a `DotProductAttention` call with `inference_params` lie."""

from __future__ import annotations

from typing import Any

import numpy as np

from cpattn_kernels.ranges import Ints, offsets

from .. import host_copies
from ..cache.arriving import Arriving, TokenRows
from ..cache.pages import Step
from ..jagged import Ragged
from ..layout import of_runs
from ..mask import Mask
from ..sharding import Sharding
from . import te_masks
from .te_batch import Split, Stated


def edges(stated: Stated) -> Mask:
    """New tokens follow the cached ones, so every diagonal ends at the bottom right."""
    if stated.bottom_right is False:
        raise ValueError("with inference_params the diagonal ends at the last key; unset bottom_right_diagonal")
    kind = stated.kind.replace("causal_bottom_right", "causal").replace("causal", "causal_bottom_right")
    return te_masks.edges(kind, stated.window, True)


def resolved(split: Split) -> Split:
    """With the ranks of the caller's sharding, if there is one. A lone rank needs no team."""
    if given := split.given:
        if len(given.positions) != split.rows:
            raise ValueError(f"the input has {split.rows} tokens, but sharding gives this rank {len(given.positions)}")
        split = split._replace(team=given._team, ranks=given.layout.ranks)
    return split if split.ranks > 1 else Split(None, 1, split.rows, None)


def _check_lengths(name: str, lengths: Ints, *accepted: Ints) -> None:
    """Rows past the step's sequences must be empty."""
    if not any(np.array_equal(np.trim_zeros(lengths, "b"), np.trim_zeros(each, "b")) for each in accepted):
        raise ValueError(
            f"{name} has lengths {lengths[:8].tolist()}, but pre_step announced {accepted[0][:8].tolist()}"
        )


def _as_seen(split: Split, needed: int, exact: bool) -> Split:
    """`split`, or no split where every rank has all `needed` tokens. `exact` says that these include all padding."""
    if split.length < needed:
        raise ValueError(f"pre_step announced new tokens up to {needed}, but the input has only {split.length}")
    if split.given is not None or split.rows < needed:
        return split
    if split.ranks > 1 and split.rows > needed > 0 and not exact:
        raise ValueError(
            f"each rank has {split.rows} rows for {needed} new tokens, which may be all of them or a padded share. "
            "Trim the padding if every rank has all of them, or else pass sharding=."
        )
    return Split(None, 1, split.rows, None)


def _repeated(sharding: Sharding, times: int) -> Sharding:
    """For batch rows laid end to end."""
    layout = sharding.layout
    runs = np.tile(np.diff(layout._bounds), times), np.tile(layout._owners, times)
    result = Sharding(sharding._team, sharding._team.rank(), of_runs(*runs, layout.ranks), None)
    result._batch = sharding._batch
    return result


def _is_one_row_per_token(step: Step, form: str, split: Split, batch: int) -> bool:
    """Whether every rank has each sequence's one new token, in a row that `TokenRows` describes."""
    if not step.is_decoding or split.given is not None:
        return False
    if form != "thd":
        return split.rows == 1 and batch >= len(step.sequences)
    return split.rows == step.new_tokens or (split.ranks == 1 and split.rows > step.new_tokens)


def arriving(step: Step, stated: Stated, split: Split, batch: int, rows: Ragged | None) -> Arriving | TokenRows:
    """`rows` are those of the whole batch, if it is jagged."""
    padded, kv_padded = stated.padded
    if stated.kind == "arbitrary" or ("padding" in stated.kind and stated.attention_mask is not None):
        raise ValueError(
            "with inference_params, pre_step tells the padding, which is on the right; drop attention_mask"
        )
    given: Any
    for name, given in zip(("cu_seqlens_q", "cu_seqlens_kv"), stated.cu_seqlens, strict=True):
        if given is not None:
            _check_lengths(name, np.diff(host_copies.read(given)), step.new, *[step.lengths] * name.endswith("kv"))
    if kv_padded is not padded and not np.array_equal(host_copies.read(padded), host_copies.read(kv_padded)):
        raise ValueError("with inference_params, cu_seqlens_kv_padded must equal cu_seqlens_q_padded")
    if rows is None and padded is None and _is_one_row_per_token(step, stated.form, split, batch):
        return TokenRows(is_packed=stated.form == "thd")
    new = step.new
    if rows is not None:
        _check_lengths("query_layer", np.diff(rows.spans)[:, 0], new)
        return Arriving(np.append(rows.spans[:, 0], [rows.tokens] * len(new))[: len(new)], split.given)
    if stated.form == "thd":
        real = offsets(new) if stated.cu_seqlens[0] is None else stated.cu_seqlens[0]
        slots: Any = te_masks.packed("cu_seqlens_q", real, padded, split.length).slots
        starts = np.append(slots, [slots[-1]] * len(new))[: len(new)]
        return Arriving(starts, _as_seen(split, int(slots[-1]), padded is not None).sharding(slots))
    if batch < len(new) or padded is not None:
        raise ValueError(f"{stated.form} needs a row for each of the {len(new)} sequences, and no cu_seqlens_q_padded")
    split = _as_seen(split, int(new.max(initial=0)), False)
    sharding = split.sharding()
    repeated = sharding and step.derive((sharding, batch), lambda: _repeated(sharding, batch))
    return Arriving(np.arange(len(new)) * split.length, repeated)
