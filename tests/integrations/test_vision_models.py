"""Vision-language models under `huggingface.parallelize`, with images, against their own unsharded run."""

from importlib.util import find_spec

import pytest
import torch

import cpattn
from support.hf_models import assert_equal, assert_mean_is, loss_and_gradients, pair
from support.vision_models import IMAGE, MODELS, build, collate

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


@pytest.mark.parametrize("name", MODELS)
def test_loss_and_every_gradient_with_images(ranks, name):
    ranks(3).run(check_model, name)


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
