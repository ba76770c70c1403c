"""`huggingface.parallelize` on real ranks, against the same model's unsharded run."""

import copy
import pickle
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import cpattn
from support import cases
from support.hf_models import EXPERTS, MODELS, assert_equal, assert_mean_is, build, collate, loss_and_gradients, pair

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("transformers"), reason="needs the huggingface extra")]
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def check_causal_models():
    scaled = {
        "granite": {"logits_scaling": 3.0},
        "cohere": {"logit_scale": 0.3},
        "minicpm3": {"num_key_value_heads": 4},
    }
    for number, name in enumerate([*MODELS, *scaled]):
        # MiniCPM scales its embedding by 12, and with it the rounding of fp32.
        plain = build(name, attention="sdpa", **scaled[name]).double() if name in scaled else build(name)
        plain, model = pair(plain, cases.STRATEGIES[number % 4])
        kind = ("plain", "padded", "packed")[number % 3]
        if number % 2:
            model.gradient_checkpointing_enable({"use_reentrant": number % 4 == 1})
        batch = collate(kind)
        with mock.patch.dict("cpattn.integrations.huggingface.losses.log_probs._LOGITS_PER_CHUNK", cpu=3 * 64):
            assert_equal(plain, model, batch)
        assert not model(**batch).logits.source.was_gathered, name


def test_causal_models_build_no_logits(ranks):
    ranks(2).run(check_causal_models)


def check_what_travels():
    plain, model = pair(build("gemma2", final_logit_softcapping=1.5))
    batch, shapes = collate("packed"), []
    gather = cpattn.Sharding.unshard
    with mock.patch.object(cpattn.Sharding, "unshard", lambda s, x, dim: shapes.append(x.shape) or gather(s, x, dim)):
        assert_equal(plain, model, batch)
    assert shapes in ([(2, 9, 1)], [(2, 10, 1)])
    for changes in ({}, {"skip_logits": False}, {"labels": None}):
        torch.testing.assert_close(model(**batch | changes).logits, plain(**batch).logits, rtol=1e-4, atol=1e-5)
    assert model.eval()(**batch).logits.shape == (2, 19, 64) and model(**batch, skip_logits=True).logits is None
    loss, logits, states = model(
        batch["input_ids"], labels=batch["labels"], output_hidden_states=True, return_dict=False
    )
    want = plain(batch["input_ids"], labels=batch["labels"], output_hidden_states=True, return_dict=False)
    torch.testing.assert_close((loss, logits, states), want, rtol=1e-4, atol=1e-5)


def test_only_scalars_travel_unless_logits_are_asked_for(ranks):
    ranks(2).run(check_what_travels)


