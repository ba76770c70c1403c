"""On a GPU, `cpattn bench` times calls as a job makes them, and gives PyTorch's ring each of its kernels."""

import argparse
from unittest import mock

import torch

from cpattn import Mask
from cpattn.cli.bench import baselines
from cpattn.cli.bench.strategies import Comparison
from cpattn.cli.workload import Workload
from support.pretend_gpu import CUDA, pretend_gpu

LOAD = Workload("causal", Mask(causal=True), "auto", 1, 32, heads=2, kv_heads=1, dim=16, dtype=torch.bfloat16)


def check_timed_calls():
    with pretend_gpu() as gpu:
        step = Comparison(argparse.Namespace(replay=None, a2a_size=None, backend=None), LOAD, CUDA).step("p2p")
        step()  # the warm-up
        gpu.forget()
        step()
        assert gpu.syncs == [] and gpu.launches["_flash_attn_bwd"]


def test_no_timed_call_is_a_checked_one(on_pretend_gpu):
    on_pretend_gpu(2, check_timed_calls)


def check_rings():
    """On meta tensors, whose operators check their arguments."""
    with pretend_gpu():
        kernels = baselines._ring_kernels(LOAD, CUDA)
    with mock.patch.object(baselines, "_ring_kernels", lambda load, device: kernels):
        steps = baselines.pytorch_rings(LOAD, torch.device("meta"))
    return {name: [tuple(grad.shape) for grad in step()[:3]] for name, step in steps.items()}


def test_pytorchs_ring_also_runs_around_cudnn(on_pretend_gpu):
    shapes = [(1, 2, 16, 16), (1, 1, 16, 16), (1, 1, 16, 16)]
    assert on_pretend_gpu(2, check_rings, replay=False)[0] == {"pytorch_ring": shapes, "pytorch_ring_cudnn": shapes}
