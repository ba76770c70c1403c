"""flash-attn's functions inside `context_parallel`. They have the released signatures, and no kernel behind them."""

import ast
import importlib
import inspect
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

import cpattn
from cpattn import Mask
from support import flash_models
from support.ported import assert_equal, compare, randoms

SEQ, BOUNDS, KEY_BOUNDS = 23, [0, 4, 15, 23], [0, 6, 12, 23]
MODULES = {2: "flash_attn.flash_attn_interface", 3: "flash_attn_interface", 4: "flash_attn.cute.interface"}
pytestmark = pytest.mark.skipif(not flash_models.available("flash_attn_4"), reason="needs scripts/fetch-flash-attn")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each version's public functions, as packages that can be imported."""
    root = tmp_path_factory.mktemp("flash")
    (root / "flash_attn" / "cute").mkdir(parents=True)
    (root / "flash_attn" / "__init__.py").touch()
    for version, name in MODULES.items():
        tree = ast.parse((flash_models.SOURCES / flash_models.FILES[f"flash_attn_{version}"]).read_text())
        functions = [ast.unparse(node) for node in tree.body if getattr(node, "name", "").startswith("flash_attn_")]
        text = "\n".join(["from __future__ import annotations", *functions])
        Path(root, *name.split(".")).with_suffix(".py").write_text(text)
    return str(root)


@contextmanager
def importable(folder):
    def take_out():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("flash_attn")}

    before = take_out()
    with mock.patch.object(sys, "path", [folder, *sys.path]):
        yield
    take_out()
    sys.modules.update(before)


def check_version(folder, version):
    cu, cu_keys = (torch.tensor(each, dtype=torch.int32) for each in (BOUNDS, KEY_BOUNDS))
    slopes, sinks = torch.tensor([0.5, 0.25, 0.1, 0.0]), randoms((4,))[0].requires_grad_()
    batched = randoms((2, SEQ, 4, 8), (2, SEQ, 2, 8), (2, SEQ, 2, 8))
    variants = [  # the call's keywords, and the same as a mask and options
        ({}, {}, {}),
        ({"causal": True, "softmax_scale": 0.3, "deterministic": True}, {"causal": True}, {"scale": 0.3}),
        ({"window_size": (3, 2), "softcap": 2.0}, {"window": (3, 2)}, {"softcap": 2.0}),
        ({"window_size": (3, 2), "causal": True}, {"window": (3, 0)}, {}),
        {
            2: ({"alibi_slopes": slopes}, {}, {"alibi_slopes": slopes}),
            3: ({"attention_chunk": 4, "causal": True, "num_splits": 2}, {"causal": True, "chunk": 4}, {}),
            4: ({"learnable_sink": sinks, "window_size": (None, 1)}, {"window": (-1, 1)}, {"sinks": sinks}),
        }[version],
    ]

    def first(results):
        return results[0] if version == 4 else results

    with importable(folder):
        flash = importlib.import_module(MODULES[version])
        function, varlen = flash.flash_attn_func, flash.flash_attn_varlen_func
        for given, mask, options in variants:
            weights = [sinks] if "sinks" in options else []

            def want(q, k, v, mask=mask, options=options, **documents):
                return cpattn.reference_attention(q, k, v, Mask(**mask, **documents), **options)

            compare(lambda *x, given=given: first(function(*x, **given)), batched, 1, want, weights=weights)
            for keys in (cu, cu_keys):
                lengths = {"cu_seqlens_q": cu, "cu_seqlens_k": keys, "max_seqlen_q": 11, "max_seqlen_k": 11, **given}
                compare(
                    lambda *x, lengths=lengths: first(varlen(*x, **lengths)),
                    [x[0] for x in batched],
                    0,
                    lambda *x, keys=keys: want(*x, cu_seqlens=cu, cu_seqlens_kv=keys, bottom_right=True),
                    weights=weights,
                )

        def with_lse(*inputs):
            results = function(*inputs, **{"return_attn_probs" if version == 2 else "return_lse": True})
            assert len(results) == (3 if version == 2 else 2)
            return results[0], results[1].mT

        def reference_with_lse(*inputs):
            out, lse = cpattn.reference_attention(*inputs, return_lse=True)
            return out, lse.mT

        if version != 3:
            compare(with_lse, batched, 1, reference_with_lse)


@pytest.mark.parametrize("version", MODULES)
def test_each_version_with_its_own_signature(ranks, folder, version):
    ranks(2).run(check_version, folder, version)


def check_packed_forms(folder):
    cu, inputs = torch.tensor(BOUNDS, dtype=torch.int32), randoms(*[(SEQ, 2, 8)] * 3)

    def want(*inputs):
        return cpattn.reference_attention(*inputs, Mask(causal=True, cu_seqlens=BOUNDS), dropout_p=0.0)

    with importable(folder):
        flash = importlib.import_module(MODULES[2])
        calls = [
            lambda *x: flash.flash_attn_varlen_qkvpacked_func(torch.stack(x, 1), cu, 11, 0.0, None, True),
            lambda q, *x: flash.flash_attn_varlen_kvpacked_func(q, torch.stack(x, 1), cu, cu, 11, 11, causal=True),
            lambda *x: flash.flash_attn_qkvpacked_func(torch.stack(x, 1)[None], causal=True)[0],
            lambda q, *x: flash.flash_attn_kvpacked_func(q[None], torch.stack(x, 1)[None], causal=True)[0],
        ]
        for call in calls:
            compare(call, inputs, 0, want, Mask(cu_seqlens=BOUNDS))

        x = torch.zeros(1, 4, 2, 8)
        refused = {
            "does not take return_attn_probs": lambda: flash.flash_attn_func(x, x, x, 0.5, return_attn_probs=True),
            "take block_table": lambda: flash.flash_attn_varlen_func(*[x[0]] * 3, cu, cu, 4, 4, block_table=cu),
            "InferenceParams": lambda: flash.flash_attn_with_kvcache(x, x, x),
            r"\[batch, seq, heads, dim\]": lambda: flash.flash_attn_func(x[0], x[0], x[0]),
        }
        with cpattn.context_parallel(cpattn.ContextParallel().sharding(8)):
            for words, call in refused.items():
                with pytest.raises(ValueError, match=words):
                    call()


def test_packed_inputs_and_refusals(ranks, folder):
    ranks(2).run(check_packed_forms, folder)


def check_late_import(folder):
    sharding, (x,) = cpattn.ContextParallel().sharding(SEQ), randoms((1, SEQ, 2, 8))
    with importable(folder):
        with cpattn.context_parallel(sharding):
            from flash_attn.flash_attn_interface import flash_attn_func

            out = flash_attn_func(*[sharding.shard(x, 1)] * 3)
            assert "window_size" in inspect.signature(flash_attn_func).parameters
        assert_equal(out, sharding.shard(cpattn.reference_attention(x, x, x), 1))
        with pytest.raises(NameError, match="FlashAttnFunc"):  # its own code
            flash_attn_func(x, x, x)


def test_a_package_that_is_first_imported_inside_the_block(ranks, folder):
    ranks(2).run(check_late_import, folder)
