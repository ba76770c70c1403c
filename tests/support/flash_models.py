"""Strict CPU models of the packed flash operators, put behind their real entry points.

A model refuses whatever the operator's source refuses or assumes, and repeats its silent faults. The
facts come from flash-attn 2.8.3 (`csrc/flash_attn/flash_api.cpp`), from which PyTorch's operator derives.
"""

import ast
import importlib.util
import math
import os
import sys
import types
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from itertools import pairwise
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from cpattn_kernels.backends.flash_attn_4 import FlashAttn4
from cpattn_kernels.backends.package import Package
from cpattn_kernels.dispatch import advice, dispatcher, selfcheck
from cpattn_kernels.dispatch.shape_history import ShapeHistory
from cpattn_kernels.runtime import caches, gpu, launch

from . import cudnn_model, flex_model, sparse_model
from .modelled_gpu import capability

# The released packages' own Python layers; `scripts/fetch-flash-attn` puts them there.
SOURCES = Path(os.environ.get("FLASH_ATTN_SOURCES", Path(__file__).parents[2] / ".venv" / "flash-attn"))
FILES = {
    "flash_attn_2": "flash_attn/flash_attn_interface.py",
    "flash_attn_3": "hopper/flash_attn_interface.py",
    "flash_attn_4": "flash_attn/cute/interface.py",
}
CALLS = []  # the window of each forward call
BATCHES = []  # the size of each call of flash-attn 4 without `cu_seqlens`
DETERMINISTIC = []  # for each backward call, whether the kernel was asked to be


class Packed:
    def __init__(self, q, k, v, cu_q, cu_k, max_q, max_k, scale, causal, left, right, softcap=0.0, version=2):
        assert q.dtype in (torch.float16, torch.bfloat16) and q.dtype == k.dtype == v.dtype
        assert q.ndim == 3 and k.shape[:2] == v.shape[:2] and q.shape[2] == k.shape[2] and q.shape[1] % k.shape[1] == 0
        if version == 4 and capability() > 9 and q.shape[2] > 128:
            assert (q.shape[2], v.shape[2]) in ((192, 128), (256, 256))
        else:
            assert k.shape == v.shape or (version == 4 and (q.shape[2], v.shape[2]) == (192, 128))
        assert q.shape[2] % 8 == 0 and q.shape[2] <= 256
        self.check_layout(q, k, v)
        for cu, rows, longest in ((cu_q, q, max_q), (cu_k, k, max_k)):
            assert cu.dtype == torch.int32 and cu.is_contiguous() and 2 <= len(cu) == len(cu_q) <= 65536
            assert cu[0] == 0 and cu[-1] == len(rows) and cu.diff().min() > 0 and cu.diff().max() <= longest
        assert type(max_q) is type(max_k) is type(left) is type(right) is int
        # ROCm's operator measures a stated edge from the top left corner.
        self.is_top_left = torch.version.hip is not None and max(left, right) >= 0
        right = 0 if causal else right
        if version == 2:
            assert max_q > 1, "the decoding path, which returns lse in another shape"
            left, right = (-1 if size >= max_k else size for size in (left, right))
            right = max_k if left >= 0 and right < 0 else right
        self.window, self.scale, self.group = (left, right), scale, q.shape[1] // k.shape[1]
        self.q, self.k, self.v, self.softcap = q, k, v, softcap
        self.segments = [
            (slice(*rows), slice(*keys))
            for rows, keys in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True)
        ]

    @staticmethod
    def check_layout(*tensors):
        for x in tensors:  # the kernels load 16 bytes at a time
            assert x.stride(2) == 1 and x.data_ptr() % 16 == 0 and x.stride(0) % 8 == 0 and x.stride(1) % 8 == 0

    def _segment(self, rows, keys):
        q = self.q[rows].transpose(0, 1).float()
        k, v = (x[keys].transpose(0, 1).float().repeat_interleave(self.group, 0) for x in (self.k, self.v))
        ahead = torch.arange(k.shape[1]) - torch.arange(q.shape[1]).unsqueeze(1)
        ahead -= 0 if self.is_top_left else k.shape[1] - q.shape[1]
        left, right = (math.inf if size < 0 else size for size in self.window)
        scores = q @ k.mT * self.scale
        scores = self.softcap * (scores / self.softcap).tanh() if self.softcap else scores
        return q, k, v, scores.masked_fill((ahead < -left) | (ahead > right), -math.inf)

    def forward(self):
        CALLS.append(self.window)
        out, lse = self.q.new_empty(*self.q.shape[:2], self.v.shape[2]), torch.empty(self.q.shape[1], len(self.q))
        for rows, keys in self.segments:
            _, _, v, scores = self._segment(rows, keys)
            out[rows] = (scores.softmax(2).nan_to_num().to(out.dtype).float() @ v).transpose(0, 1)
            lse[:, rows] = scores.logsumexp(2).nan_to_num(neginf=math.inf)  # a row without keys gives +inf
        return out, lse

    def backward(self, dout, out, lse, deterministic, grads=None, dlse=None):
        DETERMINISTIC.append(deterministic)
        assert self.group == 1 or self.k.shape == self.v.shape or capability() > 9
        assert dlse is None or ((dlse.shape, dlse.dtype) == (lse.shape, lse.dtype) and dlse.is_contiguous())
        assert (
            dout.shape == out.shape == (*self.q.shape[:2], self.v.shape[2]) and dout.dtype == out.dtype == self.q.dtype
        )
        assert lse.shape == (self.q.shape[1], len(self.q)) and lse.dtype == torch.float32 and lse.is_contiguous()
        dq, dk, dv = grads or [torch.empty_like(x) for x in (self.q, self.k, self.v)]
        assert (dq.shape, dk.shape, dv.shape) == (self.q.shape, self.k.shape, self.v.shape)
        self.check_layout(dout, out, dq, dk, dv)
        for rows, keys in self.segments:
            q, k, v, scores = self._segment(rows, keys)
            upstream, final = (x[rows].transpose(0, 1).float() for x in (dout, out))
            weights = (scores - lse[:, rows, None]).exp()
            delta = (upstream * final).sum(2, keepdim=True) - (0 if dlse is None else dlse[:, rows, None])
            dscores = weights * (upstream @ v.mT - delta) * self.scale
            if self.softcap:
                dscores *= 1 - (scores / self.softcap).clamp_min(-1).square()
            dq[rows] = (dscores @ k).transpose(0, 1)
            for into, grad in ((dk, dscores.mT @ q), (dv, weights.mT @ upstream)):
                into[keys] = grad.unflatten(0, (-1, self.group)).sum(1).transpose(0, 1)
        return dq, dk, dv


