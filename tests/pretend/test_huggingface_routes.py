"""The Hugging Face routes on the pretend GPU: the unsharded model's results, and at most one host sync a step."""

from functools import partial
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

import cpattn
from support import cases, vision_models
from support.hf_models import assert_mean_is, build, collate, loss_and_gradients
from support.pretend_gpu import CUDA, moved, on_gpu, pretend_gpu, warm

pytestmark = pytest.mark.skipif(not find_spec("transformers"), reason="needs the huggingface extra")
ONE_LAYER = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 4,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4,
}  # fmt: skip


def check_steps(plain, prepare, batches, plain_step=loss_and_gradients, model_syncs=False):
    """`prepare(model, cp)` gives the step of the sharded model. With `model_syncs`, only cpattn's syncs count."""
    cp = cases.context("p2p")
    with pretend_gpu() as gpu, cases.unchecked():
        step = prepare(on_gpu(plain), cp)
        for batch in batches:
            given = [moved(batch, CUDA) for _ in range(2)]  # each step gets new tensors, as from a data loader
            results = warm(gpu, cp, lambda given=given: step(given.pop()))
            ours = [sync for sync in gpu.syncs if " at cpattn" in sync or not model_syncs]
            assert len(ours) <= 1 + ("image_grid_thw" in batch), gpu.syncs  # images are dealt by their sizes
            results = moved(results, "cpu")
            with gpu.off():
                assert_mean_is(results, plain_step(plain, batch))


def parallelized(model, cp, step=loss_and_gradients):
    from cpattn.integrations import huggingface

    huggingface.parallelize(model, cp)
    return partial(step, model)


def enabled(model, cp):
    from cpattn.integrations import huggingface

    huggingface.enable(model)
    return lambda batch: loss_and_gradients(model, huggingface.shard_batch(batch, cp))


def check_route(prepare, name, changes, kinds):
    check_steps(build(name, **changes), prepare, [collate(kind) for kind in kinds])


@pytest.mark.parametrize(
    "prepare, name, changes, kinds",
    [
        (parallelized, "llama", ONE_LAYER, ["plain", "padded", "packed"]),
        (enabled, "mistral", ONE_LAYER, ["packed"]),
        pytest.param(parallelized, "qwen3_5_text", HYBRID, ["padded"], marks=pytest.mark.long),
    ],
)
def test_a_training_step(on_pretend_gpu, prepare, name, changes, kinds):
    on_pretend_gpu(2, check_route, prepare, name, changes, kinds)


def check_logits_at_padding():
    """There the padding sees the real tokens, as in transformers."""
    batches = [collate("padded", seed) | {"skip_logits": False} for seed in range(2)]
    cp = cases.context("p2p")
    with pretend_gpu() as gpu, cases.unchecked():
        step = parallelized(on_gpu(build("mistral", **ONE_LAYER).bfloat16()), cp)
        warm(gpu, cp, lambda: step(moved(batches[0], CUDA)))
        batch = moved(batches[1], CUDA)
        gpu.forget()
        step(batch)
        assert len(gpu.syncs) == 1 and gpu.launches["_flash_attn_fwd"], gpu.syncs


def test_a_new_padding_stays_on_flash_attn_4_when_its_results_are_used(on_pretend_gpu):
    on_pretend_gpu(2, check_logits_at_padding)


SEQUENCES = [[5, 6, 7, 8, 9, 1, 2], [5, 6, 7, 8, 9, 3], [4, 4, 4]]


def gradients_of(model, scores):
    model.zero_grad()
    torch.cat(scores).sum().backward()
    return {"scores": torch.cat(scores).detach()} | {name: x.grad for name, x in model.named_parameters()}


def check_tree():
    from cpattn.integrations import huggingface

    def as_tree(model, batch):
        return gradients_of(model, huggingface.token_log_probs(model, cpattn.PrefixTree(SEQUENCES)))

    def one_by_one(model, batch):
        rows = [torch.tensor(each) for each in SEQUENCES]
        tables = [model(row[None]).logits[0, :-1].log_softmax(1) for row in rows]
        return gradients_of(model, [x.gather(1, row[1:, None])[:, 0] for x, row in zip(tables, rows, strict=True)])

    check_steps(build("llama", **ONE_LAYER), partial(parallelized, step=as_tree), [{}], one_by_one)


def test_the_log_probabilities_of_a_tree(on_pretend_gpu):
    on_pretend_gpu(2, check_tree)


def check_images(name):
    check_steps(vision_models.build(name), parallelized, [vision_models.collate(name)], model_syncs=True)


@pytest.mark.long
@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_a_step_with_images(on_pretend_gpu, name):
    on_pretend_gpu(2, check_images, name)


def check_generate(name, changes):
    from cpattn.integrations import huggingface

    plain, cp = build(name, attention="sdpa", **changes).eval(), cases.context("p2p")
    tokens = collate("plain")["input_ids"]
    batch = {"input_ids": tokens, "attention_mask": (torch.arange(19) >= torch.tensor([[0], [6]])).long()}
    settings = {
        "max_new_tokens": 4,
        "num_beams": 2,
        "use_cache": True,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    want = plain.generate(**batch, **settings)
    with pretend_gpu(), cases.unchecked():
        huggingface.parallelize(model := on_gpu(plain), cp)
        got = huggingface.generate(model, **moved(batch, CUDA), **settings)
        got = moved({"sequences": got.sequences, "logits": torch.stack(got.logits)}, "cpu")
    torch.testing.assert_close(
        got, {"sequences": want.sequences, "logits": torch.stack(want.logits)}, rtol=1e-4, atol=1e-4
    )


@pytest.mark.long
@pytest.mark.parametrize("name, changes", [("mistral", ONE_LAYER), ("qwen3_5_text", HYBRID)])
def test_generate(on_pretend_gpu, name, changes):
    on_pretend_gpu(2, check_generate, name, changes)


def check_shared_prompts():
    from trl.trainer.utils import add_fused_lm_head

    from cpattn.integrations.huggingface.parallelized.model import share_prompts

    def sharing(model, cp):
        add_fused_lm_head(model)
        step = parallelized(model, cp)
        share_prompts(model)
        return lambda batch: step(batch | {"fused_lm_head": True})

    tokens = collate("plain")["input_ids"]
    tokens[1, :14] = tokens[0, :14]
    batch = {"input_ids": tokens, "labels": tokens.where(torch.arange(19) >= 14, -100)}
    in_torch = {"_use_triton": lambda device: False}  # TRL's own kernel fails in Triton's interpreter
    with (
        mock.patch.multiple("trl.trainer.utils", **in_torch),
        mock.patch.multiple("trl.kernels.chunked_logprob", **in_torch),
    ):
        check_steps(build("llama", **ONE_LAYER), sharing, [batch], model_syncs=True)


@pytest.mark.long
@pytest.mark.skipif(not find_spec("trl"), reason="needs the trl extra")
def test_rows_that_share_their_prompt(on_pretend_gpu):
    on_pretend_gpu(2, check_shared_prompts)
