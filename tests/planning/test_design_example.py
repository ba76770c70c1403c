"""The worked example in docs/design.md has the planner's real numbers."""

import numpy as np

from cpattn import Layout, Mask
from cpattn.planning import cost
from cpattn.planning.blocks import pairs_of
from cpattn.planning.call_plan import PlanRequest, plan_call
from cpattn.planning.hardware.machine import MACHINES, Cluster
from cpattn.planning.needs import needs_of
from cpattn.planning.p2p.choice import schedule_of
from cpattn.planning.problem import Problem
from cpattn.sequence.layout import by_name, runs_of
from support import manual

K, NODES, H100 = 1024, (0,) * 4, MACHINES["h100"]
MASK = Mask(causal=True, cu_seqlens=[0, 48 * K, 56 * K, 64 * K])
LAYOUT = by_name("auto", 64 * K, 4, MASK, NODES)
SIZES = {"batch": 1, "heads": 32, "kv_heads": 8, "qk_dim": 128, "v_dim": 128, "element_size": 2}
PROBLEM = Problem(mask=MASK, layout=LAYOUT, kv_layout=LAYOUT, device_type="cuda", **SIZES)


def documented(heading):
    return {name: list(row.values()) for name, row in manual.table("design.md", f"### {heading}").items()}


def millions(pairs):
    return f"{pairs / 1e6:.0f}"


def test_the_layout():
    page, runs = (manual.DOCS / "design.md").read_text(), runs_of(LAYOUT)
    digits = "".join(map(str, runs.owners.repeat(runs.lengths // (2 * K))))
    assert f"{digits[:24]} {digits[24:28]} {digits[28:]}\n" in page
    contiguous = Layout.contiguous(64 * K, 4)
    assert "{}, {}, {} and {}".format(*map(millions, needs_of(MASK, contiguous, contiguous).work)) in page


def test_the_needs():
    needs, rows = needs_of(MASK, LAYOUT, LAYOUT), {}
    for rank in range(4):
        requests, _ = needs.requests_of(rank)
        work = np.bincount(requests.owner, needs.work_on(requests.wanted), minlength=4)
        work[rank] = needs.own_work[rank]
        rows[str(rank)] = [*map(millions, work), f"{needs.fetched[rank]:,}"]
    assert rows == documented("2. Needs")


def test_the_strategy():
    estimates = cost.estimates(PROBLEM, H100, NODES)
    rows = {each.name: [f"{each.seconds * 1e3:.1f}", f"{each.sent / 2**20:.0f}"] for each in estimates}
    assert rows == documented("3. Strategy")


def test_the_schedule():
    schedule = schedule_of(PROBLEM.ring(H100, NODES))

    def cell(rank, round_):
        hops, _ = schedule.hops_of(rank)
        by_sender = np.bincount(hops.sender, hops.rows * (hops.round == round_))
        return ", ".join(f"{rows:,.0f} from {sender}" for sender, rows in enumerate(by_sender) if rows)

    rows = {str(rank): [cell(rank, round_) for round_ in range(schedule.rounds)] for rank in range(4)}
    assert rows == documented("4. Schedule")


def test_the_plan():
    plan, rows = plan_call(PlanRequest(PROBLEM, "auto", None, 1, Cluster(NODES, H100))).inner, {}
    for name, phases in {"Forward": plan.forward, "Backward": plan.backward}.items():
        for phase in phases:
            returned = 0 if phase.grad_return is None else phase.grad_return.sent_rows
            remote = 0 if phase.round is None else pairs_of(plan.rounds[phase.round].remote)
            work = map(millions, (pairs_of(phase.local), remote))
            rows[f"{name} {phase.number}"] = [f"{phase.fetch.received_rows:,}", f"{returned:,}", *work]
    assert rows == documented("5. One rank's plan")
