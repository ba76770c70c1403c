"""Sparse attention on whole sequences, token by token and on dense tables. It shares no code with `cpattn.sparse`."""

import math
import random
from dataclasses import dataclass, replace

import torch

import cpattn
from cpattn import Mask
from cpattn.reference import dense_mask

from . import cases


@dataclass(frozen=True)
class Scene:
    """`documents` has the `(start, stop)` of each, for each batch row."""

    mask: Mask
    length: int
    documents: tuple
    layout: object = "zigzag"

    @property
    def batch(self):
        return len(self.documents)

    def visible(self, mask=None):
        return dense_mask(mask or self.mask, self.length, self.length)[:, 0].expand(self.batch, -1, -1)

    def groups(self, size):
        """For each batch row and document, the positions in each group."""
        seen = self.visible().any(1)
        members = [
            [[t for t in range(*span) if seen[row, t]] for span in spans] for row, spans in enumerate(self.documents)
        ]
        return [[[each[i : i + size] for i in range(0, len(each), size)] for each in row] for row in members]

    def groups_of_row(self, row, size):
        if size == 1:
            return [[t] for t in range(self.length)]
        return [group for document in self.groups(size)[row] for group in document]

    def sharding(self, cp):
        return cp.sharding(self.length, layout=self.layout, mask=self.mask)


def packed(length=40, batch=2, **edges):
    spans = ((0, 9), (9, length - 10), (length - 7, length)), ((3, length - 2),)
    return Scene(Mask(causal=True, documents=spans[:batch], **edges), length, spans[:batch])


def random_scene(rng, ranks, any_mask):
    length, batch = rng.choice([rng.randint(1, 6), rng.randint(20, 40)]), rng.choice([1, 2])
    if any_mask and rng.random() < 0.3 and length > 6:
        cut = rng.randint(1, length - 4)
        scene = Scene(Mask.tree([cut, 2, 1, length - cut - 3], [-1, 0, 1, 0]), length, ((),) * batch)
    elif any_mask:
        scene = Scene(cases.random_mask(rng, length, None, batch), length, ((),) * batch)
    else:
        spans = [cases.random_spans(rng, length, rng.randint(1, 3)) for _ in range(batch)]
        spans = tuple(rng.choice([each, [(0, length)]]) for each in spans)
        edges = {"causal": rng.random() < 0.8, "window": rng.choice([None, None, (9, 3)])}
        scene = Scene(Mask(documents=spans, **edges), length, spans)
    owners = [rng.randrange(ranks) for _ in range(length)]
    scattered = cpattn.Layout.from_ranges(
        [[(t, t + 1) for t in range(length) if owners[t] == rank] for rank in range(ranks)]
    )
    return replace(scene, layout=rng.choice([*cases.LAYOUTS, scattered]))


def drawn(scene, seed, **shapes):
    """Tensors of `[batch, seq, ...]`, whose values bf16 holds exactly."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {name: torch.randn(scene.batch, scene.length, *x, generator=generator) for name, x in shapes.items()}
    return {name: x.bfloat16().double() for name, x in tensors.items()}


def random_indices(scene, seed, *shape):
    """With repeats, hidden keys, and values far out of range."""
    generator = torch.Generator().manual_seed(seed)
    indices = torch.randint(-2, scene.length + 2, (scene.batch, scene.length, *shape), generator=generator)
    is_wild = torch.rand(indices.shape, generator=generator) < 0.1
    return indices + is_wild * random.Random(seed).choice([2**32, -(2**32), 2**62])


def index_scores(q, k, weights, choices, relu):
    """`[batch, queries, choices, keys]`"""
    terms = torch.einsum("bqhd,bkd->bqhk", q, k)
    terms = (terms.relu() if relu else terms) * (1 if weights is None else weights[..., None])
    return terms.unflatten(2, (choices, -1)).sum(3)


def select(scene, q, k, weights, budget, group=1, pooled=False, local=0, unfinished=False, choices=1, relu=True):
    scores, visible = index_scores(q, k, weights, choices, relu).tolist(), scene.visible().tolist()
    result = torch.full((scene.batch, scene.length, choices, budget + unfinished), -1, dtype=torch.int32)
    for row in range(scene.batch):
        groups = scene.groups_of_row(row, group)
        for query in range(scene.length):
            own = next((number for number, each in enumerate(groups) if query in each), None)
            for choice in range(choices):
                ranked = []
                for number, members in enumerate(groups):
                    keys = members[group - 1 :] if pooled else members
                    if found := [scores[row][query][choice][key] for key in keys if visible[row][query][key]]:
                        is_local = own is not None and 0 <= own - number < local
                        ranked.append((-math.inf if is_local else -max(found), members[0]))
                best = sorted(first for _, first in sorted(ranked)[:budget])
                result[row, query, choice, : len(best)] = torch.tensor(best)
            if unfinished and own is not None and groups[own][group - 1 :] != [query]:
                result[row, query, :, -1] = groups[own][0]
    return result if choices > 1 else result[:, :, 0]


def pool(scene, x, group, gates=None, bias=None, overlap=False):
    logits = torch.zeros_like(x) if gates is None else gates
    half = x.shape[-1] // 2
    result = x[..., : half if overlap else None] * 0
    for row, documents in enumerate(scene.groups(group)):
        for groups in documents:
            for number, members in enumerate(groups):
                parts = [(members, slice(half, None) if overlap else slice(None))]
                if overlap and number:
                    parts.append((groups[number - 1], slice(half)))
                if len(members) == group:
                    values = torch.cat([x[row, tokens][..., part] for tokens, part in parts])
                    own = [(logits[row, tokens] + (0 if bias is None else bias))[..., part] for tokens, part in parts]
                    result[row, members[-1]] = (values * torch.cat(own).softmax(0)).sum(0)
    return result


def chosen(scene, indices, group, pooled):
    """Boolean `[batch, queries, choices, keys]`. A pooled key is at its group's last token."""
    indices = torch.arange(scene.length).expand(scene.batch, scene.length, -1) if indices is None else indices
    indices = indices[:, :, None] if indices.ndim == 3 else indices
    table = torch.zeros(*indices.shape[:3], scene.length, dtype=torch.bool)
    for row in range(scene.batch):
        for members in scene.groups_of_row(row, group):
            is_named = torch.isin(indices[row], torch.tensor(members)).any(2, keepdim=True)
            table[row, :, :, members[group - 1 :] if pooled else members] = is_named
    return table & scene.visible()[:, :, None]


