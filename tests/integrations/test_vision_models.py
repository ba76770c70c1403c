"""Vision-language models under `huggingface.parallelize`, with images, against their own unsharded run."""

from importlib.util import find_spec

import pytest

from support.hf_models import assert_equal, loss_and_gradients, pair
from support.vision_models import MODELS, build, collate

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
