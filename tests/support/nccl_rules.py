"""Recording a rank's `torch.distributed` calls, and replaying all ranks' under NCCL's stricter rules.

The replay gives each rank one queue, as `CUDA_DEVICE_MAX_CONNECTIONS=1` does, and blocking sends: a
call ends only when every peer has reached the matching call, and nothing behind it can start.
"""

import sys
import traceback
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist

GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_USED = set()  # groups that have seen a collective
CALLS = []
_BUSY = []  # those of `CALLS` that may not have been waited for


@dataclass
class Call:
    kind: str
    group: tuple  # its name and its global ranks
    sends: list  # (global rank, bytes)
    receives: list
    faults: list = field(default_factory=list)
    waited: bool = False


class _Work:
    def __init__(self, call, works, inputs):
        self.call, self.works = call, works
        self.inputs = [(x, x._version) for x in inputs if not x.is_inference()]

    def wait(self, *timeout):
        for work in self.works:
            work.wait(*timeout)
        if any(x._version != version for x, version in self.inputs):
            self.call.faults.append("a buffer changed while it was being sent")
        self.call.waited, self.works, self.inputs = True, [], []
        return True


def _log(kind, group, sends, receives, tensors):
    ranks = dist.get_process_group_ranks(group)
    key = group.group_name, tuple(ranks)
    call = Call(kind, key, *([(ranks[peer], size) for peer, size in side] for side in (sends, receives)))
    if not all(x.is_contiguous() for x in tensors):
        call.faults.append("a buffer is not dense")
    _BUSY[:] = [other for other in _BUSY if not other.waited] if CALLS else []
    if any(other.group != key for other in _BUSY):
        call.faults.append("another group is still busy")
    if kind != "p2p":
        _USED.add(key)
    elif key not in _USED:
        call.faults.append("a batch of sends is the group's first call")
    CALLS.append(call)
    _BUSY.append(call)
    return call


def _is_inside(function):
    return any(frame.f_code.co_name == function for frame, _ in traceback.walk_stack(None))


def record():
    """Wrap the calls of `torch.distributed` that cpattn may make, and return the list that they log to."""
    batch = dist.batch_isend_irecv

    def logged_batch(operations):
        sent = [each for each in operations if each.op is dist.isend]
        sides = [sent, [each for each in operations if each.op is dist.irecv]]
        sends, receives = ([(each.group_peer, each.tensor.nbytes) for each in side] for side in sides)
        call = _log("p2p", operations[0].group, sends, receives, [each.tensor for each in operations])
        if any(each.tag or each.peer == dist.get_rank() for each in operations):
            call.faults.append("a tag, or a send to oneself")
        return [_Work(call, batch(operations), [each.tensor for each in sent])]  # one work for all, as NCCL

    def logged_gather(start, group, output, source):
        sizes = [(peer, source.nbytes) for peer in range(group.size())]
        call = _log("poll" if _is_inside("poll") else "all_gather", group, sizes, sizes, [output, source])
        return _Work(call, [start()], [source])

    def logged_all_to_all(start, group, output, source, *splits):
        receives, sends = ([(peer, n * source.element_size()) for peer, n in enumerate(side)] for side in splits)
        call = _log("connect" if _is_inside("_connect") else "all_to_all", group, sends, receives, [output, source])
        return _Work(call, [start()], [source])

    def wrap(owner, name, logged):
        real = getattr(owner, name)

        def call(*arguments, **keywords):
            start = partial(real, *arguments, **keywords)
            if sys._getframe(1).f_globals["__name__"] != "cpattn.distributed.comm":  # FSDP's, for example
                return start()
            return logged(start, keywords["group"], *arguments) if owner is dist else logged(start, *arguments[:-1])

        setattr(owner, name, call)

    dist.batch_isend_irecv = logged_batch
    wrap(dist, GATHER, logged_gather)
    wrap(dist, "all_to_all_single", logged_all_to_all)
    wrap(dist.ProcessGroup, "_allgather_base", logged_gather)  # these two take a timeout
    wrap(dist.ProcessGroup, "alltoall_base", logged_all_to_all)
    return CALLS


def stage_through_host():
    """Let gloo stand in for NCCL, for ranks that share a GPU."""

    class Staged:
        def __init__(self, works, copies):
            self.works, self.copies = works, copies

        def wait(self, *timeout):
            for work in self.works:
                work.wait(*timeout)
            for target, source in self.copies:
                target.copy_(source)

    def collective(real):
        def call(output, source, *splits, **keywords):
            host = torch.empty_like(output, device="cpu")
            return Staged([real(host, source.cpu(), *splits, **keywords)], [(output, host)])

        return call

    def batch(operations, real=dist.batch_isend_irecv):
        hosts = [dist.P2POp(x.op, x.tensor.cpu(), group=x.group, group_peer=x.group_peer) for x in operations]
        pairs = zip(operations, hosts, strict=True)
        return [Staged(real(hosts), [(x.tensor, host.tensor) for x, host in pairs if x.op is dist.irecv])]

    dist.batch_isend_irecv, dist.all_to_all_single = batch, collective(dist.all_to_all_single)
    setattr(dist, GATHER, collective(getattr(dist, GATHER)))
    dist.get_backend_config = lambda group: "cpu:gloo,cuda:nccl"


def replay(logs):
    """Raise AssertionError if the calls, one list per global rank, would hang or fail under NCCL."""
    for rank, log in enumerate(logs):
        for call in log:
            assert not call.faults, f"rank {rank}: {call}"
            assert call.waited, f"rank {rank} never waits for {call}"
    queues = [[Call(c.kind, c.group, list(c.sends), list(c.receives)) for c in log] for log in logs]
    while any(queues):
        moved = False
        for rank, queue in enumerate(queues):
            call = queue[0] if queue else None
            for peer, size in list(call.sends) if call else ():
                other = queues[peer][0] if queues[peer] else None
                if other is None or (other.kind, other.group) != (call.kind, call.group):
                    continue
                if receive := next((each for each in other.receives if each[0] == rank), None):
                    assert receive[1] == size, f"rank {rank} sends {size} bytes, rank {peer} expects {receive[1]}"
                    call.sends.remove((peer, size))
                    other.receives.remove(receive)
                    moved = True
        for queue in queues:
            if queue and not queue[0].sends and not queue[0].receives:
                queue.pop(0)
                moved = True
        assert moved, f"deadlock at {[queue[:1] for queue in queues]}"


def payload(log):
    """The calls but for the checks of agreement, and a group's first greetings."""
    return [call for call in log if call.kind not in ("poll", "connect")]


def bytes_sent(log, rank):
    return sum(size for call in payload(log) for peer, size in call.sends if peer != rank)
