"""Attention problems, their results from cpattn and from the reference, and the comparison."""

import random
from dataclasses import dataclass, field
from functools import cache

import torch
import torch.distributed as dist

import cpattn
from cpattn import Mask

STRATEGIES = ["p2p", "all_gather", "a2a", "a2a+p2p", "auto"]
LAYOUTS = ["contiguous", "zigzag", "balanced"]


@dataclass
class Case:
    seq_len: int = 24
    mask: Mask = field(default_factory=lambda: Mask(causal=True))
    kv_len: int | None = None
    batch: int = 1
    heads: int = 4
    kv_heads: int = 2
    dim: int = 8
    v_dim: int | None = None
    dtype: torch.dtype = torch.float64
    layout: str = "zigzag"
    scale: float | None = None
    lse: bool = False  # whether the loss also depends on lse
    backend: str | None = None
    device: str = "cpu"
    seed: int = 0
    edit: object = None  # changes the dict of inputs in place

    def inputs(self):
        generator = torch.Generator().manual_seed(self.seed)
        kv_len, v_dim = self.seq_len if self.kv_len is None else self.kv_len, self.v_dim or self.dim
        shapes = {
            "q": (self.batch, self.seq_len, self.heads, self.dim),
            "k": (self.batch, kv_len, self.kv_heads, self.dim),
            "v": (self.batch, kv_len, self.kv_heads, v_dim),
            "dout": (self.batch, self.seq_len, self.heads, v_dim),
            "dlse": (self.batch, self.heads, self.seq_len),
        }
        inputs = {name: torch.randn(shape, generator=generator, dtype=torch.float64) for name, shape in shapes.items()}
        if self.edit:
            self.edit(inputs)
        return {name: x.to(self.dtype).to(self.device) for name, x in inputs.items()}


# The sequence axis of each tensor, and whether it runs over keys.
AXES = {"q": (1, 0), "k": (1, 1), "v": (1, 1), "out": (1, 0), "lse": (2, 0)}


def _axis(name):
    return AXES.get(name) or AXES[name[1:]]


def _differentiate(function, case, inputs):
    leaves = {name: inputs[name].detach().requires_grad_() for name in ("q", "k", "v")}
    result = function(**leaves, mask=case.mask, scale=case.scale, return_lse=case.lse)
    results = dict(zip(("out", "lse"), result, strict=True)) if case.lse else {"out": result}
    seeds = [inputs[f"d{name}"].to(x.dtype) for name, x in results.items()]
    grads = torch.autograd.grad(list(results.values()), list(leaves.values()), seeds)
    results |= {f"d{name}": grad for name, grad in zip(leaves, grads, strict=True)}
    return {name: x.detach() for name, x in results.items()}


def reference(case, dtype=torch.float64):
    inputs = {name: x.to(dtype) for name, x in case.inputs().items()}
    return _differentiate(cpattn.reference_attention, case, inputs)


def local(case):
    return _differentiate(lambda **kw: cpattn.attention(**kw, backend=case.backend), case, case.inputs())


def shardings(case, cp):
    sharding = cp.sharding(case.seq_len, layout=case.layout, mask=case.mask)
    if case.kv_len is None:
        return sharding, sharding
    return sharding, cp.sharding(case.kv_len, layout="contiguous" if case.layout == "contiguous" else "zigzag")


def sharded(case, cp):
    """This rank's results, put together again on every rank."""
    sides = shardings(case, cp)
    inputs = {name: sides[_axis(name)[1]].shard(x, _axis(name)[0]) for name, x in case.inputs().items()}

    def attend(**keywords):
        return cpattn.attention(**keywords, sharding=sides[0], kv_sharding=sides[1], backend=case.backend)

    results = _differentiate(attend, case, inputs)
    return {name: sides[_axis(name)[1]].unshard(x, _axis(name)[0]) for name, x in results.items()}


def _largest(x):
    return x.abs().max().item() if x.numel() else 0.0