def _torch_flash(stack):
    def forward(
        q,
        k,
        v,
        cu_q,
        cu_k,
        max_q,
        max_k,
        dropout,
        causal,
        debug,
        *,
        scale,
        window_size_left,
        window_size_right,
    ):
        assert not dropout and not debug
        model = Packed(q, k, v, cu_q, cu_k, max_q, max_k, scale, causal, window_size_left, window_size_right)
        return (
            *model.forward(),
            torch.empty(2, dtype=torch.uint64),
            torch.empty((), dtype=torch.uint64),
            q.new_empty(0),
        )

    def backward(dout, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, causal, state, _, *, scale, **window):
        assert not dropout and (state.dtype, state.shape) == (
            (torch.int64, ()) if torch.version.hip else (torch.uint64, (2,))
        )
        window = window["window_size_left"], window["window_size_right"]
        model = Packed(q, k, v, cu_q, cu_k, max_q, max_k, scale, causal, *window)
        is_strict = not torch.is_deterministic_algorithms_warn_only_enabled()
        return model.backward(dout, out, lse, torch.are_deterministic_algorithms_enabled() and is_strict)

    library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")
    stack.enter_context(mock.patch("torch.backends.cuda.is_flash_attention_available", lambda: True))


def _load(name):
    spec = importlib.util.spec_from_file_location(name, SOURCES / FILES[name])
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _flash_attn_2(stack, loaded=[]):  # noqa: B006 (its operators can be registered only once)
    def forward(q, k, v, out, cu_q, cu_k, used, pad, pages, slopes, max_q, max_k, dropout, scale, zero, *rest):
        causal, left, right, softcap, debug, _ = rest
        assert out is used is pad is pages is slopes is None and not (dropout or debug)
        return (
            *Packed(q, k, v, cu_q, cu_k, max_q, max_k, scale, causal, left, right, softcap).forward(),
            q.new_empty(0),
            torch.empty(2),
        )

    def backward(dout, q, k, v, out, lse, dq, dk, dv, cu_q, cu_k, slopes, max_q, max_k, dropout, scale, zero, *rest):
        causal, left, right, softcap, deterministic, _, _ = rest
        assert slopes is None and not dropout
        model = Packed(q, k, v, cu_q, cu_k, max_q, max_k, scale, causal, left, right, softcap)
        return *model.backward(dout, out, lse, deterministic, (dq, dk, dv)), torch.empty(0)

    if not loaded:
        sys.modules["flash_attn_2_cuda"] = types.SimpleNamespace(varlen_fwd=forward, varlen_bwd=backward)
        loaded.append(module := _load("flash_attn_2"))
        del sys.modules["flash_attn_2_cuda"]
        for operator in (module._flash_attn_varlen_forward, module._flash_attn_varlen_backward):
            operator.register_kernel("cpu")(operator._init_fn)
    return loaded[0]


