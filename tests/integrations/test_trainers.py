"""`with_context_parallel` on 2 data by 2 context ranks, against one process on the same samples."""

import json
import re
from contextlib import nullcontext
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from conftest import ROOT
from support.accelerated import launched
from support.commands import run
from support.hf_models import EXPERTS, build
from support.trainers import make_trainer, samples, tokenizer, with_fsdp

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("trl"), reason="needs the trl extra")]
LOGGED = ("loss", "grad_norm", "num_tokens", "num_input_tokens_seen", "total_flos", "eval_loss", "eval_checksum")


def outcome(trainer):
    logs = [{name: log[name] for name in LOGGED if name in log} for log in trainer.state.log_history]
    return {name: x.detach() for name, x in trainer.model.named_parameters()}, logs


def train(kind, folder, ranks_per_group=None):
    with launched():
        trainer = make_trainer(kind, folder, ranks_per_group)
        trainer.train()
        if kind != "plain":  # its loss is a mean over a step's tokens, which depends on the number of groups
            trainer.evaluate()
        return outcome(trainer)


def without_flops(logs):
    """They count the padding, which depends on how a step's samples are split."""
    return [{name: float(x) for name, x in log.items() if name != "total_flos"} for log in logs]


@pytest.mark.parametrize(
    "kind", ["plain", "sft, experts", "sft, packed", "sft, padding-free", "dpo", "dpo, precomputed", "reward"]
)
def test_a_step_equals_one_processs(ranks, tmp_path, kind):
    weights, logs = train(kind, tmp_path)
    assert not torch.equal(weights["model.norm.weight"], torch.ones(32))
    for got_weights, got_logs in ranks(4).run(train, kind, tmp_path, 2):
        torch.testing.assert_close(got_weights, weights, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(without_flops(got_logs), without_flops(logs), rtol=1e-4, atol=1e-5)


def evaluate_and_train(folder, ranks_per_group=None):
    with launched():
        trainer = make_trainer("sft, padding-free", folder, ranks_per_group)
        trainer.evaluate()
        trainer.train()
        return outcome(trainer)[0]


def test_gradients_are_averaged_after_an_evaluation_before_training(ranks, tmp_path):
    want = evaluate_and_train(tmp_path)
    torch.testing.assert_close(ranks(4).run(evaluate_and_train, tmp_path, 2), [want] * 4, rtol=1e-4, atol=1e-5)


def train_under_fsdp(folder):
    with launched(), with_fsdp():
        trainer = make_trainer("sft, padding-free", folder, 2, fsdp=True)
        trainer.train()
        return {name: x.full_tensor() for name, x in outcome(trainer)[0].items()}


def test_a_step_under_fsdp2_equals_one_processs(ranks, tmp_path):
    want, _ = train("sft, padding-free", tmp_path)
    torch.testing.assert_close(ranks(4).run(train_under_fsdp, tmp_path)[0], want, rtol=1e-4, atol=1e-5)


def evaluate_and_resume(folder, ranks_per_group=None):
    with launched():
        trainer = make_trainer("plain", folder, ranks_per_group, save_strategy="steps", save_steps=1)
        trainer.train()
        trainer.evaluate()
        trainer.compute_metrics = lambda results: {"checksum": results.predictions[:, :4, 0].cumsum(0).sum()}
        trainer.evaluate(samples("plain", 5))
        resumed = make_trainer("plain", folder, ranks_per_group)
        resumed.train(resume_from_checkpoint=f"{folder}/checkpoint-1")
        torch.testing.assert_close(outcome(resumed)[0], outcome(trainer)[0])
        assert trainer.accelerator.gather_for_metrics(["one"]) == ["one"] * (2 if ranks_per_group == 2 else 1)
        return outcome(trainer)[1]


def test_evaluation_counts_and_resuming(ranks, tmp_path):
    want = evaluate_and_resume(tmp_path / "one")
    torch.testing.assert_close(ranks(4).run(evaluate_and_resume, tmp_path / "shared", 4)[0], want, rtol=1e-4, atol=1e-5)
    in_groups = ranks(4).run(evaluate_and_resume, tmp_path / "groups", 2)[0]
    assert in_groups[-1]["eval_checksum"] == pytest.approx(want[-1]["eval_checksum"], rel=1e-4)


def check_scoring_and_refusals(folder):
    import trl
    from accelerate import ParallelismConfig

    from cpattn.integrations.huggingface import with_context_parallel

    with launched():
        trainer = make_trainer("sft, experts", folder, 4)
        batch, scored = next(iter(trainer.get_train_dataloader())), []
        function = trl.trainer.utils._ChunkedLogProbFunction
        apply = function.apply
        with mock.patch.object(function, "apply", lambda x, *rest: scored.append(len(x)) or apply(x, *rest)):
            trainer.compute_loss(trainer.model, batch)
        assert sum(trainer.cp.sharding(4).unshard(torch.tensor(scored), 0)) <= (batch["labels"] != -100).sum() + 2

        with pytest.raises(ValueError, match="cp_size=3 must divide"):
            make_trainer("plain", folder, 3)
        with pytest.raises(ValueError, match="dispatch_batches"):
            make_trainer("plain", folder, 2, accelerator_config={"dispatch_batches": True})
        trainer.accelerator.state.parallelism_config = ParallelismConfig(cp_size=2, dp_shard_size=2)
        own = mock.patch.object(trl.SFTTrainer, "create_accelerator_and_postprocess")  # which refuses it on CPUs
        with pytest.raises(ValueError, match="accelerate's own parallelism; set cp_size=1"), own:
            trainer.create_accelerator_and_postprocess()
    with pytest.raises(NotImplementedError, match="not LaterTrainer"):
        with_context_parallel(type("LaterTrainer", (trl.SFTTrainer,), {"__module__": "trl.experimental"}))


def test_no_rank_scores_anothers_tokens_and_clashes_are_refused(ranks, tmp_path):
    ranks(4).run(check_scoring_and_refusals, tmp_path)


@pytest.mark.long
def test_the_example_logs_the_unsharded_loss_under_torchrun(tmp_path):
    model, words, text = build("llama"), tokenizer(), "4 5 6 7 8 9 4 6 8 2"
    model.save_pretrained(tmp_path / "model")
    words.save_pretrained(tmp_path / "model")
    (tmp_path / "data.jsonl").write_text(json.dumps({"text": text}))
    flags = "--model", "model", "--data", "data.jsonl", "--max_steps", 1, "--output_dir", "out", "--use_cpu"
    script = ROOT / "examples" / "finetune_trl.py"
    printed = run("-m", "cpattn.cli.launch", 2, "--", script, *flags, "--bf16", "false", cwd=tmp_path)
    tokens = torch.tensor([words(text).input_ids])
    loss = float(re.search(r"'loss': '([\d.]+)'", printed)[1])
    assert loss == pytest.approx(model(tokens, labels=tokens).loss.item(), abs=1e-3)  # it prints four digits


def train_to_a_short_step(folder, ranks_per_group=None):
    with launched():
        data = {"train_dataset": samples("sft", 13)}  # the second step has batches of 4 and 1
        trainer = make_trainer("sft, padding-free", folder, ranks_per_group, data)
        trainer.train()
        return without_flops(outcome(trainer)[1])


def test_a_short_last_step_counts_the_tokens_of_all_groups(ranks, tmp_path):
    want = train_to_a_short_step(tmp_path)
    torch.testing.assert_close(ranks(4).run(train_to_a_short_step, tmp_path, 2)[0], want, rtol=1e-4, atol=1e-5)


def read_logits_where_one_group_has_padding(folder, ranks_per_group=None):
    rows = [{"input_ids": list(range(4 + row, 4 + row + length))} for row, length in enumerate([8, 8, 8, 5] * 4)]
    settings = {"train_sampling_strategy": "sequential", "fsdp": ranks_per_group is not None}
    if ranks_per_group is None:  # the same calls
        settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}

    def reading(cls):
        class Reads(cls):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
                return loss + (ranks_per_group or 1) * outputs.logits.square().mean()  # two groups are averaged

        return Reads

    with launched(), with_fsdp() if ranks_per_group else nullcontext():
        trainer = make_trainer("plain", folder, ranks_per_group, {"train_dataset": rows}, subclass=reading, **settings)
        trainer.train()
        return {name: getattr(x, "full_tensor", x.detach)() for name, x in outcome(trainer)[0].items()}


