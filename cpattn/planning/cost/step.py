"""The modelled time of a whole step, and the number of groups that makes it shortest.

Takes: the tokens and the visible pairs of a step's samples, the `Layer` of the model, and the `Cluster`.
Gives: a `Split`: the pass and the group of each sample.

One group over all ranks is balanced whatever the samples are. But every round of attention waits for the slowest of
its ranks, and a collective takes the host longer the more there are. Smaller groups lose less of that, and are only
as even as the samples can be dealt. A group is never smaller than a node.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cpattn_kernels.indexing.ranges import Ints, cdiv, offsets, sum_by

from ...sequence import bins
from ...sequence.layout import Layout
from ...sequence.mask import Mask
from ..hardware.machine import Cluster, Machine
from ..hardware.topology import numbered
from ..problem import Latent, Problem
from . import model

_TOKEN_SLACK = 1.05  # without a stated limit, smaller groups may give a rank this much more than its share
_LEAST_GAIN = 1.02  # for which to make process groups of another size
_DENSE_LAUNCHES = 90  # of a layer's forward and backward, beside attention


@dataclass(frozen=True)
class Layer:
    """One layer of a model. The others are taken to be like it."""

    heads: int
    kv_heads: int
    dim: int  # of a head
    parameters: int  # that a token passes through
    element_size: int
    device_type: str
    v_dim: int | None = None  # if it is not `dim`
    latent: Latent | None = None  # with one, `kv_heads` is 1

    @property
    def pairs_per_token(self) -> float:
        """How many visible pairs cost as much as a token does outside attention."""
        return 6 * self.parameters / self._flop_per_pair

    @property
    def _flop_per_pair(self) -> int:
        return 7 * self.heads * (self.dim + (self.v_dim or self.dim))

    def ideal_seconds(self, tokens: float, pairs: float, machine: Machine) -> float:
        """Of forward and backward on one rank."""
        return (pairs + tokens * self.pairs_per_token) * self._flop_per_pair / machine.flops


class Split(NamedTuple):
    groups: int
    pass_of: Ints  # of each sample
    group_of: Ints

    @property
    def passes(self) -> int:
        return int(self.pass_of.max(initial=0)) + 1


def seconds_of_row(layer: Layer, mask: Mask, layout: Layout, cluster: Cluster, batch: int = 1) -> float:
    """Of one layer's forward and backward on one group, whose ranks are those of `cluster`."""
    nodes, machine = cluster

    problem = Problem(
        mask=mask,
        layout=layout,
        kv_layout=layout,
        batch=batch,
        element_size=layer.element_size,
        device_type=layer.device_type,
        heads=layer.heads,
        kv_heads=layer.kv_heads,
        qk_dim=layer.dim,
        v_dim=layer.v_dim or layer.dim,
        latent=layer.latent,
    )
    attention = model.fastest(problem, machine, nodes)
    on_device = sum(phase.seconds for phase in attention.phases)
    on_device += layer.ideal_seconds(batch * cdiv(layout.seq_len, layout.ranks), 0, machine)
    on_host = attention.host_seconds + _DENSE_LAUNCHES * machine.host_launch
    return on_device + on_host if layer.device_type == "cpu" else max(on_device, on_host)


def first_group(cluster: Cluster, groups: int) -> Cluster:
    return Cluster(numbered(cluster.nodes[: len(cluster.nodes) // groups]), cluster.machine)


def seconds_of_documents(layer: Layer, lengths: Ints, group: Cluster) -> float:
    """Of causal documents in one row, under the balanced layout."""
    if not lengths.sum():
        return 0.0
    mask = Mask(causal=True, cu_seqlens=offsets(lengths).tolist())
    layout = Layout.balanced(int(lengths.sum()), len(group.nodes), mask, nodes=group.nodes)
    return seconds_of_row(layer, mask, layout, group)


def _work(layer: Layer, tokens: Ints, pairs: Ints) -> np.ndarray:
    return pairs + layer.pairs_per_token * tokens


def _likely_seconds(layer: Layer, tokens: Ints, pairs: Ints, split: Split, cluster: Cluster) -> float:
    """Two bins stand for all: that with the most work, and that with the longest sample, which sends the most."""
    bin_of = split.pass_of * split.groups + split.group_of
    work = np.bincount(bin_of, _work(layer, tokens, pairs), split.passes * split.groups)
    group = first_group(cluster, split.groups)
    telling = {work.argmax(), bin_of[tokens.argmax()]}
    seconds = max(seconds_of_documents(layer, tokens[bin_of == each], group) for each in telling)
    return seconds * work.reshape(split.passes, -1).max(axis=1).sum() / work.max()


def group_counts(nodes: tuple[int, ...]) -> list[int]:
    """Powers of two, for as long as the groups are whole nodes, and alike."""
    counts = [1]
    while len(nodes) % (groups := 2 * counts[-1]) == 0 and len(nodes) > groups:
        blocks = np.reshape(nodes, (groups, -1)).tolist()
        shares_a_node = sum(len(set(block)) for block in blocks) > len(set(nodes))
        if shares_a_node or len({numbered(block) for block in blocks}) > 1:
            break
        counts.append(groups)
    return counts


def split_into(layer: Layer, tokens: Ints, pairs: Ints, ranks: int, groups: int, limit: int | None) -> Split | None:
    """`limit` is the most tokens per rank. `None` if a sample is too long for a group, or a group has none."""
    is_stated = limit is not None
    limit = limit or int(_TOKEN_SLACK * cdiv(int(tokens.sum()), ranks)) + 1
    capacity = limit * (ranks // groups)
    if tokens.max(initial=0) > capacity:
        return None
    split = Split(groups, *bins.deal(tokens, _work(layer, tokens, pairs), groups, capacity))
    if groups > 1 and not sum_by(split.group_of, tokens, groups).all():
        return None
    return split if is_stated or split.passes == 1 else None


def choose_split(layer: Layer, tokens: Ints, pairs: Ints, cluster: Cluster, limit: int | None) -> Split:
    """Every rank gets the same answer. Smaller groups never take more passes than one group would."""
    ranks = len(cluster.nodes)
    bins.refuse_too_long(tokens, ranks, limit)
    found = [split_into(layer, tokens, pairs, ranks, groups, limit) for groups in group_counts(cluster.nodes)]
    best, *others = (split for split in found if split is not None)
    others = [split for split in others if split.passes <= best.passes]
    if not others:
        return best
    least = _likely_seconds(layer, tokens, pairs, best, cluster)
    for split in others:
        if (seconds := _likely_seconds(layer, tokens, pairs, split, cluster)) * _LEAST_GAIN < least:
            best, least = split, seconds
    return best
