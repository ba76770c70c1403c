"""`check_sharding` passes a model that is ported rightly, and names the module of each usual fault."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import cpattn
from cpattn import Mask
from support import ported
from support.ported import WIDTH, Decoder, loss_of_batch

SEQ, MASK = 21, Mask(causal=True, cu_seqlens=[0, 8, 21])
TOKENS = ported.tokens_of(SEQ)


class Along(nn.Module):
    """It runs a module that takes `[batch, width, tokens]`."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner.double()

    def forward(self, x):
        return self.inner(x.mT).mT


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Experts(nn.Module):
    """Its inner module gets the tokens in the order of their experts."""

    def __init__(self):
        super().__init__()
        self.expert = nn.Linear(WIDTH, WIDTH, dtype=torch.float64)

    def forward(self, x):
        rows = x.flatten(0, 1)
        order = (rows[:, 0] > 0).int().argsort(stable=True)
        return self.expert(rows[order])[order.argsort()].view_as(x)


def losses(model, **keywords):
    def loss_of(sharding):
        batch = sharding.shard_batch(TOKENS, **keywords)
        with cpattn.context_parallel(sharding, MASK):
            return loss_of_batch(model(batch.tokens, batch.positions), batch)

    return loss_of


def check_right_model():
    sharding = cpattn.ContextParallel().sharding(SEQ, mask=MASK)
    for dtype, most in ((torch.float64, 1e-13), (torch.float32, 1e-5), (torch.bfloat16, 5e-2)):
        model = Decoder()
        flat = nn.Sequential(nn.Flatten(0, 1), nn.Linear(WIDTH, WIDTH), Function(lambda x: x.unflatten(0, (2, -1))))
        again = Function(lambda x, layer=model.layers[0]: checkpoint(layer, x, use_reentrant=True))
        model.layers.extend([nn.Dropout(0.5), flat, again, Experts()])
        model.to(dtype).head.bias.grad = before = torch.ones(ported.VOCABULARY, dtype=dtype)
        state = torch.get_rng_state()
        assert 0 < cpattn.check_sharding(model, losses(model), sharding) < most
        assert cpattn.check_sharding(model, losses(model, gradients="sum"), sharding, gradients="sum") < most
        assert model.head.bias.grad is before and (before == 1).all() and model.head.weight.grad is None
        assert model.layers[2].p == 0.5 and torch.equal(torch.get_rng_state(), state)


def test_a_right_model_passes_and_is_left_as_it_was(ranks):
    ranks(3).run(check_right_model)


def check_faults():
    sharding = cpattn.ContextParallel().sharding(SEQ, mask=MASK)

    def assert_named(words, model, loss_of=None):
        with pytest.raises(AssertionError, match=words):
            cpattn.check_sharding(model, loss_of or losses(model), sharding)

    def with_layer(layer):
        model = Decoder()
        model.layers.insert(1, layer)
        return model

    assert_named(
        r"is layers.1.inner \(Conv1d\).*input agrees", with_layer(Along(nn.Conv1d(WIDTH, WIDTH, 3, padding=1)))
    )
    assert_named(r"is layers.1.inner \(BatchNorm1d\)", model := with_layer(Along(nn.BatchNorm1d(WIDTH))))
    assert model.layers[1].inner.num_batches_tracked == 0
    assert_named(r"is layers.1 \(Function\)", with_layer(Function(lambda x: x + x.mean(1, keepdim=True))))
    assert_named(r"is layers.1.1 \(Function\)", with_layer(nn.Sequential(Experts(), Function(lambda x: x.cumsum(1)))))
    assert_named("layers.1 .*drew random numbers", with_layer(Function(lambda x: x + torch.rand_like(x))))
    model = Decoder()

    def by_hand(has_positions=True, has_block=True, weight=None):
        def loss_of(sharding):
            batch = sharding.shard_batch(TOKENS)
            with cpattn.context_parallel(sharding if has_block else None):
                logits = model(batch.tokens, batch.positions if has_positions else None)
            return loss_of_batch(logits, batch) if weight is None else cross_entropy(logits.mT, batch.labels)

        return loss_of

    assert_named(r"is place \(Embedding\).*input differs already", model, by_hand(has_positions=False))
    assert_named(r"is layers.0.out \(Linear\).*input differs already.*layers.0 ", model, by_hand(has_block=False))
    assert_named("the gradient of .*No module's output differs", model, by_hand(weight="this rank's mean"))
    with pytest.raises(ValueError, match="use the sharding that it gets"):
        cpattn.check_sharding(model, lambda ignored: losses(model)(sharding), sharding)
    with pytest.raises(ValueError, match="not finite"):
        cpattn.check_sharding(model, lambda given: losses(model)(given) / 0, sharding)
    with pytest.raises(TypeError, match="loss_of must return"):
        cpattn.check_sharding(model, lambda sharding: None, sharding)


def test_each_usual_fault_is_named_on_every_rank(ranks):
    ranks(2).run(check_faults)


def test_one_rank_is_refused():
    with pytest.raises(ValueError, match="nothing to compare"):
        cpattn.check_sharding(model := Decoder(), losses(model), cpattn.ContextParallel().sharding(SEQ))


class Jagged(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.query, self.head = nn.Embedding(32, 16), nn.Linear(16, 16), nn.Linear(16, 32)

    def attend(self, x):
        q = self.query(x).unflatten(-1, (4, 4)).transpose(1, 2)
        return x + scaled_dot_product_attention(q, q, q, is_causal=True).transpose(1, 2).flatten(2)

    def forward(self, tokens):
        return self.head(checkpoint(self.attend, self.embed(tokens), use_reentrant=False))


def check_jagged_model():
    torch.manual_seed(0)
    model = Jagged().double()
    tokens = torch.nested.nested_tensor([torch.randint(32, (length,)) for length in (5, 11)], layout=torch.jagged)

    def loss_of(sharding):
        batch = sharding.shard_batch(tokens)
        with cpattn.context_parallel(sharding):
            logits = model(batch.tokens)
        return cross_entropy(logits.values(), batch.labels.values(), reduction="sum") * batch.loss_weight

    return cpattn.check_sharding(model, loss_of, cpattn.ContextParallel().sharding(tokens, mask=Mask(causal=True)))


def test_jagged_tensors_are_recorded_inside_a_checkpoint(ranks):
    assert max(ranks(2).run(check_jagged_model)) < 1e-12
