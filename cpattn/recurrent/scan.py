"""A scan across ranks. No rank waits for the one before it.

    1. Each rank reduces every piece whose document goes on to a summary and a transition.
    2. It sends them to the later holders of that document.
    3. Each rank chains what it has received, `S = transition @ S + summary`, up to the start of each of its pieces.
    4. It scans its pieces from those states.

In a tree, the later holders are those of any branch. Backward takes the same steps in reverse.
LASP-2 (https://arxiv.org/abs/2502.07563) exchanges states in one step too, but gathers them on all ranks.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from cpattn_kernels.indexing.ranges import Bools, Ints, ints, offsets
from cpattn_kernels.merge import accum_dtype
from cpattn_kernels.runtime.caches import cached
from cpattn_kernels.runtime.uploads import upload
from cpattn_kernels.scans.interface import Pieces, Scan, Selection, Tokens
from cpattn_kernels.scans.short import ShortDocuments, worth_splitting_off

from ..distributed.routing import Place, Routes
from .exchange import Exchange
from .pieces import DocumentSplit, Messages


class _Post:
    """The summaries, or the transitions, that this rank makes and sends."""

    def __init__(self, messages: Messages, is_sent: Bools, own: Ints, pieces: Pieces, place: Place) -> None:
        item, holder, target = (column[is_sent] for column in messages)
        made, rows = np.unique(item[holder == place.rank], return_inverse=True)
        self.selection = Selection(pieces, own.searchsorted(made))
        self.rows = upload(rows, place.device)
        self.routes = Routes.of(place, holder, target)


class _Plan:
    def __init__(self, split: DocumentSplit, place: Place, needs_all_states: bool) -> None:
        own = np.flatnonzero(split.owner == place.rank)
        needs_no_state = (split.offset[own] == 0) & split.is_last[own] & (not needs_all_states)
        is_short = worth_splitting_off(split.length[own], needs_no_state)
        self.short = ShortDocuments(Pieces(split.length[own], place.device), is_short) if is_short.any() else None
        own = own[~is_short]
        self.pieces = Pieces(split.length[own], place.device)
        self.last = Selection(self.pieces, np.flatnonzero(split.is_last[own]))
        messages = split.summary_messages()
        is_first = split.offset[messages.item] == 0
        self.summaries = _Post(messages, np.ones_like(is_first), own, self.pieces, place)
        self.transitions = _Post(messages, ~is_first, own, self.pieces, place)

        # The chain walks what arrives level by level. Its states follow one of zeros, on which a path begins.
        arrives = messages.target == place.rank
        order = split.level[messages.item[arrives]].argsort(kind="stable")
        chained = messages.item[arrives][order]
        self.widths: list[int] = np.bincount(split.level[chained]).tolist()
        self.summary_order = upload(order, place.device)
        has_transition = ~is_first[arrives]
        self.transition_order = upload((has_transition.cumsum() - 1)[order[has_transition[order]]], place.device)
        state_of = np.zeros(len(split.owner) + 1, dtype=np.int64)  # the last entry is that of piece -1
        state_of[chained] = 1 + np.arange(len(chained))
        self.initial = upload(state_of[split.previous[own]], place.device)

        # For each later level, which states of the one before it continues. `None` stands for the first ones.
        self.continued: list[Tensor | None] = []
        bounds = offsets(ints(self.widths))
        for level in range(1, len(self.widths)):
            rows = state_of[split.previous[chained[bounds[level] : bounds[level + 1]]]] - 1 - bounds[level - 1]
            self.continued.append(None if np.array_equal(rows, np.arange(len(rows))) else upload(rows, place.device))


@cached(8)
def _plan(split: DocumentSplit, place: Place, needs_all_states: bool) -> _Plan:
    return _Plan(split, place, needs_all_states)


def _after(state: Tensor, transition: Tensor, summary: Tensor) -> Tensor:
    return summary + (transition * state if transition.shape[3] == 1 else transition @ state)


def _initial_states(plan: _Plan, summaries: Tensor, transitions: Tensor) -> Tensor:
    states = [summaries.new_zeros(1, *summaries.shape[1:])]
    if plan.widths:
        first, *later = summaries.index_select(0, plan.summary_order).split(plan.widths)
        states.append(first)
        steps = transitions.index_select(0, plan.transition_order).split(plan.widths[1:]) if later else ()
        for transition, summary, rows in zip(steps, later, plan.continued, strict=True):
            state = states[-1][: len(summary)] if rows is None else states[-1].index_select(0, rows)
            states.append(_after(state, transition, summary))
    return torch.cat(states).index_select(0, plan.initial)


def scan(tokens: Tokens, scan_class: type[Scan], split: DocumentSplit, place: Place, exchange: Exchange) -> Tensor:
    plan = _plan(split, place, False)
    if plan.short is None:
        return _with_states(tokens, scan_class, plan, exchange)
    return plan.short.outputs(tokens, _with_states(plan.short.others.take(tokens), scan_class, plan, exchange))


def scan_with_last_states(
    tokens: Tokens, scan_class: type[Scan], split: DocumentSplit, place: Place, exchange: Exchange
) -> tuple[Tensor, Tensor]:
    """The states are those after each of this rank's pieces that no other continues."""
    plan = _plan(split, place, True)
    local, initial = _started(tokens, scan_class, plan, exchange)
    states = initial.index_select(0, upload(plan.last.which, place.device))
    if local is None:
        return tokens.v, states
    if len(states):
        states = _after(states, local.transitions(plan.last), local.summaries(plan.last))
    return local.outputs(initial), states


def _with_states(tokens: Tokens, scan_class: type[Scan], plan: _Plan, exchange: Exchange) -> Tensor:
    local, initial = _started(tokens, scan_class, plan, exchange)
    return tokens.v if local is None else local.outputs(initial)


def _started(tokens: Tokens, scan_class: type[Scan], plan: _Plan, exchange: Exchange) -> tuple[Scan | None, Tensor]:
    """The scan of this rank's tokens, if it has any, and the state from which each piece starts."""
    (rows, heads, value_dim), key_dim = tokens.v.shape, tokens.k.shape[2]
    local = scan_class(tokens, plan.pieces) if rows else None

    def exchanged(post: _Post, method: str, *shape: int) -> Tensor:
        made = tokens.v.new_empty(0, heads, *shape, dtype=accum_dtype(tokens.v.dtype))
        if len(post.selection.which):
            made = getattr(local, method)(post.selection).index_select(0, post.rows)
        return exchange.move(post.routes, made)

    side = 1 if tokens.beta is None else key_dim
    summaries = exchanged(plan.summaries, "summaries", key_dim, value_dim)
    transitions = exchanged(plan.transitions, "transitions", side, side)
    return local, _initial_states(plan, summaries, transitions)
