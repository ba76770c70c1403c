"""gloo as NCCL. The buffers of each of cpattn's transfers are in flight until it is waited for."""

from unittest import mock

import torch.distributed as dist

from cpattn.distributed import comm


def install(gpu, stack):
    post = comm.Group._post

    def post_and_track(group, *arguments, **keywords):
        gpu.posting = buffers = []  # `operators.py` sees them
        try:
            pending = post(group, *arguments, **keywords)
        finally:
            gpu.posting = None
        gpu.flights[id(buffers)] = buffers

        def land(result):
            del gpu.flights[id(buffers)]
            return result

        return pending.then(land)

    stack.enter_context(mock.patch.object(comm.Group, "_post", post_and_track))
    stack.enter_context(mock.patch.object(dist, "get_backend_config", lambda group=None: "cuda:nccl"))
    stack.enter_context(mock.patch.object(comm, "_STATES", type(comm._STATES)()))  # which have the groups' backends
