"""A job ends cleanly, even if a thread of gloo is late in letting go of a tensor."""

import pytest

from support.commands import run

JOB = """
import faulthandler, threading, time
import cpattn, torch, torch.distributed as dist

is_held_by_gloo = threading.Event()


class Late(torch.Tensor):
    def __del__(self):
        if threading.current_thread() is not threading.main_thread():
            is_held_by_gloo.set()
            time.sleep(0.5)
            print("let go", flush=True)


def main():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    cpattn.ContextParallel().sharding(8)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    while not is_held_by_gloo.wait(0.1):
        dist.all_reduce(Late(3), async_op=True)
    dist.destroy_process_group()


faulthandler.dump_traceback_later(60, exit=True)
main()
"""


@pytest.mark.slow
def test_the_exit_waits_for_gloo_without_a_deadlock():
    assert "let go" in run("-c", JOB)
