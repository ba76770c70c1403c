"""`with_context_parallel` on a model that transformers has split by its `tp_plan`, against one process."""

import warnings
from contextlib import contextmanager
from importlib.util import find_spec
from unittest import mock

import pytest

from support import rollouts
from support.accelerated import launched
from support.hf_models import build, count_tokens
from support.trainers import make_trainer, reading_logits, samples

pytestmark = [
    pytest.mark.slow,
    pytest.mark.long,
    pytest.mark.skipif(not find_spec("trl"), reason="needs the trl extra"),
]
SIZES = {"tp_size": 2, "fsdp_size": 2}


@contextmanager
def launched_as_on_gpus():
    """accelerate takes a `ParallelismConfig` only where there are accelerators."""
    with launched(), mock.patch("accelerate.Accelerator.multi_device", True):
        yield


def loaded(path, **sizes):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    split = {"distributed_config": DistributedConfig(**sizes)} if sizes else {}
    return AutoModelForCausalLM.from_pretrained(path, **split)


def train(kind, folder, cp_size=None, sizes=None, **changes):
    """The second step is short. The results are the outcome, the tokens in each call, and whether logits were built."""
    with launched_as_on_gpus() if sizes else launched(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        names = ("model", "ref_model") if kind == "dpo" else ("model",)
        models = {name: loaded(folder / "model", **sizes or {}) for name in names}
        data = {"train_dataset": samples(kind, 13), "eval_dataset": samples(kind, 5)}
        trainer = make_trainer(kind, folder, cp_size, data, models, per_device_train_batch_size=4, **changes)
        counts = count_tokens(trainer.model)
        trainer.train()
        trainer.evaluate()
        for module in trainer.model.modules():
            if hasattr(module, "reshard"):
                module.reshard()
        return rollouts.outcome(trainer), counts, any("needs all tokens" in str(each.message) for each in caught)


def compare(ranks, folder, kind, sizes=SIZES, **changes):
    """The result is whether the whole logits were built."""
    want, whole, _ = train(kind, folder, **changes)
    got, counts, have_built = zip(*ranks(4).run(train, kind, folder, 2, sizes, **changes), strict=True)
    rollouts.assert_same(got, [want] * 4)
    assert max(counts[0]) <= max(whole) // 2 + 2
    return any(have_built)


@pytest.mark.parametrize("kind", ["plain", "sft, padding-free", "dpo"])
def test_steps_equal_one_processs(ranks, tmp_path, kind):
    build("llama").save_pretrained(tmp_path / "model")
    assert not compare(ranks, tmp_path, kind)


def test_norms_of_heads_and_tied_embeddings(ranks, tmp_path):
    build("qwen3", tie_word_embeddings=True).save_pretrained(tmp_path / "model")
    assert not compare(ranks, tmp_path, "plain", gradient_accumulation_steps=1, gradient_checkpointing=True)


@pytest.mark.parametrize("style", ["colwise_gather_output", "rowwise_split_input"])
def test_a_loss_may_read_the_logits_of_padding(ranks, tmp_path, style):
    model = build("llama")
    model.save_pretrained(tmp_path / "model")
    sizes = SIZES | {"tp_plan": model.tp_plan | {"lm_head": style}}
    assert compare(ranks, tmp_path, "plain", sizes, subclass=reading_logits) == (style == "rowwise_split_input")


def test_label_smoothing_shifts_the_labels_of_a_class_that_fsdp_has_renamed(ranks, tmp_path):
    build("llama").save_pretrained(tmp_path / "model")
    compare(ranks, tmp_path, "plain", label_smoothing_factor=0.1)


def check_refusals(folder):
    import peft
    from accelerate import ParallelismConfig

    def refused(message, model, cp_size=2, **changes):
        with pytest.raises(ValueError, match=message):
            make_trainer("plain", folder, cp_size, given={"model": model}, **changes)

    with launched_as_on_gpus():
        model = loaded(folder / "model", **SIZES)
        refused("set gradient_accumulation_steps=1", model)
        refused("tensor parallelism; give cp_size a number", model, "auto")
        refused("cp_size=4 times tp_size must divide", model, 4, gradient_accumulation_steps=1)
        refused("not loaded so", build("llama"), parallelism_config=ParallelismConfig(tp_size=2, dp_shard_size=2))
        with pytest.raises(ValueError, match="tensor parallelism in this trainer"):
            rollouts.make_trainer("grpo", folder, 2, {"model": model})
        with mock.patch.object(model.config.distributed_config, "ep_size", 2):
            refused("set ep_size=1", model)
        refused("PEFT under tensor parallelism", peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])))


def test_what_is_not_known_to_be_equal_is_refused(ranks, tmp_path):
    build("qwen3").save_pretrained(tmp_path / "model")
    ranks(4).run(check_refusals, tmp_path)
