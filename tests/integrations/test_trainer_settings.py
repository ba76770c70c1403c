"""Streams, last batches and each setting of the trainers, on 2 data by 2 context ranks, against one process."""

import dataclasses
import random
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from support.accelerated import launched
from support.hf_models import build
from support.trainers import make_trainer, samples

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("trl"), reason="needs the trl extra")]
UNLIKE = ("runtime", "per_second", "flos", "preparation_time")  # the operations count the padding
MEANS_PER_CALL = ("accuracy", "margin")  # of RewardTrainer


def of_shards(shards):
    for shard in shards:
        yield from shard


def stream(kind, *sizes):
    from datasets import IterableDataset

    rows = iter(samples(kind, sum(sizes)))
    shards = [[next(rows) for _ in range(size)] for size in sizes]
    return IterableDataset.from_generator(of_shards, gen_kwargs={"shards": shards})


def checksums(results, compute_result=True):
    """They depend on the order and the number of the samples, but not on their padding."""
    logits, labels = torch.as_tensor(results.predictions), torch.as_tensor(results.label_ids)
    sums = {"rows": len(logits), "logits": logits[:, :4, 0].cumsum(0).sum(), "labels": labels.clamp(min=0).sum()}
    return sums | ({} if results.losses is None else {"losses": len(results.losses)})


def run(kind, folder, ranks_per_group, data, changes):
    """One process has the batches of both groups."""
    sizes = {"train_dataset": (11,), "eval_dataset": (5,)} | data
    sets = {name: samples(kind, *x) if isinstance(x, tuple) else stream(kind, *x) for name, x in sizes.items()}
    per_device = 2 if ranks_per_group and "split_batches" not in changes.get("accelerator_config", {}) else 4
    changes = {"per_device_train_batch_size": per_device, "per_device_eval_batch_size": per_device} | changes
    with launched():
        trainer = make_trainer(kind, folder, ranks_per_group, data=sets, **{"max_steps": 3} | changes)
        trainer.train()
        if not kind.startswith("sft"):  # its loss is then a mean per call
            trainer.evaluate()
        if kind == "plain":
            trainer.compute_metrics = checksums
            trainer.evaluate()
    unlike = UNLIKE + MEANS_PER_CALL * (kind == "reward")
    logs = [
        {name: float(x) for name, x in log.items() if not name.endswith(unlike)} for log in trainer.state.log_history
    ]
    return {name: x.detach() for name, x in trainer.model.named_parameters()}, logs


def compare(ranks, folder, kind, data, changes):
    weights, logs = run(kind, folder, None, data, changes)
    for got_weights, got_logs in ranks(4).run(run, kind, folder, 2, data, changes):
        torch.testing.assert_close(got_weights, weights, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(got_logs, logs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "train", "evaluation"),
    [
        pytest.param("plain", [2, 6], [2, 6], marks=pytest.mark.long),
        ("plain", [2, 9], [5]),
        pytest.param("plain", (9,), (7,), marks=pytest.mark.long),
        pytest.param("sft, padding-free", [3, 6], [5], marks=pytest.mark.long),
        pytest.param("dpo", (11,), (5,), marks=pytest.mark.long),
        pytest.param("reward", (9,), (7,), marks=pytest.mark.long),
    ],
    ids=str,
)
def test_streams_and_last_batches(ranks, tmp_path, kind, train, evaluation):
    """A list has the sizes of a stream's shards, and a tuple that of a data set."""
    compare(ranks, tmp_path, kind, {"train_dataset": train, "eval_dataset": evaluation}, {})


