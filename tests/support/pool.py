"""Long-lived ranks that run test functions. Every run's transfers are replayed under NCCL's rules."""

import gc
import multiprocessing
import os
import pickle
import signal
import tempfile
import time
import traceback
import warnings
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import wait
from multiprocessing.forkserver import ForkServer
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from . import interpreter, nccl_rules

_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = ["torch", "torch._dynamo", "torch.distributed.fsdp", "pytest", "cpattn", "support.cases"]
# Ranks are forked from a process that has imported all they need. Triton reads TRITON_INTERPRET at import, so the
# ranks that use its interpreter have a server of their own.
_SERVERS = {"compiled": ForkServer(), "interpreted": ForkServer()}


def preload(server, modules):
    """Import these once for all ranks, before the server's first pool starts. Those that are missing are skipped."""
    _SERVERS[server].set_forkserver_preload([*_PRELOADED, *modules])


for _server in _SERVERS:
    preload(_server, [])


def _serve(rank, size, device, store, pipe):
    gc.freeze()  # accelerate and Megatron collect garbage often, and would walk all that was imported each time
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    # NCCL refuses two ranks on one GPU. There the real kernels run, and transfers go through the host.
    staged = device == "cuda" and torch.cuda.device_count() < size
    if device == "nccl" and torch.cuda.device_count() < size:  # it allows that between hosts
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    on_gpu = device in ("cuda", "nccl")
    if on_gpu:
        torch.cuda.set_device(rank % torch.cuda.device_count())
    backend = "nccl" if on_gpu and not staged else "gloo"
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=120), size, rank)
    if device == "interpreter":
        interpreter.start()
    if device != "cpu":  # a fallback must not pass for our own kernels
        warnings.filterwarnings("error", "cpattn dropped")
    if staged:
        nccl_rules.stage_through_host()
    log = nccl_rules.record()
    while (job := pickle.loads(pipe.recv_bytes())) is not None:
        function, arguments, keywords = job
        log.clear()
        try:
            reply = None, function(*arguments, **keywords), log
        except BaseException:
            reply = traceback.format_exc(), None, log
        pipe.send_bytes(pickle.dumps(reply))


class Pool:
    """It starts its ranks when it needs them, and again after `close`."""

    def __init__(self, size, device="cpu"):
        self._size, self._device, self.closed = size, device, True

    def _start(self):
        size, device = self._size, self._device
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes, self.closed = [], [], False
        is_interpreted = device == "interpreter"
        server = _SERVERS["interpreted" if is_interpreted else "compiled"]
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe()
            arguments = rank, size, device, f"{self._folder.name}/store", theirs
            self._processes.append(_CONTEXT.Process(target=_serve, args=arguments))
            with (
                mock.patch.dict(os.environ, {"TRITON_INTERPRET": "1"} if is_interpreted else {}),
                mock.patch("multiprocessing.forkserver.connect_to_new_process", server.connect_to_new_process),
            ):
                self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def _signal(self, number):
        for process in self._processes:
            if process.is_alive():
                os.kill(process.pid, number)

    def run(self, function, *arguments, replay=True, **keywords):
        """Call `function` on every rank and return the results. `self.logs` holds each rank's transfers."""
        if self.closed:
            self._start()
        self._signal(signal.SIGCONT)
        replies, deadline = {}, time.monotonic() + 300
        try:
            for pipe in self._pipes:
                pipe.send_bytes(pickle.dumps((function, arguments, keywords)))
            while waiting := [pipe for pipe in self._pipes if pipe not in replies]:
                ready = wait(waiting, deadline - time.monotonic())
                assert ready, f"ranks {[self._pipes.index(pipe) for pipe in waiting]} hang"
                for pipe in ready:
                    error, *replies[pipe] = pickle.loads(pipe.recv_bytes())
                    assert error is None, f"on rank {self._pipes.index(pipe)}:\n{error}"
        except BaseException:
            self.close()  # the others may be stuck in a transfer
            raise
        results, self.logs = zip(*(replies[pipe] for pipe in self._pipes), strict=True)
        # Every process group has threads that poll for as long as it lives, and hundreds would choke the machine.
        self._signal(signal.SIGSTOP)
        threads = Path(f"/proc/{self._processes[0].pid}/task").glob("*/comm")
        with suppress(OSError):  # a thread may end meanwhile
            if sum("gloo" in thread.read_text() for thread in threads) > 50:
                self.close()
        if replay:
            nccl_rules.replay(self.logs)
        return list(results)

    def close(self):
        if self.closed:
            return
        self.closed = True
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()
