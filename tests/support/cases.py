"""Attention problems, their results from cpattn and from the reference, and the comparison."""

import random
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache
from unittest import mock

import torch
import torch.distributed as dist

import cpattn
from cpattn import Mask
from cpattn.distributed import comm
from cpattn.planning import call_plan, problem
from cpattn_kernels.backends.triton import Triton

STRATEGIES = ["p2p", "all_gather", "a2a", "a2a+p2p", "auto"]
LAYOUTS = ["contiguous", "zigzag", "balanced"]


@lru_cache(1)  # a test asks for a case's inputs several times
def _drawn(seed, *shapes):
    generator = torch.Generator().manual_seed(seed)
    with torch.inference_mode(False):
        return [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]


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
    options: dict = field(default_factory=dict)  # plain keywords of attention
    sinks: bool = False
    alibi: tuple | None = None  # the shapes of these tensors, with True for a full axis and False for 1
    bias: tuple | None = None
    visible: tuple | None = None
    bias_grad: bool = True
    fp8: bool = False
    edit: object = None  # changes the dict of inputs in place

    def inputs(self):
        kv_len, v_dim = self.seq_len if self.kv_len is None else self.kv_len, self.v_dim or self.dim
        shapes = {
            "q": (self.batch, self.seq_len, self.heads, self.dim),
            "k": (self.batch, kv_len, self.kv_heads, self.dim),
            "v": (self.batch, kv_len, self.kv_heads, v_dim),
            "dout": (self.batch, self.seq_len, self.heads, v_dim),
            "dlse": (self.batch, self.heads, self.seq_len),
        }
        full = {"alibi": (self.batch, self.heads), "bias": (self.batch, self.heads, self.seq_len, kv_len)}
        for name, sizes in (full | {"visible": full["bias"]}).items():
            if axes := getattr(self, name):
                shapes[name] = [size if axis else 1 for size, axis in zip(sizes[-len(axes) :], axes, strict=True)]
        shapes |= {"sinks": [self.heads]} if self.sinks else {}
        inputs = {
            name: x.clone() for name, x in zip(shapes, _drawn(self.seed, *map(tuple, shapes.values())), strict=True)
        }
        if self.edit:
            self.edit(inputs)
        inputs = {name: x.to(self.dtype).to(self.device) for name, x in inputs.items()}
        if self.alibi:
            inputs["alibi_slopes"] = inputs.pop("alibi").abs() / 8
        return inputs | ({"visible": inputs["visible"] > -0.3} if self.visible else {})

    def split(self, name):
        """The axis along which a tensor or its gradient is sharded, and whether that runs over the keys."""
        name = name.removeprefix("d")
        if name in ("bias", "visible"):
            return (-2, 0) if getattr(self, name)[-2:-1] == (True,) else None
        return {"q": (1, 0), "k": (1, 1), "v": (1, 1), "out": (1, 0), "lse": (2, 0)}.get(name)


def _differentiate(function, case, inputs):
    given = {name: x.detach() for name, x in inputs.items() if name not in ("dout", "dlse")}
    wanted = ["q", "k", "v", "sinks", *["bias"] * case.bias_grad]
    leaves = {name: given[name].requires_grad_() for name in wanted if name in given}
    with cpattn.fp8_autocast(case.fp8):
        result = function(**given, **case.options, mask=case.mask, scale=case.scale, return_lse=case.lse)
    names = ["out", *["lse"] * case.lse, *["max_logit"] * case.options.get("return_max_logit", False)]
    results = dict(zip(names, result if len(names) > 1 else [result], strict=True))
    outputs = names[: 1 + case.lse]
    seeds = [inputs[f"d{name}"].to(results[name].dtype) for name in outputs]
    grads = torch.autograd.grad([results[name] for name in outputs], list(leaves.values()), seeds)
    results |= {f"d{name}": grad for name, grad in zip(leaves, grads, strict=True)}
    return {name: x.detach() for name, x in results.items()}


