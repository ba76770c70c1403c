"""`parallelize` leaves padding out of the layers where nothing reads its results, and keeps every value."""

import gc
import weakref
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from support.hf_models import EXPERTS, assert_equal, assert_mean_is, build, count_tokens, loss_and_gradients, pair

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("transformers"), reason="needs the huggingface extra")]
LENGTHS = (45, 3, 6, 1, 5)


def padded(side="right", lengths=LENGTHS):
    tokens = torch.randint(1, 64, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(0))
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    real = real if side == "right" else real.flip(1)
    labels = tokens.where(real & (real.cumsum(1) > 1), -100)
    return {"input_ids": tokens * real, "attention_mask": real.long(), "labels": labels}


def share():
    return sum(LENGTHS) // dist.get_world_size()


def check_tokens_run(name, changes):
    from cpattn.integrations import huggingface

    plain, model = pair(build(name, **changes))
    counts = count_tokens(model)
    for side in ("right", "left"):
        assert_equal(plain, model, batch := padded(side))
        scores = huggingface.token_log_probs(model, batch["input_ids"], attention_mask=batch["attention_mask"])
        want = -cross_entropy(plain(**batch).logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none")
        torch.testing.assert_close(scores, want, rtol=1e-4, atol=1e-5)
    assert counts == [share()] * 4


@pytest.mark.parametrize(
    "name, changes",
    [
        ("gemma2", {"final_logit_softcapping": 1.5}),
        ("llama4_text", {"floor_scale": 4, "attn_scale": 0.5, "no_rope_layers": [1, 0]}),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 2.0, **EXPERTS}),
    ],
)
def test_a_rank_runs_its_share_of_the_real_tokens(ranks, name, changes):
    ranks(3).run(check_tokens_run, name, changes)


def check_padding_that_predicts():
    plain, model = pair(build("mistral", attention="sdpa"))
    counts, batch = count_tokens(model), padded()
    batch["labels"][1, 3:7] = 9
    assert_equal(plain, model, batch)
    batch = padded("left")
    batch["labels"] = batch["input_ids"].where(batch["attention_mask"] > 0, -100)
    batch["attention_mask"][0, 7:9] = 0
    assert_equal(plain, model, batch)
    assert counts == [share() + 2 - dist.get_rank(), share() + 2]  # three more tokens, and then four
    assert_equal(plain, model, padded(lengths=(2, 1)) | {"attention_mask": torch.tensor([[1, 0], [0, 0]])})


def test_only_the_padding_that_predicts_a_label_is_kept(ranks):
    ranks(2).run(check_padding_that_predicts)


def check_late_read(way):
    plain, model = pair(build("granite", logits_scaling=3.0))
    for each in (plain, model):  # a step of the head that is computed at once
        torch.manual_seed(1)
        each.lm_head = torch.nn.Sequential(torch.nn.Linear(32, 16), torch.nn.Tanh(), torch.nn.Linear(16, 64))
    counts, batch = count_tokens(model), padded()

    def step(each):
        each.zero_grad()
        results = each(**batch)
        (results.loss + (results.logits.float() - 0.5 * results.logits.detach()).square().mean()).backward()
        return {"logits": results.logits.detach().clone()} | {name: x.grad for name, x in each.named_parameters()}

    want, run = step(plain), model
    if way != "alone":
        run = DistributedDataParallel(model, find_unused_parameters=way == "ddp with a search")
    for _ in range(2):
        assert_mean_is({name.removeprefix("module."): x for name, x in step(run).items()}, want)
    whole = len(LENGTHS) * max(LENGTHS) // 3
    assert counts == [share(), whole, whole]
    model(**batch, skip_logits=True)
    assert counts[-1] == share()


@pytest.mark.parametrize("way", ["alone", "ddp", "ddp with a search"])
def test_logits_that_are_read_after_all_have_the_paddings_values(ranks, way):
    ranks(3).run(check_late_read, way)


def check_changed_model():
    _, model = pair(build("llama"))
    results = model(**padded())
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, x: 2 * x)
    with pytest.raises(RuntimeError, match=r"the model has changed since its call.*skip_logits=False"):
        results.logits.sum()


def test_a_late_read_of_a_model_that_has_changed_is_refused(ranks):
    ranks(2).run(check_changed_model)


def check_classifier():
    plain, model = pair(build("llama", "SequenceClassification", num_labels=3))
    counts, batch = count_tokens(model), padded() | {"labels": torch.tensor([0, 2, 1, 1, 0])}
    assert_equal(plain, model, batch)
    assert counts == [share()]
    batch["input_ids"] = batch["input_ids"].clamp(min=1)  # so it takes the last column, which is padding
    assert_equal(plain, model, batch)


def test_a_classifier_drops_the_padding_unless_it_reads_that(ranks):
    ranks(2).run(check_classifier)


def check_what_keeps_its_rows():
    import peft

    from cpattn.integrations import huggingface

    plain, model = pair(build("llama", output_hidden_states=True))
    batch = padded()
    torch.testing.assert_close(model(**batch).hidden_states, plain(**batch).hidden_states, rtol=1e-4, atol=1e-4)

    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    plain, model = pair(peft.get_peft_model(build("llama"), config).eval())
    names = {"attention_mask": batch["attention_mask"], "adapter_names": ["default", "__base__"] * 2 + ["default"]}
    logits = plain(batch["input_ids"], **names).logits[:, :-1]
    want = -cross_entropy(logits.mT, batch["labels"][:, 1:], reduction="none")
    got = huggingface.token_log_probs(model, batch["input_ids"], **names)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], alora_invocation_tokens=[5])
    _, model = pair(peft.get_peft_model(build("llama"), config))
    with pytest.raises(NotImplementedError, match="activated LoRA"):
        model(**batch)


def test_hidden_states_and_adapters_by_row_keep_the_padding(ranks):
    ranks(2).run(check_what_keeps_its_rows)


def test_a_step_leaves_nothing_for_the_garbage_collector():
    _, model = pair(build("llama"))
    held = []
    model.model.norm.register_forward_hook(lambda module, inputs, x: held.append(weakref.ref(x)))
    gc.disable()
    try:
        loss_and_gradients(model, padded())
        assert held[-1]() is None
    finally:
        gc.enable()