SETTINGS = {
    "order": ("plain", {"train_sampling_strategy": "group_by_length", "data_seed": 3, "dataloader_drop_last": True}),
    "loss": ("plain", {"label_smoothing_factor": 0.2, "use_cache": True, "include_for_metrics": ["loss", "inputs"]}),
    "metrics": ("plain", {"batch_eval_metrics": True, "include_num_input_tokens_seen": "no", "seed": 1}),
    "objects": ("plain", {"eval_use_gather_object": True, "eval_accumulation_steps": 1}),
    "epochs": ("plain", {"max_steps": -1, "num_train_epochs": 2, "train_sampling_strategy": "sequential"}),
    "split": ("plain", {"accelerator_config": {"split_batches": True, "even_batches": False}}),
    "unseeded": ("plain", {"accelerator_config": {"use_seedable_sampler": False}}),
    "workers": ("plain", {"dataloader_num_workers": 2, "dataloader_persistent_workers": True}),
    "dft": ("sft, padding-free", {"loss_type": "dft", "completion_only_loss": False, "shuffle_dataset": True}),
    "smoothed": ("sft, padding-free", {"label_smoothing_factor": 0.1, "activation_checkpointing": False}),
    "dpo losses": ("dpo", {"loss_type": ["ipo", "robust"], "loss_weights": [0.01, 1], "label_smoothing": 0.1}),
    "dpo weights": ("dpo", {"ld_alpha": 0.5, "use_weighting": True, "f_divergence_type": "js_divergence"}),
    "dpo reference": ("dpo", {"sync_ref_model": True, "ref_model_sync_steps": 1}),
    "centred": ("reward", {"center_rewards_coefficient": 0.1}),
}


@pytest.mark.long
@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_gives_one_processs_results(ranks, tmp_path, name):
    kind, changes = SETTINGS[name]
    compare(ranks, tmp_path, kind, {}, changes)


def train_subclass(folder, ranks_per_group, own_backward=False):
    from torch.utils.data import DataLoader
    from transformers import Trainer

    from cpattn.integrations.huggingface import with_context_parallel

    class Outer(with_context_parallel(Trainer) if ranks_per_group else Trainer):
        def get_train_dataloader(self):
            loader = DataLoader(self.train_dataset, self._train_batch_size, collate_fn=self.data_collator)
            return self.accelerator.prepare(loader)

        def training_step(self, model, inputs, num_items_in_batch=None):
            inputs = {name: inputs[name] for name in ("input_ids", "attention_mask", "labels")}
            if own_backward:
                (loss := model(**inputs).loss).backward()
                return loss.detach()
            return super().training_step(model, inputs, num_items_in_batch)

    with launched():
        like = make_trainer("plain", folder, per_device_train_batch_size=2 if ranks_per_group else 4)
        more = {"cp_size": ranks_per_group} if ranks_per_group else {}
        trainer = Outer(like.model, like.args, like.data_collator, samples("plain", 9), **more)
        with pytest.raises(NotImplementedError, match="dataloader_drop_last") if own_backward else nullcontext():
            trainer.train()
        return trainer.model.state_dict()


@pytest.mark.long
def test_a_subclass_of_the_wrapper_with_a_short_last_batch(ranks, tmp_path):
    want = train_subclass(tmp_path, None)
    torch.testing.assert_close(ranks(4).run(train_subclass, tmp_path, 2)[0], want, rtol=1e-4, atol=1e-5)
    ranks(4).run(train_subclass, tmp_path, 2, own_backward=True)


def read_a_loader(folder):
    with launched():
        trainer = make_trainer("plain", folder, 2, per_device_eval_batch_size=2)
        *_, last = loader = trainer.get_eval_dataloader(samples("plain", 5))
        assert trainer.accelerator._dataloaders[-1] is loader
        last = {name: x.to("cpu") for name, x in last.items()}
        assert trainer.model(**last).logits.shape[:2] == last["input_ids"].shape
        assert len(trainer.model.generate(**last, max_new_tokens=1)) == 1


@pytest.mark.long
def test_a_callback_may_pass_a_short_batch_to_the_model(ranks, tmp_path):
    ranks(4).run(read_a_loader, tmp_path)


def resume_a_stream(folder):
    with launched():
        weights = []
        for checkpoint in (None, f"{folder}/checkpoint-1"):
            data = {"train_dataset": stream("plain", 2, 9)}
            trainer = make_trainer("plain", folder, 2, data=data, max_steps=3, save_strategy="steps", save_steps=1)
            trainer.train(resume_from_checkpoint=checkpoint)
            weights.append(trainer.model.state_dict())
        torch.testing.assert_close(*weights)