def attend(scene, q, k, v, indices, v_dim=None, group=1, pooled_k=None, pooled_v=None, window=None, **options):
    shown = chosen(scene, indices, group, pooled_k is not None)
    near = torch.zeros_like(shown) if window is None else (scene.visible() & scene.visible(window))[:, :, None]
    if pooled_k is None:
        shown = shown | near
    else:
        shown, k = torch.cat([near.expand_as(shown), shown], dim=3), torch.cat([k, pooled_k], dim=1)
        v = None if v is None else torch.cat([v, pooled_v], dim=1)
    visible = shown.repeat_interleave(q.shape[2] // shown.shape[2], dim=2).transpose(1, 2)
    return cpattn.reference_attention(q, k, k[..., :v_dim] if v is None else v, visible=visible, **options)


def _softmax(scores, shown):
    return scores.masked_fill(~shown, -1e30).softmax(-1) * shown


def loss(scene, index_q, index_k, weights, q, k, indices, group=1, pooled=False, k_pooled=False, choices=1, relu=True):
    scored = chosen(scene, indices, group, pooled).expand(-1, -1, choices, -1)
    last_of = torch.eye(scene.length, dtype=q.dtype).repeat(scene.batch, 1, 1)  # from a token to its group's last
    for row in range(scene.batch if pooled and not k_pooled else 0):
        last_of[row] = 0
        for members in scene.groups_of_row(row, group):
            last_of[row, members, members[-1]] = float(len(members) == group)
    attended = (torch.einsum("bqcl,bkl->bqck", scored.to(q.dtype), last_of) > 0) & scene.visible()[:, :, None]
    heads = q.shape[2]
    logits = torch.einsum("bqhd,bkhd->bqhk", q, k.repeat_interleave(heads // k.shape[2], 2)) * q.shape[3] ** -0.5
    weights_of_heads = _softmax(logits, attended.repeat_interleave(heads // choices, 2)).detach()
    target = torch.einsum("bqck,bkl->bqcl", weights_of_heads.unflatten(2, (choices, -1)).mean(3), last_of)
    scores = index_scores(index_q, index_k, weights, choices, relu)
    log_guess = scores.masked_fill(~scored, -1e30).log_softmax(-1).masked_fill(~scored, 0)
    return (torch.xlogy(target, target) - target * log_guess).sum(3).mean(2)


# ---- Comparing.

REFERENCES = {"pool_keys": pool, "sparse_attention": attend, "indexer_loss": loss}
_REPLICATED = ("sinks", "bias")


def _with_gradients(function, tensors, dout):
    leaves = {name: x.detach().requires_grad_() for name, x in tensors.items() if x.is_floating_point()}
    out = function(**tensors | leaves)
    dout = dout(out).to(out.device, out.dtype)
    grads = torch.autograd.grad(out, list(leaves.values()), dout, materialize_grads=True)
    return {"out": out.detach(), **dict(zip(leaves, grads, strict=True))}


def dout_for(scene, shape):
    return drawn(scene, 99, dout=shape)["dout"]


def expected(name, scene, tensors, options):
    return _with_gradients(
        lambda **given: REFERENCES[name](scene, **given, **options), tensors, lambda out: dout_for(scene, out.shape[2:])
    )


def sharded(function, scene, cp, tensors, options):
    """The result and the gradients, put together again on every rank."""
    sharding, by_rank = scene.sharding(cp), cp.sharding(cp.size)
    own = {name: x if name in _REPLICATED else sharding.shard(x, 1) for name, x in tensors.items()}
    found = _with_gradients(
        lambda **given: function(**given, **options, mask=scene.mask, sharding=sharding),
        own,
        lambda out: sharding.shard(dout_for(scene, out.shape[2:]), 1),
    )
    return {
        name: by_rank.unshard(x[None], 0).sum(0) if name in _REPLICATED else sharding.unshard(x, 1)
        for name, x in found.items()
    }


def check(name, scene, cp, tensors, options, function=None):
    got = sharded(function or getattr(cpattn, name), scene, cp, tensors, options)
    torch.testing.assert_close(got, expected(name, scene, tensors, options), rtol=1e-10, atol=1e-10)


def assert_near(got, want, tolerance):
    for name, x in want.items():
        assert (got[name].cpu().double() - x).norm() <= tolerance * x.norm(), name
