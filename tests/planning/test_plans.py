"""Layouts and plans against dense masks, with no process group."""

import pickle
import random
from collections import defaultdict

import numpy as np
import pytest
import torch

import cpattn
from cpattn import Layout, Mask
from cpattn.planning import cut_schedule, heads, plan, ring_schedule
from cpattn.planning.needs import Needs
from cpattn.reference import dense_mask
from cpattn.sequence.layout import by_name
from support.cases import LAYOUTS, random_mask
from support.dense import draw

CPU = torch.device("cpu")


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
    return plan.RingProblem(mask, layout, kv_layout, tuple(nodes), full_round=rng.choice([1, 100, 10**6]))


class Rank:
    """Runs a plan on the positions of the keys in place of the keys."""

    def __init__(self, problem, rank, head_start):
        self.plan = plan.p2p_plan(problem, rank, head_start, is_for_cpu=rank % 2 == 0)
        self.own = problem.kv_layout.positions(rank).numpy()
        self.held = [np.full(each.rows, -1) for each in self.plan.rounds]

    def sends(self, phase):
        for hop in self.plan.forward[phase].fetches:
            for outflow in hop.outflows:
                source = self.held[hop.round] if outflow.is_relayed else self.own
                packed = source[outflow.packed.index(CPU).numpy()]
                parts = [
                    (peer, (packed if is_packed else source)[rows].copy()) for peer, rows, is_packed in outflow.parcels
                ]
                assert (np.concatenate([rows for _, rows in parts]) == source[outflow.rows.index(CPU).numpy()]).all()
                yield from parts

    def work(self, phases):
        for phase in phases:
            yield phase.local, self.own
            if phase.round is not None:
                step, held = self.plan.rounds[phase.round], self.held[phase.round]
                keys = held[step.sort.index(CPU).numpy()]
                assert (keys[step.unsort.index(CPU).numpy()] == held[: len(keys)]).all()
                yield step.remote, keys


def run_plans(problem, head_start=False):
    """The ranks after forward, and every message as (sender, receiver, positions)."""
    ranks = [Rank(problem, rank, head_start) for rank in range(len(problem.nodes))]
    log = []
    for phase in range(len(ranks[0].plan.forward)):
        posted = defaultdict(list)
        for sender, each in enumerate(ranks):
            for receiver, rows in each.sends(phase):
                assert sender != receiver and len(rows) and (rows >= 0).all()
                posted[sender, receiver].append(rows)
                log.append((sender, receiver, rows))
        for receiver, each in enumerate(ranks):
            for hop in each.plan.forward[phase].fetches:
                for sender, rows, _ in hop.arrivals:
                    assert len(posted[sender, receiver][0]) == rows.stop - rows.start
                    each.held[hop.round][rows] = posted[sender, receiver].pop(0)
        assert not any(posted.values())
    return ranks, log


@pytest.mark.parametrize("way", ["as planned", "as a ring", "with busy ports"])
def test_plans_compute_each_visible_pair_once_and_a_row_enters_a_node_once(way, monkeypatch):
    if way == "as a ring":
        monkeypatch.setattr(Needs, "is_finely_dealt", True)
        monkeypatch.setattr(ring_schedule, "_LEAST_STRIPE", 2)
    if way == "with busy ports":
        monkeypatch.setattr(cut_schedule, "_BUSY_PORT", 0.1)
    cpattn.clear_caches()
    rng = random.Random(way)
    for _ in range(120):
        problem = mask, layout, kv_layout, nodes, _ = random_problem(rng)
        dense = dense_mask(mask, layout.seq_len, kv_layout.seq_len)[:, 0].numpy()
        ranks, log = run_plans(problem, head_start=rng.random() < 0.3)
        needed = defaultdict(set)
        for rank, each in enumerate(ranks):
            queries = layout.positions(rank).numpy()
            needed[nodes[rank]] |= set(dense[:, queries].any((0, 1)).nonzero()[0])
            for phases in (each.plan.forward, each.plan.backward):
                counts = np.zeros(dense[:, queries].shape, dtype=int)
                for block, keys in each.work(phases):
                    assert (block.keys.positions() == keys).all()
                    counts[:, :, keys] += draw(block.bands, len(queries), len(keys), len(dense))
                assert (counts == dense[:, queries]).all(), problem
        for node, keys in needed.items():
            own = {key for rank, each in enumerate(ranks) if nodes[rank] == node for key in each.own}
            crossed = [row for sender, to, rows in log if nodes[to] == node != nodes[sender] for row in rows]
            assert sorted(crossed) == sorted(keys - own), problem
    cpattn.clear_caches()


def rows_between_nodes(mask, layout, nodes):
    """What each rank sends, and what each receives."""
    _, log = run_plans(plan.RingProblem(mask, layout, layout, nodes, full_round=1))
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
    ring = plan.p2p_plan(plan.RingProblem(Mask(causal=True), layout, layout, (0,) * 8, full_round), 2)
    assert [sorted({each.peer for each in hop.arrivals}) for phase in ring.forward for hop in phase.fetches] == peers
    assert all(each.sort.is_one_run for each in ring.rounds)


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
