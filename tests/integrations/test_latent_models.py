"""Models with latent attention hand over their latent, and give the results of the unsharded model."""

import copy
from contextlib import contextmanager
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from support import cases
from support.hf_models import LATENT, assert_equal, assert_mean_is, build, collate, loss_and_gradients, pair

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("peft"), reason="needs the huggingface extra")]


def deepseek(**changes):
    return build("deepseek_v3", **LATENT | {"first_k_dense_replace": 2} | changes)


@contextmanager
def latents():
    """A list that gets the width of each latent that is handed over."""
    from cpattn.integrations.huggingface.batch import shard

    widths, own = [], shard.latent_attention

    def noting(q, latent, *arguments, **options):
        widths.append(latent.shape[-1])
        return own(q, latent, *arguments, **options)

    with mock.patch.object(shard, "latent_attention", noting):
        yield widths


def with_lora(model, **changes):
    import peft

    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=["kv_b_proj"], init_lora_weights=False, **changes)
    return peft.get_peft_model(model, config).train()


def check_model(strategy):
    plain, model = pair(deepseek(), strategy)
    with latents() as widths:
        assert_equal(plain, model, collate("padded"))
        model.gradient_checkpointing_enable({"use_reentrant": strategy == "a2a"})
        assert_equal(plain, model, collate("packed"))
        tokens = collate("packed")["input_ids"]
        got, want = (each.eval().generate(tokens, max_new_tokens=2, use_cache=True) for each in (model, plain))
    assert torch.equal(got, want)
    assert widths == [12] * 6


@pytest.mark.parametrize("strategy", ["p2p", "a2a"])
def test_the_latent_is_sent_also_when_a_layer_runs_again(ranks, strategy):
    ranks(2).run(check_model, strategy)


def check_enabled():
    from cpattn.integrations import huggingface

    plain, batch = deepseek(), collate("packed")
    huggingface.enable(model := copy.deepcopy(plain))
    with latents() as widths:
        got = loss_and_gradients(model, huggingface.shard_batch(batch, cases.context("p2p")))
    assert_mean_is(got, loss_and_gradients(plain, batch))
    assert widths == [12] * 2


def test_an_enabled_model_sends_it_too(ranks):
    ranks(2).run(check_enabled)


def check_compiled():
    from cpattn.integrations import huggingface

    plain, batch = deepseek(), collate("padded")
    huggingface.enable(model := copy.deepcopy(plain))
    torch._dynamo.reset()
    model.compile(backend="aot_eager")
    got = loss_and_gradients(model, huggingface.shard_batch(batch, cases.context("p2p")))
    assert_mean_is(got, loss_and_gradients(plain, batch))
    torch.testing.assert_close(model(batch["input_ids"]).logits, plain(batch["input_ids"]).logits)


@pytest.mark.long
def test_it_compiles_for_sharded_and_unsharded_calls(ranks):
    ranks(2).run(check_compiled)


class _ScalesChannels(torch.nn.Dropout):
    """Dropout that is alike for all tokens, so that a sharded run can be compared."""

    def forward(self, x):
        return x * (torch.arange(x.shape[-1]) % 3 + x.sum(-1, keepdim=True).sign()) if self.training else x


def check_adapters(changes, wanted):
    plain = with_lora(deepseek(), **changes)
    for module in plain.modules():
        if "lora_dropout" in changes and hasattr(module, "lora_dropout"):
            module.lora_dropout["default"] = _ScalesChannels()
    plain, model = pair(plain)
    with latents() as widths:
        assert_equal(plain, model, collate("packed"))
        with plain.disable_adapter(), model.disable_adapter():
            torch.testing.assert_close(model(**collate("packed")).loss, plain(**collate("packed")).loss)
    assert widths[:-2] == wanted * 2


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize(
    ("changes", "wanted"),
    [
        ({}, [12]),
        ({"use_dora": True}, [12]),
        ({"lora_dropout": 0.5}, [14]),
        ({"lora_dropout": 0.5, "use_dora": True}, []),
        ({"lora_bias": True}, []),
    ],
)
def test_adapters_on_the_projection_get_their_gradients(ranks, changes, wanted):
    ranks(2).run(check_adapters, changes, wanted)


def check_fsdp():
    from torch.distributed.fsdp import fully_shard

    plain, model = pair(deepseek())
    fully_shard(model.model.layers[0].self_attn.kv_b_proj)
    for each in (*model.model.layers, model):
        fully_shard(each)
    with latents() as widths:
        got = loss_and_gradients(model, collate("packed"))
    got = {name: x if name == "loss" else x.full_tensor() for name, x in got.items()}
    assert_mean_is(got, loss_and_gradients(plain, collate("packed")))
    assert widths == [12] * 2


def test_the_projection_may_be_sharded_by_fsdp(ranks):
    ranks(2).run(check_fsdp)


def check_other_code():
    from cpattn.integrations import huggingface

    plain, model = pair(deepseek())
    for each in (plain, model):
        each.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda module, inputs, x: x.tanh())
    with latents() as widths:
        assert_equal(plain, model, collate("packed"))
    assert widths == [12]

    def doubling(layer):
        forward = layer.forward

        def touching(*arguments, **keywords):
            expand = layer.expand_kv
            with mock.patch.object(layer, "expand_kv", lambda *parts: [x * 2 for x in expand(*parts)]):
                return forward(*arguments, **keywords)

        layer.forward = touching

    plain, model = deepseek(), deepseek()
    for each in (plain, model):
        doubling(each.model.layers[0].self_attn)
    huggingface.parallelize(model, cases.context("p2p"))
    with latents() as widths:
        assert_equal(plain, model, collate("packed"))
    assert widths == [12]

    with pytest.raises(ValueError, match="use_deterministic_algorithms"):
        model(**collate("packed"), deterministic=True)


def test_a_layer_with_a_hook_or_with_a_use_for_its_keys_expands_them(ranks):
    ranks(2).run(check_other_code)