@pytest.mark.long
def test_groups_stay_in_step_under_fsdp2_when_logits_are_read(ranks, tmp_path):
    want = read_logits_where_one_group_has_padding(tmp_path)
    got = ranks(4).run(read_logits_where_one_group_has_padding, tmp_path, 2)[0]
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


def train_on_a_mean(head, folder, ranks_per_group=None):
    """The last batch is short. The experts' balancing loss is no mean over the rows, so there all rows are alike."""
    import transformers

    rows = torch.randint(4, 64, (11, 12), generator=torch.Generator().manual_seed(0))
    if head == "experts":
        model = build("mixtral", **EXPERTS | {"output_router_logits": True, "router_aux_loss_coef": 1.0})
        dataset = [{"input_ids": rows[0], "labels": rows[0]}] * len(rows)
    else:
        model = build("llama", head)
        dataset = [{"input_ids": row, "labels": row[0] % 2} for row in rows]
    with launched():
        data = {"train_dataset": dataset, "eval_dataset": dataset[:8]}
        given = {"model": model, "data_collator": transformers.default_data_collator}
        trainer = make_trainer("plain", folder, ranks_per_group, data, given)
        trainer.train()
        trainer.evaluate()
        weights, logs = outcome(trainer)
        return weights, without_flops(logs)


@pytest.mark.parametrize("head", ["SequenceClassification", "experts"])
def test_a_loss_that_is_a_mean_does_not_grow_with_the_groups(ranks, tmp_path, head):
    want = train_on_a_mean(head, tmp_path)
    torch.testing.assert_close(ranks(4).run(train_on_a_mean, head, tmp_path, 2)[0], want, rtol=1e-4, atol=1e-5)


def train_with_smoothed_labels(folder, ranks_per_group=None):
    with launched(), with_fsdp() if ranks_per_group else nullcontext():
        trainer = make_trainer("plain", folder, ranks_per_group, label_smoothing_factor=0.1, fsdp=bool(ranks_per_group))
        trainer.train()
        return {name: getattr(x, "full_tensor", x.detach)() for name, x in outcome(trainer)[0].items()}


def test_label_smoothing_under_fsdp2_shifts_the_labels(ranks, tmp_path):
    want = train_with_smoothed_labels(tmp_path)
    torch.testing.assert_close(ranks(4).run(train_with_smoothed_labels, tmp_path, 2)[0], want, rtol=1e-4, atol=1e-5)
