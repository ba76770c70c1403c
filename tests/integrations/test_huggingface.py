"""Real transformers models on real ranks, against the package's own unsharded run."""

import copy
import json
import random
import subprocess
import sys
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import cpattn
from cpattn.distributed import context
from support import cases
from support.hf_models import MODELS, SMALL, assert_mean_is, build, collate, loss_and_gradients, mean

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("transformers"), reason="needs the huggingface extra")]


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
        assert_mean_is(got, want)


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


def check_groups_of_several_sizes():
    from cpattn.integrations import huggingface

    groups = [dist.new_group(members) for members in ([0, 1], [2], [3])]
    which = max(dist.get_rank() - 1, 0)
    own, world = cpattn.ContextParallel(groups[which]), cpattn.ContextParallel()
    plain, model, batches = build("llama"), build("llama"), [collate("padded", seed * 3) for seed in range(4)]
    huggingface.enable(model)
    for mine, cps in (([batches[which]], own), ([batches[which], batches[3]], [own, world])):
        with pytest.raises(ValueError, match=r"held by 1 and 2.* pass cp="):
            huggingface.count_labels(mine)
        counts = huggingface.count_labels(mine, cp=cps)
        calls = zip(mine, cps, counts, strict=True) if len(mine) > 1 else [(mine[0], cps, counts)]
        parts = [
            loss_and_gradients(model, huggingface.shard_batch(batch, cp, num_items_in_batch=count))
            for batch, cp, count in calls
        ]
        step = {name: torch.cat([batch[name] for batch in batches[: 2 + len(mine)]]) for name in batches[0]}
        assert_mean_is({name: sum(part[name] for part in parts) for name in parts[0]}, loss_and_gradients(plain, step))

    with mock.patch.dict(context.sizes_made, {1: 1}, clear=True):  # replicas may happen to have the same batch
        count = huggingface.count_labels(batches[which])
    assert count == sum(int((batches[each]["labels"] != -100).sum()) - 1 for each in (0, 0, 1, 2)) / 4


def test_the_label_count_of_groups_of_several_sizes(ranks):
    ranks(4).run(check_groups_of_several_sizes)


def check_refusals():
    from transformers import AutoModelForCausalLM, BloomConfig

    from cpattn.integrations import huggingface

    cp, shifted = cpattn.ContextParallel(), build("llama")
    shifted.model.layers[0].mlp.register_forward_hook(lambda module, inputs, out: out + out.roll(1, 1))
    for reason, model in (
        ("computes attention itself", AutoModelForCausalLM.from_config(BloomConfig(vocab_size=64))),
        ("layers need the whole sequence", build("lfm2", layer_types=["conv", "full_attention"])),
        ("mixes tokens outside attention", shifted),
        ("pools the sequence", build("llama", "SequenceClassification")),
        ("dense attention mask", build("doge")),
        ("count from 0", build("roberta", is_decoder=True)),
    ):
        with pytest.raises(ValueError, match=reason):
            huggingface.enable(model)
        assert model.config._attn_implementation == "eager" and model.training
    huggingface.enable(model := build("gpt_oss", output_router_logits=True))
    with pytest.raises(ValueError, match="output_router_logits"):
        model(**huggingface.shard_batch(collate("plain"), cp))
    for reason, change in (
        ("padding between", {"attention_mask": (torch.arange(19) != 5).expand(2, -1)}),
        ("attention_mask must be a tensor of", {"attention_mask": torch.ones(2, 1, 19, 19)}),
        ("splits text only.*pixel_values", {"pixel_values": torch.ones(3)}),
        ("rise from 0 to the batch's 38 tokens", {"cu_seq_lens_q": torch.tensor([0, 19])}),
    ):
        with pytest.raises(ValueError, match=reason):
            huggingface.shard_batch(collate("plain") | change, cp)


def test_what_would_come_out_wrong_is_refused(ranks):
    ranks(4).run(check_refusals)


def check_heads_and_losses():
    from transformers.loss.loss_utils import ForCausalLMLoss

    from cpattn.integrations import huggingface

    def shifts_itself(logits, labels, **_):
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    def doubled(*arguments, **keywords):
        return 2 * ForCausalLMLoss(*arguments, **keywords)

    cp, batch = cpattn.ContextParallel(), collate("padded")
    sharded = huggingface.shard_batch(batch, cp)
    for dtype in (torch.bfloat16, torch.float32):
        for way in ("whole", "backbone", "meta"):

            def enabled(*arguments, way=way, dtype=dtype, **keywords):
                with torch.device("meta" if way == "meta" else "cpu"):
                    model = build(*arguments, **keywords).to(dtype)
                huggingface.enable(model.base_model if way == "backbone" else model)
                if way == "meta":
                    model.to_empty(device="cpu").init_weights()
                    model.load_state_dict(build(*arguments, **keywords).state_dict())
                    model.model.rotary_emb = build(*arguments, **keywords).model.rotary_emb
                return model

            with pytest.raises(ValueError, match="pools the sequence"):
                enabled("llama", "SequenceClassification")(**sharded)
            classifier = enabled("llama", "TokenClassification", num_labels=64)
            with pytest.raises(ValueError, match="would not add up"):
                classifier(**sharded)
            assert classifier(**sharded | {"labels": None}).logits.shape[:2] == sharded["input_ids"].shape
            plain, model = build("llama"), enabled("llama")
            plain.loss_function = model.loss_function = doubled
            got = loss_and_gradients(model, sharded)
            if dtype == torch.float32:
                assert_mean_is(got, loss_and_gradients(plain, batch))
            model.loss_function = shifts_itself
            with pytest.raises(ValueError, match="would not add up"):
                model(**sharded)