def _flash_attn_3(stack):
    def forward(q, k, v, k_new, v_new, qv, out, cu_q, cu_k, cu_new, used_q, used_k, max_q, max_k, *rest):
        *unused, scale, causal, left, right, chunk, softcap, _, metadata, splits, _, _ = rest
        assert all(x is None for x in (k_new, v_new, qv, out, cu_new, used_q, used_k, metadata, *unused))
        assert len(unused) == 9 and not chunk and splits == 1
        return *Packed(q, k, v, cu_q, cu_k, max_q, max_k, scale, causal, left, right, softcap, 3).forward(), None, None

    def backward(dout, q, k, v, out, lse, dq, dk, dv, cu_q, cu_k, used_q, used_k, max_q, max_k, *rest):
        scale, causal, left, right, softcap, deterministic, _ = rest
        assert used_q is used_k is None and not (deterministic and q.shape[2] > 192)
        model = Packed(q, k, v, cu_q, cu_k, max_q, max_k, scale, causal, left, right, softcap, 3)
        return *model.backward(dout, out, lse, deterministic, (dq, dk, dv)), None

    names = ["flash_attn_3", "flash_attn_3._C"]
    sys.modules.update(dict.fromkeys(names, mock.Mock()))
    module = _load("flash_attn_3")
    for name in names:
        del sys.modules[name]
    module.flash_attn_3_cuda = types.SimpleNamespace(fwd=forward, bwd=backward)
    return module


@cache
def _parsed(name):
    return ast.parse((SOURCES / FILES[name]).read_text())


def _flash_attn_4(stack):
    """Its Python layer is the compiler's front end, so only the entries' parameters are the real ones."""
    tree = _parsed("flash_attn_4")

    def entry(name, run):
        arguments = next(node.args for node in tree.body if getattr(node, "name", None) == name)
        names = [argument.arg for argument in arguments.args]

        def call(*values, **keywords):
            assert set(keywords) <= set(names[len(values) :])
            given = dict(zip(names, values, strict=False)) | keywords
            return _run_flash_attn_4(run, **given)

        return call

    def forward(model, return_lse, disable_scheduler_metadata=False):
        return *model.forward(), None, None, None

    def backward(model, out, dout, lse, deterministic, dlse=None):
        return model.backward(dout, out, lse, deterministic, dlse=dlse)

    return types.SimpleNamespace(
        _flash_attn_fwd=entry("_flash_attn_fwd", forward), _flash_attn_bwd=entry("_flash_attn_bwd", backward)
    )


def _run_flash_attn_4(run, q, k, v, softmax_scale, causal, softcap, **given):
    window = [given.pop(f"window_size_{side}", -1) for side in ("left", "right")]
    segments = [given.pop(name, None) for name in ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")]
    if q.ndim == 3:
        return run(Packed(q, k, v, *segments, softmax_scale, causal, *window, softcap, 4), **given)

    # A batch is modelled as its rows end to end.
    assert segments == [None] * 4 and all(given[name].is_contiguous() for name in ("lse", "dlse") if name in given)
    BATCHES.append(batch := len(q))
    bounds = [torch.arange(batch + 1, dtype=torch.int32) * x.shape[1] for x in (q, k)]
    flat = [x.flatten(0, 1) for x in (q, k, v)]
    model = Packed(*flat, *bounds, q.shape[1], k.shape[1], softmax_scale, causal, *window, softcap, 4)
    given |= {name: given[name].flatten(0, 1) for name in ("out", "dout") if name in given}
    given |= {name: given[name].transpose(0, 1).flatten(1).contiguous() for name in ("lse", "dlse") if name in given}

    def as_batch(x):
        if x is None or x.ndim == 3:
            return x if x is None else x.unflatten(0, (batch, -1))
        return x.unflatten(1, (batch, -1)).transpose(0, 1).contiguous()

    return [as_batch(x) for x in run(model, **given)]


INSTALLERS = {  # each returns the module of its package, if it has one
    "flash_attn_2": _flash_attn_2,
    "flash_attn_3": _flash_attn_3,
    "flash_attn_4": _flash_attn_4,
    "torch_flash": _torch_flash,
    "cudnn": cudnn_model.install,
    "cudnn_flex": flex_model.install,
    "cudnn_sparse": sparse_model.install,
}


def available(name):
    return name not in FILES or (SOURCES / FILES[name]).exists()


def forget_choices():
    caches.clear()
    advice._WARNED.clear()
    dispatcher._PACKED_JOBS.clear()
    dispatcher._SHAPES = ShapeHistory()


def _checked_by_the_first_rank():
    """A backend's check at first use has fixed inputs, so the other ranks of a pool would only repeat it."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        return nullcontext()
    return mock.patch.object(selfcheck, "Check", lambda request: types.SimpleNamespace(mismatch=lambda backend: None))


@contextmanager
def installed(modules):
    """Of the optional packages, just those of these backends seem to be installed, with these modules."""

    def missing(self):
        return None if self.name in modules else f"{self.distribution} is not installed"

    with (
        mock.patch.object(Package, "module", property(lambda self: modules[self.name])),
        mock.patch.object(Package, "missing", missing),
        mock.patch.object(FlashAttn4, "_is_recent", True),
        _checked_by_the_first_rank(),
    ):
        forget_choices()
        try:
            yield
        finally:
            forget_choices()


@contextmanager
def modelled(name, major=9):
    """Make CPU tensors look like those of an H100 on which backend `name` is installed."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(gpu, "capability", lambda device: major))
        stack.enter_context(mock.patch.object(launch, "is_installed", lambda: False))
        stack.enter_context(installed({name: INSTALLERS[name](stack)}))
        yield
