"""Rows with the same prompt under TRL's fused head, against the unsharded model on the separate rows."""

import copy
import random
from contextlib import nullcontext
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import torch.distributed as dist
from test_hybrid_models import HYBRIDS

import cpattn
from cpattn.reference import dense_mask
from support import cases, vision_models
from support.hf_models import EXPERTS, LATENT, assert_mean_is, build, count_tokens, mean

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("trl"), reason="needs the trl extra")]
long = pytest.mark.long
DYNAMIC = {
    "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0},
    "max_position_embeddings": 8,
}
MODELS = {
    "llama": {},
    "gemma2": {},
    "mixtral": EXPERTS | {"output_router_logits": True, "router_aux_loss_coef": 1.0},
    "qwen3_5_text": HYBRIDS["qwen3_5_text"] | {"rms_norm_eps": 0.01},  # as in vision_models.py
    "deepseek_v3": LATENT | {"first_k_dense_replace": 2},
    "qwen3": DYNAMIC,
}


def rollouts(prompts, seed):
    """As GRPO pads them. The first completion is masked whole, as a truncated one may be."""
    rng, width = random.Random(seed), max(map(len, prompts))
    completions = [
        [rng.randint(1, 59) for _ in range(rng.randint(1, 6 + seed) * bool(row))] for row in range(len(prompts))
    ]
    rows = [[0] * (width - len(prompt)) + prompt + rest for prompt, rest in zip(prompts, completions, strict=True)]
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    labels = tokens.where((tokens > 0) & (torch.arange(tokens.shape[1]) >= width), -100)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}


def fused_pair(plain, has_own_batches=False):
    from trl.trainer.utils import add_fused_lm_head

    from cpattn.integrations import huggingface
    from cpattn.integrations.huggingface.parallelized.model import share_prompts, take_own_batches

    model = copy.deepcopy(plain)
    for each in plain, model:
        add_fused_lm_head(each, outputs=("log_probs", "entropy"))
    huggingface.parallelize(model, cases.context("p2p"))
    share_prompts(model)
    if has_own_batches:
        take_own_batches(model)
    return plain, model


def scores_and_gradients(model, batch):
    model.zero_grad()
    results = model(**batch, fused_lm_head=True)
    (results.loss + results.entropy.square().mean()).backward()
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {name: results[name].detach() for name in ("loss", "log_probs", "entropy")}, gradients


def compare(plain, model, batch, has_own_batches=False):
    """The result is the number of tokens that all ranks have run."""
    from cpattn.integrations.huggingface.balanced import job, passes

    layer = job.layer_of(plain.config.get_text_config(), 4, torch.device("cpu"))
    opened = passes.opened(passes.Passes(job.Job(cases.context("p2p"), layer, None, False)))
    counts = count_tokens(model)
    with opened if has_own_batches else nullcontext():
        scores, gradients = scores_and_gradients(model, batch)
    wanted_scores, wanted_gradients = scores_and_gradients(plain, batch)
    torch.testing.assert_close(scores, wanted_scores, rtol=1e-4, atol=1e-5)
    assert_mean_is(gradients, {name: mean(x) for name, x in wanted_gradients.items()})
    return round(float(mean(torch.tensor(float(sum(counts))))) * dist.get_world_size())


def check_text(name, has_own_batches):
    first, second, rank = [*range(1, 15)], [*range(20, 29)], dist.get_rank() * has_own_batches
    batch = rollouts([first, second, first, [*first[:-1], 40], second, first], seed=rank)
    if name == "llama":  # the tokens among which vLLM has sampled
        batch["support_ids"] = (batch["input_ids"][..., None] + torch.tensor([0, 1, 3])) % 64
    plain, model = fused_pair(
        build(name, attention="eager" if name == "gemma2" else "sdpa", **MODELS[name]), has_own_batches
    )
    tokens = compare(plain, model, batch, has_own_batches)
    batches = dist.get_world_size() if has_own_batches else 1
    completions = round(float(mean((batch["labels"] != -100).sum().float())) * batches)
    copies = batches if name == "qwen3" else 1  # dynamic RoPE turns each rank's by its batch's length
    assert tokens <= completions + 6 * batches + copies * (13 + 8 + 13)


@pytest.mark.parametrize("has_own_batches", [False, True])
@pytest.mark.parametrize(
    "name", [name if name in ("llama", "mixtral") else pytest.param(name, marks=long) for name in MODELS]
)
def test_a_prompt_runs_once(ranks, name, has_own_batches):
    ranks(2).run(check_text, name, has_own_batches)


def check_images(name, has_own_batches):
    one = vision_models.with_pictures(name, [[3, ("image", 1, 4), 4]])
    pixels = {
        key: torch.cat([x, x + 0.5 if key == "pixel_values" else x, x]) for key, x in one.items() if "pixel" in key
    }
    others = {key: torch.cat([x] * 3) for key, x in one.items() if key.startswith("image")}
    batch = rollouts([one["input_ids"][0].tolist()] * 3, seed=dist.get_rank() * has_own_batches)
    types = next(key for key in one if "token_type" in key)
    batch |= pixels | others | {types: (batch["input_ids"] == vision_models.IMAGE).long()}
    plain, model = fused_pair(vision_models.build(name), has_own_batches)
    pictures = vision_models.count_pictures(model)
    tokens = compare(plain, model, batch, has_own_batches)
    if name != "paligemma":  # whose prefix takes in the completion here
        assert pictures == [1] and tokens <= 2 * 11 + 3 * 8 * (1 + has_own_batches)


@pytest.mark.parametrize("has_own_batches", [False, True])
@pytest.mark.parametrize("name", ["qwen3_vl", *(pytest.param(name, marks=long) for name in ("gemma3", "paligemma"))])
def test_rows_share_a_prompt_only_if_its_images_are_equal(ranks, name, has_own_batches):
    ranks(2).run(check_images, name, has_own_batches)


@pytest.mark.parametrize("edges", [{}, {"window": (2, -1)}, {"chunk": 3}])
def test_in_the_row_each_token_sees_copies_of_what_it_saw(edges):
    from cpattn.integrations.huggingface.batch.masks import Edges
    from cpattn.integrations.huggingface.batch.prompts import leaders_of
    from cpattn.integrations.huggingface.batch.row import JoinedPieces

    for seed in range(20):
        rng = np.random.default_rng(seed)
        prompts = rng.choice([0, 2, 5], rng.integers(1, 7))
        lengths = prompts + rng.integers(1, 5, len(prompts))
        starts = lengths.cumsum() - lengths + np.arange(len(lengths))
        row = JoinedPieces(starts, lengths, prompts, leaders_of(prompts, prompts))
        assert row.length == lengths.sum() - prompts.sum() + np.unique(prompts).sum()
        want = torch.zeros(row.length, row.length, dtype=torch.bool)
        for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
            places = torch.from_numpy(row.places_of(start + np.arange(length)))
            want[places[:, None], places] = dense_mask(cpattn.Mask(causal=True, **edges), length, length).flatten(0, -2)
        got = dense_mask(row.documents(Edges(causal=True, **edges)), row.length, row.length)
        assert torch.equal(got.flatten(0, -2), want)