def assert_matches(case, results):
    """fp64 to 1e-10. Other dtypes: twice the error of plain PyTorch in that dtype, and one last rounding."""
    exact = reference(case)
    plain = exact if case.dtype == torch.float64 else reference(case, case.dtype)
    assert results.keys() == exact.keys()
    # Any fused backward subtracts `dout . out`, summed in fp32, where plain softmax can cancel exactly.
    cancelled = 2 * torch.finfo(torch.float32).eps * _largest((case.inputs()["dout"] * exact["out"]).abs().sum(-1))
    for name, want in exact.items():
        got, finite = results[name], want.isfinite()
        assert (got.shape, got.dtype) == (want.shape, plain[name].dtype), f"{name} of {case}"
        assert not want.isnan().any() and torch.equal(got[~finite].double(), want[~finite]), f"{name} of {case}"
        size = max(_largest(want[finite]), 1.0)
        allowed = 1e-10 * size
        if case.dtype != torch.float64:
            allowed = 2 * _largest((plain[name] - want)[finite]) + 2 * torch.finfo(case.dtype).eps * size
            # PyTorch's fused CPU kernel has an exponential that is good to 20 units in the last place of fp32.
            allowed += 20 * torch.finfo(torch.float32).eps * size + cancelled * (name in ("dq", "dk"))
        error = _largest((got - want)[finite])
        assert error <= allowed, f"{name} is off by {error:.3g}, more than {allowed:.3g}, in {case}"


@cache
def _grid(a2a_size):
    size = dist.get_world_size()
    a2a, _ = dist.new_subgroups(a2a_size)
    p2p, _ = dist.new_subgroups_by_enumeration([list(range(i, size, a2a_size)) for i in range(a2a_size)])
    return [a2a, p2p]


def context(strategy, a2a_size=None, two_groups=False):
    if strategy != "a2a+p2p":
        return cpattn.ContextParallel(strategy=strategy)
    a2a_size = a2a_size or (2 if dist.get_world_size() % 2 == 0 else 1)
    if two_groups:
        return cpattn.ContextParallel(_grid(a2a_size), strategy)
    return cpattn.ContextParallel(None, strategy, a2a_size=a2a_size)


def check(case, strategy, **grid):
    """On a rank of a pool: run `case` under `strategy` and compare it with the reference."""
    results = sharded(case, context(strategy, **grid))
    if dist.get_rank() == case.seed % dist.get_world_size():
        assert_matches(case, results)


def random_boundaries(rng, length, documents):
    cuts = sorted(rng.randint(0, length) for _ in range(documents))
    return [0, *cuts[:-1], rng.choice([length, cuts[-1]])]


def random_mask(rng, q_len, kv_len):
    """A mask of any kind. `kv_len` is `None` for self attention."""
    options = {"causal": rng.random() < 0.5, "bottom_right": rng.random() < 0.4}
    if rng.random() < 0.5:
        options["window"] = tuple(rng.choice([-1, 0, 1, rng.randint(0, 6), rng.randint(0, q_len + 2)]) for _ in "lr")
    if rng.random() < 0.6:
        documents = rng.randint(1, 6)
        options["cu_seqlens"] = random_boundaries(rng, q_len, documents)
        if kv_len is not None:
            options["cu_seqlens_kv"] = random_boundaries(rng, kv_len, documents)
    return Mask(**options)


def random_case(seed, longest=48, **fixed):
    rng = random.Random(seed)
    seq_len = rng.choice([rng.randint(0, 6), rng.randint(1, longest), rng.randint(longest // 2, longest)])
    kv_len = rng.randint(0, longest) if rng.random() < 0.3 else None
    kv_heads = rng.choice([1, 1, 2, 3, 4])
    drawn = {
        "seq_len": seq_len,
        "kv_len": kv_len,
        "mask": random_mask(rng, seq_len, kv_len),
        "batch": rng.choice([1, 1, 2, 3]),
        "heads": kv_heads * rng.choice([1, 2, 3, 4, 7]),
        "kv_heads": kv_heads,
        "dim": rng.choice([1, 4, 8, 13]),
        "v_dim": rng.choice([None, None, 3, 16]),
        "layout": rng.choice(LAYOUTS),
        "scale": rng.choice([None, 0.7]),
        "lse": rng.random() < 0.3,
        "seed": seed,
    }
    return Case(**drawn | fixed)
