"""Under `parallelize` the head is the model's own code, whatever it does and however it changes."""

import warnings
from contextlib import contextmanager
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from support.hf_models import assert_equal, assert_mean_is, build, collate, loss_and_gradients, pair

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("transformers"), reason="needs the huggingface extra")]


@contextmanager
def without_logits():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*computes the logits of the whole batch")
        yield


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    grads = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {"loss": loss.detach()} | {name: getattr(x, "full_tensor", x.detach)() for name, x in grads.items()}


def assert_same(plain, model, loss_of):
    assert_mean_is(gradients(model, loss_of(model)), gradients(plain, loss_of(plain)))


def with_head(logits_of):
    """A Llama whose logits are `logits_of(model, hidden states)`."""
    from transformers import LlamaForCausalLM
    from transformers.modeling_outputs import CausalLMOutputWithPast

    class Model(LlamaForCausalLM):
        def forward(self, input_ids, labels=None, **keywords):
            logits = logits_of(self, self.model(input_ids=input_ids, **keywords).last_hidden_state)
            loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size)
            return CausalLMOutputWithPast(loss=loss, logits=logits)

    model = build("llama")
    model.__class__, model.loss_type = Model, "ForCausalLM"
    model.t, model.gain = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.linspace(0.5, 2, 32))
    return model


class Steep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].sigmoid()


def in_place(model, h):
    logits = model.lm_head(h)
    logits[..., :5] -= 3
    return logits.mul_(model.t)


def with_hook_on_gradient(model, h):
    if h.requires_grad:
        h.register_hook(lambda grad: grad * 3)
    return model.lm_head(h)


PER_TOKEN = [
    lambda model, h: model.lm_head(h) * model.t,
    lambda model, h: (model.lm_head(h * model.gain) / model.t.exp()).tanh() + model.lm_head(h.relu()).detach(),
    lambda model, h: (h @ model.lm_head.weight.T).float().masked_fill(torch.arange(64) == 0, -9) / h.shape[1] ** 0.1,
]
ACROSS_TOKENS = [
    lambda model, h: model.lm_head(h.cumsum(1).flip(1) * model.t),
    lambda model, h: model.lm_head(h) * torch.linspace(1, 2, 19)[:, None],
    lambda model, h: Steep.apply(model.lm_head(Steep.apply(h))),
    in_place,
    with_hook_on_gradient,
]


def check_own_code():
    for logits_of in PER_TOKEN + ACROSS_TOKENS:
        plain, model = pair(with_head(logits_of))
        expected = without_logits() if logits_of in PER_TOKEN else pytest.warns(match="logits of the whole batch")
        with expected:
            for kind, skip in (("packed", None), ("padded on the right", True), ("padded on the right", None)):
                assert_equal(plain, model, collate(kind), skip_logits=skip)
                for each in (plain, model):
                    each.t.data += 0.3


def test_a_head_with_learnt_factors_or_code_of_its_own(ranks):
    ranks(2).run(check_own_code)


def check_changes():
    import peft

    batch = collate("packed")
    for name, setting in (("granite", "logits_scaling"), ("gemma2", "final_logit_softcapping")):
        plain, model = pair(build(name))
        assert_equal(plain, model, batch)
        for each in (plain, model):
            setattr(each.config, setting, 1.7)
        assert_equal(plain, model, batch)
        for each in (plain, model):
            each.lm_head.register_forward_hook(lambda module, given, logits: logits + torch.arange(64) / 20)
            each.lm_head.register_forward_pre_hook(lambda module, given: given[0].tanh())
        assert_equal(plain, model, batch)

    def with_other_weights(model):
        other = {"lm_head.weight": model.lm_head.weight * 2 + model.model.embed_tokens.weight}
        return torch.func.functional_call(model, other, (), batch).loss

    assert_same(plain, model, with_other_weights)

    def with_two_adapters(model):
        losses = []
        for adapter in ("default", "second"):
            model.set_adapter(adapter)
            losses.append(model(**batch).loss)
        with model.disable_adapter():
            losses.append(model(**batch).loss)
        for name, weight in model.named_parameters():
            weight.requires_grad_("lora" in name)
        return sum(losses)

    config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    plain = peft.get_peft_model(build("llama"), config)
    plain.add_adapter("second", config)
    assert_same(*pair(plain), with_two_adapters)

    _, model = pair(build("llama"))
    results = model(**batch)
    with torch.no_grad():
        model.lm_head.weight *= 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        results.loss.backward()
    with pytest.raises(RuntimeError, match="read them before the optimizer's step"):
        results.logits.sum()
    with pytest.raises(RuntimeError, match="retain_grad would miss"):
        model(**batch).logits.retain_grad()


def check_changes_without_logits():
    with without_logits():
        check_changes()


def test_a_head_that_changes_between_calls_or_before_backward(ranks):
    ranks(2).run(check_changes_without_logits)