def check_inputs():
    plain, model = pair(build("mistral", attention="sdpa"))
    batch, tokens = collate("packed"), collate("packed")["input_ids"]
    ones, whole = torch.ones_like(tokens), {"input_ids": tokens, "labels": tokens}
    holes = (tokens % 4 > 0).long()
    dense = (torch.rand(2, 1, 19, 19, generator=torch.Generator().manual_seed(0)) < 0.5) | torch.eye(19).bool()
    for changes in (
        {"attention_mask": collate("padded")["attention_mask"]},  # with labels on the padding
        {"attention_mask": holes},
        {"attention_mask": dense},
        {"attention_mask": ones, "position_ids": 2 * torch.arange(19)[None]},
        {"attention_mask": ones, "position_ids": torch.cat([torch.arange(10), torch.arange(60, 69)])[None]},
        {"shift_labels": tokens.flip(1), "num_items_in_batch": torch.tensor(5)},
        {"input_ids": None, "inputs_embeds": plain.model.embed_tokens(tokens).detach()},
        {"logits_to_keep": 4, "labels": tokens[:, -4:]},
        {"input_ids": tokens[:, :2], "labels": tokens[:, :2]},  # fewer tokens than ranks
    ):
        assert_equal(plain, model, whole | changes)
    first = {name: x[:1] for name, x in batch.items()}
    offsets = torch.tensor([0, 3, 8, 19])
    assert_equal(plain, model, first, position_ids=None, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    assert_equal(plain, model, first, attention_mask=cpattn.Mask(causal=True, cu_seqlens=offsets))

    def smoothed(logits, labels, vocab_size, **keywords):
        return cross_entropy(logits[:, :-1].mT, labels[:, 1:], label_smoothing=0.1)

    plain.loss_function = model.loss_function = smoothed
    assert_equal(plain, model, batch)


def test_every_input_convention_is_the_models_own(ranks):
    ranks(3).run(check_inputs)


def check_heads():
    from cpattn.integrations import huggingface

    batch = collate("padded")
    tokens = batch["input_ids"] * batch["attention_mask"]
    whisper = {"d_model": 32, "decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 32}
    for name, head, changes, labels in (
        ("bert", "MaskedLM", NO_DROPOUT, tokens),
        ("roberta", "TokenClassification", NO_DROPOUT, tokens % 2),
        ("bert", "SequenceClassification", NO_DROPOUT, torch.tensor([0, 1])),
        ("llama", "SequenceClassification", {"num_labels": 1}, torch.tensor([0.5, -1.0])),
        ("whisper", "CausalLM", whisper, batch["labels"]),
        ("opt", "CausalLM", {"dropout": 0.0, "ffn_dim": 32, "word_embed_proj_dim": 32}, batch["labels"]),
        ("doge", "CausalLM", {"keep_window_size": 32}, batch["labels"]),
    ):
        plain = build(name, head, **changes)
        for weight in plain.parameters():  # Doge's gates start at zero
            weight.data += 0.05 * torch.randn_like(weight)
        assert_equal(*pair(plain), batch | {"input_ids": tokens, "labels": labels})

    plain = build("llama", "SequenceClassification")
    with torch.device("meta"):
        late = build("llama", "SequenceClassification")
    inner = copy.deepcopy(plain)
    huggingface.parallelize(late, cpattn.ContextParallel())
    huggingface.parallelize(inner.model, cpattn.ContextParallel())
    late.load_state_dict(plain.state_dict(), assign=True)
    late.model.rotary_emb = plain.model.rotary_emb
    for model in (late, inner):
        assert_equal(plain, model, {"input_ids": batch["input_ids"], "labels": torch.tensor([0, 1])})


def test_every_head_is_the_models_own(ranks):
    ranks(2).run(check_heads)


def check_experts():
    plain, model = pair(build("mixtral", router_aux_loss_coef=2.0, output_router_logits=True, **EXPERTS))
    for kind in ("padded", "packed"):
        assert_equal(plain, model, collate(kind))
        assert_equal(plain, model, collate(kind), skip_logits=False)
    batch = collate("packed")
    assert not any(x.source.was_gathered for x in model(**batch).router_logits)
    for skip in (None, False):
        torch.testing.assert_close(model(**batch, skip_logits=skip).router_logits, plain(**batch).router_logits)
    torch.testing.assert_close(model(**batch).aux_loss, plain(**batch).aux_loss)


def test_the_balancing_loss_counts_all_ranks_tokens(ranks):
    ranks(3).run(check_experts)


def check_wrapped(way):
    import peft

    from cpattn.integrations import huggingface

    batch, plain = collate("packed"), build("llama", tie_word_embeddings=way == "ddp")
    if way == "lora":
        plain = peft.get_peft_model(
            plain, peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
        )
    if way == "prompt":
        batch = collate("plain")
        plain = peft.get_peft_model(plain, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    plain, model = pair(plain)
    want, run = loss_and_gradients(plain, batch), model
    if way == "ddp":
        run = DistributedDataParallel(model, find_unused_parameters=True)
    if way == "fsdp":
        for module in (*model.model.layers, model.lm_head, model):
            fully_shard(module)
    if way == "compiled":
        torch._dynamo.reset()
        counter = CompileCounterWithBackend("aot_eager")
        run = torch.compile(model, backend=counter)
    if way == "copied":
        run = model = pickle.loads(pickle.dumps(model))
    for _ in range(2):
        model.zero_grad()
        (results := run(**batch)).loss.backward()
    assert not results.logits.source.was_gathered
    grads = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    assert_mean_is(
        {"loss": results.loss} | {n: x.full_tensor() if way == "fsdp" else x for n, x in grads.items()}, want
    )
    if way == "compiled":
        assert counter.frame_count > 0
        frames = counter.frame_count
        run(**batch | {"position_ids": batch["position_ids"].flip(0)}).loss.backward()
        assert counter.frame_count == frames
    if way != "prompt":
        scores = huggingface.token_log_probs(
            run, batch["input_ids"], batch["labels"], position_ids=batch["position_ids"]
        )
        torch.testing.assert_close(-scores.sum() / (batch["labels"][:, 1:] != -100).sum(), want["loss"])


@pytest.mark.parametrize(
    "way", ["ddp", "fsdp", "lora", "prompt", pytest.param("compiled", marks=pytest.mark.long), "copied"]
)
def test_under_wrappers(ranks, way):
    ranks(2).run(check_wrapped, way)


def check_log_probs():
    from cpattn.integrations import huggingface

    plain, model = pair(build("gemma2", final_logit_softcapping=1.5))
    sequences = [[5, 6, 7, 8, 9, 10, 11, 12], [5, 6, 7, 8, 9, 10, 3, 4, 2], [5, 6, 7], [5, 6, 1, 2], [9, 9]]

    def own_scores(tokens):
        logits = plain(tokens[None]).logits[0, :-1] / 0.7
        return -cross_entropy(logits, tokens[1:], reduction="none")

    def with_gradients(model, scores):
        model.zero_grad()
        sum(row.sum().mul(0.1).sigmoid() for row in scores).backward()
        return {"scores": torch.cat(scores)} | {name: x.grad for name, x in model.named_parameters()}

    rows = [torch.tensor(each) for each in sequences]
    want = with_gradients(plain, [own_scores(row) for row in rows])
    padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    for loss_function in (model.loss_function, lambda *a, **k: 0):  # the second makes it gather
        model.loss_function = loss_function
        scores = huggingface.token_log_probs(model, padded, temperature=0.7, attention_mask=padded > 0)
        assert not scores[padded[:, 1:] == 0].any()
        assert_mean_is(with_gradients(model, [x[: len(row) - 1] for x, row in zip(scores, rows, strict=True)]), want)
        tree = cpattn.PrefixTree(sequences)  # the model's window of 5 follows its paths
        assert_mean_is(with_gradients(model, huggingface.token_log_probs(model, tree, temperature=0.7)), want)
    given, own = (model(tree.tokens, tree.mask, positions).logits for positions in (tree.positions, None))
    torch.testing.assert_close(own, given)
    with pytest.raises(ValueError, match="token_log_probs"):
        model(tree.tokens, attention_mask=tree.mask, labels=tree.tokens)


def test_token_log_probs_of_rows_and_of_a_tree(ranks):
    ranks(2).run(check_log_probs)


def check_unsharded_calls_and_errors(folder):
    from transformers import AutoModelForCausalLM

    from cpattn.integrations import huggingface

    plain, model = pair(build("llama"))
    batch = collate("packed")
    if dist.get_rank() == 0:  # alone
        for keywords in ({"use_cache": False}, {"use_cache": True, "cache_implementation": "static"}):
            got, want = (each.generate(batch["input_ids"], max_new_tokens=3, **keywords) for each in (model, plain))
            assert torch.equal(got, want)
        assert model(batch["input_ids"], use_cache=True).cache.get_seq_length() == 19
        with mock.patch.object(dist, "barrier"):
            model.save_pretrained(folder)
        saved = AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(saved(**batch).logits, plain(**batch).logits, rtol=1e-4, atol=1e-5)
    for name in ("input_ids", "labels"):
        with pytest.raises(ValueError, match="disagree on the batch"):
            model(**batch | {name: batch[name].roll(dist.get_rank(), 0)})
    with pytest.raises(ValueError, match="needs labels"):
        model(batch["input_ids"], skip_logits=True)
    huggingface.enable(model)  # the two routes work side by side
    sharded = huggingface.shard_batch(batch, cpattn.ContextParallel())
    assert_mean_is(loss_and_gradients(model, sharded), loss_and_gradients(plain, batch))
    assert_equal(plain, model, batch)

    _, albert = pair(build("albert", "SequenceClassification"))
    with pytest.raises(NotImplementedError, match="would pool only this rank's tokens"):
        albert(batch["input_ids"].repeat(1, 4)[:, :64])  # as many local tokens as a hidden state has entries

    bloom = build("bloom")
    with pytest.raises(ValueError, match="computes attention itself"):
        huggingface.parallelize(bloom, cpattn.ContextParallel())
    assert "forward" not in vars(bloom.transformer) and bloom.config._attn_implementation == "eager"


def test_generate_and_saving_work_and_unlike_batches_are_refused(ranks, tmp_path):
    ranks(2).run(check_unsharded_calls_and_errors, tmp_path)


def check_unknown_label():
    plain, model = pair(build("llama"))
    batch = collate("packed")
    labels = batch["labels"].clone()
    labels[0, 1] = 64
    with pytest.raises(ValueError, match=r"labels must be below the vocabulary's 64 tokens.*got 64"):
        model(**batch | {"labels": labels})
    assert_equal(plain, model, batch)


def test_a_label_outside_the_vocabulary_is_refused_on_every_rank(ranks):
    ranks(3).run(check_unknown_label)


def test_a_checkpoint_around_a_layer_may_be_compiled():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    plain, model = pair(build("llama", num_hidden_layers=1))
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    torch._dynamo.reset()
    model.model.layers[0].compile(backend="eager")
    got, want = (list(loss_and_gradients(each, collate("padded")).values()) for each in (model, plain))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
