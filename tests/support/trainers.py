"""Small trainers of transformers and TRL, with their data."""

import random
import shutil
from contextlib import nullcontext
from unittest import mock

import torch
import torch.distributed as dist

from .accelerated import launched
from .hf_models import EXPERTS, build, count_tokens


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(number): number for number in range(64)}, unk_token="3"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")


def samples(kind, count):
    from datasets import Dataset

    rng = random.Random(count)

    def text():
        return "".join(f" {rng.randint(4, 9)}" for _ in range(rng.randint(4, 12)))

    if kind == "plain":
        return Dataset.from_list([dict(tokenizer()(text())) for _ in range(count)])
    fields = ["prompt", "completion"] if kind.startswith("sft") else ["prompt", "chosen", "rejected"]
    return Dataset.from_list([{name: text() for name in fields} for _ in range(count)])


def make_trainer(kind, folder, ranks_per_group=None, data=None, given=None, subclass=None, **changes):
    """`given` are further arguments of the trainer. With `"auto"` or `None`, each rank has a batch of its own."""
    import datasets
    import transformers
    import trl

    from cpattn.integrations.huggingface import with_context_parallel

    groups = dist.get_world_size() // ranks_per_group if isinstance(ranks_per_group, int) else 1
    settings = {
        "output_dir": folder, "use_cpu": True, "bf16": False, "optim": "sgd", "learning_rate": 0.1, "max_steps": 2,
        "per_device_train_batch_size": 4 // groups, "gradient_accumulation_steps": 2, "logging_steps": 1,
        "per_device_eval_batch_size": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True,
        "include_num_input_tokens_seen": "non_padding", "max_grad_norm": 1e9,
    } | changes  # fmt: skip
    model, more = build("llama"), {}
    if kind == "plain":
        cls, arguments = transformers.Trainer, transformers.TrainingArguments(**settings)
        more["data_collator"] = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    elif kind.startswith("sft"):
        extra = {"router_aux_loss_coef": 1.0} if "experts" in kind else {"padding_free": True, "max_length": None}
        extra |= {"packing": True, "max_length": 40} if "packed" in kind else {}
        model = build("mixtral", **EXPERTS) if "experts" in kind else model
        if kind != "sft, padding-free":
            # The balancing loss and the count of padded tokens are per call, so one process must make the same calls.
            settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4 // groups}
        cls, arguments = trl.SFTTrainer, trl.SFTConfig(**settings | extra | changes)
    elif kind.startswith("dpo"):
        more["ref_model"] = build("llama", initializer_range=0.1)
        cls, arguments = trl.DPOTrainer, trl.DPOConfig(**settings, precompute_ref_log_probs=kind != "dpo")
    else:
        model = build("llama", "SequenceClassification", num_labels=1)
        cls, arguments = trl.RewardTrainer, trl.RewardConfig(**settings)
    cls, more = subclass(cls) if subclass else cls, {"model": model} | more | (given or {})
    if ranks_per_group:
        cls, more = with_context_parallel(cls), more | {"cp_size": ranks_per_group}
    data = data or {"train_dataset": samples(kind, 48), "eval_dataset": samples(kind, 6)}
    if kind == "dpo, precomputed" and not given:  # TRL shares the results through the data set's folder
        if not ranks_per_group:
            datasets.DatasetDict(data).save_to_disk(f"{folder}/data")
            shutil.copytree(f"{folder}/data", f"{folder}/copy")
        data = datasets.load_from_disk(f"{folder}/copy" if ranks_per_group else f"{folder}/data")
    return cls(args=arguments, processing_class=tokenizer(), **data, **more)


def reading_logits(cls):
    """A subclass whose loss has the logits of the padding too."""

    class Reads(cls):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            loss = loss + outputs.logits.square().mean()
            return (loss, outputs) if return_outputs else loss

    return Reads


def with_fsdp():
    """accelerate turns FSDP on only where there are accelerators, so the tests do it."""
    from accelerate import Accelerator, DistributedType

    start = Accelerator.__init__

    def start_with_fsdp(accelerator, **keywords):
        start(accelerator, **keywords)
        accelerator.state.distributed_type = DistributedType.FSDP
        accelerator.state.fsdp_plugin = keywords["fsdp_plugin"]

    return mock.patch.object(Accelerator, "__init__", start_with_fsdp)


def against_data_parallelism(kind, folder, given=dict, limit=None, run=None, only_ours=None, **common):
    """On a rank: train with and without cpattn, and compare the weights and all logs.

    `given()` makes further arguments of the trainer, and `only_ours` are settings for the run with cpattn alone.
    The result is the number of tokens in each pass.
    """
    found = []
    for size, changes in ((None, common), ("auto", common | (only_ours or {}))):
        with launched(), with_fsdp() if changes.get("fsdp") else nullcontext():
            more = given() | ({"max_tokens_per_rank": limit} if size and limit else {})
            trainer = make_trainer(kind, f"{folder}/{size}", size, given=more, **changes)
            counts = count_tokens(trainer.model)
            before = {name: x.detach().clone() for name, x in trainer.model.named_parameters()}
            results = trainer.train().training_loss if run is None else run(trainer)
            weights = {name: getattr(x, "full_tensor", x.detach)() for name, x in trainer.model.named_parameters()}
            assert any(not torch.equal(x, before[name]) for name, x in weights.items())
            is_compared = lambda name: not name.endswith(("runtime", "second", "time"))  # noqa: E731
            logs = [
                {name: float(x) for name, x in log.items() if is_compared(name)} for log in trainer.state.log_history
            ]
            found.append({"weights": weights, "logs": logs, "results": results})
    torch.testing.assert_close(found[1], found[0], rtol=1e-4, atol=1e-5)
    return counts
