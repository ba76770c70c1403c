"""The pretend GPU catches the faults that it is there for."""

from unittest import mock

import pytest
import torch

from cpattn.distributed.comm import Group, Message
from cpattn.planning.p2p import rank_plan
from cpattn_kernels.indexing import row_ops
from cpattn_kernels.indexing.rows import Rows
from support import cases
from support.cases import Case
from support.pretend_gpu import CUDA, DeviceMix, InFlight, pretend_gpu


def check_mixes():
    with pretend_gpu():
        x, on_host = torch.ones(1, 8, 1, 16, device=CUDA), torch.ones(1, 8, 1, 16)
        assert (x * torch.tensor(2.0)).device == CUDA and on_host.device.type == "cpu"
        for mix in (lambda: x + on_host, lambda: torch.cat([x, on_host]), x.numpy, lambda: on_host[x.long()]):
            with pytest.raises(DeviceMix):
                mix()
        with pytest.raises(RuntimeError, match="NCCL's _allgather_base_ got a CPU tensor"):
            Group.world().all_gather(on_host)
    with pretend_gpu(), mock.patch.object(row_ops, "upload", lambda values, device: torch.from_numpy(values)):
        x = torch.ones(1, 8, 1, 16, device=CUDA)
        with pytest.raises(DeviceMix, match=r"triton\.rows\.copy got a CPU tensor"):
            row_ops._copy(Rows([4, 0], [8, 4]), None, [x], [torch.empty_like(x)])


def test_it_catches_a_mix_of_devices(on_pretend_gpu):
    on_pretend_gpu(2, check_mixes, replay=False)


def check_buffers_in_flight():
    with pretend_gpu():
        group, x = Group.world(), torch.zeros(3, 8, device=CUDA)
        group.meet(CUDA)
        sent, received, other = x
        transfer = group.exchange([Message(1 - group.rank, sent)], [Message(1 - group.rank, received)])
        other += sent
        with pytest.raises(InFlight, match="add_ writes a buffer in flight"):
            sent += 1
        with pytest.raises(InFlight, match="sum reads a buffer in flight"):
            x[:, 3].sum()
        transfer.wait()
        assert not x.any()


def test_it_catches_a_touch_of_a_buffer_in_flight(on_pretend_gpu):
    on_pretend_gpu(2, check_buffers_in_flight, replay=False)


def ring_with_one_buffer():
    case = Case(64, dtype=torch.bfloat16, device="cuda")
    one_turn = mock.patch.object(rank_plan, "most_by_turn", lambda rows, turns: [max(rows, default=0)])
    with pretend_gpu(), cases.on_nodes(None, round_pairs=1), one_turn:
        try:
            cases.sharded(case, cases.context("p2p"))
        except InFlight as error:
            return str(error)


@pytest.mark.long
def test_it_catches_a_ring_that_reuses_a_buffer_too_early(on_pretend_gpu, ranks):
    pool = ranks(4, "interpreter")
    assert all(
        "_flash_attn_fwd reads a buffer in flight" in error for error in pool.run(ring_with_one_buffer, replay=False)
    )
    pool.close()  # its transfers were never waited for


def check_syncs():
    with pretend_gpu() as gpu:
        x = torch.ones(4, device=CUDA)
        waits = x[0].item, x.tolist, x.cpu, x.nonzero, lambda: x[x > 0], lambda: torch.tensor([1], device=CUDA)
        for wait in waits:
            gpu.forget()
            wait()
            assert len(gpu.syncs) == 1 and __name__ in gpu.syncs[0]
        gpu.forget()
        torch.ones(4).pin_memory().to(CUDA, non_blocking=True)
        assert gpu.syncs == []


def test_it_notes_each_wait_of_the_host(on_pretend_gpu):
    on_pretend_gpu(2, check_syncs)
