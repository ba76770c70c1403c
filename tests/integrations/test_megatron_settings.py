"""Each of Megatron's settings is honoured, refused or known not to matter."""

import ast
import dataclasses
import re
import warnings
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from cpattn import DelayedScaling, Float8CurrentScaling

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("megatron"), reason="needs the megatron extra"),
    pytest.mark.filterwarnings("ignore"),
]


def config(**fields):
    """They are set afterwards, since Megatron's own checks want TransformerEngine for FP8."""
    from megatron.core.transformer import TransformerConfig

    result = TransformerConfig(num_layers=3, hidden_size=32, num_attention_heads=4)
    vars(result).update(fields)
    return result


def read_by_megatrons_own_attention():
    import megatron.core

    for file, name in (
        ("extensions/transformer_engine.py", "TEDotProductAttention"),
        ("transformer/dot_product_attention.py", "DotProductAttention"),
    ):
        source = ast.parse((Path(megatron.core.__file__).parent / file).read_text())
        (cls,) = (node for node in ast.walk(source) if isinstance(node, ast.ClassDef) and node.name == name)
        yield from re.findall(r"\bconfig\.(\w+)", ast.unparse(cls))


def test_the_table_has_every_field_that_touches_attention():
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.transformer import MLATransformerConfig

    from cpattn.integrations.megatron import settings

    lacking = [*settings.unknown_fields(MLATransformerConfig, True), *settings.unknown_fields(PackedSeqParams, False)]
    assert [field.name for field in lacking] == []
    assert [name for name in read_by_megatrons_own_attention() if settings.row_of(name) is None] == []


def test_an_unknown_field_is_refused_unless_it_is_the_users():
    from cpattn.integrations.megatron import settings

    later = dataclasses.make_dataclass("Config", [("attn_novelty", float, 0.0), ("mlp_novelty", float, 0.0)])
    later.__module__ = "megatron.core.later"
    users = dataclasses.make_dataclass("Users", [("attn_own", float, 0.0)], bases=(later,))
    settings.refuse_unknown(users(mlp_novelty=1.0, attn_own=1.0), only_attention=True)
    with pytest.raises(NotImplementedError, match=r"Users\.attn_novelty.*leave it at its default"):
        settings.refuse_unknown(users(attn_novelty=1.0), only_attention=True)
    for name in ("batch_invariant_mode", "use_kitchen_attention"):
        with pytest.raises(NotImplementedError, match=f"unset {name}"):
            settings.check_config(config(**{name: True}))


def test_fp8_is_where_megatron_has_it():
    from cpattn.integrations.megatron.settings import fp8_recipe

    def by_layer(**fields):
        given = config(**{"fp8": "hybrid", "fp8_dot_product_attention": True, "fp8_recipe": "tensorwise"} | fields)
        return [fp8_recipe(given, layer) for layer in (1, 2, 3)]

    current, none = Float8CurrentScaling(fp8_dpa=True), [None] * 3
    assert by_layer() == [current] * 3
    assert by_layer(first_last_layers_bf16=True) == [None, current, None]
    assert by_layer(fp8_recipe="delayed", fp8_margin=2)[0] == DelayedScaling(
        fp8_dpa=True, margin=2, amax_history_len=1, amax_compute_algo="most_recent"
    )
    assert by_layer(fp8_recipe="blockwise") == by_layer(fp8=None) == none
    assert by_layer(fp8_recipe="mxfp8", fp8_dot_product_attention=False) == none
    assert by_layer(fp8_recipe_attrs={"fp8_dpa": False}) == none
    for fields, cause in (
        ({"fp8_recipe": "mxfp8"}, "not mxfp8"),
        ({"fp8": None, "fp4": "e2m1"}, "not FP4"),
        ({"fp8_recipe": "delayed", "fp8_multi_head_attention": True}, "fp8_mha"),
    ):
        with pytest.raises(NotImplementedError, match=cause):
            by_layer(**fields)


def test_multi_token_prediction_is_warned_of_where_it_gives_nan(monkeypatch):
    from cpattn.integrations.megatron import settings

    monkeypatch.setattr(settings, "megatron_version", "0.16.1")
    with pytest.warns(UserWarning, match="calculate_per_token_loss=True"):
        settings.check_config(config(mtp_num_layers=1, context_parallel_size=2))


def test_multi_token_prediction_is_warned_of_where_it_skips_the_padding(monkeypatch):
    from megatron.core.packed_seq_params import PackedSeqParams

    from cpattn.integrations.megatron import settings

    monkeypatch.setattr(settings, "megatron_version", "0.16.1")
    real, padded = torch.tensor([0, 5, 19, 27]), torch.tensor([0, 8, 24, 32])
    split = config(mtp_num_layers=1, context_parallel_size=2)
    with pytest.warns(UserWarning, match="Pass the padded offsets as cu_seqlens_q"):
        settings.check_packing(split, PackedSeqParams("thd", real, real, padded, padded))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        settings.check_packing(split, PackedSeqParams("thd", padded, padded, padded.clone(), padded))


def test_another_kind_of_attention_is_refused_only_if_it_is_built():
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer.spec_utils import ModuleSpec, build_module, import_module

    from cpattn.integrations import megatron

    plain, other = get_gpt_layer_local_spec(), get_gpt_layer_local_spec()
    other.submodules.self_attention.submodules.core_attention = ModuleSpec(SimpleNamespace)
    first, second = (each.submodules.self_attention.submodules for each in megatron.convert_spec([plain, other]))
    assert first.core_attention is megatron.CoreAttention
    for attempt in (lambda: build_module(second.core_attention), lambda: megatron.convert_spec(other)):
        with pytest.raises(ValueError, match="SimpleNamespace as core_attention"):
            attempt()
    assert import_module(("cpattn.integrations.megatron", "gpt_layer_spec")) is megatron.gpt_layer_spec


def test_a_recurrent_layer_is_refused_without_a_gpu():
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.ssm.mamba_mixer import MambaMixer
    from megatron.core.transformer.spec_utils import ModuleSpec, build_module

    from cpattn.integrations import megatron

    specs = [get_gpt_layer_local_spec(), ModuleSpec(MambaMixer)]
    with mock.patch("torch.cuda.is_available", lambda: True):
        assert megatron.convert_spec(specs)[1].module is MambaMixer
    with mock.patch("torch.cuda.is_available", lambda: False), pytest.raises(NotImplementedError, match="MambaMixer"):
        build_module(megatron.convert_spec(specs)[1])
