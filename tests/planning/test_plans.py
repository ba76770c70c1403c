"""Layouts and plans against dense masks, with no process group."""

import pickle
import random
from collections import defaultdict

import numpy as np
import pytest
import torch

import cpattn
from cpattn import Layout, Mask
from cpattn.planning import heads
from cpattn.planning.needs import Needs
from cpattn.planning.p2p import even
from cpattn.planning.p2p.choice import P2PProblem
from cpattn.planning.p2p.rank_plan import PlanOptions, p2p_plan
from cpattn.planning.p2p.uneven import rounds
from cpattn.reference import dense_mask
from cpattn.sequence.layout import by_name
from support.cases import LAYOUTS, random_mask
from support.dense import draw


def test_layouts_deal_every_token_once_and_evenly():
    rng = random.Random(0)
    for _ in range(400):
        seq_len, ranks = rng.randint(0, 70), rng.randint(1, 9)
        layout = by_name(rng.choice([*LAYOUTS, "auto"]), seq_len, ranks, random_mask(rng, seq_len, None))
        held = [layout.positions(rank) for rank in range(ranks)]
        assert sorted(torch.cat(held).tolist()) == list(range(seq_len))
        assert [len(x) for x in held] == [seq_len // ranks + (rank < seq_len % ranks) for rank in range(ranks)]
        assert all(x.dtype == torch.int64 and (x.diff() > 0).all() for x in held)


@pytest.mark.parametrize("lengths", [[24], [6, 0, 18, 12]])
def test_zigzag_is_megatrons_order(lengths):
    mask = Mask(cu_seqlens=np.cumsum([0, *lengths]).tolist())
    documents = [x.view(6, -1) for x in torch.arange(sum(lengths)).split(lengths) if len(x)]
    for rank in range(3):
        want = torch.cat([x[chunk] for x in documents for chunk in (rank, 5 - rank)])
        assert torch.equal(Layout.zigzag(sum(lengths), 3, mask).positions(rank), want)


def test_masks_and_layouts_are_immutable_values():
    mask = Mask(causal=True, window=(4, 0), cu_seqlens=torch.tensor([0, 3, 8]))
    assert mask == Mask(causal=True, window=[4, 0], cu_seqlens=[0, 3, 8]) != Mask(causal=True)
    assert repr(mask) == "Mask(causal=True, window=(4, 0), cu_seqlens=(0, 3, 8))"
    for value in (mask, Layout.zigzag(8, 2, mask)):
        assert pickle.loads(pickle.dumps(value)) in {value}
        with pytest.raises(AttributeError, match="immutable"):
            value.causal = False


def random_problem(rng):
    ranks, q_len = rng.randint(2, 9), rng.choice([rng.randint(0, 90), rng.randint(200, 400)])
    kv_len = rng.choice([None, None, rng.randint(0, 90)])
    mask = random_mask(rng, q_len, kv_len) if rng.random() < 0.8 else Mask(causal=rng.random() < 0.7)
    size = rng.randint(1, ranks)
    nodes = rng.choice([[rank // size for rank in range(ranks)], [rng.randrange(3) for _ in range(ranks)]])
    layout = by_name(rng.choice([*LAYOUTS, "balanced"]), q_len, ranks, mask, nodes)
    kv_layout = layout if kv_len is None else Layout.zigzag(kv_len, ranks)
    return P2PProblem(mask, layout, kv_layout, tuple(nodes), full_round=rng.choice([1, 100, 10**6]))


def move(row_map, source, target, add=False):
    if row_map is not None:
        values = source[row_map.source.numbers()]
        np.add.at(target, row_map.target.numbers(), values) if add else target.put(row_map.target.numbers(), values)


def exchange(transfers, buffers):
    """What each rank receives, and every message as (sender, receiver, rows)."""
    assert len({(each.is_together, each.is_collective) for each in transfers}) == 1
    messages = {}
    for sender, (transfer, buffer) in enumerate(zip(transfers, buffers, strict=True)):
        assert list(transfer.sent) == sorted(transfer.sent) and all(transfer.sent.values())
        parts = np.split(buffer, np.cumsum(list(transfer.sent.values()), dtype=int))
        messages |= {(sender, receiver): part for receiver, part in zip(transfer.sent, parts, strict=False)}
    received = []
    for receiver, transfer in enumerate(transfers):
        mine = {sender: rows for (sender, to), rows in messages.items() if to == receiver}
        assert [(sender, len(rows)) for sender, rows in mine.items()] == list(transfer.received.items())
        received.append(np.concatenate([np.zeros(0, int), *mine.values()]))
    return received, [(*pair, rows) for pair, rows in messages.items()]


class Rank:
    """Runs a plan on the positions of the keys in place of the keys. A key's gradient is its position plus one."""

    def __init__(self, problem, rank, options):
        self.plan = p2p_plan(problem, rank, options._replace(is_for_cpu=rank % 2 == 0))
        self.own = problem.kv_layout.positions(rank).numpy()
        self.received = []
        self.gradients = np.zeros_like(self.own)

    def pack(self, fetch):
        buffer = np.full(fetch.sent_rows, -1)
        move(fetch.own, self.own, buffer)
        move(fetch.relayed, self.received[-1] if self.received else None, buffer)
        assert (buffer >= 0).all()
        if fetch.own_runs is not None:
            sendable = self.own[self.plan.own_rows.numbers()]
            assert (np.concatenate([sendable[rows] for rows in fetch.own_runs.values()]) == buffer).all()
        return buffer

    def keys(self, phase):
        return self.received[phase.number - 1][self.plan.rounds[phase.round].keys.numbers()]

    def work(self, phases):
        for phase in phases:
            yield phase.local, self.own
            if phase.round is not None:
                yield self.plan.rounds[phase.round].remote, self.keys(phase)


def run_plans(problem, **options):
    """The ranks after backward, and every message of keys as (sender, receiver, positions)."""
    ranks = [Rank(problem, rank, PlanOptions(**options)) for rank in range(len(problem.nodes))]
    log = []
    for number in range(len(ranks[0].plan.forward)):
        fetches = [each.plan.forward[number].fetch for each in ranks]
        received, messages = exchange(fetches, list(map(Rank.pack, ranks, fetches)))
        log += messages
        for each, buffer in zip(ranks, received, strict=True):
            each.received.append(buffer)
    to_send = [[np.zeros(transfer.sent_rows, int) for transfer in each.plan.returns] for each in ranks]
    for number in range(len(ranks[0].plan.backward)):
        received, _ = exchange([each.plan.returns[number] for each in ranks], [each[number] for each in to_send])
        for each, buffer, outgoing in zip(ranks, received, to_send, strict=True):
            phase = each.plan.backward[number]
            if phase.round is not None:
                move(each.plan.rounds[phase.round].gradients, each.keys(phase) + 1, outgoing[number + 1])
            if phase.grad_return.relayed is not None:
                move(phase.grad_return.relayed, buffer, outgoing[number + 1], add=True)
            move(phase.grad_return.own, buffer, each.gradients, add=True)
    return ranks, log


@pytest.mark.parametrize("way", ["as planned", "as a ring", "with busy ports"])
def test_plans_compute_each_visible_pair_once_and_a_row_enters_a_node_once(way, monkeypatch):
    if way == "as a ring":
        monkeypatch.setattr(Needs, "is_fine_grained", True)
        monkeypatch.setattr(even, "_MIN_CHUNK_ROWS", 2)
    if way == "with busy ports":
        monkeypatch.setattr(rounds, "_BUSY_SENDER", 0.1)
        monkeypatch.setattr(rounds, "_BUSY_RECEIVER", 0.1)
    cpattn.clear_caches()
    rng = random.Random(way)
    for _ in range(120):
        problem = mask, layout, kv_layout, nodes, _ = random_problem(rng)
        dense = dense_mask(mask, layout.seq_len, kv_layout.seq_len)[:, 0].numpy()
        ranks, log = run_plans(problem, head_start=rng.random() < 0.3)
        needed, users = defaultdict(set), np.zeros(kv_layout.seq_len, int)
        for rank, each in enumerate(ranks):
            queries = layout.positions(rank).numpy()
            needed[nodes[rank]] |= set(dense[:, queries].any((0, 1)).nonzero()[0])
            users += dense[:, queries].any((0, 1)) & ~np.isin(np.arange(len(users)), each.own)
            for phases in (each.plan.forward, each.plan.backward):
                counts = np.zeros(dense[:, queries].shape, dtype=int)
                for block, keys in each.work(phases):
                    assert (block.keys.positions() == keys).all()
                    drawn = draw(block.bands, len(queries), len(keys), len(dense))
                    counts[:, :, keys] += drawn
                    if block.if_sorted is not None:
                        ascending = block.if_sorted.rows.numbers()
                        as_sorted = draw(block.if_sorted.bands, len(queries), len(keys), len(dense))
                        assert (np.diff(keys[ascending]) > 0).all() and (drawn[:, :, ascending] == as_sorted).all()
                assert (counts == dense[:, queries]).all(), problem
        for each in ranks:
            assert (each.gradients == (each.own + 1) * users[each.own]).all(), problem
        for node, keys in needed.items():
            own = {key for rank, each in enumerate(ranks) if nodes[rank] == node for key in each.own}
            crossed = [row for sender, to, rows in log if nodes[to] == node != nodes[sender] for row in rows]
            assert sorted(crossed) == sorted(keys - own), problem
    cpattn.clear_caches()


def rows_between_nodes(mask, layout, nodes):
    """What each rank sends, and what each receives."""
    _, log = run_plans(P2PProblem(mask, layout, layout, nodes, full_round=1))
    table = np.zeros((len(nodes), len(nodes)))
    for sender, receiver, rows in log:
        table[sender, receiver] += len(rows) * (nodes[sender] != nodes[receiver])
    return table.sum(1), table.sum(0)


def test_crossings_are_spread_over_a_nodes_ranks():
    nodes = tuple(rank // 4 for rank in range(16))
    for side in rows_between_nodes(Mask(causal=True), Layout.zigzag(4096, 16), nodes):
        assert (side.reshape(4, 4).max(1) <= 1.05 * side.reshape(4, 4).mean(1)).all()
    # All need the keys of rank 0, which would otherwise send them three times.
    sent, received = rows_between_nodes(
        Mask(bands=[(0, 4096, 0, 256, -4096, 4096)]), Layout.contiguous(4096, 16), nodes
    )
    assert sent[:4].tolist() == [192] * 4 and received[4:].tolist() == [64] * 12


@pytest.mark.parametrize(
    "full_round, peers", [(1, [[1], [0], [7], [6], [5], [4], [3]]), (10**6, [[0, 1], [6, 7], [4, 5], [3]])]
)
def test_causal_zigzag_keeps_the_ring_and_joins_small_rounds(full_round, peers):
    layout = Layout.zigzag(4096, 8)
    ring = p2p_plan(P2PProblem(Mask(causal=True), layout, layout, (0,) * 8, full_round), 2)
    fetches = [phase.fetch for phase in ring.forward[:-1]]
    assert [list(each.received) for each in fetches] == peers
    assert all(each.own_runs and not each.is_together and not each.is_collective for each in fetches)
    assert all(each.keys.is_one_run and each.remote.if_sorted is None for each in ring.rounds)


def test_stages_give_every_head_to_one_rank_with_its_key_head():
    for kv_heads in range(1, 7):
        for group, ranks, wanted in np.ndindex(6, 9, 4):
            group, ranks, wanted = group + 1, ranks + 1, wanted + 1
            stages, given = heads.stages(kv_heads * group, kv_heads, ranks, wanted), []
            for rank in range(ranks):
                mine, held = [], None
                for stage in stages:
                    q, new, done = (list(range(99)[part[rank]]) for part in stage)
                    assert not (new and held)
                    held = new or held
                    if q:
                        assert [head // group for head in q] == np.repeat(held, len(q) // len(held)).tolist()
                    assert done in ([], held)
                    held, mine = None if done else held, mine + q
                assert held is None
                given.append(mine)
            assert sum(given, []) == list(range(kv_heads * group))  # noqa: RUF017
            assert max(map(len, given)) - min(map(len, given)) <= 1
