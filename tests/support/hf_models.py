"""Small transformers models, and batches for them."""

import copy

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from . import cases

SMALL = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0, "initializer_range": 0.2, "use_cache": False,
}  # fmt: skip
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
LATENT = {
    "num_key_value_heads": 4, "kv_lora_rank": 12, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 4,
    "v_head_dim": 6,
}  # fmt: skip
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "qwen3": {},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "gpt_oss": {"sliding_window": 5, **EXPERTS},
    "stablelm": {},  # passes no keywords to its attention
    # These two state their window or chunk only to the mask function.
    "qwen2_moe": {
        "use_sliding_window": True, "sliding_window": 5, "num_experts": 4, "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 8,
    },
    "llama4_text": {"attention_chunk_size": 6, "intermediate_size_mlp": 32, **EXPERTS},
}  # fmt: skip


def build(name, head="CausalLM", attention="eager", **changes):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SMALL | MODELS.get(name, {}) | changes)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config, attn_implementation=attention)


def collate(kind, seed=0):
    tokens = torch.randint(1, 64, (2, 19), generator=torch.Generator().manual_seed(seed))
    batch = {"input_ids": tokens, "labels": tokens.clone()}
    if kind == "packed":
        batch["position_ids"] = torch.stack([torch.cat([*map(torch.arange, row)]) for row in ((3, 5, 11), (1, 18))])
        batch["labels"][batch["position_ids"] == 0] = -100
    elif kind == "padded on the right":  # on the left, the padding's own results depend on the implementation
        batch["attention_mask"] = (torch.arange(19) < torch.tensor([[19], [8 + seed]])).long()
        batch["labels"][batch["attention_mask"] == 0] = -100
    elif kind == "padded":
        batch["attention_mask"] = torch.ones_like(tokens)
        batch["attention_mask"][0, :4] = batch["attention_mask"][1, 8 + seed :] = 0
        batch["labels"][batch["attention_mask"] == 0] = batch["labels"][0, 4] = -100
    else:
        batch["labels"][:, 3:] = -100  # which leaves a rank without labels
    return batch


def mean(x):
    dist.all_reduce(x := x.detach().clone())
    return x / dist.get_world_size()


def loss_and_gradients(model, batch):
    model.zero_grad()
    (loss := model(**batch).loss).backward()
    return {"loss": loss.detach().float()} | {
        name: x.grad for name, x in model.named_parameters() if x.grad is not None
    }


def one_by_one(model, batch):
    model.zero_grad()
    loss = 0
    for tokens, positions in zip(batch["input_ids"], batch["position_ids"], strict=True):
        for document in tokens.tensor_split((positions == 0).nonzero()[1:, 0]):
            loss = loss + cross_entropy(model(document[None]).logits[0, :-1], document[1:], reduction="sum")
    loss = loss / (batch["labels"] != -100).sum()
    loss.backward()
    return {"loss": loss.detach()} | {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def assert_mean_is(got, want):
    torch.testing.assert_close({name: mean(x) for name, x in got.items()}, want, rtol=1e-4, atol=1e-5)


def pair(plain, strategy="p2p"):
    from cpattn.integrations import huggingface

    model = copy.deepcopy(plain)
    huggingface.parallelize(model, cases.context(strategy))
    return plain, model


def assert_equal(plain, model, batch, **changes):
    """`changes` are for the sharded call alone."""
    assert_mean_is(loss_and_gradients(model, batch | changes), loss_and_gradients(plain, batch))


def count_tokens(model):
    """A list that gets the number of tokens in each call of the first text layer."""
    counts = []
    modules = ((name, module) for name, module in model.named_modules() if "vis" not in name)
    layer = next(module for name, module in modules if name.endswith(("layers.0", "layer.0")))
    layer.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].shape[:-1].numel()))
    return counts