def test_a_head_or_a_loss_is_accepted_only_once_it_is_found_exact(ranks):
    ranks(2).run(check_heads_and_losses)


def draw_batch(rng):
    """A batch with its documents stated in some way, and the same with a dense mask."""
    rows, length = rng.randint(1, 2), rng.randint(6, 20)
    way = rng.choice(["restarts", "cu_seq_lens", "seq_idx", "jumps", "jumps without a mask"])
    starts = torch.tensor([[i == 0 or rng.random() < 0.25 for i in range(length)] for _ in range(rows)])
    document, index = starts.cumsum(1), torch.arange(length).repeat(rows, 1)
    real = index < torch.tensor([[rng.randint(3, length)] for _ in range(rows)])
    if way == "jumps without a mask":
        real[:] = True
    positions = index + 7 * document if "jumps" in way else index
    if way == "restarts":
        positions = index - (index * starts).cummax(1).values
    tokens = torch.tensor([[rng.randrange(1, 64) for _ in range(length)] for _ in range(rows)])
    has_label = real if "jumps" in way else real & ~starts
    has_label[:, 1] = ~starts[:, 1] | ("jumps" in way)
    plain = {"input_ids": tokens, "position_ids": positions, "labels": tokens.where(has_label, -100)}

    batch = plain | ({} if way == "jumps without a mask" else {"attention_mask": real.long()})
    if way == "cu_seq_lens":
        offsets = torch.cat([starts[real].nonzero()[:, 0], real.sum()[None]])
        batch |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    if way == "seq_idx":
        batch["seq_idx"] = document
    shown = (index[:, :, None] >= index[:, None]) & ((document[:, :, None] == document[:, None]) | (way == "jumps"))
    return batch, plain | {"attention_mask": torch.where(shown, 0, -1e30)[:, None]}


def check_random_batches():
    from cpattn.integrations import huggingface

    plain, model, rng = build("llama"), build("llama"), random.Random(0)
    huggingface.enable(model)
    for _ in range(25):
        batch, dense = draw_batch(rng)
        if (batch["labels"][:, 1:] >= 0).any():
            got = loss_and_gradients(model, huggingface.shard_batch(batch, cpattn.ContextParallel()))
            assert_mean_is(got, loss_and_gradients(plain, dense))


def test_random_ways_to_state_documents(ranks):
    ranks(2).run(check_random_batches)


def check_text_through_an_image_model():
    import transformers

    from cpattn.integrations import huggingface

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=SMALL | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=0,
    )
    torch.manual_seed(0)
    plain = transformers.Gemma3ForConditionalGeneration(config)
    model, cp, batch = copy.deepcopy(plain), cpattn.ContextParallel(), collate("padded")
    huggingface.enable(model)
    batch["token_type_ids"] = torch.zeros_like(batch["input_ids"])
    assert_mean_is(loss_and_gradients(model, huggingface.shard_batch(batch, cp)), loss_and_gradients(plain, batch))

    batch["input_ids"][:, 4:8], batch["token_type_ids"][:, 4:8] = 0, 1
    with pytest.raises(NotImplementedError, match="tokens of an image"):
        model(**huggingface.shard_batch(batch, cp))
    prompt = {name: batch[name] for name in ("input_ids", "token_type_ids")} | {"pixel_values": torch.ones(2, 3, 8, 8)}
    assert torch.equal(*(each.generate(**prompt, max_new_tokens=2, use_cache=True) for each in (plain, model)))


def test_an_image_model_shards_text_and_still_generates_from_images(ranks):
    ranks(2).run(check_text_through_an_image_model)


def check_plain_calls_and_a_model_that_was_not_enabled():
    from cpattn.integrations import huggingface

    plain, model, batch = build("gemma2"), build("gemma2"), collate("padded")
    huggingface.enable(model)
    prompt = {name: batch[name][:, :8] for name in ("input_ids", "attention_mask")}
    assert torch.equal(*(each.generate(**prompt, max_new_tokens=4, use_cache=True) for each in (plain, model)))
    for attention in ("eager", "sdpa"):
        plain, model = build("llama", attention=attention), build("llama", attention=attention)
        huggingface.enable(model)
        options = {"max_new_tokens": 4, "use_cache": True, "cache_implementation": "static", "disable_compile": True}
        assert torch.equal(plain.generate(**prompt, **options), model.generate(**prompt, **options))
        assert torch.equal(plain(**batch).logits, copy.deepcopy(model)(**batch).logits)
    sharded = huggingface.shard_batch(batch, cpattn.ContextParallel())
    with pytest.raises(AttributeError, match=r"needs a model that cpattn's huggingface\.enable"):
        plain(**sharded)
    with pytest.raises(AttributeError, match="reads attention_mask itself"):
        sharded["attention_mask"].sum()
    with pytest.raises(ValueError, match="each rank's last tokens"):
        model(**sharded, logits_to_keep=4)
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, given, named: (given, named | {"attention_mask": None, "is_causal": True}), with_kwargs=True
    )
    with pytest.raises(NotImplementedError, match="accelerate's own context parallelism"):
        model(**sharded)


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


@pytest.mark.long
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