def reference(case, dtype=torch.float64):
    inputs = {name: x.to(dtype) if x.is_floating_point() else x for name, x in case.inputs().items()}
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

    def shard(name, x):
        return sides[axis[1]].shard(x, axis[0]) if (axis := case.split(name)) else x

    def attend(**keywords):
        return cpattn.attention(**keywords, sharding=sides[0], kv_sharding=sides[1], backend=case.backend)

    def whole(name, x):
        if axis := case.split(name):
            return sides[axis[1]].unshard(x, axis[0])
        # Every rank has all of the largest logits, and a share of a replicated input's gradient.
        return x if name == "max_logit" else cp.sharding(cp.size).unshard(x[None], 0).sum(0)

    results = _differentiate(attend, case, {name: shard(name, x) for name, x in case.inputs().items()})
    return {name: whole(name, x) for name, x in results.items()}


def _largest(x):
    return x.abs().max().item() if x.numel() else 0.0


def _rounded(x, dtype):
    x = x.double()
    step = 2 ** (x.abs().amax().clamp_min(1e-9) / torch.finfo(dtype).max).log2().ceil() if x.numel() else 1
    return (x / step).to(dtype).double() * step


def _assert_matches_in_fp8(case, results, exact):
    """Twice the error that rounding the inputs alone causes, and one more rounding, in the 2-norm."""
    formats = dict.fromkeys("qkv", torch.float8_e4m3fn) | {"dout": torch.float8_e5m2}
    inputs = {name: x.double() if x.is_floating_point() else x for name, x in case.inputs().items()}
    inputs |= {name: _rounded(inputs[name], dtype) for name, dtype in formats.items()}
    plain = _differentiate(cpattn.reference_attention, case, inputs)
    for name, want in exact.items():
        got, finite = results[name], want.isfinite()
        assert got.shape == want.shape and torch.equal(got[~finite].double(), want[~finite]), f"{name} of {case}"
        rounding = torch.finfo(formats["dout" if name.startswith("d") else "q"]).eps / 2
        allowed = 2 * (plain[name] - want)[finite].norm() + rounding * want[finite].norm()
        assert (got - want)[finite].norm() <= allowed, f"{name} of {case}"


def assert_matches(case, results):
    """fp64 to 1e-10. Other dtypes: twice the error of plain PyTorch in that dtype, and one last rounding."""
    exact = reference(case)
    plain = exact if case.dtype == torch.float64 else reference(case, case.dtype)
    assert results.keys() == exact.keys()
    if case.fp8:
        return _assert_matches_in_fp8(case, results, exact)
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
def grid(a2a_size):
    size = dist.get_world_size()
    a2a, _ = dist.new_subgroups(a2a_size)
    p2p, _ = dist.new_subgroups_by_enumeration([list(range(i, size, a2a_size)) for i in range(a2a_size)])
    return [a2a, p2p]


def context(strategy, a2a_size=None, two_groups=False, keep=False):
    keep_exchanged = keep and strategy not in ("p2p", "all_gather")
    if strategy != "a2a+p2p":
        return cpattn.ContextParallel(strategy=strategy, keep_exchanged=keep_exchanged)
    a2a_size = a2a_size or (2 if dist.get_world_size() % 2 == 0 else 1)
    if two_groups:
        return cpattn.ContextParallel(grid(a2a_size), strategy, keep_exchanged=keep_exchanged)
    return cpattn.ContextParallel(None, strategy, a2a_size=a2a_size, keep_exchanged=keep_exchanged)


