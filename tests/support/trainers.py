"""Small trainers of transformers and TRL, with their data."""

import random
import shutil

import torch.distributed as dist

from .hf_models import EXPERTS, build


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


def make_trainer(kind, folder, ranks_per_group=None, data=None, **changes):
    import datasets
    import transformers
    import trl

    from cpattn.integrations.huggingface import with_context_parallel

    groups = dist.get_world_size() // ranks_per_group if ranks_per_group else 1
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
        cls, arguments = trl.SFTTrainer, trl.SFTConfig(**settings, **extra)
    elif kind.startswith("dpo"):
        more["ref_model"] = build("llama", initializer_range=0.1)
        cls, arguments = trl.DPOTrainer, trl.DPOConfig(**settings, precompute_ref_log_probs=kind != "dpo")
    else:
        model = build("llama", "SequenceClassification", num_labels=1)
        cls, arguments = trl.RewardTrainer, trl.RewardConfig(**settings)
    if ranks_per_group:
        cls, more = with_context_parallel(cls), more | {"cp_size": ranks_per_group}
    data = data or {"train_dataset": samples(kind, 48), "eval_dataset": samples(kind, 6)}
    if kind == "dpo, precomputed":  # TRL shares the results through the data set's folder
        if not ranks_per_group:
            datasets.DatasetDict(data).save_to_disk(f"{folder}/data")
            shutil.copytree(f"{folder}/data", f"{folder}/copy")
        data = datasets.load_from_disk(f"{folder}/copy" if ranks_per_group else f"{folder}/data")
    return cls(model=model, args=arguments, processing_class=tokenizer(), **data, **more)
