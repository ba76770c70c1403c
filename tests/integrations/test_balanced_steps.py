"""`cp_size="auto"`, against the same trainer under plain data parallelism on the same ranks."""

import random
import threading
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from cpattn.planning.hardware.machine import MACHINES
from support.accelerated import launched
from support.hf_models import build
from support.trainers import against_data_parallelism, make_trainer, samples

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("trl"), reason="needs the trl extra")]
KINDS = ["plain", "sft, padded", "sft, packed", "sft, padding-free", "dpo", "reward"]


def settings(kind):
    return {"padding_free": False} if kind == "sft, padded" else {}


def train_and_evaluate(trainer):
    trainer.train()
    return trainer.evaluate()["eval_loss"]


def check_kind(kind, folder, **changes):
    return against_data_parallelism(kind, folder, run=train_and_evaluate, **settings(kind) | changes)


@pytest.mark.parametrize("kind", [*KINDS, "sft, experts"])
def test_updates_and_all_metrics_are_those_of_data_parallelism(ranks, tmp_path, kind):
    by_rank = ranks(2).run(check_kind, kind, tmp_path)
    assert all(abs(first - second) <= 1 for first, second in zip(*by_rank, strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_in_several_passes(ranks, tmp_path, kind):
    changes = {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 5, "per_device_eval_batch_size": 3}
    for counts in ranks(2).run(check_kind, kind, tmp_path, limit=25 if kind != "plain" else 13, **changes):
        assert max(counts) <= 25 and len(counts) > 4


def training_passes(kind, folder, limit, **changes):
    changes = settings(kind) | {"gradient_checkpointing": False, "max_steps": 1} | changes
    return against_data_parallelism(kind, folder, limit=limit, **changes)


@pytest.mark.parametrize("kind", KINDS)
def test_accumulated_batches_are_repacked_into_the_fewest_passes(ranks, tmp_path, kind):
    changes = {"gradient_accumulation_steps": 3, "per_device_train_batch_size": 2}
    (first,), (second,) = ranks(2).run(training_passes, kind, tmp_path, 1000, **changes)
    limit = (first + second) // 3
    for counts in ranks(2).run(training_passes, kind, tmp_path, limit, **changes):
        assert len(counts) == 2 and max(counts) <= limit


def mixed_lengths():
    from datasets import Dataset

    rng = random.Random(0)
    lengths = [rng.randint(5, 20) for _ in range(60)] + [rng.randint(150, 200) for _ in range(4)]
    return Dataset.from_list([{"input_ids": [rng.randint(4, 63) for _ in range(length)]} for length in lengths])


def slots_and_tokens(folder):
    data = mixed_lengths()
    changes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "max_steps": 4}
    changes |= {"padding_free": False, "gradient_checkpointing": False, "data": {"train_dataset": data}}
    return against_data_parallelism("sft", folder, **changes), sum(map(len, data["input_ids"]))


def test_nearly_every_token_slot_is_useful(ranks, tmp_path):
    by_rank, (tokens, *_) = zip(*ranks(4).run(slots_and_tokens, tmp_path), strict=True)
    assert tokens / (4 * sum(map(max, zip(*by_rank, strict=True)))) > 0.99


def check_fsdp(kind, folder, limit):
    return len(against_data_parallelism(kind, folder, limit=limit, fsdp=True, **settings(kind)))


@pytest.mark.parametrize("kind, limit", [("sft, padded", None), ("plain", 20), ("reward", 40)])
def test_under_fsdp2(ranks, tmp_path, kind, limit):
    assert min(ranks(2).run(check_fsdp, kind, tmp_path, limit)) >= 4


def check_streams_and_resuming(folder):
    def resumed(trainer):
        trainer.train()
        kind = "auto" if hasattr(trainer, "cp") else None
        again = make_trainer("plain", trainer.args.output_dir, kind, **changes)
        again.train(resume_from_checkpoint=f"{trainer.args.output_dir}/checkpoint-1")
        torch.testing.assert_close(dict(again.model.named_parameters()), dict(trainer.model.named_parameters()))
        again.compute_metrics = lambda results: {"sum": results.predictions[:, :4].sum()}
        return again.evaluate()["eval_sum"]

    stream = {
        name: samples("plain", 37).to_iterable_dataset(num_shards=1) for name in ("train_dataset", "eval_dataset")
    }
    for more in ({}, {"data": stream, "accelerator_config": {"dispatch_batches": False}}):
        changes = {"save_strategy": "steps", "save_steps": 1, "max_steps": 4} | more
        with mock.patch("torch.load", lambda file, real=torch.load, **keywords: real(file, weights_only=False)):
            against_data_parallelism("plain", f"{folder}/{len(more)}", run=resumed, **changes)


def test_streams_resuming_and_predictions(ranks, tmp_path):
    ranks(2).run(check_streams_and_resuming, tmp_path)


def check_precomputed(folder):
    import datasets

    copies = iter(range(2))

    def given():
        path = f"{folder}/data-{next(copies)}"
        if dist.get_rank() == 0:
            samples("dpo", 21).save_to_disk(path)
        dist.barrier()
        return {"train_dataset": datasets.load_from_disk(path)}

    changes = {"data": {"eval_dataset": None}, "gradient_accumulation_steps": 1}
    against_data_parallelism("dpo, precomputed", folder, given, limit=30, **changes)


def test_a_precomputed_reference(ranks, tmp_path):
    ranks(2).run(check_precomputed, tmp_path)


def with_loss(function):
    def subclass(base):
        class Own(base):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                return function(model, inputs, model(**inputs))

        return Own

    return subclass


def mean_over_rows(model, inputs, results):
    """It reads the padding's logits too."""
    losses = cross_entropy(results.logits[:, :-1].mT, inputs["labels"][:, 1:], reduction="none")
    return results.loss + losses.mean(1).square().mean() + results.logits.square().mean()


def compares_rows(model, inputs, results):
    return results.logits[:, 0].std(0).mean()


def penalises_weights(model, inputs, results):
    return results.loss + next(model.parameters()).square().sum()


def check_own_losses(folder):
    for function, message in ((compares_rows, "no sum over the samples"), (penalises_weights, "uses a weight")):
        against_data_parallelism("plain", folder, subclass=with_loss(function))
        with launched(), pytest.raises(NotImplementedError, match=message):
            given = {"max_tokens_per_rank": 15}
            make_trainer("plain", folder, "auto", given=given, subclass=with_loss(function)).train()


def with_a_short_call(model, inputs, results):
    return results.loss + model(**{name: x[:1, :3] for name, x in inputs.items()}).loss


def check_own_loss(folder, limit, changes):
    against_data_parallelism("plain", folder, limit=limit, **changes or {"subclass": with_loss(mean_over_rows)})


def check_two_calls(folder):
    against_data_parallelism("plain", folder, limit=15, subclass=with_loss(with_a_short_call))


def test_two_calls_that_need_unlike_numbers_of_passes(ranks, tmp_path):
    ranks(2).run(check_two_calls, tmp_path)


@pytest.mark.parametrize("limit, changes", [(None, {}), (15, {}), (15, {"label_smoothing_factor": 0.1})])
def test_a_loss_that_reads_the_logits(ranks, tmp_path, limit, changes):
    ranks(2).run(check_own_loss, tmp_path, limit, changes)


def test_a_loss_that_is_no_sum_over_samples_is_refused_only_in_several_passes(ranks, tmp_path):
    ranks(2).run(check_own_losses, tmp_path)


def adversarial(base):
    class Adversarial(base):
        def training_step(self, model, inputs, count=None):
            loss = super().training_step(model, inputs, count)
            weight = self.model.model.embed_tokens.weight
            weight.data += (nudge := 0.5 * weight.grad / weight.grad.norm())
            super().training_step(model, inputs, count)
            weight.data -= nudge
            return loss

    return Adversarial


def cutting_batches(base):
    class Cutting(base):
        def _prepare_inputs(self, inputs):
            return {name: x[:, : x.shape[1] // 2 + 1] for name, x in super()._prepare_inputs(inputs).items()}

    return Cutting


def check_subclasses(folder):
    assert (
        len(against_data_parallelism("plain", folder, limit=15, subclass=adversarial, gradient_accumulation_steps=1))
        > 4
    )
    against_data_parallelism("plain", folder, limit=1000, subclass=cutting_batches)


def test_a_subclass_sees_its_own_batches_and_their_whole_gradients(ranks, tmp_path):
    ranks(2).run(check_subclasses, tmp_path)


def shuffling(base):
    class Shuffling(base):
        def compute_loss(self, model, inputs, **keywords):
            order = torch.randperm(len(inputs["input_ids"]))
            return super().compute_loss(model, {name: x[order] for name, x in inputs.items()}, **keywords)

    return Shuffling


def stepping_itself(base):
    class Stepping(base):
        def training_step(self, model, inputs, count=None):
            self.accelerator.backward(loss := model(**inputs).loss)
            return loss.detach()

    return Stepping


def check_what_cannot_be_repeated(folder):
    import peft

    against_data_parallelism("plain", folder, subclass=stepping_itself)
    prefix = peft.get_peft_model(build("llama"), peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    for subclass, given, message in (
        (shuffling, {}, "give the model different inputs"),
        (stepping_itself, {}, "your training_step calls the model itself"),
        (None, {"model": prefix}, "prefix tuning"),
    ):
        with launched(), pytest.raises(NotImplementedError, match=message):
            make_trainer("plain", folder, "auto", given=given | {"max_tokens_per_rank": 15}, subclass=subclass).train()


def test_what_several_passes_would_change_is_refused(ranks, tmp_path):
    ranks(2).run(check_what_cannot_be_repeated, tmp_path)


def check_margins(folder):
    data = samples("reward", 48).add_column("margin", [number / 10 for number in range(48)])
    for limit in (None, 60):
        against_data_parallelism("reward", folder, limit=limit, data={"train_dataset": data})


def test_a_reward_model_with_margins(ranks, tmp_path):
    ranks(2).run(check_margins, tmp_path)


def check_refusals(folder):
    with launched():
        with pytest.raises(ValueError, match=r"a sample has 1\d tokens.*the 2 ranks hold only 8"):
            make_trainer("plain", folder, "auto", given={"max_tokens_per_rank": 4}).train()
        for kind, size, given, changes, message in (
            ("plain", "all", {}, {}, 'a number of ranks or "auto"'),
            ("plain", 2, {"max_tokens_per_rank": 9}, {}, 'needs cp_size="auto"'),
            ("plain", "auto", {"max_tokens_per_rank": 0}, {}, "at least 1"),
            ("plain", "auto", {}, {"auto_find_batch_size": True}, "auto_find_batch_size"),
            ("plain", "auto", {"model": build("doge")}, {}, "follows the rows of one batch"),
            ("sft, experts", "auto", {"max_tokens_per_rank": 9}, {}, "router_aux_loss_coef to 0"),
            ("dpo", "auto", {"max_tokens_per_rank": 9}, {"loss_type": "aot"}, "sort a batch's samples"),
        ):
            with pytest.raises(ValueError, match=message):
                make_trainer(kind, folder, size, given=given, **changes)

        trainer = make_trainer("plain", folder, "auto")
        if dist.get_rank() == 0:  # outside the trainer's steps, a rank may call the model alone
            tokens = torch.arange(1, 9)[None]
            torch.testing.assert_close(trainer.model(tokens).logits, build("llama")(tokens).logits)


def test_what_cannot_work_is_refused(ranks, tmp_path):
    ranks(2).run(check_refusals, tmp_path)


def planning_threads(folder):
    from cpattn.integrations.huggingface.balanced import job
    from cpattn.planning import call_plan

    found = []

    def noting(function):
        return lambda *arguments: found.append(threading.current_thread().name) or function(*arguments)

    with launched(), mock.patch.object(job, "Deal", noting(job.Deal)):
        trainer = make_trainer("sft", folder, "auto", padding_free=False, max_steps=3)
        with mock.patch.object(call_plan, "_make", noting(call_plan._make)):
            trainer.train()
    return found


def test_only_the_first_batch_is_planned_in_its_own_step(ranks, tmp_path):
    for names in ranks(2).run(planning_threads, tmp_path):
        assert names.count("MainThread") == 2 and len(names) >= 12  # its deal, and its attention


def check_groups(folder):
    from cpattn.integrations.huggingface.balanced.job import Job
    from cpattn.planning.cost import step

    def always_two_groups(layer, tokens, pairs, split, cluster):
        return 1 / split.groups

    nodes = mock.patch.object(Job, "_cluster", lambda job, device: step.Cluster((0, 0, 1, 1), MACHINES["cpu"]))
    noting_groups = mock.patch.object(Job, "group", autospec=True, side_effect=Job.group)
    with nodes, mock.patch.object(step, "_likely_seconds", always_two_groups), noting_groups as group:
        against_data_parallelism("plain", folder)
        against_data_parallelism("dpo", folder, limit=40, fsdp=True)
    assert 2 in {call.args[1] for call in group.call_args_list}


def test_a_job_that_is_split_into_groups(ranks, tmp_path):
    ranks(4).run(check_groups, tmp_path)


def test_one_process_drops_its_padding_and_keeps_the_limit(tmp_path):
    counts = against_data_parallelism("plain", tmp_path, limit=20)
    assert max(counts) <= 20