def check_readers(way):
    batch = collate("padded on the right")
    plain, model = pair(build("gemma2", final_logit_softcapping=1.5, sliding_window=32, tie_word_embeddings=False))
    run = DistributedDataParallel(model, find_unused_parameters=True) if way == "ddp" else model
    if way == "fsdp":
        for module in (*model.model.layers, [model.model.norm, model.lm_head], model):
            fully_shard(module, reshard_after_forward=True)

    def own_loss(results):
        return cross_entropy(results.logits[:, :-1].mT, batch["labels"][:, 1:], label_smoothing=0.1)

    def with_z_loss(results):
        with torch.no_grad():  # a first reader that wants no gradient
            results.logits.argmax(2)
        return results.loss + results["logits"].logsumexp(2).square().mean()

    for loss_of in (own_loss, with_z_loss, lambda results: results.loss):
        results = run(**batch)
        assert results.logits.shape == (2, 19, 64) and not results.logits.source.was_gathered
        assert_mean_is(gradients(model, loss_of(results)), gradients(plain, loss_of(plain(**batch))))
        after_backward = torch.tensor(results.logits.tolist())
        torch.testing.assert_close(after_backward, plain(**batch).logits, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("way", ["alone", "ddp", "fsdp"])
def test_code_that_reads_the_logits_gets_them(ranks, way):
    ranks(2).run(check_readers, way)


def without_gradient(o):
    with torch.no_grad():
        return o * 0.5


def doubled_through_detach(o):
    o.detach().mul_(2)
    return o


def check_detached():
    hooks = (
        lambda head, h, o: 0.9 * o.detach() + 0.1 * o,
        lambda head, h, o: o + (o.clamp(-1, 1) - o).detach(),
        lambda head, h, o: o + nn.functional.linear(h[0].detach(), head.weight),
        lambda head, h, o: o - without_gradient(o),
        lambda head, h, o: doubled_through_detach(o),
    )
    for hook in hooks:
        plain, model = pair(build("llama"))
        for each in (plain, model):
            each.lm_head.register_forward_hook(hook)
        with without_logits() if hook is not hooks[-1] else warnings.catch_warnings():
            assert_equal(plain, model, collate("padded on the right"))


def test_a_tensor_beside_its_detached_self(ranks):
    ranks(2).run(check_detached)


def check_uncounted_writes():
    _, model = pair(build("llama"))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for write in (optimizer.step, lambda: model.lm_head.weight.data[3].neg_()):
        results = model(**collate("plain"))
        results.loss.backward()
        write()
        with pytest.raises(RuntimeError, match="read them before the optimizer's step"):
            results.logits.sum()


def test_logits_are_not_read_after_a_write_that_torch_does_not_count(ranks):
    ranks(2).run(check_uncounted_writes)


def check_dropout_and_autocast():
    import peft

    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False, lora_dropout=0.5)
    _, model = pair(peft.get_peft_model(build("llama"), config))
    batch = collate("packed")
    with without_logits(), torch.autocast("cpu"):
        results = model(**batch)
    assert results.logits.dtype == torch.bfloat16
    from_logits = cross_entropy(results.logits.float()[:, :-1].mT, batch["labels"][:, 1:])
    torch.testing.assert_close(from_logits, results.loss)  # both have the same dropout


def test_logits_that_are_read_later_keep_their_dropout_and_autocast(ranks):
    ranks(2).run(check_dropout_and_autocast)


def test_the_heads_gradient_in_bf16_does_not_get_worse_with_the_number_of_chunks():
    from cpattn.integrations.huggingface.losses import log_probs

    plain = build("llama", num_hidden_layers=1).bfloat16()
    tokens = torch.randint(1, 3, (1, 400), generator=torch.Generator().manual_seed(0))
    batch, (plain, model) = {"input_ids": tokens, "labels": tokens}, pair(plain)
    with mock.patch.dict(log_probs._LOGITS_PER_CHUNK, cpu=64):  # one token in each
        chunked = loss_and_gradients(model, batch)["lm_head.weight"]
    at_once = loss_and_gradients(plain, batch)["lm_head.weight"].clone()
    exact = loss_and_gradients(plain.double(), batch)["lm_head.weight"]
    assert (chunked - exact).norm() <= 2 * (at_once - exact).norm()


def print_on_one_rank():
    plain, model = pair(build("llama"))
    batch = collate("plain")
    results = model(**batch)
    if torch.distributed.get_rank() == 0:
        assert all("(2, 19, 64), which is computed when" in text for text in (repr(results), f"{results.logits}"))
    assert not results.logits.source.was_gathered
    torch.testing.assert_close(results.logits, plain(**batch).logits, rtol=1e-4, atol=1e-5)
    assert repr(results.logits).startswith("tensor([[[")


def test_printing_the_results_gathers_nothing(ranks):
    ranks(2).run(print_on_one_rank)