@contextmanager
def on_nodes(nodes, round_pairs=2**20, stage_rows=8192):
    """Take the global ranks to lie on these nodes, and rounds and stages of these sizes to be worth a call."""
    meet = comm.Group.meet

    def pretending(group, device):
        members = dist.get_process_group_ranks(group.process_group)
        return meet(group, device)._replace(nodes=tuple(nodes[rank] if nodes else 0 for rank in members))

    with (
        mock.patch.object(comm.Group, "meet", pretending),
        mock.patch.object(problem.Problem, "full_round", lambda self, machine, heads: max(round_pairs // heads, 1)),
        mock.patch.dict(problem._STAGE_ROWS, cpu=stage_rows),
        mock.patch.object(problem, "_PAIRS_TO_HIDE_A_ROW", 0),
    ):
        call_plan.plan_call.cache_clear()
        yield
        call_plan.plan_call.cache_clear()


def check(case, strategy, **groups):
    """On a rank of a pool: run `case` under `strategy` and compare it with the reference."""
    results = sharded(case, context(strategy, **groups))
    if dist.get_rank() == case.seed % dist.get_world_size():
        assert_matches(case, results)


def unchecked():
    """Skips Triton's check at first use, which in the interpreter would triple a test's time."""
    return mock.patch.object(Triton, "needs_check", False)


def random_boundaries(rng, length, documents):
    cuts = sorted(rng.randint(0, length) for _ in range(documents))
    return [0, *cuts[:-1], rng.choice([length, cuts[-1]])]


def random_spans(rng, length, documents):
    cuts = sorted(rng.randint(0, length) for _ in range(2 * documents))
    return list(zip(cuts[::2], cuts[1::2], strict=True))


def random_mask(rng, q_len, kv_len, batch=2):
    """A mask of any kind. `kv_len` is `None` for self attention."""
    options = {"causal": rng.random() < 0.5, "bottom_right": rng.random() < 0.4}
    if rng.random() < 0.5:
        options["window"] = tuple(rng.choice([-1, 0, 1, rng.randint(0, 6), rng.randint(0, q_len + 2)]) for _ in "lr")
    sides = {"": q_len} | ({} if kv_len is None else {"_kv": kv_len})
    kind, counts = rng.choice(["one", "one", "packed", "packed", "gaps", "rows"]), [1]
    if kind != "one":
        counts = [rng.randint(0, 3) for _ in range(batch)] if kind == "rows" else [rng.randint(1, 6)]
        for side, length in sides.items():
            rows = [(random_boundaries if kind == "packed" else random_spans)(rng, length, n) for n in counts]
            options[("cu_seqlens" if kind == "packed" else "documents") + side] = rows if kind == "rows" else rows[0]
    if options["causal"] and rng.random() < 0.25:
        options["prefix"] = rng.choice([rng.randint(0, 9), [rng.randint(0, 9) for _ in range(sum(counts))]])
    if rng.random() < 0.15:
        options["chunk"] = rng.randint(1, 12)
    if rng.random() < 0.15:
        # Side by side, so that they are disjoint but share queries.
        keys = random_boundaries(rng, q_len if kv_len is None else kv_len, 3)
        diagonals = [rng.choice([[], sorted(rng.randint(-q_len, q_len) for _ in "01")]) for _ in range(3)]
        options["bands"] = [(*random_spans(rng, q_len, 1)[0], *keys[i : i + 2], *diagonals[i]) for i in range(3)]
    return Mask(**options)


def random_options(rng):
    def axes():
        return tuple(rng.random() < 0.6 for _ in range(rng.choice([1, 2, 3, 4, 4, 4])))

    plain = [{"softcap": 1.5}, {"dropout_p": 0.3, "seed": rng.randint(-(2**63), 2**64 - 1)}, {"return_max_logit": True}]
    drawn = {"sinks": True, "alibi": rng.choice([(True,), (True, True)]), "bias": axes(), "visible": axes()}
    return {name: value for name, value in drawn.items() if rng.random() < 0.35} | {
        "options": {name: value for each in plain if rng.random() < 0.25 for name, value in each.items()},
        "bias_grad": rng.random() < 0.6,
    }


def random_case(seed, longest=48, with_options=False, **fixed):
    rng = random.Random(seed)
    seq_len = rng.choice([rng.randint(0, 6), rng.randint(1, longest), rng.randint(longest // 2, longest)])
    kv_len = rng.randint(0, longest) if rng.random() < 0.3 else None
    batch, kv_heads = rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2, 3, 4])
    drawn = {
        "seq_len": seq_len,
        "kv_len": kv_len,
        "mask": random_mask(rng, seq_len, kv_len, batch),
        "batch": batch,
        "heads": kv_heads * rng.choice([1, 2, 3, 4, 7]),
        "kv_heads": kv_heads,
        "dim": rng.choice([1, 4, 8, 13]),
        "v_dim": rng.choice([None, None, 3, 16]),
        "layout": rng.choice(LAYOUTS),
        "scale": rng.choice([None, 0.7]),
        "lse": rng.random() < 0.3,
        "seed": seed,
    } | (random_options(rng) if with_options else {})
    return Case(**drawn | fixed)
