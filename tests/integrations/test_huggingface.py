"""Real transformers models on real ranks, against the package's own unsharded run."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import cpattn
from support import cases

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("transformers"), reason="needs the huggingface extra")]
SMALL = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0, "initializer_range": 0.2, "use_cache": False,
}  # fmt: skip
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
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


def build(name, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **SMALL | MODELS.get(name, {}) | changes)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def collate(kind, seed=0):
    tokens = torch.randint(1, 64, (2, 19), generator=torch.Generator().manual_seed(seed))
    batch = {"input_ids": tokens, "labels": tokens.clone()}
    if kind == "packed":
        batch["position_ids"] = torch.stack([torch.cat([*map(torch.arange, row)]) for row in ((3, 5, 11), (1, 18))])
        batch["labels"][batch["position_ids"] == 0] = -100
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
    return {"loss": loss.detach()} | {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def check_model(name):
    from cpattn.integrations import huggingface

    plain, model = build(name), build(name)
    huggingface.enable(model)
    for number, kind in enumerate(("plain", "padded", "packed")):
        if number:
            model.gradient_checkpointing_enable({"use_reentrant": number == 1})
        batch, cp = collate(kind), cases.context(cases.STRATEGIES[(number + len(name)) % 4])
        got = loss_and_gradients(model, huggingface.shard_batch(batch, cp))
        want = loss_and_gradients(plain, batch)
        torch.testing.assert_close({name: mean(x) for name, x in got.items()}, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_loss_and_every_gradient(ranks, name):
    ranks(4).run(check_model, name)


def check_accumulation():
    from cpattn.integrations import huggingface

    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp"))
    plain, model, batches = build("llama"), build("llama"), [collate("padded", seed * 3) for seed in range(4)]
    want = loss_and_gradients(plain, {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]})
    huggingface.enable(model)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=dist.device_mesh.init_device_mesh("cpu", (4,)))
    mine, cp, total = batches[mesh["dp"].get_local_rank() :: 2], cpattn.ContextParallel(mesh["cp"]), 0
    count = huggingface.count_labels(mine)
    for batch in mine:
        (loss := model(**huggingface.shard_batch(batch, cp, num_items_in_batch=count)).loss).backward()
        total += loss.detach()
    got = {"loss": mean(total)} | {name: x.grad.full_tensor() for name, x in model.named_parameters()}
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


def test_fsdp_with_data_parallelism_and_accumulation_over_uneven_labels(ranks):
    ranks(4).run(check_accumulation)


def check_refusals():
    from transformers import AutoModelForCausalLM, BloomConfig

    from cpattn.integrations import huggingface

    cp, shifted = cpattn.ContextParallel(), build("llama")
    shifted.model.layers[0].mlp.register_forward_hook(lambda module, inputs, out: out + out.roll(1, 1))
    for reason, model in (
        ("computes attention itself", AutoModelForCausalLM.from_config(BloomConfig(vocab_size=64))),
        ("layers need the whole sequence", build("lfm2", layer_types=["conv", "full_attention"])),
        ("mixes tokens outside attention", shifted),
        ("count from 0", build("roberta", is_decoder=True)),
    ):
        with pytest.raises(ValueError, match=reason):
            huggingface.enable(model)
        assert model.config._attn_implementation == "eager" and model.training
    dynamic = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 8}
    for reason, model in (
        ("disagree on dynamic RoPE", build("llama", **dynamic)),
        ("attn_temperature_tuning", build("llama4_text", floor_scale=8)),
        ("output_router_logits", build("gpt_oss", output_router_logits=True)),
    ):
        huggingface.enable(model)
        with pytest.raises(ValueError, match=reason):
            model(**huggingface.shard_batch(collate("plain"), cp))
    for reason, change in (
        ("padding between", {"attention_mask": (torch.arange(19) != 5).expand(2, -1)}),
        ("attention_mask must be a tensor of", {"attention_mask": torch.ones(2, 1, 19, 19)}),
        ("pixel_values", {"pixel_values": torch.ones(3)}),
        ("needs position_ids", {"cu_seq_lens_q": torch.tensor([0, 19])}),
    ):
        with pytest.raises(ValueError, match=reason):
            huggingface.shard_batch(collate("plain") | change, cp)


def test_what_would_come_out_wrong_is_refused(ranks):
    ranks(4).run(check_refusals)


def check_plain_calls_and_a_model_that_was_not_enabled():
    from cpattn.integrations import huggingface

    plain, model, batch = build("gemma2"), build("gemma2"), collate("padded")
    huggingface.enable(model)
    prompt = {name: batch[name][:, :8] for name in ("input_ids", "attention_mask")}
    assert torch.equal(*(each.generate(**prompt, max_new_tokens=4, use_cache=True) for each in (plain, model)))
    with pytest.raises(AttributeError, match=r"huggingface\.enable"):
        plain(**huggingface.shard_batch(batch, cpattn.ContextParallel()))


def test_generate_still_works_and_a_forgotten_enable_is_caught(ranks):
    ranks(4).run(check_plain_calls_and_a_model_that_was_not_enabled)


def finetune(name, log):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import finetune_hf

    args = finetune_hf.parse_arguments(["--model", name, "--steps", "1", "--seq-len", "96", "--log", str(log)])
    finetune_hf.finetune(args, torch.device("cpu"))
    if dist.get_rank() == 0:
        batch = next(finetune_hf.batches(args, AutoTokenizer.from_pretrained(name)))
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(**batch, use_cache=False).loss.item()


def test_a_pretrained_model_keeps_its_loss_on_real_text(ranks, tmp_path):
    from huggingface_hub import snapshot_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    want = ranks(2).run(finetune, name, tmp_path / "log")[0]
    assert want < 4 and json.loads((tmp_path / "log").read_text())["loss"] == pytest.approx(want, abs=1e-4)


def test_importing_cpattn_imports_no_stack():
    code = "import sys, cpattn; assert not {'megatron', 'transformers', 'torch._dynamo'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
