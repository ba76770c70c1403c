"""For the tests of `context_parallel`: code that knows nothing of cpattn, and its comparison with one process."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.functional import scaled_dot_product_attention as imported_early

import cpattn

VOCABULARY, WIDTH = 11, 8


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=1e-10)


def randoms(*shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, dtype=torch.float64, generator=generator) for shape in shapes]


def compare(call, inputs, dim, want=None, mask=None, layout="auto", weights=()):
    """`call` inside the block against `want`, or itself, on whole tensors. Results have their tokens at `dim`."""

    def run(function, given, shard):
        given = [x.clone().requires_grad_() for x in given]
        results = function(*given)
        results = results if isinstance(results, tuple) else (results,)
        upstream = randoms(*(shapes or [x.shape for x in results]), seed=1)
        loss = sum((x * shard(each, dim)).sum() for x, each in zip(results, upstream, strict=True))
        return results, torch.autograd.grad(loss, [*given, *weights])

    shapes = None
    whole, whole_grads = run(want or call, inputs, lambda x, dim: x)
    shapes = [x.shape for x in whole]
    sharding = cpattn.ContextParallel().sharding(inputs[0].shape[dim], layout=layout)
    with cpattn.context_parallel(sharding, mask):
        results, grads = run(call, [sharding.shard(x, dim) for x in inputs], sharding.shard)
    count = len(inputs)
    for got, expected in zip([*results, *grads[:count]], [*whole, *whole_grads[:count]], strict=True):
        assert_equal(got, sharding.shard(expected, dim))
    for got, expected in zip(grads[count:], whole_grads[count:], strict=True):
        assert_equal(summed(got), expected)


def summed(x):
    x = x.detach().contiguous().clone()
    dist.all_reduce(x)
    return x


def plain_attention(q, k, v, visible, scale=None):
    """On `[..., heads, seq, dim]`. Returns `out` and `lse`."""
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = (q @ k.mT * (scale or q.shape[-1] ** -0.5)).masked_fill(~visible, -torch.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def by_documents(cu_seqlens):
    position = torch.arange(cu_seqlens[-1])
    document = torch.bucketize(position, torch.as_tensor(cu_seqlens), right=True)
    return document[:, None] == document


def by_window(length, left, right):
    ahead = torch.arange(length) - torch.arange(length)[:, None]
    return ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.attend = imported_early
        self.visible = None  # for the unsharded run, in place of the block's mask

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        out = self.attend(q, k, v, self.visible, is_causal=self.visible is None)
        return x + self.out(out.transpose(1, 2).flatten(2)).tanh()


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.place = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(64, WIDTH)
        self.layers = nn.Sequential(Layer(), Layer())
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.double()

    def forward(self, tokens, positions=None):
        positions = torch.arange(tokens.shape[1]) if positions is None else positions
        return self.head(self.layers(self.embed(tokens) + self.place(positions)))


def tokens_of(length, seed=0):
    return torch.randint(VOCABULARY, (2, length), generator=torch.Generator().manual_seed(seed))


def loss_of_batch(logits, batch):
    return cross_entropy(logits.flatten(0, 1), batch.labels.flatten(), reduction="sum") * batch.loss_weight