@pytest.mark.long
def test_a_stream_resumes(ranks, tmp_path):
    ranks(4).run(resume_a_stream, tmp_path)


def test_the_table_has_every_field():
    import transformers
    import trl

    from cpattn.integrations.huggingface.trainer import settings

    of_trl = [getattr(trl, f"{name}Config") for name in ("SFT", "DPO", "Reward", "KTO", "GRPO", "RLOO", "Distillation")]
    for each in transformers.Seq2SeqTrainingArguments, *of_trl:
        assert [field.name for field in settings.unknown_fields(each)] == []


def check_refusals(folder):
    import transformers

    @dataclasses.dataclass
    class Later(transformers.TrainingArguments):
        __module__ = "transformers.training_args"
        loss_per_rank: bool = False

    with launched():
        for changes in ({"auto_find_batch_size": True}, {"dataloader_in_order": False, "dataloader_num_workers": 2}):
            with pytest.raises(ValueError, match=f"does not work with {next(iter(changes))}"):
                make_trainer("plain", folder, 2, **changes)
        with mock.patch.object(transformers, "TrainingArguments", Later):
            make_trainer("plain", folder, 2)
            with pytest.raises(NotImplementedError, match=r"does not know Later\.loss_per_rank"):
                make_trainer("plain", folder, 2, loss_per_rank=True)


def test_settings_that_cannot_be_honoured_are_refused(ranks, tmp_path):
    ranks(4).run(check_refusals, tmp_path)


@pytest.mark.parametrize("name", ["_get_num_items_in_batch", "_track_num_input_tokens", "get_tp_size"])
def test_a_method_that_is_renamed_upstream_is_noticed(monkeypatch, name):
    from transformers import Trainer

    from cpattn.integrations.huggingface import with_context_parallel

    monkeypatch.delattr(Trainer, name)
    with pytest.raises(NotImplementedError, match=f"overrides {name}"):
        with_context_parallel(Trainer)(cp_size=2)


@pytest.mark.parametrize(
    ("caller", "name"), [("get_batch_samples", "_get_num_items"), ("_run_epoch", "floating_point")]
)
def test_a_method_that_is_no_longer_called_is_noticed(tmp_path, monkeypatch, caller, name):
    from transformers import Trainer, TrainingArguments

    from cpattn.integrations.huggingface import with_context_parallel

    monkeypatch.setattr(Trainer, caller, lambda *arguments: ([], None))
    with launched(), pytest.raises(NotImplementedError, match=f"overrides {name}"):
        with_context_parallel(Trainer)(build("llama"), TrainingArguments(tmp_path, use_cpu=True), cp_size=1)


def draws_of_workers(folder):
    """What a random collator gives this rank, in the trainer's own loader and in one that the user prepares."""
    from torch.utils.data import DataLoader
    from transformers.trainer_utils import seed_worker

    def collate(samples):
        return {"draws": torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])}

    in_workers = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork"}
    with launched():
        trainer = make_trainer("plain", folder, 2, **in_workers)
        trainer.data_collator = collate
        seeding = partial(seed_worker, num_workers=1, rank=dist.get_rank())
        own = DataLoader(
            range(8), collate_fn=collate, num_workers=1, worker_init_fn=seeding, multiprocessing_context="fork"
        )
        loaders = trainer.get_train_dataloader(), trainer.accelerator.prepare(own)
        assert tuple(trainer.accelerator._dataloaders) == loaders  # `save_state` saves these
        return torch.stack([next(iter(loader))["draws"] for loader in loaders])


def test_the_workers_of_a_group_draw_alike_and_those_of_other_groups_do_not(ranks, tmp_path):
    first, second, third, fourth = ranks(4).run(draws_of_workers, tmp_path)
    assert torch.equal(first, second) and torch.equal(third, fourth) and (first != third).all()
