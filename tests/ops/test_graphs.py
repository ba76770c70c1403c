"""CUDA graphs: on a model of one in Triton's interpreter, and on the real thing under `-m gpu`."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import cpattn
from cpattn import DotProductAttention, InferenceParams, Mask
from cpattn_kernels.runtime import caches, gpu
from support import cases, graph_model
from support.cases import Case


def check_training_step(device):
    mask = Mask(causal=True, documents=[(0, 30), (35, 50)])
    backend = ("triton", None)[dist.get_rank()]
    case = Case(50, mask, heads=2, dim=16, dtype=torch.float16, backend=backend, device=device, sinks=True)
    static = case.inputs()
    with cases.unchecked():
        cases.local(case)
        with mock.patch.object(Case, "inputs", lambda case: static), graph_model.capture(device) as graph:
            results = cases.local(case)
    caches.clear()  # the graph's tables must outlive their plans
    for case.seed in (1, 2):
        for name, x in case.inputs().items():
            static[name].copy_(x)
        graph.replay()
        cases.assert_matches(case, results)


def test_a_training_step_replays_on_new_inputs(with_triton):
    with_triton(2, check_training_step)


def check_decoding_step(device):
    torch.manual_seed(0)
    paging, window = [({}, None), ({"is_paged": True, "page_size": 4}, (6, 0))][dist.get_rank()]
    layer = DotProductAttention(4, 16, 2, attn_mask_type="padding_causal", qkv_format="bshd", window_size=window)
    cache, mask = InferenceParams(2, 64, 2, 16, torch.float32, **paging), Mask(causal=True, window=window)

    def new_tokens(count):
        return [torch.randn(2, count, heads, 16).to(device) for heads in (4, 2, 2)]

    with cases.unchecked(), torch.no_grad():
        cache.pre_step({"a": 9, "b": 9})
        layer(*(history := new_tokens(9)), inference_params=cache)
        static, graph = new_tokens(1), None
        for step in range(8):
            order = [0, 1] if step < 5 else [1, 0]  # the sequences cross pages, and change places
            cache.pre_step({"ab"[row]: 1 for row in order})
            history = [torch.cat(pair, 1) for pair in zip(history, new_tokens(1), strict=True)]
            for buffer, whole in zip(static, history, strict=True):
                buffer.copy_(whole[order, -1:])
            if step < 2:
                with graph_model.capture(device) if step else nullcontext() as graph:
                    out = layer(*static, inference_params=cache)
            if graph is not None:
                graph.replay()
            want = cpattn.reference_attention(*history, mask)[order, -1:].flatten(2)
            torch.testing.assert_close(out, want, rtol=0, atol=1e-5)


def test_a_decoding_step_replays_as_the_sequences_grow(with_triton):
    with_triton(2, check_decoding_step)


def check_cold_capture(device):
    x = torch.ones(1, 9, 1, 16)
    with cases.unchecked():
        cpattn.attention(x, x, x, backend="triton")
        capturing = mock.patch.object(gpu, "is_capturing", lambda device: True)
        with capturing, pytest.raises(RuntimeError, match="Run the step once with the same mask"):
            cpattn.attention(x, x, x, Mask(window=(3, 1)), backend="triton")


@pytest.mark.slow
def test_capturing_a_new_mask_is_refused(ranks):
    pytest.importorskip("triton")
    ranks(2, "interpreter").run(check_cold_capture, "cpu")


@pytest.mark.parametrize("way", ["cu_seqlens", "padding mask", "jagged"])
def test_capturing_documents_that_a_replay_could_change_is_refused(way):
    x, offsets = torch.ones(8, 1, 8), torch.tensor([0, 3, 8])
    keywords = {"qkv_format": "thd", "cu_seqlens_q": offsets}
    if way == "padding mask":
        x, keywords = x[:, None], {"attention_mask": torch.zeros(1, 1, 1, 8, dtype=torch.bool)}
    if way == "jagged":
        x, keywords = torch.nested.nested_tensor_from_jagged(x, offsets), {}
    module = DotProductAttention(1, 8, attn_mask_type="padding_causal")
    module(x, x, x, **keywords)
    capturing = mock.patch.object(gpu, "is_capturing", lambda device: True)
    with capturing, pytest.raises(RuntimeError, match="a replay would keep today's documents"):
        module(x, x, x, **keywords)
