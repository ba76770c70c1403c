"""Vision-language models under `huggingface.parallelize`, with images, against their own unsharded run."""

from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import cpattn
from support.hf_models import assert_equal, assert_mean_is, loss_and_gradients, pair
from support.vision_models import IMAGE, MODELS, build, collate, count_pictures, with_pictures

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("transformers"), reason="needs the huggingface extra")]


def check_model(name):
    plain, model = pair(build(name))
    batch = collate(name)
    tower = [x for key, x in loss_and_gradients(plain, batch).items() if "vis" in key]
    assert max(x.abs().max() for x in tower) > 1e-3
    assert_equal(plain, model, batch, skip_logits=False)
    model.gradient_checkpointing_enable()
    assert_equal(plain, model, batch)
    assert not model(**batch).logits.source.was_gathered


LATER = ("qwen2_5_vl", "qwen3_vl_moe", "qwen3_5_moe")
NAMES = [pytest.param(name, marks=[pytest.mark.long] * (name in LATER)) for name in MODELS]


@pytest.mark.parametrize("name", NAMES)
def test_loss_and_every_gradient_with_images(ranks, name):
    ranks(3).run(check_model, name)


def check_frames(name):
    plain, model = pair(build(name))
    batch = with_pictures(
        name, [[2, ("video", 3, 2), 1, ("image", 1, 4), 3], [1, ("image", 1, 1), 2, ("video", 2, 3), 2]]
    )
    assert_equal(plain, model, batch)
    got, want = (each(**batch, skip_logits=False) if each is model else each(**batch) for each in (model, plain))
    for field in {"image_outputs", "video_outputs"} & want.keys():
        torch.testing.assert_close(dict(got[field]), dict(want[field]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_images_of_unlike_sizes_and_frames_are_dealt(ranks, name):
    ranks(3).run(check_frames, name)


def test_every_model_whose_pictures_are_dealt_is_tested():
    from cpattn.integrations.huggingface.layers.pictures import MODEL_TYPES

    assert set(MODEL_TYPES) == set(MODELS)


def pictures_run(name, rows):
    _, model = pair(build(name))
    counts = count_pictures(model)
    model(**with_pictures(name, rows))
    return counts


def test_each_rank_runs_its_share_of_the_pictures(ranks):
    for name in ("qwen3_vl", "gemma3"):
        assert ranks(2).run(pictures_run, name, [[2, *[("image", 1, 4), 1] * 8]]) == [[4], [4]]
    assert ranks(2).run(pictures_run, "qwen3_vl", [[2, ("video", 6, 2), 1]]) == [[3], [3]]
    by_cost = [[2, ("image", 1, 4), 1, *[("image", 1, 1), 1] * 4]]
    assert ranks(2).run(pictures_run, "qwen3_vl", by_cost) == [[1], [4]]


def check_rank_without_an_image(way):
    plain, model = pair(build("qwen3_vl"))
    batch, run = with_pictures("qwen3_vl", [[2, ("image", 1, 4), 9]]), model
    if way == "ddp":
        run = DistributedDataParallel(model)
    else:
        for module in (*model.model.visual.blocks, model.model.visual, *model.model.language_model.layers, model):
            fully_shard(module)
    for _ in range(2):
        model.zero_grad()
        (loss := run(**batch).loss).backward()
    grads = {name: x.grad.full_tensor() if way == "fsdp" else x.grad for name, x in model.named_parameters()}
    torch.testing.assert_close({"loss": loss} | grads, loss_and_gradients(plain, batch), rtol=1e-4, atol=1e-5)
    assert dist.get_world_size() > len(batch["image_grid_thw"])


@pytest.mark.parametrize("way", ["ddp", "fsdp"])
def test_a_rank_without_an_image(ranks, way):
    ranks(3).run(check_rank_without_an_image, way)


def image_inputs(name, tokens, images):
    """For one row of tokens with these of `collate`'s images."""
    batch = collate(name)
    inputs = {
        key: x.unflatten(0, (3, -1))[images].flatten(0, 1)
        for key, x in batch.items()
        if key.startswith(("pix", "image"))
    }
    return inputs | {key: (tokens == IMAGE).long() for key in batch if key.endswith("token_type_ids")}


def check_tree(name):
    from cpattn.integrations import huggingface

    plain, model = pair(build(name))
    prompt, image = [3, 4, *[IMAGE] * 4, 5, 6], [IMAGE] * 4
    sequences, images = [[*prompt, 7, 8, 9], [*prompt, 10, *image, 11, 12], [*prompt, 13, 14]], [[0], [0, 1], [0]]
    want = []
    for sequence, own in zip(sequences, images, strict=True):
        tokens = torch.tensor([sequence])
        logits = plain(input_ids=tokens, **image_inputs(name, tokens, own)).logits[0, :-1]
        want.append(logits.log_softmax(1).gather(1, tokens[0, 1:, None])[:, 0])
    tree = cpattn.PrefixTree(sequences)
    got = huggingface.token_log_probs(model, tree, **image_inputs(name, tree.tokens, [0, 1]))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)

    def gradients(each, scores):
        torch.cat(scores).mean().backward()
        return {key: x.grad for key, x in each.named_parameters() if x.grad is not None}

    assert_mean_is(gradients(model, got), gradients(plain, want))


@pytest.mark.parametrize(
    "name", ["qwen3_vl", "gemma3", *(pytest.param(x, marks=pytest.mark.long) for x in ("qwen2_vl", "gemma4"))]
)
def test_a_tree_with_images_equals_the_separate_sequences(ranks, name):
    ranks(3).run(check_tree, name)


def check_documents_in_three_rows():
    plain, model = pair(build("qwen3_vl"))
    tokens = torch.arange(1, 17)[None]
    got = model(input_ids=tokens, position_ids=torch.arange(8).repeat(3, 1, 2)).logits
    torch.testing.assert_close(got, plain(input_ids=tokens.view(2, 8)).logits.view(1, 16, -1), rtol=1e-4, atol=1e-4)


def test_positions_of_three_rows_that_restart_keep_documents_apart(ranks):
    ranks(3).run(check_documents_in_three_rows)


def check_fused_head(name):
    from trl.trainer.utils import add_fused_lm_head

    from cpattn.integrations import huggingface
    from support import cases

    plain, model = build(name), build(name)
    for each in (plain, model):
        add_fused_lm_head(each)
    huggingface.parallelize(model, cases.context("p2p"))
    assert_equal(plain, model, collate(name) | {"fused_lm_head": True})


@pytest.mark.skipif(not find_spec("trl"), reason="needs the trl extra")
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_under_trls_fused_head(ranks, name):
    ranks(3).run(check_fused_head, name)
