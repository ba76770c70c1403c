"""The GPU's implementations of sparse attention: in Triton's interpreter, on cuDNN's model, and on the pretend GPU."""

from unittest import mock

import pytest
import torch

import cpattn
from cpattn import Mask
from cpattn_kernels.sparse import choice
from cpattn_kernels.sparse.interface import Request
from cpattn_kernels.sparse.triton import Triton
from support import flash_models, sparse
from support.pretend_gpu import CUDA, pretend_gpu, warm

SCENE = sparse.Scene(Mask(causal=True, documents=[(0, 5), (7, 14)]), 14, (((0, 5), (7, 14)),))
WIDE = {"q": (16, 576), "k": (1, 576)}


def lowered(tensors, device, dtype=torch.float16):
    return {name: x.to(device, dtype if x.is_floating_point() else None) for name, x in tensors.items()}


def check(name, tensors, options, device, backend):
    given = lowered(tensors, device)
    got = sparse.sharded(getattr(cpattn, name), SCENE, cpattn.ContextParallel(), given, options | {"backend": backend})
    sparse.assert_near(got, sparse.expected(name, SCENE, tensors, options), 3e-3)


def unchecked():
    return mock.patch.object(choice, "_mismatch", lambda kernels, request: None)


ATTENTION = {
    "GQA, with a choice for each key head": ({"q": (6, 24), "k": (2, 24), "v": (2, 40)}, (2, 70), {}),
    "two parts of a head, and dropout": (
        {"q": (2, 96), "k": (2, 96), "v": (2, 8)},
        (5,),
        {"dropout_p": 0.3, "seed": 1},
    ),
    "one wide head, in two tiles": ({"q": (24, 576), "k": (1, 576)}, (20,), {"v": None, "v_dim": 512}),
    "values that are a part of the key": ({"q": (4, 32), "k": (1, 32)}, (5,), {"v": None, "v_dim": 20}),
}


def check_attention(device, name):
    shapes, chosen, options = ATTENTION[name]
    tensors = sparse.drawn(SCENE, 0, **shapes) | {"indices": sparse.random_indices(SCENE, 0, *chosen)}
    with unchecked():
        check("sparse_attention", tensors, options, device, "triton")


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_in_triton(with_triton, name):
    with_triton(1, check_attention, name)


def check_indexer(device, choices, relu):
    tensors = sparse.drawn(SCENE, 0, index_q=(4, 80), index_k=(80,), weights=(4,), q=(4, 24), k=(2, 24))
    tensors["weights"] /= 8
    options = {"choices": choices, "relu": relu}
    whole_numbers = [tensors[name].mul(4).round() for name in ("index_q", "index_k", "weights")]
    with unchecked():
        indices = cpattn.select_keys(
            *(x.half().to(device) for x in whole_numbers), 3, SCENE.mask, **options, backend="triton"
        )
        assert torch.equal(indices.cpu(), sparse.select(SCENE, *whole_numbers, 3, **options))
        check("indexer_loss", tensors | {"indices": indices.cpu()}, options, device, "triton")
        check("indexer_loss", tensors, options | {"indices": None}, device, "triton")


@pytest.mark.parametrize(("choices", "relu"), [(1, True), (2, False)])
def test_the_indexer_in_triton(with_triton, choices, relu):
    with_triton(1, check_indexer, choices, relu)


def check_that_a_wrong_kernel_is_dropped(device):
    request, right = Request(torch.device(device), torch.float16, 2, 1, 1, 16, v_dim=16), Triton.backward
    assert choice.choose(request, "triton").name == "triton"
    cpattn.clear_caches()
    with (
        mock.patch.object(Triton, "backward", lambda *given: 1.1 * right(*given)),
        pytest.warns(RuntimeWarning, match="cpattn dropped backend 'triton'"),
        pytest.raises(ValueError, match="failed its check"),
    ):
        choice.choose(request, "triton")
    cpattn.clear_caches()


def test_a_kernel_is_tried_before_its_first_use(with_triton):
    with_triton(1, check_that_a_wrong_kernel_is_dropped)


def test_cudnn_on_its_model_with_sinks_a_window_and_pooled_keys():
    tensors = sparse.drawn(SCENE, 0, **WIDE, pooled_k=(1, 576)) | {"indices": sparse.random_indices(SCENE, 0, 5)}
    tensors["sinks"] = torch.arange(16.0).double() / 8
    with flash_models.modelled("cudnn_sparse"):
        options = {"v": None, "v_dim": 512, "group": 2, "window": Mask(window=(2, 0))}
        check("sparse_attention", tensors, options, "cpu", "cudnn_sparse")


def step(x, mask, sharding):
    index_k = cpattn.pool_keys(x["index_k"], 2, mask, sharding)
    indexer, grouping = (x["index_q"], index_k, None), {"group": 2, "pooled": True}
    indices = cpattn.select_keys(*indexer, 2, mask, sharding, **grouping, unfinished=True)
    out = cpattn.sparse_attention(x["q"], x["k"], None, indices, mask, sharding, v_dim=512, group=2)
    loss = cpattn.indexer_loss(*indexer, x["q"], x["k"], indices, mask, sharding, **grouping)
    return out + loss[:, :, None, None].to(out.dtype)


def check_on_the_pretend_gpu(extra):
    tensors, cp = sparse.drawn(SCENE, 0, **WIDE, index_q=(2, 16), index_k=(16,)), cpattn.ContextParallel()
    tensors |= {name: tensors[name].round() for name in ("index_q", "index_k")}  # so that rounding changes no choice

    def run(given):
        return sparse.sharded(lambda mask, sharding, **x: step(x, mask, sharding), SCENE, cp, given, {})

    want, dout = run(tensors), sparse.dout_for(SCENE, (16, 512))
    with pretend_gpu(extra=extra) as gpu, unchecked():
        given, dout = lowered(tensors, CUDA, torch.bfloat16), dout.to(CUDA)
        with mock.patch.object(sparse, "dout_for", lambda *_: dout):
            got = warm(gpu, cp, lambda: run(given))
        assert gpu.syncs == []
        assert gpu.launches["triton.sparse.dense_sums"] and gpu.launches["triton.sparse.sums_backward"]
        assert gpu.launches["sparse_attention_backward_wrapper" if extra else "triton.sparse.backward"]
        got = {name: x.cpu() for name, x in got.items()}
    sparse.assert_near(got, want, 0.02)


@pytest.mark.parametrize("extra", [True, False])
def test_a_warm_step_on_the_pretend_gpu_is_right_and_never_waits(on_pretend_gpu, extra):
    on_pretend_gpu(2, check_on_the_pretend_gpu, extra)
