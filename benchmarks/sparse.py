"""Latent and sparse attention.

python benchmarks/sparse.py latent                        modelled: DeepSeek V3's attention on 64 H100s
python benchmarks/sparse.py balance                       counted: the busiest rank's share of the indexer's work
torchrun --nproc-per-node 2 benchmarks/sparse.py memory   a narrow DeepSeek V3.2 at two lengths
torchrun --nproc-per-node 2 benchmarks/sparse.py time     the same, against transformers on one rank
"""

from __future__ import annotations

import argparse
from statistics import median
from typing import Any

import torch.distributed as dist

from cpattn import Layout, Mask
from cpattn.cli import launch, timing
from cpattn.cli.bench.measure import peak_bytes
from cpattn.cli.workload import packed_boundaries
from cpattn.planning import problem
from cpattn.planning.cost import model
from cpattn.planning.hardware.machine import MACHINES
from cpattn.planning.needs import Needs
from cpattn.sequence import geometry
from small_models import CPU, build, parallel, say, training_step

LOCAL_TOKENS, SEEDS, RANKS_PER_NODE = 8192, (0, 1, 2), 8
V3 = {"batch": 1, "heads": 128, "kv_heads": 1, "qk_dim": 192, "v_dim": 128, "element_size": 2, "device_type": "cuda"}
V3_LATENT = problem.Latent(512, 64)
LATENT_BYTES = 576 * 2
FLOP_PER_PAIR = 3.5 * 128 * 2 * (192 + 128)  # forward, and backward at 2.5 times that
TRIPS = 3  # of a key in a step: to forward, to backward, and its gradient back
NARROW = {
    "num_hidden_layers": 1,
    "mlp_layer_types": ["dense"],
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "head_dim": 16,
    "v_head_dim": 32,
    "index_n_heads": 4,
    "index_head_dim": 32,
    "index_topk": 256,
    "vocab_size": 4096,
}


def packed(ranks: int, seed: int) -> Mask:
    return Mask(causal=True, cu_seqlens=packed_boundaries(ranks * LOCAL_TOKENS, 2048, 1.5, seed))


def laid_out(mask: Mask, ranks: int) -> tuple[Layout, Needs, tuple[int, ...]]:
    nodes, length = tuple(rank // RANKS_PER_NODE for rank in range(ranks)), ranks * LOCAL_TOKENS
    layout = Layout.balanced(length, ranks, mask, nodes=nodes)
    return layout, Needs(geometry.bands(mask, length, length), layout, layout), nodes


def report_latent(ranks: int = 64) -> None:
    machine = MACHINES["h100"]
    for seed in SEEDS:
        mask = packed(ranks, seed)
        layout, needs, nodes = laid_out(mask, ranks)
        sizes: Any = V3
        with_latent = problem.Problem(mask=mask, layout=layout, kv_layout=layout, latent=V3_LATENT, **sizes)
        with_keys = with_latent.with_keys_expanded()
        ideal = float(needs.work.mean()) * FLOP_PER_PAIR / machine.flops
        needed = float(needs.fetched.mean()) * LATENT_BYTES * TRIPS
        for sent, given in (("latent", with_latent), ("keys", with_keys)):
            for each in (model.fastest(given, machine, nodes), model.estimate(given, machine, nodes, "p2p", 1)):
                print(
                    f"seed {seed}, {sent}, {each.name}: {ideal / each.seconds:.2f} of ideal, "
                    f"{each.sent / needed:.2f} times the needed latents' bytes, {each.memory / 2**30:.1f} GiB"
                )


def report_balance() -> None:
    """The indexer scores each pair that the mask shows."""
    for ranks in (8, 64):
        masks = {"causal": Mask(causal=True)} | {f"packed, seed {seed}": packed(ranks, seed) for seed in SEEDS}
        for name, mask in masks.items():
            work = laid_out(mask, ranks)[1].work
            print(f"{ranks} ranks, {name}: the busiest has {work.max() / work.mean() - 1:.2%} more than the mean")


def report_memory() -> None:
    sharded = parallel(narrow())
    steps = [training_step(sharded, length) for length in (4096, 16_384)]
    short, long = (timing.over_ranks([peak_bytes(step, CPU)], CPU)[0] for step in steps)
    say(f"{short / 2**20:.0f} MiB at 4,096 tokens and {long / 2**20:.0f} MiB at 16,384: {long / short:.2f} times")


def narrow() -> Any:
    """No gradient reaches the indexer."""
    built = build("deepseek_v32", **NARROW)
    built.model.layers[0].self_attn.indexer.requires_grad_(False)
    return built


def report_time() -> None:
    alone = training_step(narrow(), 8192) if dist.get_rank() == 0 else lambda: None
    shared, single = timing.seconds([training_step(parallel(narrow()), 8192), alone], 3, CPU)
    say(
        f"{median(shared):.2f} s on {dist.get_world_size()} ranks, {median(single):.2f} s for transformers on one: "
        f"{timing.ratio(single, shared):.1f} times as fast"
    )


if __name__ == "__main__":
    counted = {"latent": report_latent, "balance": report_balance}
    measured = {"memory": report_memory, "time": report_time}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figure", choices=[*counted, *measured])
    figure = parser.parse_args().figure
    if figure in counted:
        counted[figure]()
    else:
        with launch.joined("cpu"):
            measured[figure]()
