"""The manual's sharded Flux, against diffusers' own attention on the whole sequence."""

import copy
from importlib.util import find_spec

import pytest
import torch

from conftest import ROOT
from support.hf_models import assert_mean_is
from support.manual import run_examples

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("diffusers"), reason="needs diffusers")]


def check_flux():
    from diffusers.models.transformers.transformer_flux import FluxAttnProcessor

    page = run_examples(ROOT / "docs" / "diffusers.md")
    plain = copy.deepcopy(page["model"])
    plain.set_attn_processor(FluxAttnProcessor())
    index = torch.arange(page["TEXT"] + page["IMAGE"])
    dense = {"attention_mask": page["is_visible"](0, 0, index[:, None], index)[None, None]}
    inputs = [page[name] for name in ("latents", "prompt", "pooled", "timestep", "image_ids", "text_ids")]
    loss = (plain(*inputs, joint_attention_kwargs=dense).sample - page["target"]).square().mean()
    loss.backward()
    got, want = ({name: x.grad for name, x in each.named_parameters()} for each in (page["model"], plain))
    assert_mean_is(got | {"loss": page["loss"]}, want | {"loss": loss.detach()})


def test_joint_text_and_image_attention(ranks):
    ranks(3).run(check_flux)
