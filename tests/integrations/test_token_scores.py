"""Entropy and the divergence from a teacher, against the unsharded models' whole logits."""

from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from torch.distributions import Categorical, kl_divergence

import cpattn
from support import cases
from support.hf_models import assert_mean_is, build, collate, pair

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("transformers"), reason="needs the huggingface extra")]
SEQUENCES = [[*range(1, 12), 20, 21], [*range(1, 12), 20, 30, 31], [1, 2, 40], [9, 8, 7]]


def divergence(own, teachers, beta):
    if beta in (0, 1):
        return kl_divergence(own, teachers) if beta else kl_divergence(teachers, own)
    mixture = Categorical(beta * teachers.probs + (1 - beta) * own.probs)
    return beta * kl_divergence(teachers, mixture) + (1 - beta) * kl_divergence(own, mixture)


def expected(student, teacher, beta, tokens, **inputs):
    own = Categorical(logits=student(tokens, **inputs).logits[:, :-1].double() / 0.7)
    if teacher is None:
        return own.log_prob(tokens[:, 1:]), own.entropy()
    teachers = Categorical(logits=teacher(tokens, **inputs).logits[:, :-1].detach().double() / 0.7)
    return divergence(own, teachers, beta), own.entropy()


def with_gradients(model, first, entropy):
    model.zero_grad()
    weights = torch.linspace(-1, 2, first.numel()).view(first.shape)
    ((first * weights).mean() + entropy.square().mean()).backward()
    return {"first": first.float(), "entropy": entropy.float()} | {name: x.grad for name, x in model.named_parameters()}


def compare(students, teachers, beta):
    from cpattn.integrations import huggingface

    (plain, model), (plain_teacher, teacher) = students, teachers

    def measured(*arguments, **inputs):
        options = {"temperature": 0.7, "return_entropy": True}
        if teacher is None:
            return huggingface.token_log_probs(model, *arguments, **options, **inputs)
        return huggingface.token_divergence(model, teacher, *arguments, beta=beta, **options, **inputs)

    batch = collate("padded")
    tokens, labels, real = batch["input_ids"], batch["labels"], batch["attention_mask"]
    want = [x * (labels[:, 1:] != -100) for x in expected(plain, plain_teacher, beta, tokens, attention_mask=real)]
    assert_mean_is(with_gradients(model, *measured(tokens, labels, attention_mask=real)), with_gradients(plain, *want))

    rows = [expected(plain, plain_teacher, beta, torch.tensor([each])) for each in SEQUENCES]
    want = [torch.cat(each, dim=1)[0] for each in zip(*rows, strict=True)]
    got = map(torch.cat, measured(cpattn.PrefixTree(SEQUENCES)))
    assert_mean_is(with_gradients(model, *got), with_gradients(plain, *want))
    assert teacher is None or all(x.grad is None for x in teacher.parameters())


def check_measures(beta):
    from cpattn.integrations.huggingface.losses import log_probs, measures

    students = pair(build("llama", attention="sdpa"))
    teacher = build("gemma2", attention="eager", hidden_size=16, final_logit_softcapping=3.0)
    spy = mock.patch.object(measures.Measure, "of", autospec=True, side_effect=measures.Measure.of)
    with mock.patch.dict(log_probs._LOGITS_PER_CHUNK, cpu=3 * 64), spy as of:
        compare(students, (None, None) if beta is None else pair(teacher), beta)
    assert max(call.args[1].numel() for call in of.call_args_list) == 3 * 64


@pytest.mark.parametrize("beta", [None, 0, 0.3, 1])
def test_entropy_and_divergence_come_in_chunks_and_equal_the_whole_logits(ranks, beta):
    ranks(2).run(check_measures, beta)


def check_unlike_models():
    from cpattn.integrations import huggingface

    def mixing():
        model = build("llama", attention="sdpa", hidden_size=24)
        model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.flip(2))  # needs the whole tensor
        return pair(model)

    def plain():
        return pair(build("llama", attention="sdpa"))

    elsewhere = pair(build("qwen3", attention="sdpa"))
    huggingface.parallelize(elsewhere[1], cases.context("p2p"), layout="contiguous")
    for students, teachers in (plain(), elsewhere), (plain(), mixing()), (mixing(), plain()):
        compare(students, teachers, 0.5)

    tokens, (_, student) = collate("plain")["input_ids"], plain()
    with pytest.raises(ValueError, match="same vocabulary"):
        huggingface.token_divergence(student, pair(build("llama", vocab_size=70))[1], tokens)
    with pytest.raises(ValueError, match=r"a teacher that huggingface\.parallelize"):
        huggingface.token_divergence(student, build("llama"), tokens)
    with pytest.raises(TypeError, match="leave attention_mask out"):
        huggingface.token_log_probs(student, cpattn.PrefixTree(SEQUENCES), attention_mask=torch.ones(1, 9))
    with pytest.raises(ValueError, match="ranks"):
        huggingface.token_log_probs(student, tokens, temperature=1 + torch.distributed.get_rank())
    with pytest.raises(ValueError, match="beta must be"):
        huggingface.token_divergence(student, student, tokens, beta=2)


@pytest.mark.filterwarnings("ignore:.*needs all tokens at once")
def test_a_teacher_may_have_another_layout_or_head(ranks):
    ranks(2).run(check_unlike_models)


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_a_token_that_cannot_occur_adds_nothing(beta):
    from cpattn.integrations.huggingface.losses.measures import Measure

    logits = torch.randn(2, 3, 5, generator=torch.Generator().manual_seed(0), requires_grad=True)
    found = []
    for each in logits, torch.nn.functional.pad(logits, (0, 2), value=-torch.inf):
        scores = Measure(1.0, True, beta).of(each[0], torch.zeros(3, 1).long(), each[1].detach())
        found.append((scores, *torch.autograd.grad(scores.sum(), logits)))
    torch.testing.assert_close(*found)
