"""Objects that users may have pickled whole, in the middle of their work.

Run at a release under `torchrun --nproc-per-node 2`, with that checkout on PYTHONPATH, this writes them to the folder
that it is given.
"""

import gzip
import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import cpattn

CACHES = {"contiguous": {}, "paged": {"is_paged": True, "page_size": 2}}
STEPS = ({"a": 6, "b": 3}, {"b": 1, "a": 1}, {"b": 1, "c": 1})
SEQUENCES = [[1, 2, 3, 4], [1, 2, 5], [1, 6]]
TOKENS = torch.arange(1, 13)[None]


def new_cache(kind):
    return cpattn.InferenceParams(2, 16, 1, 4, torch.float32, **CACHES[kind])


def attend(cache, step):
    """After its `pre_step`. The first step is split over the ranks."""
    generator = torch.Generator().manual_seed(step)
    inputs = torch.randn(3, 2, max(STEPS[step].values()), 1, 4, generator=generator)
    sharding = cpattn.ContextParallel().sharding(6) if step == 0 else None
    inputs = inputs if sharding is None else sharding.shard(inputs, 2)
    attention = cpattn.DotProductAttention(1, 4, qkv_format="bshd", layer_number=1)
    with torch.no_grad():
        return attention(*inputs, inference_params=cache, sharding=sharding)


def caches():
    """By kind, and by how many calls of `pre_step` and of attention they have had."""
    found = {}
    for kind in CACHES:
        cache = new_cache(kind)
        found[kind, 0] = pickle.dumps(cache)
        for step in range(2):
            cache.pre_step(STEPS[step])
            found[kind, 2 * step + 1] = pickle.dumps(cache)
            attend(cache, step)
            found[kind, 2 * step + 2] = pickle.dumps(cache)
    return found


def models():
    """By route. Each has been called once."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    from cpattn.integrations import huggingface

    def build():
        torch.manual_seed(0)
        sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
        return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=16, initializer_range=0.5, **sizes))

    cp, batch, found = cpattn.ContextParallel(), {"input_ids": TOKENS, "labels": TOKENS}, {"enable": build()}
    huggingface.enable(found["enable"])
    found["enable"](**huggingface.shard_batch(batch, cp))
    if hasattr(huggingface, "parallelize"):
        found["parallelize"] = build()
        huggingface.parallelize(found["parallelize"], cp)
        found["parallelize"](**batch)
    return {route: pickle.dumps(model) for route, model in found.items()}


def tree_and_plan():
    cp, tree = cpattn.ContextParallel(), cpattn.PrefixTree(SEQUENCES)
    sharding = cp.sharding(6, mask=tree.mask)
    cp.plan_ahead(sharding, tree.mask, heads=1, dim=4, dtype=torch.float32, device="cpu")
    return pickle.dumps((tree, sharding))


def irregular_values():
    function = cpattn.Mask.from_function(lambda b, h, q, kv: kv // 2 + b <= q // 2, 6, 6, batch=2)
    tree = cpattn.Mask.tree([2, 2, 2], [-1, 0, 0], window=3)
    masks = [function, tree, function & tree, cpattn.Mask(causal=True) | cpattn.Mask(documents=[(1, 4)])]
    return [*masks, cpattn.Layout.from_ranges([[(0, 1), (4, 6)], [(1, 4)]])]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    stored = {"caches": caches(), "models": models()}
    if hasattr(cpattn, "PrefixTree"):
        stored |= {"tree and plan": tree_and_plan(), "values": pickle.dumps(irregular_values())}
    (Path(sys.argv[1]) / f"rank-{dist.get_rank()}.pickle.gz").write_bytes(gzip.compress(pickle.dumps(stored)))
    dist.destroy_process_group()
