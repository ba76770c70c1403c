"""Real NCCL. With too few GPUs the ranks share one, and talk over loopback as if each had its own host."""

from unittest import mock

import pytest
import torch

import cpattn
from cpattn import Mask
from cpattn.distributed import comm
from support import cases, graph_model
from support.cases import Case

pytestmark = pytest.mark.gpu
PACKED = Mask(causal=True, cu_seqlens=[0, 1200, 1300, 1310, 2051])


@pytest.mark.parametrize("strategy", cases.STRATEGIES)
def test_every_strategy(ranks, strategy):
    for mask in (Mask(causal=True), Mask(causal=True, window=(200, 0)), PACKED):
        case = Case(2051, mask, heads=8, dim=128, dtype=torch.bfloat16, device="cuda", layout="balanced")
        ranks(4, "nccl").run(cases.check, case, strategy)


def check_warm_step():
    sharding = cases.context("p2p").sharding(2051, mask=PACKED)
    whole = Case(2051, heads=8, dim=128, dtype=torch.bfloat16, device="cuda").inputs()
    q, k, v, dout = (sharding.shard(whole[name], 1) for name in ("q", "k", "v", "dout"))

    def step():
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        return torch.autograd.grad(cpattn.attention(*leaves, PACKED, sharding), leaves, dout)

    want = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with mock.patch.object(comm, "CHECKED_CALLS", 0):
            step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with graph_model.capture("cuda") as graph:
        got = step()
    graph.replay()
    torch.testing.assert_close(got, want)


def test_a_warm_step_makes_no_sync_and_can_be_captured(ranks):
    ranks(4, "nccl").run(check_warm_step)
