"""Every strategy against the fp64 reference, on real gloo ranks."""

import random

import pytest
import torch
import torch.distributed as dist

from cpattn import Mask
from support import cases
from support.cases import STRATEGIES, Case, check

slow = pytest.mark.slow
MASKS = {
    "full": Mask(),
    "causal": Mask(causal=True),
    "window": Mask(causal=True, window=(5, 0)),
    "two-sided": Mask(window=(3, 7)),
    "documents": Mask(causal=True, cu_seqlens=[0, 3, 3, 20, 21, 37]),
    "padded documents in a window": Mask(window=(6, 2), cu_seqlens=[0, 19, 33]),
}


def check_masks(strategy, device="cpu", dtype=torch.float64):
    for mask in MASKS.values():
        for layout in cases.LAYOUTS:
            check(Case(37, mask, batch=2, layout=layout, device=device, dtype=dtype), strategy)


@pytest.mark.parametrize("size, strategy", [(2, "auto"), (3, "p2p"), (3, "all_gather"), (3, "a2a"), (4, "a2a+p2p")])
def test_every_mask_under_every_layout(ranks, size, strategy):
    ranks(size).run(check_masks, strategy)


def check_random(seeds, **fixed):
    size = dist.get_world_size()
    for seed in seeds:
        rng = random.Random(seed)
        grid = {
            "a2a_size": rng.choice([n for n in range(1, size + 1) if size % n == 0]),
            "two_groups": rng.random() < 0.5,
            "keep": rng.random() < 0.3,
        }
        nodes = rng.choice([None, [rank // 2 for rank in range(size)], [rng.randrange(2) for _ in range(size)]])
        # Tiny inputs would not be worth pipelining.
        with cases.on_nodes(nodes, round_pairs=rng.choice([1, 2**20]), stage_rows=rng.choice([1, 20, 4096])):
            case = cases.random_case(
                seed, **{"backend": rng.choice([None, None, "tiled"])} | fixed, with_options=seed % 3 > 0
            )
            check(case, rng.choice([*STRATEGIES, "a2a+p2p"]), **grid)


@pytest.mark.parametrize(
    "size, count",
    [(2, 100), pytest.param(3, 50, marks=slow), pytest.param(4, 50, marks=slow), pytest.param(8, 15, marks=slow)],
)
def test_random_problems(ranks, size, count):
    ranks(size).run(check_random, range(1000 * size, 1000 * size + count))


@pytest.mark.parametrize("strategy", STRATEGIES[:4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_lower_precisions(ranks, strategy, dtype):
    ranks(4).run(check, Case(130, Mask(causal=True, cu_seqlens=[0, 90, 130]), dim=32, dtype=dtype), strategy)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_mask_on_gpus(ranks, strategy):
    pool = ranks(4, "cuda")
    pool.run(check_masks, strategy, "cuda", torch.bfloat16)
    mask = Mask(causal=True, window=(900, 0), cu_seqlens=[0, 2500, 2600, 4099])
    pool.run(check, Case(4099, mask, heads=8, dim=128, dtype=torch.bfloat16, device="cuda"), strategy)


@pytest.mark.gpu
def test_random_problems_on_gpus(ranks):
    ranks(4, "cuda").run(check_random, range(60), device="cuda")
