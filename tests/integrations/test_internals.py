"""What the adapter relies on in transformers and TRL, and that it leaves their modules as it found them."""

import ast
import gc
import inspect
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from types import CodeType
from unittest import mock

import pytest
import torch

import cpattn
from conftest import ROOT
from support.hf_models import EXPERTS, assert_mean_is, build, collate, loss_and_gradients, pair

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("transformers"), reason="needs the huggingface extra")]
ADAPTER = ROOT / "cpattn" / "integrations" / "huggingface"
NOT_THEIRS = ("_cpattn_setup", "_replace", "_getframe", "_size")  # ours, Python's, and the ending of a name
HYBRID = {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}


def test_no_other_module_spells_a_name_that_is_theirs():
    from cpattn.integrations.huggingface import internals

    listed = {
        *internals.MASK_KINDS,
        *internals.RECURRENT_FUNCTIONS,
        *internals.INDEXER_FUNCTIONS,
        *internals.FUSED_HEAD_PER_LABEL,
    }
    listed |= {x for name, x in vars(internals).items() if name.isupper() and isinstance(x, str)}
    found = {}
    for path in set(ADAPTER.rglob("*.py")) - {ADAPTER / "internals.py", ADAPTER / "zero.py"}:
        for node in ast.walk(ast.parse(path.read_text())):
            is_own = isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"
            name = node.value if isinstance(node, ast.Constant) else None if is_own else getattr(node, "attr", None)
            if not isinstance(name, str):
                continue
            if name in listed or (re.fullmatch(r"_[a-z]\w*", name) and name not in NOT_THEIRS):
                found[name] = path.name
    assert found == {}


def test_the_installed_release_has_every_listed_name():
    import transformers
    from transformers import masking_utils

    from cpattn.integrations.huggingface import internals

    held = set()
    for maker in internals.MASK_KINDS:
        inner = (each for each in getattr(masking_utils, maker).__code__.co_consts if isinstance(each, CodeType))
        held.update(name for code in inner for name in code.co_freevars)
    assert held == set(internals.MASK_VARIABLES)
    files = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    source = "".join(file.read_text() for file in files)
    copied = [*internals.RECURRENT_FUNCTIONS, internals.BALANCING_LOSS, internals.EAGER_ATTENTION]
    copied += [*internals.INDEXER_FUNCTIONS, internals.MAKE_INDEXED_MASK, internals.EXPAND, internals.ROTATE]
    assert [name for name in [*copied, internals.RECURRENT_PADDING] if f"{name}(" not in source] == []
    assert tuple(inspect.signature(internals.causal_lm_loss).parameters) == internals.CAUSAL_LM_LOSS_PARAMETERS


@pytest.mark.parametrize("name", ["_supports_sdpa", "_can_set_attn_implementation", "loss_function"])
def test_a_release_without_a_private_name_is_refused_with_the_expected_version(monkeypatch, name):
    import transformers

    from cpattn.integrations import huggingface

    model = build("llama")
    if name == "loss_function":
        monkeypatch.setattr(transformers.PreTrainedModel, name, property(lambda self: None))
    else:
        monkeypatch.delattr(transformers.PreTrainedModel, name)
    message = rf"{name} of transformers.*install transformers 5\.27.*this is {transformers.__version__}"
    with pytest.raises(NotImplementedError, match=message):
        huggingface.enable(model)
    with pytest.raises(NotImplementedError, match=message):
        huggingface.parallelize(model, cpattn.ContextParallel())


@pytest.mark.skipif(not find_spec("trl"), reason="needs the trl extra")
def test_a_fused_head_with_other_keywords_is_refused():
    from trl import SFTTrainer

    from cpattn.integrations.huggingface import with_context_parallel

    with (
        mock.patch("trl.trainer.utils.add_fused_lm_head", lambda model: lambda fused_head=False: None),
        pytest.raises(NotImplementedError, match=r"add_fused_lm_head of trl.*install trl 1\.21"),
    ):
        with_context_parallel(SFTTrainer)(cp_size=2)


def changed_names(file, before):
    return [name for name, value in before.items() if vars(file)[name] is not value]


def check_patches(name, settings, use_reentrant):
    plain = build(name, **settings)
    file = sys.modules[type(plain).__module__]
    before, during = dict(vars(file)), []
    plain, model = pair(plain)
    assert changed_names(file, before) == []
    if use_reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    model.model.layers[0].register_forward_pre_hook(lambda *arguments: during.append(changed_names(file, before)))
    batch = collate("padded on the right")
    want = loss_and_gradients(plain, batch)
    gc.disable()  # a patch must not wait for the collector
    try:
        # Two calls are open at once, and an unsharded model of the same file runs between forward and backward.
        first, second = model(**batch).loss, model(**batch).loss
        torch.testing.assert_close(loss_and_gradients(plain, batch), want)
        del first
        second.backward()
        got = {"loss": second.detach()} | {name: x.grad for name, x in model.named_parameters()}
        del second
        assert changed_names(file, before) == [] and during[0]
    finally:
        gc.enable()
    assert_mean_is(got, want)
    with pytest.raises(ValueError, match="below the vocabulary"):
        model(**batch | {"labels": batch["labels"].abs()})
    gc.collect()
    assert changed_names(file, before) == []


@pytest.mark.parametrize(
    "name, settings, use_reentrant",
    [
        ("lfm2", HYBRID, None),
        ("lfm2", HYBRID, False),
        ("lfm2", HYBRID, True),
        ("mixtral", EXPERTS | {"output_router_logits": True}, None),
    ],
)
def test_a_models_file_is_patched_only_while_a_call_needs_that(ranks, name, settings, use_reentrant):
    ranks(2).run(check_patches, name, settings, use_reentrant)
